"""Reads a column's dates together, since only the others can tell whether 03/02/2026 is in March or in February.

Libraries that parse any date decide that for each cell by itself, and fill in what it lacks from today's date.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from onnxfit.data.dates.clock import without_clock
from onnxfit.data.dates.days import DMY, MDY, NAMED_DAY, NAMED_MONTH, NO_YEAR, ORDERS, YMD, Day, read_day
from onnxfit.data.lazy import Array

_LONGEST = 100  # in characters
_DAY_SECONDS = 86_400
_EPOCH = date(1970, 1, 1).toordinal()
_FAR_CLOSER = 10  # how much closer together an unusual order must bring the dates, to be taken

Readings = dict[str, Array]  # by order, each row's day as an ordinal, or NaN where that order does not fit


class NoDates(ValueError):
    """A column cannot be put in order of time.

    The message goes on from the column's name. `are_dates` is true if each cell is a date, but the cells do not agree.
    """

    def __init__(self, why: str, are_dates: bool = False) -> None:
        super().__init__(why)
        self.are_dates = are_dates


@dataclass(frozen=True)
class DateGuess:
    """An ambiguous cell, and the date that it was taken for. Another reading would put the rows in another order."""

    cell: str
    taken: date


@dataclass(frozen=True)
class Timeline:
    """A column of dates, as seconds since 1970."""

    seconds: Array  # for each row; an empty cell comes before all others
    guess: DateGuess | None = None
    is_certain: bool = True  # whether there was only one way to read each cell


def read_timeline(cells: pa.Array, files: Array | None = None, order: str | None = None) -> Timeline:
    """Read a column of text as dates, or raise `NoDates`.

    `files` numbers each row's file. `order` is that of day, month and year, if it is known.
    """
    cells = pc.utf8_trim_whitespace(cells)
    rows = np.flatnonzero(pc.not_equal(cells, "").to_numpy(zero_copy_only=False))
    if not len(rows):
        raise NoDates("is empty")
    filled = cells.take(rows)
    seconds = np.full(len(cells), -np.inf)
    if (plain := iso_seconds(filled)) is not None:
        seconds[rows] = plain
        return Timeline(seconds)

    days, day_of_row, clocks = _parts(filled)
    readings = {each: _ordinals(days, each)[day_of_row] for each in ORDERS}
    form_of_day = np.array([day.form for day in days])
    forms = {form: np.flatnonzero((form_of_day == form)[day_of_row]) for form in set(form_of_day.tolist()) - {""}}
    chosen = np.fmax.reduce(list(readings.values()))  # right for the rows that have one reading
    rival = chosen.copy()
    if files is not None:
        files = files[rows]
    for group, best, second in _choices(filled, readings, forms, files, order):
        chosen[group], rival[group] = readings[best][group], readings[second][group]
    seconds[rows] = (chosen - _EPOCH) * _DAY_SECONDS + clocks

    differing = np.flatnonzero(chosen != rival)
    if not len(differing):
        return Timeline(seconds)
    if np.array_equal(_ranks(seconds[rows]), _ranks(rival * _DAY_SECONDS + clocks)):
        return Timeline(seconds, is_certain=False)
    row = int(differing[0])
    return Timeline(seconds, DateGuess(filled[row].as_py(), date.fromordinal(int(chosen[row]))), is_certain=False)


def iso_seconds(cells: pa.Array) -> Array | None:
    """The fast path, for dates in ISO 8601. Returns None for any others."""
    for kind in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
        with suppress(pa.ArrowInvalid):
            cells[:1].cast(kind)  # a cast that fails is slow
            return cells.cast(kind).cast(pa.int64()).to_numpy() / 1e6
    return None


def _parts(cells: pa.Array) -> tuple[list[Day], Array, Array]:
    """Parse the cells into the distinct days, each row's index among them, and its time of day in seconds."""
    encoded = cells.dictionary_encode()
    days: list[Day] = []
    positions: dict[str, int] = {}
    cell_by_zone: dict[str, str] = {}
    day_of_cell, clocks = [], []
    for cell in encoded.dictionary.to_pylist():
        if len(cell) > _LONGEST:
            raise NoDates(f"holds {cell[:_LONGEST]!r}")
        text, seconds, zone = without_clock(cell)
        if text not in positions:
            if not (day := read_day(text)):
                raise NoDates(f"holds {cell!r}")
            positions[text] = len(days)
            days.append(day)
        cell_by_zone.setdefault(zone, cell)
        day_of_cell.append(positions[text])
        clocks.append(seconds)
    if all(day.may_be_a_version for day in days) and not any(clocks):
        raise NoDates(f"holds {cells[0].as_py()!r}, which may as well be a version")
    if len(cell_by_zone) > 1:  # one zone for all rows leaves their order as it is, whatever its offset
        zone = max(cell_by_zone)
        why = f"holds {cell_by_zone[zone]!r} among other time zones, and the offset of {zone} is not known"
        raise NoDates(why, are_dates=True)
    cell_of_row = encoded.indices.to_numpy()
    return days, np.array(day_of_cell)[cell_of_row], np.array(clocks)[cell_of_row]


def _ordinals(days: list[Day], order: str) -> Array:
    return np.array([day.readings[order].toordinal() if order in day.readings else np.nan for day in days])


def _choices(
    cells: pa.Array, readings: Readings, forms: dict[str, Array], files: Array | None, given: str | None
) -> Iterator[tuple[Array, str, str]]:
    """Choose the order of day, month and year for the rows of each form in each file.

    Yields the rows, the order to take, and another that is possible too, or else the same one again.
    """
    for form, rows in sorted(forms.items()):
        shared = _fitting(readings, rows)
        usual = min(shared, key=lambda order: _unlikeliness(readings[order][rows], order, form), default=None)
        is_proven = len(set(shared) - {YMD}) == 1 and usual != YMD
        groups = [rows]
        if files is not None:
            groups = [rows[files[rows] == file] for file in np.unique(files[rows])]
        for group in groups:
            fitting = _fitting(readings, group)
            if given in fitting:
                yield group, given, given
                continue
            if not fitting or (given and form not in (NAMED_DAY, NAMED_MONTH)):
                raise _misfit(cells, readings, group, given)
            best = min(fitting, key=lambda order: _unlikeliness(readings[order][group], order, form))
            if usual and np.ptp(readings[usual][group]) <= _FAR_CLOSER * np.ptp(readings[best][group]):
                best = usual
            rivals = [order for order in fitting if order not in (best, YMD)]
            if not rivals or (is_proven and best == usual):
                yield group, best, best
            else:
                yield group, best, rivals[0]


def _fitting(readings: Readings, rows: Array) -> list[str]:
    """The orders that give a valid date for all these rows."""
    return [order for order, days in readings.items() if not np.isnan(days[rows]).any()]


def _unlikeliness(days: Array, order: str, form: str) -> tuple[bool, bool, bool, float]:
    """A sort key for orders. The likeliest has the rows sorted, or else has their days closest together."""
    is_unheard_of = order == NO_YEAR or (order == MDY and form == ".")
    steps = np.diff(days)
    is_sorted = (steps >= 0).all() or (steps <= 0).all()
    return (
        is_unheard_of,
        not is_sorted,
        _are_all_in_january(days),
        (np.ptp(days) + 1) * (_FAR_CLOSER if order == YMD else 1),
    )


def _are_all_in_january(days: Array) -> bool:
    """Whether the days are in the Januaries of several years, as the firsts of months are if they are read wrongly."""
    months = (days - _EPOCH).astype("datetime64[D]").astype("datetime64[M]").astype(np.int64)
    return bool(np.ptp(months) > 0 and not (months % 12).any())


def _misfit(cells: pa.Array, readings: Readings, rows: Array, given: str | None) -> NoDates:
    """The error for rows that no single order fits, or that the `given` order does not."""

    def first_against(order: str) -> str:
        return cells[int(rows[np.isnan(readings[order][rows]).argmax()])].as_py()

    if given:
        return NoDates(f"holds {first_against(given)!r}, which does not fit date_order={given}", are_dates=True)
    why = f"holds both {first_against(MDY)!r} and {first_against(DMY)!r}, whose parts are in different orders"
    return NoDates(why, are_dates=True)


def _ranks(values: Array) -> Array:
    return np.unique(values, return_inverse=True)[1]
