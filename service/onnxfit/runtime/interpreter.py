"""Runs a graph's nodes in order, keeping shape arithmetic on the host."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import is_
from typing import Any

import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor

import onnxfit.runtime.ops  # noqa: F401  (fills the registry)
from onnxfit.errors import first_line
from onnxfit.graph.ir import Graph, Node
from onnxfit.graph.limits.declared import LimitExceeded
from onnxfit.graph.onnxruntime import NodeRunner
from onnxfit.graph.stored import is_half
from onnxfit.runtime.fusion import find_fusions
from onnxfit.runtime.fusion.rules import DoesNotFit, FusedGroup
from onnxfit.runtime.registry import Kernel, find
from onnxfit.runtime.values import CPU, Known, Unsupported, Value, to_numpy, untraced, value_of

NodeHook = Callable[[Node, Sequence[Value]], Mapping[str, Value]]  # sees a node's results, and may replace some
_HOST_TYPES = frozenset({Known, type(None)})
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "softmax_precision")
_MAX_CACHED_RESULTS = 2  # for each node. A step sees two shapes where the last of its accumulated batches is short.
_MAX_CACHED_SIZES = 32  # results of a few numbers each, of which padded batches need one for each length
_FEW_NUMBERS = 16


class NodeFailed(Exception):
    """A forward pass failed in `node`. The original exception is chained as the cause."""

    def __init__(self, node: Node, cause: Exception) -> None:
        reason = f"onnxfit does not support {cause}" if isinstance(cause, Unsupported) else first_line(cause)
        super().__init__(f"{node.label}: {reason}")
        self.node = node


@dataclass(frozen=True)
class RunOptions:
    """Where and how a graph is run."""

    device: torch.device = CPU
    widen_halves: bool = False  # compute in single precision where the file says half
    onnxruntime_helps: bool = False  # it runs the nodes that the runtime lacks and that need no gradient
    inference_nodes: frozenset[Node] = frozenset()  # these never run in training mode


@dataclass
class CallFrame:
    """The state of one forward pass. Names are unique in a program, so subgraphs share the frame."""

    values: dict[str, Value]
    training: bool = False
    watch: NodeHook | None = None


class Interpreter:
    """Runs one graph or subgraph, and frees each intermediate value after its last use."""

    def __init__(self, graph: Graph, options: RunOptions) -> None:
        self.graph = graph
        self.used = {*graph.outputs, *(name for node in graph.nodes for name in node.reads)}
        self.calls = [_NodeCall(node, self.used, options) for node in graph.nodes]
        self.fusions: list[FusedGroup] = []
        self.stages: list[Stage] = []
        for call, names in zip(self.calls, self._values_to_release([[node] for node in graph.nodes]), strict=True):
            call.releases = names

    def fuse(self, constants: Collection[str]) -> None:
        """Run each group of nodes that matches a fusion rule as one kernel from now on.

        A pass with a `watch` still runs node by node. `constants` are the stored tensors that never change.
        """
        self.fusions = find_fusions(self.graph, constants)
        calls = {call.node: call for call in self.calls}
        groups = {node: group for group in self.fusions for node in group.nodes}
        last_nodes = [node for node in calls if node not in groups or node is groups[node].nodes[-1]]
        members = [groups[node].nodes if node in groups else [node] for node in last_nodes]
        self.stages = [
            Stage(groups.get(last), [calls[node] for node in nodes], releases)
            for last, nodes, releases in zip(last_nodes, members, self._values_to_release(members), strict=True)
        ]

    def run(self, frame: CallFrame, *inputs: Value) -> list[Value]:
        """Compute the graph's outputs from its inputs. `frame` already holds the weights and constants."""
        values = frame.values
        values.update(zip(self.graph.inputs, inputs, strict=True))
        if self.fusions and not frame.watch:
            for stage in self.stages:
                stage.run(frame)
                for name in stage.releases:
                    values.pop(name, None)
        else:
            for call in self.calls:
                _run_node(call, frame)
                for name in call.releases:
                    values.pop(name, None)
        return [values[name] for name in self.graph.outputs]

    def _values_to_release(self, stages: list[list[Node]]) -> list[list[str]]:
        """List, for each stage, the results that no later stage reads."""
        last_use = {}
        for position, nodes in enumerate(stages):
            for node in nodes:
                for name in (*node.reads, *node.outputs):
                    last_use[name] = position
        releases: list[list[str]] = [[] for _ in stages]
        for name in {name for node in self.graph.nodes for name in node.outputs} - {"", *self.graph.outputs}:
            releases[last_use[name]].append(name)
        return releases


@dataclass
class Stage:
    """One node, or a fused group of them. A group runs at the position of its last node."""

    fused: FusedGroup | None
    calls: list["_NodeCall"]
    releases: list[str]

    @property
    def node(self) -> Node:
        """The last node, whose results are the stage's."""
        return self.calls[-1].node

    @cached_property
    def reads(self) -> list[str]:
        """The values that it takes from outside."""
        made = {name for call in self.calls for name in call.node.outputs}
        return list(dict.fromkeys(name for call in self.calls for name in call.node.reads if name not in made))

    def run(self, frame: CallFrame) -> None:
        """Compute the results, and put them in the frame."""
        if not (self.fused and self._try_fused(self.fused, frame)):
            for call in self.calls:
                _run_node(call, frame)

    def _try_fused(self, fused: FusedGroup, frame: CallFrame) -> bool:
        """Run a group as one kernel. Returns False if its nodes have to run one by one instead."""
        last = self.calls[-1]
        try:
            frame.values[last.node.outputs[0]] = fused.compute(frame.values, last.options.device, frame.training)
        except torch.OutOfMemoryError:
            raise
        except (DoesNotFit, Unsupported, RuntimeError):  # if the model is at fault, its nodes will say which fails
            return False
        return True


def _run_node(call: "_NodeCall", frame: CallFrame) -> None:
    node, values = call.node, frame.values
    try:
        results = call(frame, [values[name] if name else None for name in node.inputs])
    except (NodeFailed, LimitExceeded, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise NodeFailed(node, error) from error
    values.update(zip(node.outputs, results, strict=False))
    if frame.watch:
        values.update(frame.watch(node, results))


class _NodeCall:
    """One node, with the kernel that computes it. A node that has no kernel may fall back to onnxruntime."""

    def __init__(self, node: Node, used: set[str], options: RunOptions) -> None:
        self.node, self.options = node, options
        self.releases: list[str] = []
        self.bodies = {name: Interpreter(graph, options) for name, graph in node.subgraphs.items()}
        # How many outputs the kernel must return: up to the last one that anything reads.
        self.wanted = max((position + 1 for position, name in enumerate(node.outputs) if name in used), default=0)
        self.may_train = node not in options.inference_nodes
        self.cached_results: list[tuple[list[Value], Sequence[Value]]] = []  # inputs and results, the latest first
        self.fallback: NodeRunner | None = None
        self.kernel: Kernel | None = None
        self.unsupported_reason = ""
        self.random = False
        try:
            operator = find(node)
            if operator.source == "onnxfit":
                # Blanking the unread outputs lets an operator skip them, through its `used` keyword.
                node = replace(node, outputs=[name if name in used else "" for name in node.outputs])
            if options.widen_halves:
                node = _with_float32_attributes(node)
            self.kernel = operator.fit(node)
            self.random = operator.random
        except Unsupported as refusal:
            self.unsupported_reason = str(refusal)

    def __call__(self, frame: CallFrame, inputs: list[Value]) -> Sequence[Value]:
        """Compute the node's outputs. If all its inputs are `Known`, it runs on the CPU and its results are cached."""
        if self.random or self.bodies or not _HOST_TYPES.issuperset(map(type, inputs)):
            return self._compute(frame, inputs, self.options.device)
        # Comparing by identity is enough: a constant is one object, and so are equal shapes (see `ops/shapes.py`).
        for earlier, results in self.cached_results:
            if all(map(is_, inputs, earlier)):
                return results
        with untraced():
            computed = self._compute(frame, inputs, CPU)
        results = [Known(result) if isinstance(result, Tensor | list) else result for result in computed]
        is_small = all(map(_has_few_numbers, (*inputs, *results)))
        most = _MAX_CACHED_SIZES if is_small else _MAX_CACHED_RESULTS
        self.cached_results = [(inputs, results), *self.cached_results[: most - 1]]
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
                if not isinstance(results, tuple):
                    results = (results,)
                if len(results) < self.wanted:
                    raise Unsupported(f"the output {self.node.outputs[len(results)]!r}")
                return results
            except Unsupported as refusal:
                self.unsupported_reason = str(refusal)
        return self._run_in_onnxruntime(inputs, device)

    def _run_in_onnxruntime(self, inputs: list[Value], device: torch.device) -> Sequence[Value]:
        if not self.options.onnxruntime_helps or self.bodies:
            raise Unsupported(self.unsupported_reason)
        if any(map(_needs_gradient, inputs)):
            raise Unsupported(f"{self.unsupported_reason}, and a trained weight needs a gradient through it")
        self.fallback = self.fallback or NodeRunner(self.node)
        arrays = self.fallback.run([to_numpy(value) for value in inputs])
        return [self._from_onnxruntime(array, device) for array in arrays]

    def _from_onnxruntime(self, output: Any, device: torch.device) -> Any:
        if isinstance(output, list):
            return [self._from_onnxruntime(element, device) for element in output]
        if not isinstance(output, np.ndarray):
            return output
        if self.options.widen_halves and is_half(output.dtype):
            output = output.astype(np.float32)
        value = value_of(output)
        return value.to(device) if isinstance(value, Tensor) else value


def _has_few_numbers(value: Value) -> bool:
    held = value.value if isinstance(value, Known) else value
    return held is None or (isinstance(held, Tensor) and held.numel() <= _FEW_NUMBERS)


def _needs_gradient(value: Value) -> bool:
    if isinstance(value, list):
        return any(map(_needs_gradient, value))
    return isinstance(value, Tensor) and value.requires_grad


def _with_float32_attributes(node: Node) -> Node:
    """Return the node with single precision in place of half, in the types that it names and the tensors it holds."""
    changes: dict[str, Any] = {}
    for name, value in node.attributes.items():
        if name in _TYPE_ATTRIBUTES and value in (TensorProto.FLOAT16, TensorProto.BFLOAT16):
            changes[name] = TensorProto.FLOAT
        elif isinstance(value, np.ndarray) and is_half(value.dtype):
            changes[name] = value.astype(np.float32)
    return replace(node, attributes=node.attributes | changes) if changes else node
