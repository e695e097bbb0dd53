"""Runs a graph's nodes in order, keeping shape arithmetic on the host."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor

import onnxfit.runtime.ops  # noqa: F401  (fills the registry)
from onnxfit.errors import first_line
from onnxfit.graph.ir import Graph, Node
from onnxfit.graph.limits.declared import LimitPassed
from onnxfit.graph.onnxruntime import NodeRunner
from onnxfit.graph.stored import is_half
from onnxfit.runtime.fusion import find_fusions
from onnxfit.runtime.fusion.rules import DoesNotFit, Fused
from onnxfit.runtime.registry import Kernel, find
from onnxfit.runtime.values import CPU, Known, Unsupported, Value, to_numpy, untraced, value_of

Watch = Callable[[Node, Sequence[Value]], Mapping[str, Value]]  # sees a node's results, and may replace some
_ON_THE_HOST = frozenset({Known, type(None)})
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "softmax_precision")
_MOST_REMEMBERED = 2  # shapes. One step has two, where the last of its accumulated batches is short.


class NodeFailed(Exception):
    """Names the node in which a forward pass stopped. The cause is chained."""

    def __init__(self, node: Node, cause: Exception) -> None:
        reason = f"onnxfit does not support {cause}" if isinstance(cause, Unsupported) else first_line(cause)
        super().__init__(f"{node.label}: {reason}")
        self.node = node


@dataclass(frozen=True)
class RunOptions:
    device: torch.device = CPU
    widen_halves: bool = False  # compute in single precision where the file says half
    onnxruntime_helps: bool = False  # with nodes that the runtime lacks and that need no gradient
    inference_nodes: frozenset[Node] = frozenset()  # these never run in training mode


@dataclass
class CallFrame:
    """One forward pass. Names are unique in a program, so subgraphs share it."""

    values: dict[str, Value]
    training: bool = False
    watch: Watch | None = None


class Interpreter:
    def __init__(self, graph: Graph, options: RunOptions) -> None:
        self.graph = graph
        self.used = {*graph.outputs, *(name for node in graph.nodes for name in node.reads)}
        self.calls = [_Call(node, self.used, options) for node in graph.nodes]
        self.device = options.device
        self.fusions: list[Fused] = []
        self._stages: list[_Stage] = []
        for call, names in zip(self.calls, self._releases([[node] for node in graph.nodes]), strict=True):
            call.releases = names

    def fuse(self, constants: Collection[str]) -> None:
        """From now on, a pass that nobody watches runs each group of nodes that has a kernel of its own as that."""
        self.fusions = find_fusions(self.graph, constants)
        calls = {call.node: call for call in self.calls}
        groups = {node: group for group in self.fusions for node in group.nodes}
        ends = [node for node in calls if node not in groups or node is groups[node].nodes[-1]]
        members = [groups[node].nodes if node in groups else [node] for node in ends]
        self._stages = [
            _Stage(groups.get(end), [calls[node] for node in nodes], releases)
            for end, nodes, releases in zip(ends, members, self._releases(members), strict=True)
        ]

    def run(self, frame: CallFrame, *inputs: Value) -> list[Value]:
        values = frame.values
        values.update(zip(self.graph.inputs, inputs, strict=True))
        if self.fusions and not frame.watch:
            for fused, calls, releases in self._stages:
                if not (fused and self._ran_fused(fused, frame)):
                    for call in calls:
                        _run_node(call, frame)
                for name in releases:
                    values.pop(name, None)
        else:
            for call in self.calls:
                _run_node(call, frame)
                for name in call.releases:
                    values.pop(name, None)
        return [values[name] for name in self.graph.outputs]

    def _ran_fused(self, fused: Fused, frame: CallFrame) -> bool:
        last = fused.nodes[-1]
        try:
            frame.values[last.outputs[0]] = fused.compute(frame.values, self.device, frame.training)
        except torch.OutOfMemoryError:
            raise
        except (DoesNotFit, Unsupported, RuntimeError):  # if the model is at fault, its nodes will say which fails
            return False
        return True

    def _releases(self, stages: list[list[Node]]) -> list[list[str]]:
        """For each stage, the results that no later one reads."""
        last_use = {
            name: at for at, nodes in enumerate(stages) for node in nodes for name in (*node.reads, *node.outputs)
        }
        releases: list[list[str]] = [[] for _ in stages]
        for name in {name for node in self.graph.nodes for name in node.outputs} - {"", *self.graph.outputs}:
            releases[last_use[name]].append(name)
        return releases


class _Stage(NamedTuple):
    """One node, or a group of them. A group runs where its last node stands."""

    fused: Fused | None
    calls: list["_Call"]
    releases: list[str]


def _run_node(call: "_Call", frame: CallFrame) -> None:
    node, values = call.node, frame.values
    try:
        results = call(frame, [values[name] if name else None for name in node.inputs])
    except (NodeFailed, LimitPassed, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise NodeFailed(node, error) from error
    values.update(zip(node.outputs, results, strict=False))
    if frame.watch:
        values.update(frame.watch(node, results))


class _Call:
    """One node, with the kernel that computes it."""

    def __init__(self, node: Node, used: set[str], options: RunOptions) -> None:
        self.node, self.options = node, options
        self.releases: list[str] = []
        self.bodies = {name: Interpreter(graph, options) for name, graph in node.subgraphs.items()}
        self.wanted = max((position + 1 for position, name in enumerate(node.outputs) if name in used), default=0)
        self.may_train = node not in options.inference_nodes
        self.remembered: list[tuple[list[Value], Sequence[Value]]] = []  # inputs and results, the latest first
        self.helper: NodeRunner | None = None
        self.kernel: Kernel | None = None
        self.refusal, self.random = "", False
        try:
            operator = find(node)
            if operator.source == "onnxfit":
                node = replace(node, outputs=[name if name in used else "" for name in node.outputs])
            self.kernel, self.random = operator.fit(_widened(node) if options.widen_halves else node), operator.random
        except Unsupported as refusal:
            self.refusal = str(refusal)

    def __call__(self, frame: CallFrame, inputs: list[Value]) -> Sequence[Value]:
        if self.random or self.bodies or not _ON_THE_HOST.issuperset(map(type, inputs)):
            return self._compute(frame, inputs, self.options.device)
        for earlier, results in self.remembered:
            if all(map(is_, inputs, earlier)):
                return results
        with untraced():
            computed = self._compute(frame, inputs, CPU)
        results = [Known(each) if isinstance(each, Tensor | list) else each for each in computed]
        self.remembered = [(inputs, results), *self.remembered[: _MOST_REMEMBERED - 1]]
        return results

    def _compute(self, frame: CallFrame, inputs: list[Value], device: torch.device) -> Sequence[Value]:
        if kernel := self.kernel:
            keywords: dict[str, Any] = {}
            for name, body in self.bodies.items():
                keywords[name] = partial(body.run, frame)
            if "training" in kernel.context:
                keywords["training"] = frame.training and self.may_train
            if "device" in kernel.context:
                keywords["device"] = device
            try:
                arguments = [read(value, device) for read, value in zip(kernel.readers, inputs, strict=False)]
                results = kernel.function(*arguments, **keywords)
                results = results if isinstance(results, tuple) else (results,)
                if len(results) < self.wanted:
                    raise Unsupported(f"the output {self.node.outputs[len(results)]!r}")
                return results
            except Unsupported as refusal:
                self.refusal = str(refusal)
        return self._ask_onnxruntime(inputs, device)

    def _ask_onnxruntime(self, inputs: list[Value], device: torch.device) -> Sequence[Value]:
        tensors = [each for value in inputs for each in (value if isinstance(value, list) else [value])]
        if not self.options.onnxruntime_helps or self.bodies:
            raise Unsupported(self.refusal)
        if any(isinstance(each, Tensor) and each.requires_grad for each in tensors):
            raise Unsupported(f"{self.refusal}, and a trained weight needs a gradient through it")
        self.helper = self.helper or NodeRunner(self.node)
        arrays = self.helper.run([to_numpy(value) for value in inputs])
        return [self._from_onnxruntime(array, device) for array in arrays]

    def _from_onnxruntime(self, found: Any, device: torch.device) -> Any:
        if isinstance(found, list):
            return [self._from_onnxruntime(each, device) for each in found]
        if not isinstance(found, np.ndarray):
            return found
        value = value_of(found.astype(np.float32) if self.options.widen_halves and is_half(found.dtype) else found)
        return value.to(device) if isinstance(value, Tensor) else value


def _widened(node: Node) -> Node:
    changes: dict[str, Any] = {}
    for name, value in node.attributes.items():
        if name in _TYPE_ATTRIBUTES and value in (TensorProto.FLOAT16, TensorProto.BFLOAT16):
            changes[name] = TensorProto.FLOAT
        elif isinstance(value, np.ndarray) and is_half(value.dtype):
            changes[name] = value.astype(np.float32)
    return replace(node, attributes=node.attributes | changes) if changes else node
