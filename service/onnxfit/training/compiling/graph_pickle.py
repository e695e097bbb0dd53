"""Carries a traced graph to another process, node for node.

torch's own pickle traces the graph's code again, and so turns a node with no tensor argument, even a random draw, into
a constant.
"""

import importlib
import pickle
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import fx
from torch.fx.node import map_aggregate

from onnxfit.torch_internals.dispatch import is_operator

# The modules that define the operators in `torch.ops.onnxfit`. The last is slow to import, so it is tried last.
_DEFINING_MODULES = (
    "onnxfit.training.optim.row_operators",
    "onnxfit.runtime.module",
)


@dataclass(frozen=True)
class _NodeReference:
    """Stands for the result of an earlier node."""

    position: int


@dataclass(frozen=True)
class _MemoryFormat:
    """Stands for a memory format.

    pickle would look a real one up in the first module that imported torch, which the other process may not have.
    """

    name: str


def dumps(module: fx.GraphModule) -> bytes:
    """Serialise a graph that holds no tensors. Operators go by their names."""
    references = {node: _NodeReference(position) for position, node in enumerate(module.graph.nodes)}

    def portable(argument: Any) -> Any:
        if isinstance(argument, torch.memory_format):
            return _MemoryFormat(str(argument).removeprefix("torch."))
        if isinstance(argument, fx.Node):
            return references[argument]
        return argument

    records = []
    for node in references:
        target = str(node.target).split(".") if is_operator(node.target) else node.target
        records.append((node.op, node.name, target, map_aggregate((node.args, node.kwargs), portable)))
    return pickle.dumps(records)


def loads(content: bytes) -> fx.GraphModule:
    """Rebuild a graph from `dumps`, and define those of our operators that it calls."""
    graph = fx.Graph()
    nodes: list[fx.Node] = []

    def resolved(argument: Any) -> Any:
        if isinstance(argument, _MemoryFormat):
            return getattr(torch, argument.name)
        if isinstance(argument, _NodeReference):
            return nodes[argument.position]
        return argument

    for kind, name, target, arguments in pickle.loads(content):
        if isinstance(target, list):
            if target[0] == "onnxfit":
                _define_our_operator(target[1])
            target = reduce(getattr, target, torch.ops)
        args, kwargs = map_aggregate(arguments, resolved)
        nodes.append(graph.create_node(kind, target, args, kwargs, name))
    return fx.GraphModule(torch.nn.Module(), graph)


def _define_our_operator(name: str) -> None:
    for module in _DEFINING_MODULES:
        if not hasattr(torch.ops.onnxfit, name):
            importlib.import_module(module)
