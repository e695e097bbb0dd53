"""What the rules compute with. Arithmetic on a value writes the instructions for it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Union

import torch

from onnxfit.runtime.tape.builder import Builder, Number, require
from onnxfit.runtime.tape.operands import Operand

Term = Union["Value", Number]


@dataclass(frozen=True, slots=True, eq=False)
class Value:
    """An operand, with the type to compute in. It is converted to that only when it is used.

    A comparison gives 1 or 0 in that type.
    """

    builder: Builder
    operand: Operand
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.operand.shape

    @property
    def ndim(self) -> int:
        return len(self.operand.shape)

    def of(self, operand: Operand) -> "Value":
        """Wrap another operand in the same way."""
        return Value(self.builder, operand, self.dtype)

    def to(self, dtype: torch.dtype) -> "Value":
        return Value(self.builder, self.operand, dtype)

    def apply(self, kernel: str, *terms: Term) -> "Value":
        """Call an elementwise kernel on these terms, in this value's type."""
        return self.of(self.builder.elementwise(kernel, self.dtype, [self._operand_of(term) for term in terms]))

    def __add__(self, other: Term) -> "Value":
        return self.apply("add", self, other)

    def __sub__(self, other: Term) -> "Value":
        return self.apply("subtract", self, other)

    def __rsub__(self, other: Term) -> "Value":
        return self.apply("subtract", other, self)

    def __mul__(self, other: Term) -> "Value":
        if not isinstance(other, Value) and other == 1:  # as most of the operators' optional factors are
            return self
        return self.apply("multiply", self, other)

    def __truediv__(self, other: Term) -> "Value":
        return self.apply("divide", self, other)

    def __rtruediv__(self, other: Term) -> "Value":
        return self.apply("divide", other, self)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Value":
        return self * -1

    def __abs__(self) -> "Value":
        return self.at_least(0 - self)

    def __lt__(self, other: Term) -> "Value":
        return self.apply("less", self, other)

    def __le__(self, other: Term) -> "Value":
        return self.apply("at_most", self, other)

    def __gt__(self, other: Term) -> "Value":
        return self.apply("less", other, self)

    def __ge__(self, other: Term) -> "Value":
        return self.apply("at_most", other, self)

    def equals(self, other: Term) -> "Value":
        return self.apply("equal", self, other)

    def differs(self, other: Term) -> "Value":
        return self.apply("unequal", self, other)

    def at_least(self, other: Term) -> "Value":
        return self.apply("maximum", self, other)

    def at_most(self, other: Term) -> "Value":
        return self.apply("minimum", self, other)

    def choose(self, if_true: Term, if_false: Term) -> "Value":
        """Take this value as a condition."""
        return self.apply("where", self, if_true, if_false)

    def sqrt(self) -> "Value":
        return self.apply("sqrt", self)

    def exp(self) -> "Value":
        return self.apply("exp", self)

    def expm1(self) -> "Value":
        return self.apply("expm1", self)

    def log(self) -> "Value":
        return self.apply("log", self)

    def log1p(self) -> "Value":
        return self.apply("log1p", self)

    def tanh(self) -> "Value":
        return self.apply("tanh", self)

    def erf(self) -> "Value":
        return self.apply("erf", self)

    def sigmoid(self) -> "Value":
        return 1 / (1 + (-self).exp())

    # Reductions keep their axes, with a length of 1. As in torch, no axes mean all.

    def sum(self, axes: Sequence[int] | None = None) -> "Value":
        return self.of(self.builder.reduce("sum", self.dtype, self.operand, self.axes(axes)))

    def largest(self, axes: Sequence[int] | None = None) -> "Value":
        return self.of(self.builder.reduce("largest", self.dtype, self.operand, self.axes(axes)))

    def mean(self, axes: Sequence[int] | None = None) -> "Value":
        return self.sum(axes) / math.prod(self.shape[axis] for axis in self.axes(axes))

    def axes(self, axes: Sequence[int] | None) -> list[int]:
        """Count axes from the front."""
        if not axes or not self.ndim:
            return list(range(self.ndim))
        return [axis % self.ndim for axis in axes]

    def reshaped(self, *shape: int) -> "Value":
        """Add or drop axes of length 1."""
        old = zip(self.shape, self.operand.strides, strict=True)
        strides = (stride for length, stride in old if length != 1)
        return self.of(self.operand.with_axes(shape, [1 if length == 1 else next(strides) for length in shape]))

    def new(self, shape: Sequence[int], content: Term | None = None) -> "Value":
        """Make a contiguous temporary to write into."""
        value = self.of(Operand.temporary(self.dtype, shape))
        if content is not None:
            value.write(content)
        return value

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> "Value":
        return self.of(self.operand.narrow(axis, start, length, step))

    def write(self, content: Term) -> None:
        """Overwrite this value's elements."""
        self.builder.copy(self.operand, self._operand_of(content))

    def _operand_of(self, term: Term) -> Operand:
        if isinstance(term, Value):
            return term.operand
        require(isinstance(term, Number))
        if self.dtype == torch.int64:
            require(-(2**63) <= term < 2**63 and term == int(term))
        return self.builder.number(term, self.dtype)
