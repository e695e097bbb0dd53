"""Finds where an output holds the rows of a batch. A recurrent model may put time, or a direction, before them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from onnxfit.data.lazy import Array
from onnxfit.graph.outputs.readings import RowLayout

_ROUNDING = 1e-2  # of the most that a number changes when the rows change places


class RowPlacement(NamedTuple):
    """Where an output holds the rows of a batch, and how its other axes map to those of one row."""

    layout: RowLayout
    axes: tuple[int | None, ...]  # for each of the output's axes, the one in a row; None for that of the rows

    @classmethod
    def in_front(cls, shape: tuple[int, ...], rows: int) -> "RowPlacement | None":
        """Return the usual placement, with each row's numbers together, or None if the shape does not allow it."""
        if not shape:
            return cls(RowLayout(1, 1, ()), ()) if rows == 1 else None
        if math.prod(shape) == 0 or shape[0] % rows:
            return None
        return cls.along(shape, rows, 0)

    @classmethod
    def along(cls, shape: tuple[int, ...], rows: int, axis: int, interleaved: bool = False) -> "RowPlacement":
        """Return the placement with the rows on this axis.

        It may have been merged with another axis. `interleaved` says that the rows then vary fastest.
        """
        outer = math.prod(shape[:axis])
        rest = shape[axis] // rows
        if rest == 1:
            layout = RowLayout(outer, rows, (*shape[:axis], *shape[axis + 1 :]))
            return cls(layout, (*range(axis), None, *range(axis, len(shape) - 1)))
        if interleaved:
            outer *= rest
        layout = RowLayout(outer, rows, (*shape[:axis], rest, *shape[axis + 1 :]))
        return cls(layout, tuple(range(len(shape))))


def find_rows(groups: Array, rows: int, inputs_have_rows_first: bool) -> RowPlacement | None:
    """Find where an output holds its rows, by its values, since sizes alone can mislead.

    `groups` has the output for some rows, and for the same rows rolled by one place.
    """
    shape = groups.shape[1:]
    usual = RowPlacement.in_front(shape, rows)
    if rows == 1 or not groups.size:
        return usual
    first, rolled = np.nan_to_num(groups.astype(np.float64), posinf=0, neginf=0)
    tolerance = _ROUNDING * np.abs(first - rolled).max() + 1e-6 * np.abs(first).max()
    # An output that is the same for all rows fits every placement, so the likeliest goes first.
    axes = sorted(range(len(shape)), key=lambda axis: (axis == 0) != inputs_have_rows_first)
    for placed in _placements(shape, rows, axes):
        blocks = placed.layout.blocks
        if np.abs(np.roll(first.reshape(blocks), 1, axis=1) - rolled.reshape(blocks)).max() <= tolerance:
            return placed
    return usual if inputs_have_rows_first else None  # such as with random draws


def rows_first(groups: Array, layout: RowLayout | None) -> Array:
    """Rearrange the outputs of several groups so that each row's numbers lie together."""
    if layout is None:
        return groups
    return groups.reshape(-1, *layout.blocks).swapaxes(1, 2).reshape(-1, *layout.row_shape)


def _placements(shape: tuple[int, ...], rows: int, axes: list[int]) -> Iterator[RowPlacement]:
    yield from (RowPlacement.along(shape, rows, axis) for axis in axes if shape[axis] == rows)
    for axis in axes:
        if shape[axis] > rows and not shape[axis] % rows:
            yield RowPlacement.along(shape, rows, axis)
            yield RowPlacement.along(shape, rows, axis, interleaved=True)
