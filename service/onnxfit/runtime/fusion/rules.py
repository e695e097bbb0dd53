"""A pattern with its kernel. What the graph alone cannot tell (numbers, shapes, types) is checked in each pass."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from onnxfit.graph.ir import Node
from onnxfit.runtime.fusion.patterns import ConstantPattern, Op, Pattern
from onnxfit.runtime.values import Known, Value, to_device, to_number

Names = dict[Pattern, str]


class DoesNotFit(Exception):
    """These values are not what the kernel takes, so the group's nodes run one by one."""


def require(condition: object) -> None:
    if not condition:
        raise DoesNotFit


@dataclass(frozen=True)
class FusionRule:
    name: str
    pattern: Pattern
    compute: Callable[["Found"], Tensor]  # raises `DoesNotFit`


@dataclass(eq=False)
class Fused:
    """A place where a rule's pattern stands. Nothing outside it reads any result but the last."""

    rule: FusionRule
    nodes: list[Node]  # in the graph's order
    names: Names

    @cached_property
    def _numbers(self) -> list[ConstantPattern]:
        return [each for each in self.names if isinstance(each, ConstantPattern) and each.number is not None]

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
        return float(to_number(self.values[self.names[pattern]]))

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
