"""Finds the columns that hold dates, and puts their rows in order of time. docs/tables.md lists the spellings."""

from contextlib import suppress

import numpy as np
import pyarrow as pa

from onnxfit.data.columns import ColumnDataset
from onnxfit.data.dates import long_columns
from onnxfit.data.dates.timeline import NoDates, Timeline, read_timeline
from onnxfit.data.lazy import Array, Column, RowSubset, TextColumn
from onnxfit.schemas.descriptions import Notice

__all__ = ["NoDates", "date_columns", "date_notices", "holds_numbered_days", "moments", "seconds"]

_ROWS_TRIED = 50
_ROWS_SAMPLED = 2000
_YEARS = (1900, 2099)  # of a date that is written as one number


def date_columns(dataset: ColumnDataset) -> list[str]:
    """The columns of text whose first cells are all dates."""
    return [name for name, column in dataset.columns.items() if column.dtype.kind == "U" and _starts_with_dates(column)]


def holds_numbered_days(column: Column) -> bool:
    """Whether the first cells are all days that were read as numbers, such as 20260131."""
    if column.dtype.kind not in "iuf":
        return False
    return bool((column[:_ROWS_TRIED].astype(np.float64) > 1e6).all()) and _starts_with_dates(column)


def moments(column: Column, rows: Array | None = None) -> Array:
    """Return numbers that sort these rows by time. Raises `NoDates` for text that is not dates.

    The column must have one value in each row.
    """
    if rows is None:
        rows = np.arange(len(column))
    if column.dtype.kind == "U":
        return seconds(column, rows)
    values = column[rows].reshape(-1)
    if _ends_with_a_year(values):
        with suppress(NoDates):
            return _timeline(column, rows).seconds
    return values


def seconds(column: Column, rows: Array) -> Array:
    """Read these rows' dates as seconds since 1970. Raises `NoDates` if they are none."""
    if isinstance(column, RowSubset):
        return seconds(column.source, column.rows[rows])
    if len(rows) <= long_columns.BLOCK_ROWS:
        return _timeline(column, rows).seconds
    if isinstance(column, TextColumn):
        return long_columns.seconds_in_blocks(column, rows)
    _, firsts, inverse = np.unique(column[rows], return_index=True, return_inverse=True)
    in_order = np.sort(firsts)
    return _timeline(column, rows[in_order]).seconds[np.searchsorted(in_order, firsts)][inverse.reshape(-1)]


def date_notices(dataset: ColumnDataset) -> list[Notice]:
    """A warning for each column whose order in time rests on a guess."""
    notices = []
    for name, column in dataset.columns.items():
        may_be_dates = column.dtype.kind == "U" or (column.ndim == 1 and _ends_with_a_year(column[:_ROWS_TRIED]))
        if not may_be_dates or not _starts_with_dates(column):
            continue
        with suppress(NoDates):  # `order_by` names the cell, if it comes to that
            # A sample mostly settles the order, which spares a long table the reading of every cell.
            if _timeline(column, _sample(column)).is_certain:
                continue
            if guess := _timeline(column, np.arange(len(column))).guess:
                detail = (
                    f"The dates in column {name!r} can be read in more than one way. {guess.cell!r} was taken for "
                    f"{guess.taken.day} {guess.taken:%B %Y}. If that is wrong, write them as 2026-01-31, or set the "
                    "upload option date_order to dmy, mdy or ymd."
                )
                notices.append(Notice(code="date_order_assumed", detail=detail))
    return notices


def _starts_with_dates(column: Column) -> bool:
    if column.size != len(column):
        return False
    try:
        _timeline(column, np.arange(min(_ROWS_TRIED, len(column))))
    except NoDates as refusal:
        return refusal.are_dates
    return True


def _sample(column: Column) -> Array:
    """Rows from all over the column, and from each of its files."""
    starts = column.file_starts if isinstance(column, TextColumn) else [0]
    return np.union1d(np.linspace(0, len(column) - 1, _ROWS_SAMPLED).astype(np.int64), starts)


def _timeline(column: Column, rows: Array) -> Timeline:
    if isinstance(column, RowSubset):
        return _timeline(column.source, column.rows[rows])
    if isinstance(column, TextColumn):
        files = np.searchsorted(column.file_starts, rows, "right")
        return read_timeline(column.in_arrow().take(rows), files, column.facts.get("date_order"))
    values = column[rows].reshape(-1)
    cells = values.tolist()
    if values.dtype.kind != "U":
        cells = [_as_written(number) for number in cells]
    return read_timeline(pa.array([cell.encode(errors="replace") for cell in cells], pa.string()))


def _ends_with_a_year(values: Array) -> bool:
    """Whether these may be dates such as 31012026 or 12.2025, whose size as numbers is not their order."""
    if values.dtype.kind not in "iuf":
        return False
    numbers = values.astype(np.float64)
    if not ((numbers >= 1) & (numbers < 1e8)).all():
        return False
    digits = numbers
    if not (numbers > 1e6).all():  # as in 12.2025, where the decimals are the year
        digits = (numbers * 1e4).round(6)
    years = digits % 1e4
    return bool(((years >= _YEARS[0]) & (years <= _YEARS[1]) & (years % 1 == 0)).all())


def _as_written(number: float) -> str:
    """Write a number as the date that it was read from, with the zeros that it lost."""
    return f"{number:.4f}" if number % 1 else f"{number:08.0f}"
