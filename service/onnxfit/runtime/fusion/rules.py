"""Fusion rules, and the groups of nodes that match them.

What the graph alone cannot tell (numbers, shapes, types) is checked in each pass.
"""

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

MatchedNames = dict[Pattern, str]  # the name of the value that each part of a pattern has matched


class DoesNotFit(Exception):
    """These values are not what the kernel takes, so the group's nodes run one by one."""


def require(condition: object) -> None:
    """Give up fusing for this pass unless the condition holds."""
    if not condition:
        raise DoesNotFit


@dataclass(frozen=True)
class FusionRule:
    """A pattern of nodes, with the function that computes them as one kernel."""

    name: str
    pattern: Pattern
    compute: Callable[["MatchedValues"], Tensor]  # raises `DoesNotFit`


@dataclass(eq=False)
class FusedGroup:
    """A group of nodes that matches a rule's pattern. Nothing outside it reads any result but the last."""

    rule: FusionRule
    nodes: list[Node]  # in the graph's order
    names: MatchedNames

    @cached_property
    def _numbers(self) -> list[ConstantPattern]:
        return [
            pattern for pattern in self.names if isinstance(pattern, ConstantPattern) and pattern.number is not None
        ]

    @cached_property
    def _operands(self) -> list[str]:
        return [name for pattern, name in self.names.items() if type(pattern) is Pattern]

    def compute(self, values: Mapping[str, Value], device: torch.device, training: bool) -> Tensor:
        """Compute the group's last result as one kernel.

        Raises `DoesNotFit` if this pass's values do not allow that.
        """
        match = self.matched(values, device, training)
        result = self.rule.compute(match)
        if match.least_rank:
            require(result.ndim >= match.least_rank)
        return result

    def matched(self, values: Mapping[str, Value], device: torch.device, training: bool) -> "MatchedValues":
        """Give the pattern's parts this pass's values. Raises `DoesNotFit` if a constant is not the number it needs."""
        for name in self._operands:
            if type(values[name]) is not Known:
                break
        else:
            raise DoesNotFit  # all operands are `Known`, so the result has to stay on the host
        match = MatchedValues(self, values, device, training)
        for constant in self._numbers:
            assert constant.number is not None
            require(math.isclose(match.number(constant), constant.number, rel_tol=match.rounding(constant)))
        return match


class MatchedValues:
    """The values that the parts of a matched pattern have in one pass.

    Each accessor raises `DoesNotFit` if the value is not of the kind asked for.
    """

    __slots__ = ("device", "fused", "least_rank", "names", "training", "values")

    def __init__(self, fused: FusedGroup, values: Mapping[str, Value], device: torch.device, training: bool) -> None:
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
        """Read a constant of one element, and note its rank in `least_rank`."""
        known = self._known(self.names[pattern])
        require(math.prod(known.shape) == 1)
        self.least_rank = max(self.least_rank, known.ndim)
        return float(to_number(self.values[self.names[pattern]]))

    def rounding(self, pattern: Pattern) -> float:
        """Return the relative tolerance between an exporter's constant and the number that it stands for."""
        return 2.5e-7 if self._known(self.names[pattern]).dtype != torch.float64 else 1e-15

    def setting(self, op: Op, attribute: str, position: int, default: Any = None) -> Any:
        """Read a setting that earlier opsets give as an attribute, and later ones as the input at `position`."""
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
