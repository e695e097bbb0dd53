"""Curves as a table: a row for each step that has a point, and a column for each curve."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from onnxfit.drawing.text import printable
from onnxfit.store.curves import Points

_ROWS_AT_ONCE = 2000
# Spreadsheets split at commas or at semicolons, by locale, and heed quotes only at the start of what they take for a
# cell. So a formula could begin after either.
_FORMULA_START = re.compile(r'(?:^|[,;])[ "]*(?=[=+\-@])')


class Row(NamedTuple):
    epoch: int
    step: int
    values: dict[str, float]  # of the curves that have a point here


def rows_of(curves: dict[str, Points]) -> Iterator[list[Row]]:
    """In step order, some at a time, since a job may have millions."""
    left = dict(curves)
    while left := {name: points for name, points in left.items() if len(points)}:
        last_step = min(points["step"][:_ROWS_AT_ONCE][-1] for points in left.values())
        rows: dict[int, Row] = {}
        for name, points in left.items():
            count = np.searchsorted(points["step"][:_ROWS_AT_ONCE], last_step, side="right")
            for epoch, step, value in points[:count].tolist():
                rows.setdefault(step, Row(epoch, step, {})).values[name] = value
            left[name] = points[count:]
        yield [rows[step] for step in sorted(rows)]


def curves_csv(curves: dict[str, Points]) -> Iterator[str]:
    yield ",".join(["epoch", "step", *map(_text_cell, curves)]) + "\r\n"
    for rows in rows_of(curves):
        yield "".join(
            ",".join([str(epoch), str(step), *(_number_cell(values.get(name)) for name in curves)]) + "\r\n"
            for epoch, step, values in rows
        )


def _text_cell(text: str) -> str:
    inert = _FORMULA_START.sub(r"\g<0>'", printable(text))
    return '"' + inert.replace('"', '""') + '"' if re.search(r'[",;]', inert) else inert


def _number_cell(value: float | None) -> str:
    if value is None:
        return ""
    return repr(value) if math.isfinite(value) else "NaN"  # a spreadsheet would take -inf for a formula
