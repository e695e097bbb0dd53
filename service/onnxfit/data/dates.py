"""Finds the columns of text that hold dates, and puts their rows in order of time."""

import re
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from onnxfit.data.columns import Dataset
from onnxfit.data.lazy import Array, Column

_ROWS_TRIED = 50
_ISO = re.compile(r"\d{4}-\d\d(-\d\d([T ].*)?)?")
# A year of two digits needs more than points around it, or a version such as 1.2.10 would pass.
_HAS_A_YEAR = re.compile(r"\d{4}|\d\d?/\d\d?/\d\d\b|\d\d\.\d\d\.\d\d\b|\d\d?-[A-Za-z]{3}-\d\d\b")
_DAYS = [
    *(f"{day}{mark}{year}" for mark in "/.-" for day in (f"%m{mark}%d", f"%d{mark}%m") for year in ("%y", "%Y")),
    *("%Y/%m/%d", "%Y.%m.%d", "%d-%b-%y", "%d-%b-%Y", "%d %b %Y", "%b %d, %Y", "%b %d %Y", "%b %Y", "%m/%Y"),
]
_FORMATS = [day + time for day in _DAYS for time in ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")]


def date_columns(dataset: Dataset) -> list[str]:
    """The columns whose first cells are all dates."""
    return [name for name, column in dataset.columns.items() if _holds_dates(column)]


def moments(texts: Array) -> Array | None:
    """Each date as seconds, or None unless all are dates of one form. An empty cell comes before all others."""
    distinct, places = np.unique(texts.reshape(-1), return_inverse=True)
    filled = distinct != ""
    seconds = np.full(len(distinct), -np.inf)
    readings = []
    for reading in _readings(distinct[filled].tolist()):
        seconds[filled] = reading
        readings.append(seconds[places])
    # Where no day passes 12, day and month could be either way round. The right way has the dates closer together.
    return min(readings, key=lambda each: np.ptp(each[np.isfinite(each)]), default=None)


def _holds_dates(column: Column) -> bool:
    return column.dtype.kind == "U" and column.size == len(column) and moments(column[:_ROWS_TRIED]) is not None


def _readings(texts: list[str]) -> list[Array]:
    """The seconds under each format that fits all of the texts."""
    if not texts or not all(map(_HAS_A_YEAR.search, texts)):
        return []
    if all(map(_ISO.fullmatch, texts)):
        try:
            return [np.array([_iso_seconds(text) for text in texts])]
        except ValueError:
            return []
    cells = pa.array(texts)
    likely = [form for form in _FORMATS if not pc.strptime(cells[:1], form, "s", error_is_null=True).null_count]
    parsed = [pc.strptime(cells, form, "s", error_is_null=True) for form in likely]
    return [each.cast(pa.int64()).to_numpy() for each in parsed if not each.null_count]


def _iso_seconds(text: str) -> float:
    moment = datetime.fromisoformat(f"{text}-01" if len(text) == len("2026-01") else text)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
