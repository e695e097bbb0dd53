"""Reads the columns of `window.order_by` as one number for each row, whose differences are lengths of time."""

import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onnxfit.data import dates
from onnxfit.data.categories import DistinctValues
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.dates.clock import without_clock
from onnxfit.data.dates.days import read_day
from onnxfit.data.lazy import Array, Column
from onnxfit.errors import InvalidSpec

DAY, HOUR = 86_400, 3600
_SECONDS_BY_NAME = {"h|hr|hours?|hour.?of.?day|stunde": HOUR, "min|minutes?": 60, "sec|seconds?": 1}
_LARGEST_PART = 10**9
_YEARS = (1000, 2999)
_CLOCK = ((HOUR, 24), (60, 59), (1, 59))  # for each part, its seconds and its largest number
_UNITS_IN_A_STAMP = (_CLOCK[:1], _CLOCK[:2], _CLOCK)


@dataclass(frozen=True)
class Times:
    """When each row is."""

    values: Array  # float64
    are_dates: bool  # whether they are seconds since 1970, and not numbers in a unit of the table's own


class _Part(NamedTuple):
    """A finer part of a time, such as the month or the hour."""

    values: Array
    seconds: int | None = None  # in one of its units, if that is known


def read_times(table: ColumnDataset, names: list[str], rows: Array) -> Times:
    """Combine these columns, the coarsest first, for these rows. None of the rows may lack a value."""
    first = table.columns[names[0]]
    finer = [_part(name, table.columns[name], rows) for name in names[1:]]
    if first.dtype.kind == "U" or dates.holds_numbered_days(first):
        times = Times(_seconds(names[0], first, rows), are_dates=True)
    else:
        times, finer = _from_numbers(first, rows, finer)
    for part in finer:
        times = Times(times.values + part.values * _unit(part, times), times.are_dates)
    if not np.isfinite(times.values).all():
        raise InvalidSpec(f"The column {names[0]!r} holds a blank or infinite time, which `window` cannot place.")
    return times


def is_time_of_day(name: str, column: Column) -> bool:
    """Whether a column plainly holds hours, minutes or times such as 13:45, which go with a column of dates."""
    if column.dtype.kind == "U":
        cells = list(filter(None, column[:20].tolist()))
        return bool(cells) and all(_clock_seconds(text) is not None for text in cells)
    return _seconds_by_name(name) is not None


def _seconds(name: str, column: Column, rows: Array) -> Array:
    try:
        return dates.seconds(column, rows)
    except dates.NoDates as why:
        if is_time_of_day(name, column):
            return _part(name, column, rows).values
        raise InvalidSpec(
            f"The column {name!r} {why}. `window.order_by` needs numbers, or dates with their year, such as 2026-01-31."
        ) from None


def _from_numbers(column: Column, rows: Array, finer: list[_Part]) -> tuple[Times, list[_Part]]:
    """Read a first column of numbers. A year takes up the parts of a date after it, and the others are returned."""
    values = dates.moments(column, rows).astype(np.float64, copy=False)
    if (seconds := _from_stamps(values)) is not None:
        return Times(seconds, are_dates=True), finer
    if _are_whole_within(values, 190_001, 209_953) and _are_whole_within(values % 100, 1, 53) and np.ptp(values) > 53:
        values, finer = values // 100, [_Part(values % 100), *finer]  # as in 202612, a month or a week
    if not finer or not _are_whole_within(values, *_YEARS):
        return Times(values, are_dates=False), finer

    second = finer[0].values.astype(np.int64)
    if len(finer) > 1 and _are_whole_within(finer[0].values, 1, 12) and _are_whole_within(finer[1].values, 1, 31):
        days, used = _days(values, second, finer[1].values), 2
    elif second.max() in (365, 366):
        days, used = _days(values, np.ones_like(second), second), 1
    elif second.min() >= 1 and second.max() in (52, 53):
        return Times(_weeks(values, second), are_dates=False), finer[1:]
    else:
        return Times(values, are_dates=False), finer
    return Times(days.astype(np.float64) * DAY, are_dates=True), finer[used:]


def _from_stamps(values: Array) -> Array | None:
    """Read numbers such as 2026013113, 202601311345 or 20260131134500 as seconds. None unless all are such times."""
    for units in _UNITS_IN_A_STAMP:
        scale = 100 ** len(units)
        if not _are_whole_within(values, 1900_01_01 * scale, 2100_01_01 * scale):
            continue
        rest, seconds, is_a_time = values.astype(np.int64), np.zeros(len(values)), True
        for unit, limit in reversed(units):
            rest, part = np.divmod(rest, 100)
            seconds += part * unit
            is_a_time &= bool(part.max() <= limit)
        years, months, days = rest // 10_000, rest // 100 % 100, rest % 100
        if is_a_time and _are_whole_within(months, 1, 12) and _are_whole_within(days, 1, 31):
            return np.asarray(_days(years, months, days).astype(np.float64) * DAY + seconds)
    return None


def _days(years: Array, months: Array, days: Array) -> Array:
    first_months = (years.astype(np.int64) - 1970).astype("datetime64[Y]").astype("datetime64[M]")
    return np.asarray(
        (first_months + (months.astype(np.int64) - 1)).astype("datetime64[D]") + (days.astype(np.int64) - 1)
    )


def _weeks(years: Array, weeks: Array) -> Array:
    """Count weeks from the first year's start. A year has 52, unless the table has a 53rd for it."""
    places = (years - years.min()).astype(np.int64)
    lengths = np.full(places.max() + 1, 52.0)
    lengths[places[weeks == 53]] = 53
    return np.asarray((lengths.cumsum() - lengths)[places] + weeks)


def _part(name: str, column: Column, rows: Array) -> _Part:
    """Read a part of a date: numbers as they are, a time of day as seconds, a month or a quarter as its number."""
    if column.dtype.kind != "U":
        numbers = column[rows].astype(np.float64)
        if np.abs(numbers).max() > _LARGEST_PART:
            raise InvalidSpec(f"The column {name!r} holds numbers too large for a part of a time in `window.order_by`.")
        return _Part(numbers, _seconds_by_name(name))
    cells = DistinctValues.of(column)
    numbers = np.array([_number_of_a_part(text) for text in cells.values], np.float64)[cells.codes[rows]]
    if np.isnan(numbers).any():
        cell = cells.values[cells.codes[rows[np.isnan(numbers).argmax()]]]
        raise InvalidSpec(
            f"The column {name!r} holds {cell[:100]!r}. After its first column, `window.order_by` takes numbers, "
            "months, quarters and times of day, such as 13:45."
        )
    return _Part(numbers, 1 if is_time_of_day(name, column) else None)


def _number_of_a_part(text: str) -> float | None:
    if (seconds := _clock_seconds(text)) is not None:
        return seconds
    if day := read_day(f"{text[:100]} 2000"):
        month = next(iter(day.readings.values())).month
        return (month + 2) // 3 if text.strip().lower().startswith("q") else month
    return None


def _clock_seconds(text: str) -> float | None:
    rest, seconds, _ = without_clock(f"2000-01-01 {text[:100].strip()}")
    return seconds if text.strip() and rest.strip() == "2000-01-01" else None


def _unit(part: _Part, coarser: Times) -> float:
    """How long one of a finer column's units is. Unless that is known, its range fills one step of the `coarser`."""
    if coarser.are_dates and part.seconds:
        return part.seconds
    return _least_step(coarser.values) / (np.ptp(part.values) + _least_step(part.values))


def _seconds_by_name(name: str) -> int | None:
    matching = (seconds for words, seconds in _SECONDS_BY_NAME.items() if re.fullmatch(words, name.strip().lower()))
    return next(matching, None)


def _least_step(values: Array) -> float:
    steps = np.diff(np.unique(values))
    return float(steps.min()) if len(steps) else 1.0


def _are_whole_within(values: Array, low: int, high: int) -> bool:
    return bool(low <= values.min() and values.max() <= high and not (values % 1).any())
