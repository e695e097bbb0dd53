"""Collects a model's quantised tensors and its activations' ranges, each once however many nodes read it."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from onnxfit.graph.ir import Program
from onnxfit.graph.quantised.grids import Grid, Limits, UnknownForm, level_limits
from onnxfit.graph.quantised.quantisers import Quantiser, Setting, Slot, read_setting
from onnxfit.graph.quantised.rounding import Range, real_name
from onnxfit.graph.quantised.tensors import Packing, StoredQuantised
from onnxfit.graph.stored import StoredLiteral, is_float


class Catalogue:
    """The stored tensors of a float form. The methods that take a node's input return the float tensor's name."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.tensors: dict[str, StoredQuantised] = {}  # under passing names
        self.ranges: list[Range] = []
        self._taken = {*program.stored, *program.producers, *program.graph.inputs}
        self._versions: dict[str, list[str]] = {}  # for a tensor of the file, its names in `tensors`
        self._ranges_by_scale: dict[str, list[Range]] = {}

    def unused(self, wanted: str) -> str:
        """Make a name that no other value has."""
        while wanted in self._taken:
            wanted += "'"
        self._taken.add(wanted)
        return wanted

    def plain(
        self, slot: Slot, quantiser: Quantiser, dtype: np.dtype[Any] | None = None, clip: Limits | None = None
    ) -> str:
        """Add a tensor with a level in each element, or one of floats that the graph rounds to `dtype` and clips."""
        name = self._stored_name(slot, "levels")
        source = self.program.stored[name]
        scale = read_setting(self.program, quantiser.scale)
        zero = read_setting(self.program, quantiser.zero, np.zeros((), dtype or source.dtype))
        limits = level_limits(zero.values.dtype if is_float(source.dtype) else source.dtype, clip)
        grid = quantiser.grid(self.program, source.shape)
        if grid.block:  # a longer block means the same, and would be filled up with zeros
            grid = replace(grid, block=min(grid.block, source.shape[grid.axes[0]]))
        return self._keep(StoredQuantised(name, source, grid, limits, scale, zero), slot)

    def packed(self, slot: Slot, quantiser: Quantiser, shape: tuple[int, ...], packing: Packing) -> str:
        """Add the tensor of one of onnxruntime's block operators."""
        name = self._stored_name(slot, "blocks of levels")
        scale = read_setting(self.program, quantiser.scale)
        zero = read_setting(self.program, quantiser.zero, np.array(2 ** (packing.bits - 1), np.uint8))
        grid, limits = quantiser.grid(self.program, shape), (0, 2**packing.bits - 1)
        source = self.program.stored[name]
        count = math.prod(grid.grouped_shape if packing.transposed else shape)
        if source.dtype != np.uint8 or not count or 8 * math.prod(source.shape) != count * packing.bits:
            raise UnknownForm("blocks of levels that do not fit their node's sizes")
        return self._keep(StoredQuantised(name, source, grid, limits, scale, zero, packing), slot)

    def integer_bias(self, slot: Slot, of_input: Quantiser, of_matrix: Quantiser) -> str:
        """Add the bias of an integer operator, if it has one. Its scale is the product of the two others."""
        if not slot.value:
            return ""
        name = self._stored_name(slot, "an integer bias")
        source = self.program.stored[name]
        first, second = (read_setting(self.program, each.scale) for each in (of_input, of_matrix))
        product = first.values.astype(np.float32).reshape(-1) * second.values.astype(np.float32).reshape(-1)
        grid = Grid(source.shape, (len(source.shape) - 1,) if product.size > 1 else ())
        scale, zero = Setting(product, [], [], may_change=True), Setting(np.zeros((), np.int32), [], [], False)
        tensor = StoredQuantised(name, source, grid, level_limits(source.dtype), scale, zero)
        tensor.implied_by = [*first.copies, *second.copies]
        return self._keep(tensor, slot)

    def range(self, quantiser: Quantiser, dtype: np.dtype[Any], clip: Limits | None) -> Range:
        """Return a quantiser's range. Activations share one if they have the same stored scale and zero point."""
        scale = read_setting(self.program, quantiser.scale)
        zero = read_setting(self.program, quantiser.zero, np.zeros((), dtype))
        limits = level_limits(zero.values.dtype, clip)
        key = scale.copies[0] if scale.copies else quantiser.scale.value
        alike = self._ranges_by_scale.setdefault(key, [])
        for earlier in alike:
            if earlier.limits == limits and _absorbs(earlier, scale, zero):
                return earlier
        alike.append(Range((self.unused(f"{key}::scale"), self.unused(f"{key}::zero")), scale, zero, limits, alike))
        self.ranges.append(alike[-1])
        return alike[-1]

    def is_read_by(self, owner: Range | StoredQuantised, quantiser: Quantiser) -> bool:
        """Whether a quantiser has the owner's scale and zero point. If so, its own count as copies from now on."""
        scale = read_setting(self.program, quantiser.scale)
        return _absorbs(owner, scale, read_setting(self.program, quantiser.zero, np.zeros(())))

    def settings_of_ranges(self) -> dict[str, StoredLiteral]:
        """Return each range's scale and zero point, as the float form stores them."""
        stored = {}
        for each in self.ranges:
            for name, setting in zip(each.names, (each.scale, each.zero), strict=True):
                values = setting.values.astype(np.float32)
                stored[name] = StoredLiteral(values.reshape(()) if values.size == 1 else values)
        return stored

    def _stored_name(self, slot: Slot, what: str) -> str:
        name = self.program.origin(slot.value)
        if name not in self.program.stored:
            raise UnknownForm(f"{what} that the graph computes")
        return name

    def _keep(self, tensor: StoredQuantised, slot: Slot) -> str:
        """Store a tensor, unless an earlier node has read the same levels in the same way."""
        versions = self._versions.setdefault(tensor.name, [])
        for name in versions:
            earlier = self.tensors[name]
            if (earlier.grid, earlier.limits) == (tensor.grid, tensor.limits) and _absorbs(
                earlier, tensor.scale, tensor.zero
            ):
                earlier.slots.append(slot)
                earlier.implied_by += tensor.implied_by
                return name
        tensor.slots.append(slot)
        versions.append(self.unused(real_name(tensor.name)))
        self.tensors[versions[-1]] = tensor
        return versions[-1]


def _absorbs(owner: Range | StoredQuantised, scale: Setting, zero: Setting) -> bool:
    """Take these settings for copies of the owner's, if they are equal."""
    if not (owner.scale.equals(scale) and owner.zero.equals(zero)):
        return False
    owner.scale.absorb(scale)
    owner.zero.absorb(zero)
    return True
