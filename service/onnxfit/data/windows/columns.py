"""Windows as lazy columns. A batch's values are gathered from the table, so no window is ever stored."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from onnxfit.data.columns import ColumnDataset
from onnxfit.data.feeds import RowFeed
from onnxfit.data.lazy import Array, LazyColumn
from onnxfit.data.windows.runs import Runs


@dataclass(frozen=True)
class Windows:
    """All windows of a table, numbered by series and then by time.

    A window's *origin* is the place of its first target. Its past is the `length` places before that.
    """

    table: ColumnDataset
    runs: Runs
    length: int
    horizon: int
    stride: int

    @cached_property
    def counts(self) -> Array:
        """How many windows each run has."""
        return ((self.runs.lengths - self.length - self.horizon) // self.stride + 1).clip(0)

    @cached_property
    def _firsts(self) -> Array:
        return self.counts.cumsum() - self.counts

    @cached_property
    def series_bounds(self) -> Array:
        """The number of each series' first window, and then that of all windows. A series with none is left out."""
        first_runs = np.unique(self.runs.series, return_index=True)[1]
        return np.unique(np.r_[self._firsts[first_runs], len(self)])

    def __len__(self) -> int:
        return int(self.counts.sum())

    def origins(self, windows: Array) -> Array:
        run = np.searchsorted(self._firsts, windows, "right") - 1
        return np.asarray(self.runs.starts[run] + (windows - self._firsts[run]) * self.stride + self.length)

    def first_of_the_run(self, windows: Array) -> Array:
        """For each of these windows, the earliest that no gap divides it from."""
        return np.asarray(self._firsts[np.searchsorted(self._firsts, windows, "right") - 1])

    def table_rows(self, windows: Array, offsets: Array) -> Array:
        """The table's rows that lie so many steps after each window's origin, as [windows, offsets]."""
        return np.asarray(self.runs.order[self.origins(windows)[:, None] + offsets])


@dataclass(eq=False)
class WindowColumn(LazyColumn):
    """Some steps of some of the table's columns, for each window."""

    windows: Windows
    names: list[str]
    offsets: Array  # of the steps, from the window's origin
    row_shape: tuple[int, ...]
    dtype: np.dtype[Any]
    features_first: bool = False  # whether a row is [features, steps], and not [steps, features]

    def __post_init__(self) -> None:
        self.shape = (len(self.windows), *self.row_shape)
        self.is_checked = self.dtype.kind != "U"  # in the table, where each value is read once

    def take(self, rows: Array, axis: int = 0) -> Array:
        table_rows = self.windows.table_rows(rows, self.offsets)
        parts = [self.windows.table.columns[name].take(table_rows.reshape(-1), axis=0) for name in self.names]
        values = np.stack([part.reshape(table_rows.shape) for part in parts], axis=1 if self.features_first else 2)
        if self.dtype.kind != "U":
            values = values.astype(self.dtype, copy=False)
        return values.reshape(len(rows), *self.row_shape)

    def in_order(self, newest_first: bool, by_column: bool) -> "WindowColumn":
        """The same flat column, with its numbers in this order."""
        offsets = np.sort(self.offsets)
        return replace(self, offsets=offsets[::-1] if newest_first else offsets, features_first=by_column)

    def repeating_the_last_value(self) -> "WindowColumn":
        """The same column, with the last step of the past in the place of each step."""
        return replace(self, offsets=np.full_like(self.offsets, -1))


@dataclass(frozen=True)
class StepByStepFeed:
    """Feeds several targets with those of one step side by side. `source` gives all steps of each target in turn."""

    source: RowFeed
    targets: int
    row_shape: tuple[int, ...] | None

    def take(self, dataset: ColumnDataset, rows: Array) -> Array:
        values = self.source.take(dataset, rows)
        return values.reshape(len(rows), self.targets, -1).swapaxes(1, 2).reshape(values.shape)


def windows_in(dataset: ColumnDataset) -> Windows | None:
    """The windows that are a dataset's rows, or None if it has plain rows."""
    return next((column.windows for column in dataset.columns.values() if isinstance(column, WindowColumn)), None)
