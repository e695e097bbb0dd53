"""Columns whose rows are sequences of different lengths, as JSON Lines and Parquet hold them."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from onnxfit.data.columns import ColumnDataset
from onnxfit.data.feeds import RowFeed
from onnxfit.data.lazy import Array, Column, LazyColumn, RowSubset, TextColumn
from onnxfit.data.lists import lists_in
from onnxfit.errors import InvalidSpec

MOST_NUMBERS_IN_A_ROW = 2**27


class PaddedSequences(LazyColumn):
    """Rows of steps, each as long as the longest. A row's last step is repeated, so its padding passes any check."""

    def __init__(self, steps: Array, lengths: Array) -> None:
        """`steps` has those of all rows after each other."""
        self._steps, self.lengths = steps, lengths
        self._starts = lengths.cumsum() - lengths
        self.dtype, self.shape = steps.dtype, (len(lengths), int(lengths.max()), *steps.shape[1:])

    @classmethod
    def of(cls, name: str, column: TextColumn) -> Self:
        """Read a column of lists. Each step is a number, a label, or lists of numbers of one shape."""
        rows: list[Array] = []
        lengths = []
        for row, steps in enumerate(lists_in(name, column)):
            lengths.append(len(steps))
            if not steps:
                continue
            values = _as_array(steps)
            if values is None or (rows and _form(values) != _form(rows[0])):
                raise InvalidSpec(
                    f"Column {name!r}, {column.place(row)}: the steps of a sequence must all be labels, or all be "
                    "numbers of one shape, as in the rows before.",
                    "shape_mismatch",
                )
            if values.size > MOST_NUMBERS_IN_A_ROW:
                detail = f"Column {name!r}, {column.place(row)}: a row may have {MOST_NUMBERS_IN_A_ROW:,} numbers."
                raise InvalidSpec(f"{detail} Cut it into several.", "shape_mismatch")
            rows.append(values)
        if not rows:
            raise InvalidSpec(f"Column {name!r} has only empty lists.", "missing_values")
        return cls(np.concatenate(rows), np.array(lengths))

    def take(self, rows: Array, axis: int = 0) -> Array:
        places = np.minimum(np.arange(self.shape[1]), self.lengths[rows, None] - 1)
        return self._steps[self._starts[rows, None] + places]

    def missing(self) -> Array:
        lacking = self.lengths == 0
        if self.dtype.kind == "f":
            owners = np.repeat(np.arange(len(self)), self.lengths)
            lacking[owners[np.isnan(self._steps).reshape(len(owners), -1).any(axis=1)]] = True
        return np.asarray(lacking)


def lengths_in(column: Column) -> Array | None:
    """Each row's number of steps, if the column holds sequences that are padded."""
    if isinstance(column, RowSubset):
        lengths = lengths_in(column.source)
        return None if lengths is None else lengths[column.rows]
    return column.lengths if isinstance(column, PaddedSequences) else None


@dataclass(frozen=True, eq=False)
class MarkedPaddingFeed:
    """Feeds a target with `mark` in place of its padding, which the losses and the metrics leave out."""

    target: RowFeed
    lengths: Array
    width: int
    mark: float

    @property
    def row_shape(self) -> tuple[int, ...] | None:
        return getattr(self.target, "row_shape", None)

    def take(self, dataset: ColumnDataset, rows: Array) -> Array:
        values = self.target.take(dataset, rows)
        by_step = np.moveaxis(values, 1 + values.shape[1:].index(self.width), 1)
        by_step[np.arange(self.width) >= self.lengths[rows, None]] = self.mark
        return values


def _as_array(steps: list[Any]) -> Array | None:
    """Returns None unless the steps are all text, or all numbers of one shape. A null becomes NaN."""
    if all(isinstance(step, str) for step in steps):
        return np.array(steps)
    try:
        values = np.array(steps)
        if values.dtype.kind == "O":
            values = values.astype(np.float64)
    except (ValueError, TypeError, OverflowError):
        return None
    return values if values.dtype.kind in "biuf" and values.size else None


def _form(values: Array) -> tuple[bool, tuple[int, ...]]:
    return values.dtype.kind == "U", values.shape[1:]
