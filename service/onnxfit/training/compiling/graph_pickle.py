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
from torch._ops import OpOverload
from torch.fx.node import map_aggregate

# The last is slow to import.
_DEFINING_MODULES = (
    "onnxfit.training.optim.row_operators",
    "onnxfit.training.compiling.kept_whole",
    "onnxfit.runtime.module",
)


@dataclass(frozen=True)
class _Result:
    of_node: int


@dataclass(frozen=True)
class _MemoryFormat:
    """pickle would take one from the first module that imported torch, which the other process may not have."""

    name: str


def dumps(module: fx.GraphModule) -> bytes:
    results = {node: _Result(at) for at, node in enumerate(module.graph.nodes)}

    def portable(argument: Any) -> Any:
        if isinstance(argument, torch.memory_format):
            return _MemoryFormat(str(argument).removeprefix("torch."))
        return results[argument] if isinstance(argument, fx.Node) else argument

    return pickle.dumps(
        [
            (
                node.op,
                node.name,
                str(node.target).split(".") if isinstance(node.target, OpOverload) else node.target,
                map_aggregate((node.args, node.kwargs), portable),
            )
            for node in results
        ]
    )


def loads(content: bytes) -> fx.GraphModule:
    graph = fx.Graph()
    nodes: list[fx.Node] = []

    def resolved(argument: Any) -> Any:
        if isinstance(argument, _MemoryFormat):
            return getattr(torch, argument.name)
        return nodes[argument.of_node] if isinstance(argument, _Result) else argument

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
