"""Operators that read a tensor's shape, or change it and leave the elements in order."""

import math
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from onnxfit.runtime.ops.common import normalise_axis
from onnxfit.runtime.registry import Ints, Raw, operator
from onnxfit.runtime.values import Known, Value, known


@operator("Identity")
def identity(x: Raw) -> Value:
    return x


@operator("Shape")
def shape_of(x: Raw, *, start: int = 0, end: int | None = None) -> Known:
    return _interned(_dimensions(x)[start:end])


@operator("Size")
def size_of(x: Raw) -> Known:
    return _interned(math.prod(_dimensions(x)))


def _dimensions(x: Raw) -> tuple[int, ...]:
    held: Any = x.value if isinstance(x, Known) else x
    return tuple(map(int, held.shape))


@lru_cache(maxsize=1024)
def _interned(numbers: int | tuple[int, ...]) -> Known:
    """Return one `Known` object for equal shapes, so that the interpreter can reuse its cached arithmetic on them."""
    return known(numbers, torch.int64)


@operator("Reshape", since=5)
def reshape(x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    if not allowzero and 0 in shape:
        shape = [size or x.shape[axis] for axis, size in enumerate(shape)]
    return x.reshape(shape)


@operator("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    if axis != x.dim():
        axis = normalise_axis(axis, x.dim())
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze", since=13)
def squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    if not axes:
        return x.squeeze()
    if any(x.shape[axis] != 1 for axis in axes):  # torch would leave such an axis in place
        raise ValueError(f"cannot squeeze the axes {axes} of a tensor of shape {list(x.shape)}")
    return x.squeeze(tuple({axis % x.dim() for axis in axes}))


@operator("Squeeze")
def squeeze_by_attribute(x: Tensor, *, axes: list[int] | None = None) -> Tensor:
    return squeeze(x, axes)


@operator("Unsqueeze", since=13)
def unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    rank = x.dim() + len(axes)
    for axis in sorted(normalise_axis(axis, rank) for axis in axes):
        x = x.unsqueeze(axis)
    return x


@operator("Unsqueeze")
def unsqueeze_by_attribute(x: Tensor, *, axes: list[int]) -> Tensor:
    return unsqueeze(x, axes)


@operator("Expand", since=8)
def expand(x: Tensor, shape: Ints) -> Tensor:
    """Broadcast `x` and `shape` against each other: a 1 in `shape`, or a missing axis, keeps the input's size."""
    if min(shape, default=0) < 0:
        raise ValueError(f"cannot expand to the shape {shape}")
    rank = max(x.dim(), len(shape))
    present = [1] * (rank - x.dim()) + list(x.shape)
    wanted = [1] * (rank - len(shape)) + shape
    return x.expand([old if new == 1 else new for old, new in zip(present, wanted, strict=True)])
