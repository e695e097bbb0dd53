"""Renders a model as a text listing."""

from collections.abc import Iterable, Iterator, Mapping

from onnx import ModelProto, NodeProto

from onnxfit.graph.views.notation import Body, ends_of, qualified, settings_of, stored_in, subgraphs_of, types_in
from onnxfit.user_text import printable


def listing_of(model: ModelProto) -> str:
    """Return the listing of the main graph and each function, with one line for each node."""
    opsets = ", ".join(f"{each.domain or 'ai.onnx'} {each.version}" for each in model.opset_import)
    lines = [f"ir_version: {model.ir_version}", f"opsets: {opsets}"]
    if model.producer_name:
        lines.append(f"producer: {model.producer_name} {model.producer_version}".rstrip())
    lines += ["", *_section(f"graph {model.graph.name}", _body(model.graph))]
    for function in model.functions:
        defaults = (f"{name}={value}" for name, value in settings_of(function.attribute_proto))
        content = [*_section("attributes", [*function.attribute, *defaults]), *_body(function)]
        lines += ["", *_section(f"function {qualified(function.domain, function.name, function.overload)}", content)]
    return "".join(f"{printable(line)}\n" for line in lines)


def _body(body: Body) -> Iterator[str]:
    types = types_in(body)
    inputs, outputs = ends_of(body)
    yield from _section("inputs", (_typed(name, types) for name in inputs))
    yield from _section("outputs", (_typed(name, types) for name in outputs))
    yield from _section("stored", (f"{name}: {text}" for name, text in stored_in(body).items()))
    yield from _section("nodes", (line for node in body.node for line in _node(node, types)))


def _node(node: NodeProto, types: Mapping[str, str]) -> Iterator[str]:
    results = ", ".join(_typed(name, types) for name in node.output)
    arguments = [f"{name or '_'}" for name in node.input]
    arguments += [f"{name}={value}" for name, value in settings_of(node.attribute)]
    comment = f"  # {node.name}" if node.name else ""
    yield f"{results} = {qualified(node.domain, node.op_type, node.overload)}({', '.join(arguments)}){comment}"
    for name, graph in subgraphs_of(node):
        yield from (f"  {line}" for line in _section(name, _body(graph)))


def _typed(name: str, types: Mapping[str, str]) -> str:
    return f"{name}: {types[name]}" if name in types else f"{name or '_'}"


def _section(title: str, lines: Iterable[str]) -> list[str]:
    indented = [f"  {line}" for line in lines]
    return [f"{title}:", *indented] if indented else []
