"""Curves as a table: a row for each step that has a point, and a column for each curve."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic_core import to_json

from onnxfit.store.jobs.packing import Chunked, Points
from onnxfit.user_text import printable

_ROWS_AT_ONCE = 4096
# Spreadsheets split at commas or at semicolons, by locale, and heed quotes only at the start of what they take for a
# cell. So a formula could begin after either.
_FORMULA_START = re.compile(r'(?:^|[,;])[ "]*(?=[=+\-@])')


class CurveRows(NamedTuple):
    """Consecutive rows of the table."""

    epochs: NDArray[np.int64]
    steps: NDArray[np.int64]
    columns: dict[str, tuple[NDArray[np.intp], NDArray[np.float64]]]  # the rows where a curve has a point; its values


def blocks_of(curves: Chunked) -> Iterator[CurveRows]:
    """Merge the curves into rows, in step order. They come a block at a time, since a job may have millions."""
    chunks = {name: iter(curve) for name, curve in curves.items()}
    pending: dict[str, Points] = {}
    while True:
        for name in curves.keys() - pending.keys():
            if (points := next(chunks[name], None)) is not None:
                pending[name] = points
        if not pending:
            return
        # Up to this step, every curve's points are at hand.
        last_step = min(points["step"][:_ROWS_AT_ONCE][-1] for points in pending.values())
        taken = {}
        for name in filter(pending.__contains__, curves):
            points = pending.pop(name)
            count = np.searchsorted(points["step"][:_ROWS_AT_ONCE], last_step, side="right")
            taken[name] = points[:count]
            if count < len(points):
                pending[name] = points[count:]
        epochs = np.concatenate([points["epoch"] for points in taken.values()])
        steps = np.concatenate([points["step"] for points in taken.values()])
        steps, first = np.unique(steps, return_index=True)
        columns = {name: (np.searchsorted(steps, points["step"]), points["value"]) for name, points in taken.items()}
        yield CurveRows(epochs[first], steps, columns)


def curves_csv(curves: Chunked) -> Iterator[bytes]:
    """Write the table as CSV, a block of rows at a time."""
    yield (",".join(["epoch", "step", *map(_text_cell, curves)]) + "\r\n").encode()
    for epochs, steps, columns in blocks_of(curves):
        cells = {name: np.full(len(steps), b"", object) for name in curves}
        for name, (rows, values) in columns.items():
            if len(rows):
                # A spreadsheet would take -inf for a formula.
                cells[name][rows] = np.array(_number_cells(np.where(np.isfinite(values), values, np.nan)), object)
        lines = zip(_number_cells(epochs), _number_cells(steps), *map(np.ndarray.tolist, cells.values()), strict=True)
        yield b"\r\n".join(map(b",".join, lines)) + b"\r\n"


def _text_cell(text: str) -> str:
    """Quote a text for CSV, so that no spreadsheet runs it as a formula."""
    inert = _FORMULA_START.sub(r"\g<0>'", printable(text))
    return '"' + inert.replace('"', '""') + '"' if re.search(r'[",;]', inert) else inert


def _number_cells(numbers: NDArray[Any]) -> list[bytes]:
    """Format numbers through JSON, which is several times as fast as `repr`, and as exact."""
    return to_json(numbers.tolist(), inf_nan_mode="constants")[1:-1].split(b",")
