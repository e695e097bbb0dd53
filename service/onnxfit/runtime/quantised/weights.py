"""Rounds the float copy of a quantised weight, on a grid that widens as the weight outgrows it.

The grid follows from the weight and the file's own grid alone. So a step, a validation and the written file all round
alike, and a checkpoint needs nothing but the float copy.
"""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.graph.quantised.grids import Grid, Quantised, are_powers_of_two
from onnxfit.graph.quantised.tensors import StoredQuantised
from onnxfit.graph.stored import Array, is_float
from onnxfit.runtime.values import from_numpy, to_numpy

SLACK = 0.49  # of a level. So far beyond its outermost level, a weight still rounds to it.
_LEAST_FACTOR = 1e-4  # on the file's scale, for a grid that may shrink
_LEAST_SCALE = 2**-20  # for a block of zeros, which a quantiser may give the scale 0
_NARROW_SIGNED, _NARROW_UNSIGNED = (-64, 64), (0, 127)  # onnxruntime's `reduce_range`, for processors that overflow


@dataclass(frozen=True)
class WeightRounding:
    """The rules by which one weight is rounded."""

    grid: Grid
    lowest: int
    highest: int
    scale_type: torch.dtype  # a scale is rounded to the file's type before it is used
    moves_scale: bool
    moves_zero: bool
    has_whole_zero: bool
    shrinks: bool  # the file has only zeros, whose scale is made up, so it may fall too

    @classmethod
    def of(cls, stored: StoredQuantised) -> Self:
        """Keep to what the file does: its type, any narrower use of it, and its symmetry."""
        levels, _, zero = stored.parts()
        lowest, highest = stored.limits
        used = int(levels.min()), int(levels.max())
        narrow = _NARROW_SIGNED if lowest else _NARROW_UNSIGNED
        if highest - lowest == 255 and _fills(used, narrow) and not are_powers_of_two(stored.scale.values):
            lowest, highest = narrow
        elif stored.is_symmetric and lowest == -128 and used[0] > lowest:  # some kernels take no -128
            lowest += 1
        return cls(
            stored.grid,
            lowest,
            highest,
            from_numpy(stored.scale.values).dtype,
            moves_scale=stored.scale.may_change,
            moves_zero=stored.zero.may_change and not stored.is_symmetric,
            has_whole_zero=not is_float(stored.zero.values.dtype),
            shrinks=used[0] == used[1] and bool((zero == used[0]).all()),
        )

    def rounded(self, weight: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        """Return the weight as the file would hold it. `scale` and `zero` are the uploaded file's."""
        levels, scale, zero = self._parts(weight, scale, zero)
        rounded: Tensor = self.grid.ungrouped(levels.sub_(zero).mul_(scale))
        return rounded

    @torch.no_grad()
    def quantised(self, weight: Array, scale: Array, zero: Array) -> Quantised:
        """Return the parts of what `rounded` gives."""
        levels, *settings = self._parts(*map(from_numpy, (weight, scale, zero)))
        return Quantised(*map(to_numpy, (self.grid.ungrouped(levels), *settings)))

    def _parts(self, weight: Tensor, scale: Tensor, zero: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        weight = self._grouped(weight)
        if self.moves_scale:
            scale, zero = self._fitted(weight, scale, zero)
        levels = weight / torch.where(scale == 0, 1, scale)
        levels = levels.round_().add_(zero) if self.has_whole_zero else levels.add_(zero).round_()
        return levels.clamp_min_(self.lowest).clamp_max_(self.highest), scale, zero

    def _fitted(self, weight: Tensor, scale: Tensor, zero: Tensor) -> tuple[Tensor, Tensor]:
        """Widen the grid wherever the weight would be cut off."""
        axes = self.grid.shared_axes
        ends = (weight.amin(axes, keepdim=True), weight.amax(axes, keepdim=True)) if axes else (weight, weight)
        scale = torch.where(scale == 0, _LEAST_SCALE, scale)
        first, second = (end / scale for end in ends)
        least, most = torch.minimum(first, second), torch.maximum(first, second)  # a scale may be negative
        below, above = self.lowest - zero, self.highest - zero
        if self.moves_zero:
            if self.shrinks:
                least, most = least.clamp_max(0), most.clamp_min(0)
            else:
                least, most = torch.minimum(least + SLACK, below), torch.maximum(most - SLACK, above)
            factor = ((most - least) / (self.highest - self.lowest)).clamp_min(_LEAST_FACTOR)
            zero = self.lowest - least / factor
            if self.has_whole_zero:
                zero = zero.round().clamp(self.lowest, self.highest)
        else:
            # A side with no level but zero cannot be widened.
            down = torch.where(below < 0, least / (below - SLACK), 0)
            up = torch.where(above > 0, most / (above + SLACK), 0)
            factor = torch.maximum(down, up).clamp_min(_LEAST_FACTOR if self.shrinks else 1)
        if not self.has_whole_zero:
            zero = zero.to(self.scale_type).float()
        return (scale * factor).to(self.scale_type).float(), zero

    def _grouped(self, weight: Tensor) -> Tensor:
        grid = self.grid
        if grid.padding:
            later_axes = len(grid.shape) - 1 - grid.axes[0]
            weight = F.pad(weight, [0, 0] * later_axes + [0, grid.padding])
        return weight.reshape(grid.grouped_shape)


def _fills(used: tuple[int, int], limits: tuple[int, int]) -> bool:
    """Whether the lowest and the highest level in use were fitted to these limits, and are not just small."""
    if used[0] < limits[0] or used[1] > limits[1]:
        return False
    return used[1] >= limits[1] - 1 or bool(limits[0] and used[0] <= limits[0] + 1)
