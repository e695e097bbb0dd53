"""Finds patterns in a graph. What the graph alone cannot tell (numbers, shapes, types) is checked in each pass."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from onnxfit.graph.ir import Graph, Node
from onnxfit.runtime.fusion.patterns import Constant, OneOf, Op, Pattern
from onnxfit.runtime.registry import find, is_random
from onnxfit.runtime.values import Known, Unsupported, Value, to_device

Names = dict[Pattern, str]
_COMMUTATIVE = ("Add", "Mul")


class DoesNotFit(Exception):
    """These values are not what the kernel takes, so the group's nodes run one by one."""


def require(condition: object) -> None:
    if not condition:
        raise DoesNotFit


@dataclass(frozen=True)
class Rule:
    name: str
    pattern: Pattern
    compute: Callable[["Found"], Tensor]  # raises `DoesNotFit`


@dataclass(eq=False)
class Fused:
    """A place where a rule's pattern stands. Nothing outside it reads any result but the last."""

    rule: Rule
    nodes: list[Node]  # in the graph's order
    names: Names

    @cached_property
    def _numbers(self) -> list[Constant]:
        return [each for each in self.names if isinstance(each, Constant) and each.number is not None]

    @cached_property
    def _operands(self) -> list[str]:
        return [name for pattern, name in self.names.items() if type(pattern) is Pattern]

    def compute(self, values: Mapping[str, Value], device: torch.device, training: bool) -> Tensor:
        for name in self._operands:
            if type(values[name]) is not Known:
                break
        else:
            raise DoesNotFit  # the result has to stay on the host
        found = Found(self, values, device, training)
        for constant in self._numbers:
            assert constant.number is not None
            require(math.isclose(found.number(constant), constant.number, rel_tol=found.rounding(constant)))
        result = self.rule.compute(found)
        if found.least_rank:
            require(result.ndim >= found.least_rank)
        return result


class Found:
    """What the parts of a pattern stand for, in one pass."""

    __slots__ = ("device", "fused", "least_rank", "names", "training", "values")

    def __init__(self, fused: Fused, values: Mapping[str, Value], device: torch.device, training: bool) -> None:
        self.fused, self.names, self.values, self.device, self.training = fused, fused.names, values, device, training
        self.least_rank = 0  # a constant of one number still adds its axes to a result that has fewer

    def __contains__(self, pattern: Pattern) -> bool:
        return pattern in self.names

    def node(self, op: Op) -> Node:
        return next(node for node in self.fused.nodes if node.outputs[0] == self.names[op])

    def tensor(self, pattern: Pattern) -> Tensor:
        value = self.values[self.names[pattern]]
        if isinstance(value, Tensor):
            return value
        tensor = to_device(value, self.device)
        if not isinstance(tensor, Tensor):
            raise DoesNotFit
        return tensor

    def floats(self, pattern: Pattern) -> Tensor:
        tensor = self.tensor(pattern)
        require(tensor.is_floating_point())
        return tensor

    def number(self, pattern: Pattern) -> float:
        known = self._known(self.names[pattern])
        require(math.prod(known.shape) == 1)
        self.least_rank = max(self.least_rank, known.ndim)
        number = self.python(self.names[pattern])
        while isinstance(number, list):
            (number,) = number
        return float(number)

    def rounding(self, pattern: Pattern) -> float:
        """How far an exporter's constant may be from the number that it stands for."""
        return 2.5e-7 if self._known(self.names[pattern]).dtype != torch.float64 else 1e-15

    def setting(self, op: Op, attribute: str, position: int, default: Any = None) -> Any:
        """What earlier opsets give as an attribute, and later ones as an input."""
        node = self.node(op)
        if len(node.inputs) > position and node.inputs[position]:
            return self.python(node.inputs[position])
        return node.attributes.get(attribute, default)

    def python(self, name: str) -> Any:
        value = self.values[name]
        if not isinstance(value, Known):
            raise DoesNotFit
        return value.python()

    def _known(self, name: str) -> Tensor:
        value = self.values[name]
        if not (isinstance(value, Known) and isinstance(value.value, Tensor)):
            raise DoesNotFit
        return value.value


class Matcher:
    def __init__(self, graph: Graph, constants: Collection[str]) -> None:
        self.graph, self.constants = graph, set(constants)
        self.places = {node: place for place, node in enumerate(graph.nodes)}
        self.readers: dict[str, set[Node]] = defaultdict(set)
        self.free: dict[str, Node] = {}  # the nodes that may yet join a group, by their first result
        for node in graph.nodes:
            for name in node.reads:
                self.readers[name].add(node)
            if self._stays_on_the_host(node):
                self.constants.update(node.outputs)
            elif node.outputs and not node.domain:
                self.free[node.outputs[0]] = node

    def find(self, rules: Sequence[Rule]) -> list[Fused]:
        """Each rule goes from the end of the graph, so that it meets the longest form of a group first."""
        groups = []
        for rule in rules:
            for name in reversed(list(self.free)):
                candidates = (self._group(rule, names) for names in self._matches(rule.pattern, name, {}))
                if group := next(filter(None, candidates), None):
                    groups.append(group)
                    for node in group.nodes:
                        del self.free[node.outputs[0]]
        return groups

    def _stays_on_the_host(self, node: Node) -> bool:
        if node.op_type in ("Shape", "Size"):
            return True
        reads = node.reads[:1] if node.op_type == "CastLike" else node.reads
        return not (is_random(node) or node.subgraphs) and self.constants.issuperset(reads)

    def _matches(self, pattern: Pattern, name: str, names: Names) -> Iterator[Names]:
        if pattern in names:
            if names[pattern] == name:
                yield names
        elif isinstance(pattern, OneOf):
            for choice in pattern.choices:
                for each in self._matches(choice, name, names):
                    yield each | {pattern: name}
        elif isinstance(pattern, Op):
            node, count = self.free.get(name), len(pattern.inputs)
            if node and node.op_type == pattern.op_type and len(node.inputs) >= count:
                inputs, rest = node.inputs[:count], filter(None, node.inputs[count:])
                if self.constants.issuperset(rest):
                    for order in (inputs, inputs[::-1]) if node.op_type in _COMMUTATIVE else (inputs,):
                        yield from self._all_match(pattern.inputs, order, names | {pattern: name})
        elif name and (name in self.constants or not isinstance(pattern, Constant)):
            yield names | {pattern: name}

    def _all_match(self, patterns: Sequence[Pattern], inputs: Sequence[str], names: Names) -> Iterator[Names]:
        if not patterns:
            yield names
            return
        for each in self._matches(patterns[0], inputs[0], names):
            yield from self._all_match(patterns[1:], inputs[1:], each)

    def _group(self, rule: Rule, names: Names) -> Fused | None:
        """None if a value that fusing would skip is needed, or if a node is not the standard's."""
        members = {self.free[name] for pattern, name in names.items() if isinstance(pattern, Op)}
        nodes = sorted(members, key=self.places.__getitem__)
        skipped = {name for node in nodes for name in node.outputs} - {"", nodes[-1].outputs[0]}
        taken = {name for pattern, name in names.items() if not isinstance(pattern, Op | OneOf)}
        needed = not skipped.isdisjoint([*taken, *self.graph.outputs])
        if needed or any(self.readers[name] - members for name in skipped) or not all(map(_is_standard, nodes)):
            return None
        return Fused(rule, nodes, names)


def _is_standard(node: Node) -> bool:
    """Whether the runtime takes it, with all its attributes, and no plugin has changed its meaning."""
    try:
        operator = find(node)
        operator.fit(node)
    except Unsupported:
        return False
    return operator.source != "plugin"
