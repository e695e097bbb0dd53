"""Which nodes the runtime can compute, and which are left to others."""

from functools import cache

import onnx
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

import onnxfit.runtime.ops  # noqa: F401  (fills the registry)
from onnxfit.graph.ir import Node, Program
from onnxfit.runtime.registry import find
from onnxfit.runtime.values import Unsupported


def unsupported_nodes(program: Program) -> dict[Node, str]:
    """Find the nodes that the runtime refuses before seeing any data, each with what it lacks."""
    refused = {}
    for node in program.graph.walk():
        try:
            find(node).fit(node)
        except Unsupported as refusal:
            refused[node] = str(refusal)
    return refused


def onnxruntime_knows(node: Node) -> bool:
    """Whether onnxruntime has the node's operator, so that the node could fall back to it."""
    newer_than_known = not node.domain and node.opset > onnx.defs.onnx_opset_version()
    return not newer_than_known and (node.domain, node.op_type) in _onnxruntime_operators()


@cache
def _onnxruntime_operators() -> frozenset[tuple[str, str]]:
    return frozenset((schema.domain, schema.name) for schema in get_all_operator_schema())
