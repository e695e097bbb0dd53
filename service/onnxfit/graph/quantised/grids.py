"""The evenly spaced numbers that a quantised tensor can hold: `(level - zero) * scale`, for each integer level."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from onnx import helper

from onnxfit.graph.stored import Array, bits_of

Limits = tuple[int, int]  # the lowest and the highest level


class UnknownForm(Exception):
    """A node is quantised in a way that has no float form. The text completes "onnxfit cannot train ..."."""


class Quantised(NamedTuple):
    """A tensor in its three parts. `scale` and `zero` are float32, in the `scale_shape` of its grid."""

    levels: Array
    scale: Array
    zero: Array


@dataclass(frozen=True)
class Grid:
    """Which elements of a tensor share a scale and a zero point.

    With no `axes` they all do. Otherwise each slice along these axes has its own, or with a `block`, each run of so
    many elements along the one axis.
    """

    shape: tuple[int, ...]
    axes: tuple[int, ...] = ()
    block: int = 0

    @property
    def grouped_shape(self) -> tuple[int, ...]:
        """The shape that scales broadcast against. A blocked axis is padded and split in two."""
        if not self.block:
            return self.shape
        (axis,) = self.axes
        return (*self.shape[:axis], math.ceil(self.shape[axis] / self.block), self.block, *self.shape[axis + 1 :])

    @property
    def shared_axes(self) -> tuple[int, ...]:
        """The axes of `grouped_shape` along which a scale stays the same."""
        if self.block:
            return (self.axes[0] + 1,)
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.axes)

    @property
    def scale_shape(self) -> tuple[int, ...]:
        return tuple(1 if axis in self.shared_axes else size for axis, size in enumerate(self.grouped_shape))

    @property
    def padding(self) -> int:
        """How many elements the last block lacks."""
        return -self.shape[self.axes[0]] % self.block if self.block else 0

    def grouped(self, values: Array) -> Array:
        if self.padding:
            values = np.pad(values, [(0, self.padding * (axis in self.axes)) for axis in range(values.ndim)])
        return values.reshape(self.grouped_shape)

    def ungrouped(self, values: Any) -> Any:
        """Undo `grouped`, on an array or a tensor."""
        padded = [size + self.padding * (axis in self.axes) for axis, size in enumerate(self.shape)]
        if not self.padding:
            return values.reshape(padded)
        return values.reshape(padded)[tuple(map(slice, self.shape))]

    def spread(self, setting: Array) -> Array:
        """Give a file's scales or zero points the `scale_shape`. One number stands for all."""
        if setting.size == 1:
            return np.full(self.scale_shape, setting.reshape(()), np.float32)
        return setting.astype(np.float32).reshape(self.scale_shape)

    def dequantised(self, parts: Quantised) -> Array:
        values = self.grouped(parts.levels).astype(np.float32)
        values -= parts.zero
        values *= parts.scale
        return np.asarray(self.ungrouped(values))


def level_limits(dtype: np.dtype[Any], clip: Limits | None = None) -> Limits:
    """Return the limits of an integer type, within those of any Clip that follows."""
    if not dtype.name.startswith(("int", "uint")):
        raise UnknownForm(f"tensors that are quantised to {dtype.name}, and not to integers")
    count = 2 ** bits_of(helper.np_dtype_to_tensor_dtype(dtype))
    lowest, highest = (0, count - 1) if dtype.name.startswith("u") else (-count // 2, count // 2 - 1)
    if clip:
        lowest, highest = max(lowest, clip[0]), min(highest, clip[1])
    if lowest >= highest:
        raise UnknownForm("values that are clipped to a single level")
    return lowest, highest


def are_powers_of_two(scale: Array) -> bool:
    """Whether these scales are shifts, as some accelerators require."""
    return bool((np.frexp(np.abs(scale.astype(np.float32)))[0] == 0.5).all())
