"""A tensor as a tape knows it: a place in a buffer. Views therefore need no instruction."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


@dataclass(eq=False, slots=True)
class Buffer:
    """A block of memory: that of an argument, of a constant, or a temporary one."""

    nbytes: int
    argument: int | None = None  # its position among the function's arguments
    constant: Tensor | None = None

    @property
    def is_temporary(self) -> bool:
        return self.argument is None and self.constant is None


class Operand(NamedTuple):
    """Some elements of a buffer. The offset and the strides count elements, as torch's do."""

    buffer: Buffer
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def temporary(cls, dtype: torch.dtype, shape: Sequence[int], order: Sequence[int] | None = None) -> "Operand":
        """Make a new buffer, whose axes lie in memory in this order."""
        strides, stride = [0] * len(shape), 1
        for axis in reversed(order or range(len(shape))):
            strides[axis] = stride
            stride *= shape[axis]
        return cls(Buffer(stride * dtype.itemsize), dtype, tuple(shape), tuple(strides))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def order(self) -> list[int]:
        """The axes, from the outermost in memory to the innermost."""
        return sorted(range(len(self.shape)), key=self.strides.__getitem__, reverse=True)

    @property
    def is_scalar(self) -> bool:
        """Whether all its elements are one and the same."""
        return all(length == 1 or not stride for length, stride in zip(self.shape, self.strides, strict=True))

    @property
    def is_whole_buffer(self) -> bool:
        return self.size * self.dtype.itemsize == self.buffer.nbytes and self.is_contiguous(self.order)

    def is_contiguous(self, order: Sequence[int] | None = None) -> bool:
        """Whether its elements follow each other in memory, when the axes are taken in this order."""
        expected = 1
        for axis in reversed(order or range(len(self.shape))):
            if self.shape[axis] > 1 and self.strides[axis] != expected:
                return False
            expected *= self.shape[axis]
        return True

    def runs(self, order: Sequence[int]) -> list[tuple[int, int]]:
        """The lengths and strides of as few axes as visit the elements in this order, from the innermost."""
        runs: list[tuple[int, int]] = []
        for axis in reversed(order):
            length, stride = self.shape[axis], self.strides[axis]
            if runs and stride == runs[-1][0] * runs[-1][1]:
                runs[-1] = (runs[-1][0] * length, runs[-1][1])
            elif length > 1:
                runs.append((length, stride))
        return runs or [(1, 1)]

    def with_axes(self, shape: Sequence[int], strides: Sequence[int], skipped: int = 0) -> "Operand":
        """Another view of the buffer, which starts `skipped` elements later."""
        return Operand(self.buffer, self.dtype, tuple(shape), tuple(strides), self.offset + skipped)

    def broadcast(self, shape: tuple[int, ...]) -> "Operand":
        """Repeat it to this shape, as torch's broadcasting does."""
        if shape == self.shape:
            return self
        strides = [0] * len(shape)
        for axis in range(-min(len(shape), len(self.shape)), 0):
            if self.shape[axis] > 1:
                strides[axis] = self.strides[axis]
        return self.with_axes(shape, strides)

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> "Operand":
        """Take `length` elements along an axis."""
        shape, strides = list(self.shape), list(self.strides)
        shape[axis] = length
        strides[axis] *= step
        return self.with_axes(shape, strides, start * self.strides[axis])


def replacing(kind: type, function: Callable[[Any], Any], arguments: Any) -> Any:
    """Apply `function` to each value of this kind among an operator's arguments or results."""
    if isinstance(arguments, kind):
        return function(arguments)
    if isinstance(arguments, dict):
        return {name: replacing(kind, function, each) for name, each in arguments.items()}
    if type(arguments) in (list, tuple):
        return type(arguments)([replacing(kind, function, each) for each in arguments])
    return arguments


def all_of(kind: type, arguments: Any) -> list[Any]:
    """List the values of this kind among an operator's arguments or results."""
    found: list[Any] = []
    replacing(kind, found.append, arguments)
    return found
