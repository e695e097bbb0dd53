"""Frozen quantised matrices, which stay in their few bits and become floats only for the moment of each use."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from onnxfit.graph.quantised.grids import Grid, Quantised
from onnxfit.graph.quantised.tensors import StoredQuantised
from onnxfit.runtime.kernels.custom_ops import is_exporting
from onnxfit.runtime.values import CPU, Known, from_numpy, is_concrete

FEWEST_NUMBERS = 2**14  # a smaller tensor is simply held as floats
_NIBBLE = 16

# For each dequantised tensor that is in use, what it came from
_origins: "WeakKeyDictionary[torch.UntypedStorage, Compact]" = WeakKeyDictionary()


class Compact(Known):
    """A constant that is dequantised anew whenever an operator asks for it. No result of it is cached."""

    __slots__ = ("_bytes", "_device", "_grid", "_is_paired", "_lowest", "_scale", "_zero")

    def __init__(self, stored: StoredQuantised, device: torch.device) -> None:
        self._python, self._device = None, device
        self._grid, self._lowest = stored.grid, stored.limits[0]
        self._is_paired = stored.limits[1] - self._lowest < _NIBBLE and stored.shape[-1] % 2 == 0
        self._bytes, self._scale, self._zero = self._held(stored.parts())

    @staticmethod
    def suits(stored: StoredQuantised) -> bool:
        lowest, highest = stored.limits
        return highest - lowest < _NIBBLE**2 and len(stored.shape) > 1 and math.prod(stored.shape) >= FEWEST_NUMBERS

    @property
    def value(self) -> Tensor:  # type: ignore[override]
        return self.on(CPU)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._grid.shape

    def load(self, parts: Quantised) -> None:
        """Replace its numbers, in place, so that a compiled step sees them too."""
        for tensor, new in zip((self._bytes, self._scale, self._zero), self._held(parts), strict=True):
            tensor.copy_(new)

    def on(self, device: torch.device) -> Tensor:
        floats = self._dequantised(self._bytes, self._scale, self._zero, self._grid).to(device)
        if is_concrete(floats):
            _origins[floats.untyped_storage()] = self
        return floats

    def rows(self, positions: Tensor) -> Tensor:
        """Dequantise only these rows of a table."""
        grid = self._grid
        if grid.block and grid.axes == (0,):
            return self.on(positions.device)[positions]
        flat = positions.reshape(-1)
        scale, zero = (each[flat] if len(each) > 1 else each for each in (self._scale, self._zero))
        picked = Grid((flat.shape[0], *grid.shape[1:]), grid.axes, grid.block)
        return self._dequantised(self._bytes[flat], scale, zero, picked).reshape(*positions.shape, *grid.shape[1:])

    def _held(self, parts: Quantised) -> list[Tensor]:
        """Count the levels from 0. Narrow ones share a byte with the one that lies half a row further on."""
        levels = (parts.levels.astype(np.int16) - self._lowest) if self._lowest else parts.levels
        levels = np.ascontiguousarray(levels, np.uint8)
        if self._is_paired:
            first, second = np.split(levels, 2, axis=-1)
            levels = first + second * np.uint8(_NIBBLE)
        zero = parts.zero - np.float32(self._lowest)
        return [from_numpy(each).to(self._device) for each in (levels, parts.scale, zero)]

    def _dequantised(self, held: Tensor, scale: Tensor, zero: Tensor, grid: Grid) -> Tensor:
        if self._is_paired:
            # Dividing is twenty times slower, but torch's exporter gets the type of a shift wrong.
            high = (held / _NIBBLE).floor().to(held.dtype) if is_exporting() else held >> 4
            held = torch.cat([held & (_NIBBLE - 1), high], dim=-1)
        if grid.padding:
            filler = list(held.shape)
            filler[grid.axes[0]] = grid.padding
            held = torch.cat([held, held.new_zeros(filler)], dim=grid.axes[0])
        floats: Tensor = grid.ungrouped(held.reshape(grid.grouped_shape).float().sub_(zero).mul_(scale))
        return floats


class _Saved(NamedTuple):
    """Stands for a view of a dequantised tensor, until the backward pass needs it."""

    origin: Compact
    device: torch.device
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


@contextmanager
def saving_only_levels() -> Iterator[None]:
    """Have autograd keep no dequantised tensor for the backward pass, which dequantises each again."""
    with torch.autograd.graph.saved_tensors_hooks(_save, _restore):
        yield


def _save(tensor: Tensor) -> Any:
    if is_concrete(tensor) and (origin := _origins.get(tensor.untyped_storage())):
        return _Saved(origin, tensor.device, tensor.shape, tensor.stride(), int(tensor.storage_offset()))
    return tensor.detach()  # an operator's own result would otherwise hold on to that operator for ever


def _restore(saved: Any) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    restored: Tensor = saved.origin.on(saved.device).as_strided(saved.shape, saved.strides, saved.offset)
    return restored
