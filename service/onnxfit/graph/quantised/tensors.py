"""A file's quantised tensors, which read as floats and are encoded again in the file's own types."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxfit.graph.quantised.grids import Grid, Quantised, UnknownForm
from onnxfit.graph.quantised.quantisers import Setting, Slot
from onnxfit.graph.stored import Array, StoredValue, is_float


@dataclass(frozen=True)
class Packing:
    """How onnxruntime's block operators fill bytes with narrow levels: along each row, the low bits first."""

    bits: int
    transposed: bool  # a row of the file is a column of the tensor

    def unpacked(self, packed: Array, shape: tuple[int, ...]) -> Array:
        shape = shape[::-1] if self.transposed else shape
        rows = packed.reshape(math.prod(shape[:-1]), -1)
        if not is_float(rows.dtype):
            fields = [(rows >> shift) & (2**self.bits - 1) for shift in range(0, 8, self.bits)]
            rows = np.stack(fields, axis=-1).reshape(len(rows), -1)
        values = rows[:, : shape[-1]].reshape(shape)
        return values.T if self.transposed else values

    def packed(self, values: Array, dtype: np.dtype[Any], multiple: int = 1) -> Array:
        """Undo `unpacked`. Rows are filled up with zeros, to whole bytes and to a `multiple` of elements."""
        rows = values.T if self.transposed else values
        if is_float(dtype):
            return rows.astype(dtype)
        in_a_byte = 8 // self.bits
        lacking = -rows.shape[-1] % math.lcm(multiple, in_a_byte)
        rows = np.pad(rows.astype(np.uint8), [(0, 0)] * (rows.ndim - 1) + [(0, lacking)])
        fields = [rows[..., place::in_a_byte] << (place * self.bits) for place in range(in_a_byte)]
        return np.asarray(np.bitwise_or.reduce(fields))


class StoredQuantised(StoredValue):
    """A stored tensor of levels, with its scale and zero point. It reads as the floats that the model computes with.

    The file may also store floats, which a QuantizeLinear node rounds in every run.
    """

    dtype = np.dtype(np.float32)

    def __init__(
        self,
        name: str,
        source: StoredValue,
        grid: Grid,
        limits: tuple[int, int],
        scale: Setting,
        zero: Setting,
        packing: Packing | None = None,
    ) -> None:
        """`source` is the file's tensor `name`. `limits` are the lowest and the highest level."""
        self.name, self.source, self.grid, self.limits = name, source, grid, limits
        self.scale, self.zero, self.packing = scale, zero, packing
        self.shape, self.writable = grid.shape, source.writable
        self.slots: list[Slot] = []  # where nodes take `source`
        self.implied_by: list[str] = []  # if the file has no scale for it: the stored scales whose product that is
        try:
            self.scale_and_zero()
        except ValueError:
            raise UnknownForm("a tensor whose scales do not fit its shape") from None

    @property
    def is_rounded_by_the_graph(self) -> bool:
        return is_float(self.source.dtype)

    @property
    def is_symmetric(self) -> bool:
        """Whether all its zero points lie in the middle of the levels."""
        return bool((self.scale_and_zero()[1] == (sum(self.limits) + 1) // 2).all())

    @property
    def type_name(self) -> str:
        """The type of the numbers in the file."""
        return f"uint{self.packing.bits}" if self.packing else self.source.dtype.name

    def scale_and_zero(self) -> tuple[Array, Array]:
        """Return both in the grid's `scale_shape`."""
        return self._spread(self.scale), self._spread(self.zero)

    def parts(self) -> Quantised:
        scale, zero = self.scale_and_zero()
        levels = self.source.read()
        if self.packing:
            levels = self.packing.unpacked(levels, self.shape)
        elif self.is_rounded_by_the_graph:
            rounded = np.rint(self.grid.grouped(levels.astype(np.float32)) / scale) + zero
            levels = self.grid.ungrouped(np.clip(rounded, *self.limits))
        return Quantised(np.asarray(levels), scale, zero)

    def read(self) -> Array:
        return self.grid.dequantised(self.parts())

    def centred_levels(self) -> Array:
        """Return the levels less their zero points."""
        levels, scale, zero = self.parts()
        return self.grid.dequantised(Quantised(levels, np.ones_like(scale), zero))

    def encoded(self, parts: Quantised) -> dict[str, Array]:
        """Return the file's tensors that hold these parts, by name. Settings that cannot change are left out."""
        levels, scale, zero = self.in_file_types(parts, self.grid)
        tensors = {self.name: levels}
        for setting, values in ((self.scale, scale), (self.zero, zero)):
            if setting.may_change:
                tensors |= dict.fromkeys(setting.copies, values)
        return tensors

    def in_file_types(self, parts: Quantised, grid: Grid) -> Quantised:
        """Convert the parts of a tensor on `grid` to this one's types and order of elements, in any shape."""
        levels, scale, zero = parts
        if self.packing:
            blocks = self._blocks(grid)
            return Quantised(
                self.packing.packed(levels, self.source.dtype, grid.block if self.packing.transposed else 1),
                self.packing.packed(scale.reshape(blocks), self.scale.values.dtype),
                self.packing.packed(zero.reshape(blocks), self.zero.values.dtype),
            )
        if self.is_rounded_by_the_graph:
            levels = grid.dequantised(parts)
        scale, zero = scale.astype(self.scale.values.dtype), zero.astype(self.zero.values.dtype)
        return Quantised(np.asarray(levels, self.source.dtype), scale, zero)

    def _spread(self, setting: Setting) -> Array:
        if self.packing and setting.slots:
            return self.grid.spread(self.packing.unpacked(setting.values, self._blocks(self.grid)))
        return self.grid.spread(setting.values)

    @staticmethod
    def _blocks(grid: Grid) -> tuple[int, ...]:
        """The shape that has an entry for each block."""
        return tuple(size for axis, size in enumerate(grid.scale_shape) if axis not in grid.shared_axes)
