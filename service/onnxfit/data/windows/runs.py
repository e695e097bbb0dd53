"""Sorts a long table by series and time, and splits it into runs: rows that follow each other with no gap."""

from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from onnxfit.data.categories import text_of
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.lazy import Array, Column, TextColumn
from onnxfit.data.windows.steps import Steps, in_each_zone
from onnxfit.data.windows.times import Times, read_times


class RepeatedTime(ValueError):
    """Two rows of one series have the same time."""

    def __init__(self, rows: list[int], count: int) -> None:
        super().__init__(rows)
        self.rows = rows  # the first such pair
        self.count = count  # of all rows that repeat another's time


@dataclass(frozen=True)
class Runs:
    """A table's rows in order. A *place* is a position in that order, and a run is a range of places."""

    order: Array  # the table's row at each place
    starts: Array  # for each run, its first place
    lengths: Array
    series: Array  # for each run, the number of its series, which never falls
    gaps: Array  # the places after which steps are absent
    are_regular: bool = True  # whether the rows come at even steps

    def save(self, path: Path) -> None:
        with path.open("wb") as file:
            for field in fields(self):
                np.save(file, getattr(self, field.name))

    @classmethod
    def load(cls, path: Path) -> "Runs":
        with path.open("rb") as file:
            order, starts, lengths, series, gaps, are_regular = (np.load(file) for _ in fields(cls))
        return cls(order, starts, lengths, series, gaps, bool(are_regular))


def find_runs(table: ColumnDataset, order_by: list[str], series: list[str], unplaced: Array, most_absent: int) -> Runs:
    """Sort the rows and split them at the gaps. `unplaced` marks those that lack a time or a series.

    Raises `RepeatedTime` unless each series has one row for a time.
    """
    order: Array = np.flatnonzero(~unplaced).astype(np.int32 if table.rows < 2**31 else np.int64)
    numbers = _series_numbers(table, series)[order]
    gaps, are_regular = np.empty(0, np.int64), True
    if order_by:
        order, numbers, steps = _in_order(order, numbers, read_times(table, order_by, order))
        if steps.may_follow_a_local_clock():
            order, numbers, steps = _by_the_best_clock(order, numbers, steps)
        if len(repeats := steps.repeats()):
            raise RepeatedTime(sorted(order[repeats[0] : repeats[0] + 2].tolist()), len(repeats))
        gaps, are_regular = steps.gaps(most_absent), steps.are_regular
    else:
        by_series = np.argsort(numbers, kind="stable")
        order, numbers = order[by_series], numbers[by_series]
    ends = np.union1d(gaps, np.flatnonzero(numbers[1:] != numbers[:-1])) + 1
    starts = np.r_[0, ends]
    return Runs(order, starts, np.diff(starts, append=len(order)), numbers[starts], gaps, are_regular)


def without_rows(runs: Runs, is_left_out: Array) -> Runs:
    """Split the runs at these rows of the table, which are then in none."""
    holes = np.flatnonzero(is_left_out[runs.order])
    starts = np.setdiff1d(np.union1d(runs.starts, holes + 1), np.r_[holes, len(runs.order)])
    ends = np.union1d(runs.starts + runs.lengths, holes)
    lengths = ends[np.searchsorted(ends, starts, "right")] - starts
    series = runs.series[np.searchsorted(runs.starts, starts, "right") - 1]
    return Runs(runs.order, starts, lengths, series, runs.gaps, runs.are_regular)


def cells_of(table: ColumnDataset, names: list[str], rows: Array) -> list[str]:
    """Write each of these rows' cells in these columns as one text, for people to read."""
    columns = [table.as_typed.get(name, table.columns[name])[rows].tolist() for name in names]
    return [" ".join(text_of(cell)[:100] for cell in cells) for cells in zip(*columns, strict=True)]


def _series_numbers(table: ColumnDataset, names: list[str]) -> Array:
    """Number each row's series in the order of their names, so that the order of the rows has no say."""
    numbers = np.zeros(table.rows, np.int32)
    for place, name in enumerate(names):
        ranks = _ranks(table.as_typed.get(name, table.columns[name]))
        numbers = _ranks(numbers * (np.int64(ranks.max()) + 1) + ranks) if place else ranks
    return numbers


def _ranks(column: Column) -> Array:
    """Give each row its value's position among the distinct ones. Arrow finds those in far less memory than NumPy."""
    cells = column.in_arrow() if isinstance(column, TextColumn) else pa.array(column[:].reshape(-1))
    encoded = cells.dictionary_encode()
    values = encoded.dictionary
    if column.dtype.kind == "U":
        values = pc.utf8_trim_whitespace(values)
    return np.asarray(pc.rank(values, tiebreaker="dense").to_numpy().astype(np.int32)[encoded.indices.to_numpy()])


def _in_order(rows: Array, series: Array, times: Times) -> tuple[Array, Array, Steps]:
    """Sort rows by their series and their times. Returns the rows, their series, and the steps between them."""
    values = times.values
    goes_back = values[1:] < values[:-1]
    if goes_back.sum() > len(goes_back) / 2:  # the latest come first, and so do they among rows of one time
        rows, series, values = rows[::-1], series[::-1], values[::-1]
        goes_back = values[1:] < values[:-1]
    if (series[1:] < series[:-1]).any() or (goes_back & (series[1:] == series[:-1])).any():
        order = np.lexsort((values, series))
        rows, series, values = rows[order], series[order], values[order]
    return rows, series, Steps.of(Times(values, times.are_dates), series)


def _by_the_best_clock(rows: Array, series: Array, steps: Steps) -> tuple[Array, Array, Steps]:
    """Read the times as they are, or as a zone's local ones, whichever leaves the fewest repeats and gaps."""

    def faults(steps: Steps) -> tuple[int, int]:
        return len(steps.repeats()), len(steps.gaps())

    best = rows, series, steps
    for times in in_each_zone(steps):
        in_zone = _in_order(rows, series, times)
        if faults(in_zone[2]) < faults(best[2]):
            best = in_zone
    return best
