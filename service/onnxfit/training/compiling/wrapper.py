"""Takes apart the Python module that Inductor writes for a graph, which holds C++ kernels and calls them in order.

As written, it takes seconds to import, and builds each kernel on its own. Here the kernels become one C++ file, and the
module keeps only what a call needs.
"""

import ast

PROVIDED = ("extern_kernels", "native_kernel")  # names that the module expects to be given

_ENTRY = """
extern "C" const char* call_{number}(void* const* arguments) {{
    try {{
        kernel_{number}({arguments});
        return nullptr;
    }} catch (const std::exception& error) {{
        return (failure = error.what()).c_str();
    }}
}}
"""


def split_module(source: str, threads: int) -> tuple[str, str]:
    """Split Inductor's module into Python and C++.

    The Python defines `call`, and gets the function `call_N` of the C++ as `native_kernel(N)`.
    """
    kernels: dict[tuple[str, tuple[str, ...]], int] = {}  # layers of one shape share their code
    statements = ast.parse(source).body
    for statement in statements:
        match statement:
            case ast.Assign(value=ast.Call(func=ast.Attribute(attr="cpp_pybinding"), args=[types, text])):
                number = kernels.setdefault((ast.literal_eval(text), tuple(ast.literal_eval(types))), len(kernels))
                statement.value = ast.Call(ast.Name("native_kernel"), [ast.Constant(number)], [])
    python = ast.unparse(ast.Module(_needed_for("call", statements), []))
    cpp = ["#include <exception>\n#include <string>\n\nstatic std::string failure;"]
    for (code, argument_types), number in kernels.items():
        if not all(each.endswith("*") for each in argument_types):
            raise ValueError(f"a kernel takes {', '.join(argument_types)}")
        arguments = ", ".join(f"static_cast<{each}>(arguments[{at}])" for at, each in enumerate(argument_types))
        # The header comes before the macro, since it has the word `kernel` in it.
        includes = [line for line in code.splitlines() if line.startswith("#include")]
        body = [_with_threads(line, threads) for line in code.splitlines() if not line.startswith("#include")]
        cpp += [*includes, f"#define kernel kernel_{number}", *body, "#undef kernel"]
        cpp.append(_ENTRY.format(number=number, arguments=arguments))
    return python + "\n", "\n".join(cpp)


def _with_threads(line: str, threads: int) -> str:
    """Give a parallel region its number of threads.

    Inductor may leave that to OpenMP, but clang's OpenMP does not know the number that torch was given.
    """
    if line.strip() == "#pragma omp parallel":
        return f"{line} num_threads({threads})"
    return line


def _needed_for(name: str, statements: list[ast.stmt]) -> list[ast.stmt]:
    """The statements that define `name` and all that it uses, in their order."""
    needed, kept = {name}, []
    for statement in reversed(statements):
        if _binds(statement) & needed.difference(PROVIDED):
            kept.append(statement)
            needed |= {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
    return kept[::-1]


def _binds(statement: ast.stmt) -> set[str]:
    """The names that a top-level statement defines."""
    match statement:
        case ast.Import(names=names) | ast.ImportFrom(names=names):
            return {each.asname or each.name.partition(".")[0] for each in names}
        case ast.Assign(targets=targets):
            return {each.id for each in targets if isinstance(each, ast.Name)}
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return {name}
    return set()
