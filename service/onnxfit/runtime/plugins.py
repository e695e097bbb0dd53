"""Registers the operators that installed packages add, as onnx2torch converters.

onnx2torch loads torchvision and torch's compiler, which takes seconds. So it is imported only where there is a plugin.
"""

import logging
from collections.abc import Callable
from functools import partial
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import torch
from onnx import ValueInfoProto, helper

from onnxfit.errors import first_line, listed
from onnxfit.graph.ir import Node
from onnxfit.runtime.registry import Kernel, Operator, register
from onnxfit.runtime.values import Unsupported, to_device

PLUGIN_GROUP = "onnxfit.operators"
Converter = Callable[..., Any]

log = logging.getLogger(__name__)


def load_plugins() -> None:
    """Register the converters that installed packages add with onnx2torch's `add_converter`.

    Each applies from its version until the operator next changes, in place of onnxfit's own.
    """
    for entry in sorted(entry_points(group=PLUGIN_GROUP), key=lambda entry: entry.name):
        try:
            added = _converters_added_by(entry)
        except Exception:
            log.exception("Skipped the operator plugin %r, which failed to import.", entry.name)
            continue
        for (domain, name, since), converter in added.items():
            register(Operator(domain, name, since, partial(_fit_plugin, converter), source="plugin"))


def _converters_added_by(entry: EntryPoint) -> dict[tuple[str, str, int], Converter]:
    """Import a plugin, and return the converters that it added, by domain, operator and version."""
    from onnx2torch.node_converters.registry import _CONVERTER_REGISTRY

    # `add_converter` refuses to replace a converter, so onnx2torch's own are set aside during the import.
    present = dict(_CONVERTER_REGISTRY)
    _CONVERTER_REGISTRY.clear()
    try:
        entry.load()
        return dict(_CONVERTER_REGISTRY)
    finally:
        _CONVERTER_REGISTRY.update(present)


def _fit_plugin(converter: Converter, node: Node) -> Kernel:
    """Build a node's kernel from a plugin's converter, which must keep the node's inputs and outputs."""
    if node.subgraphs:
        raise Unsupported("a plugin's converter for a node with a subgraph")
    module, mapping = _convert(converter, node)
    if dropped := [name for name in node.inputs if name and name not in mapping.inputs]:
        raise Unsupported(f"a plugin's converter that drops the input {listed(dropped)}, which could not be trained")
    if foreign := [name for name in mapping.inputs if name and name not in node.inputs]:
        raise Unsupported(f"a plugin's converter that reads {listed(foreign)}, which the node does not take")
    if list(mapping.outputs) != node.outputs[: len(mapping.outputs)]:
        raise Unsupported("a plugin's converter that renames or reorders the node's outputs")
    positions = [node.inputs.index(name) if name else None for name in mapping.inputs]
    module.requires_grad_(False)  # only what the file stores can be written back

    def run(*inputs: Any, training: bool, device: torch.device) -> Any:
        module.to(device).train(training)
        results = module(*(None if position is None else inputs[position] for position in positions))
        if len(node.outputs) > 1 and isinstance(results, list):
            return tuple(results)  # several outputs, where a list would be one sequence
        return results

    return Kernel(run, [to_device] * len(node.inputs), frozenset({"training", "device"}))


def _convert(converter: Converter, node: Node) -> Any:
    """Call a converter, and return its torch module and its mapping of inputs and outputs.

    The converter sees a graph of this one node, with no initializers, so it cannot take over a weight.
    """
    from onnx2torch.onnx_graph import OnnxGraph

    proto = node.to_proto()
    stated = {attribute.name for attribute in proto.attribute}
    # A node that was made in code has its attributes as values only.
    for name, value in node.attributes.items():
        if name not in stated:
            proto.attribute.append(helper.make_attribute(name, value))
    inputs = [ValueInfoProto(name=name) for name in node.inputs if name]
    outputs = [ValueInfoProto(name=name) for name in node.outputs if name]
    graph = OnnxGraph(helper.make_graph([proto], "node", inputs, outputs))
    (wrapped,) = graph.nodes.values()
    try:
        return converter(wrapped, graph)
    except Exception as error:
        raise Unsupported(f"this node, whose converter raised {type(error).__name__}: {first_line(error)}") from error
