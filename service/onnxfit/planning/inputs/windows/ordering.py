"""Settles which columns order a long table and name its series, and explains a table that they do not suit."""

import json
from collections.abc import Iterable

import numpy as np

from onnxfit.data.binding import column_like, columns_of, find_column
from onnxfit.data.categories import DistinctValues
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.dates import date_columns, holds_numbered_days
from onnxfit.data.lazy import missing_rows
from onnxfit.data.windows.runs import RepeatedTime, Runs, cells_of, find_runs
from onnxfit.data.windows.times import is_time_of_day
from onnxfit.errors import InvalidSpec, listed
from onnxfit.planning.inputs.kept import kept_file
from onnxfit.planning.inputs.kinds.base import Preparation
from onnxfit.spec import Columns, Window

_PARTS_OF_A_DATE = (("year", "month", "day"), ("year", "month"), ("year", "quarter"), ("year", "week"))
_COUNTERS = ("time", "timestamp", "time_idx", "t", "ds", "step", "period", "cycle", "day", "year")
_MOST_COLUMNS_TRIED = 30
_ROWS_WORTH_KEEPING = 2**16


def with_ordering(window: Window, table: ColumnDataset, put_aside: Iterable[str] = ()) -> Window:
    """Spell `order_by` and `series` as the table does. Find an open `order_by` in the columns not `put_aside`."""
    order_by = [find_column(table, name, "window.order_by") for name in columns_of(window.order_by)]
    series = [find_column(table, name, "window.series") for name in columns_of(window.series)]
    if both := [name for name in order_by if name in series]:
        raise InvalidSpec(f"The column {listed(both)} is in both `window.order_by` and `window.series`.")
    taken = {*series, *(column_like(table, name) for name in put_aside)}
    others = {name: column for name, column in table.columns.items() if name not in taken}
    order_by = order_by or _time_columns(ColumnDataset(others))
    return window.model_copy(update={"order_by": _one_or_list(order_by), "series": _one_or_list(series)})


def sort_table(window: Window, table: ColumnDataset, job: Preparation) -> tuple[Window, Runs]:
    """Sort a table into runs. If its dates repeat, `order_by` gains the columns that plainly hold the time of day."""
    try:
        return _sorted_with_times_of_day(window, table, job)
    except RepeatedTime as repeated:
        raise _explained(repeated, window, table) from None


def likely_window(table: ColumnDataset) -> Window | None:
    """Guess the `window` of a table that has a column of times, for a message."""
    window = with_ordering(Window(), table)
    if window.order_by is None:
        return None
    try:
        return _sorted_with_times_of_day(window, table)[0]
    except RepeatedTime as repeated:
        return _with_series(window, table, repeated)
    except InvalidSpec:
        return None


def as_a_field(window: Window) -> str:
    """Write a window as it stands in a spec."""
    return f'"window": {json.dumps(window.model_dump(exclude_defaults=True), ensure_ascii=False)}'


def _time_columns(table: ColumnDataset) -> list[str]:
    """The columns that order a table unless the spec names some."""
    flat = {name: column for name, column in table.columns.items() if column.ndim == 1}
    dates = date_columns(table) or [name for name, column in flat.items() if holds_numbered_days(column)]
    if dates:  # of several, the time is the one that changes most, and not the day on which a shop opened
        return [max(dates, key=lambda name: len(np.unique(table.columns[name][:10_000])))]
    for parts in (*_PARTS_OF_A_DATE, *([name] for name in _COUNTERS)):
        found = [name for part in parts if (name := column_like(table, part)) and name in flat]
        if len(found) == len(parts):
            return found
    return []


def _sorted_with_times_of_day(
    window: Window, table: ColumnDataset, job: Preparation | None = None
) -> tuple[Window, Runs]:
    """Sort a table. With a `job`, the order of a long one is kept for its attempts."""
    order_by, series = columns_of(window.order_by), columns_of(window.series)
    try:
        if job is None or table.rows < _ROWS_WORTH_KEEPING:
            return window, _runs(window, table)
        key = ["runs", job.dataset_id, order_by, series, window.max_gap]
        return window, Runs.load(kept_file(key, job.files, job.scratch, lambda path: _runs(window, table).save(path)))
    except RepeatedTime:
        others = {
            name: each for name, each in table.columns.items() if name not in order_by + series and each.ndim == 1
        }
        finer = next((name for name, column in others.items() if is_time_of_day(name, column)), None)
        if finer is None:
            raise
    return _sorted_with_times_of_day(window.model_copy(update={"order_by": [*order_by, finer]}), table, job)


def _runs(window: Window, table: ColumnDataset) -> Runs:
    order_by, series = columns_of(window.order_by), columns_of(window.series)
    unplaced = np.zeros(table.rows, bool)
    for name in (*order_by, *series):
        unplaced |= missing_rows(table.columns[name])
    if unplaced.all():
        raise InvalidSpec(f"Every row lacks a value in {listed([*order_by, *series])}.", "missing_values")
    return find_runs(table, order_by, series, unplaced, window.max_gap)


def _explained(repeated: RepeatedTime, window: Window, table: ColumnDataset) -> InvalidSpec:
    rows, order_by, series = np.array(repeated.rows), columns_of(window.order_by), columns_of(window.series)
    where = f" in the series {cells_of(table, series, rows)[0]!r}" if series else ""
    detail = (
        f"Rows {rows[0] + 1} and {rows[1] + 1} have the same time{where}, {cells_of(table, order_by, rows)[0]!r} in "
        f"{listed(order_by)}. In all, {repeated.count:,} of {table.rows:,} rows repeat another's time."
    )
    advice = "Keep one row for each time, name the series in `window.series`, or add a column to `window.order_by`."
    if better := _with_series(window, table, repeated):
        advice = f"The table seems to hold several series. Give {as_a_field(better)}."
    return InvalidSpec(f"{detail} {advice}", "repeated_time")


def _with_series(window: Window, table: ColumnDataset, repeated: RepeatedTime) -> Window | None:
    """Add the columns to `series` that tell the rows of one time apart, those with the fewest values first."""
    if repeated.count < table.rows / 4:  # a few repeats are faults, and not series
        return None
    in_use = [*columns_of(window.order_by), *columns_of(window.series)]
    others = [name for name, column in table.columns.items() if name not in in_use and column.ndim == 1]
    others = [name for name in others if table.columns[name].dtype.kind in "Uiuf"][:_MOST_COLUMNS_TRIED]
    sizes = {name: len(DistinctValues.of(table.columns[name]).values) for name in others}
    names = sorted((name for name in others if 1 < sizes[name] <= table.rows / 4), key=sizes.__getitem__)
    names.sort(key=lambda name: table.columns[name].dtype.kind != "U")
    for added in (*([name] for name in names[:4]), names[:2]):
        trial = window.model_copy(update={"series": _one_or_list([*columns_of(window.series), *added])})
        try:
            trial, runs = _sorted_with_times_of_day(trial, table)
        except (RepeatedTime, InvalidSpec):
            continue
        if runs.lengths.mean() >= 4:  # a measurement may tell the rows apart too, but makes no runs
            return trial
    return None


def _one_or_list(columns: list[str]) -> Columns | None:
    return columns[0] if len(columns) == 1 else columns or None
