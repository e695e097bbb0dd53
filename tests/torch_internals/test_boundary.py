"""Private names of torch are used in `torch_internals/` alone."""

import ast
import re
import shutil
from pathlib import Path

import pytest

import onnxfit
from onnxfit import torch_internals
from onnxfit.training.compiling.request import cache_key

PACKAGE, FOLDER = Path(onnxfit.__file__).parent, Path(torch_internals.__file__).parent
OF_NAMED_TUPLES = {"_asdict", "_fields", "_make", "_replace"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def imports_of(tree):
    """Yields each import's line, the name that it binds, and its dotted path."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, each.asname or each.name.split(".")[0], each.name) for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.lineno, each.asname or each.name, f"{node.module}.{each.name}") for each in node.names)


def names_defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield node.name
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and root_of(node) in ("self", "cls"):
            yield node.attr
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id


def root_of(node):
    while isinstance(node, ast.Attribute):
        node = node.value
    return getattr(node, "id", None)


def attribute_in(node):
    """The object and the attribute's name in `a.b`, `getattr(a, "b")` and `hasattr(a, "b")`."""
    match node:
        case ast.Attribute(value=owner, attr=name):
            return owner, name
        case ast.Call(func=ast.Name(id="getattr" | "hasattr"), args=[owner, ast.Constant(value=str(name)), *_]):
            return owner, name
    return None, ""


def private_uses(tree, our_names=frozenset()):
    """Yields lines and names.

    An object's type is not known here. So in a module that imports torch, a private attribute counts as torch's unless
    it is one of `our_names`, or belongs to another imported module.
    """
    packages = {}
    for line, name, path in imports_of(tree):
        packages[name], *rest = path.split(".")
        if packages[name] == "torch" and any(map(is_private, rest)):
            yield line, path
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and re.fullmatch(r"torch(\.\w+)*\._[a-zA-Z][\w.]*", str(node.value)):
            yield node.lineno, node.value
        owner, name = attribute_in(node)
        if not is_private(name):
            continue
        package = packages.get(root_of(owner))
        may_be_torchs = package is None and "torch" in packages.values() and name not in our_names | OF_NAMED_TUPLES
        if package == "torch" or may_be_torchs:
            yield node.lineno, name


def test_no_other_module_uses_a_private_name_of_torch():
    trees = {path: ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py") if FOLDER not in path.parents}
    our_names = {name for tree in trees.values() for name in names_defined_in(tree)}

    uses = [f"{path}:{line}: {name}" for path, tree in trees.items() for line, name in private_uses(tree, our_names)]

    assert len(trees) > 100
    assert uses == [], "Move these into torch_internals/, or use a public call."


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch import _VF",
        "from torch.utils._pytree import tree_leaves",
        "import torch; torch._foreach_add_([], 1)",
        "import torch.nn.functional as F; F._canonical_mask",
        "import torch; hasattr(torch.ops.mkldnn, '_linear_pointwise')",
        "import importlib; importlib.import_module('torch._inductor.lowering')",
        "from torch import Tensor\ndef version(x: Tensor): return x._version",
    ],
)
def test_each_way_to_reach_a_private_name_is_noticed(source):
    assert list(private_uses(ast.parse(source)))


def test_the_folder_imports_nothing_else_of_onnxfit():
    imported = {path for file in FOLDER.rglob("*.py") for _, _, path in imports_of(ast.parse(file.read_text()))}

    assert [path for path in imported if re.match(r"onnxfit\.(?!torch_internals|errors)", path)] == []


def test_a_change_in_the_folder_invalidates_compiled_steps(tmp_path, monkeypatch):
    before = cache_key("step")

    def key_with(name, added_line):
        copy = shutil.copytree(FOLDER, tmp_path / name)
        with (copy / "inductor.py").open("a") as file:
            file.write(added_line)
        monkeypatch.setattr(torch_internals, "__file__", str(copy / "__init__.py"))
        return cache_key("step")

    assert key_with("same", "") == before
    assert key_with("changed", "CHANGED = True\n") != before
