"""Reads spans from the table that names the clips: one in each row, or a list of them in a cell."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxfit.data.audio.files import ClipFormat
from onnxfit.data.audio.span_fields import SpanFields, checked_span
from onnxfit.data.audio.spans import Span
from onnxfit.data.lazy import Column, TextColumn
from onnxfit.data.media.table import NamesTable
from onnxfit.errors import InvalidDataset, listed

_NAME_OF_A_LIST = re.compile(r"span|segment|speech|event|timestamp|region|interval|annotation", re.IGNORECASE)
_LIST_OF_PAIRS = re.compile(r"\[\s*[\[(]\s*\d")
_LIST_OF_OBJECTS = re.compile(r"""\[\s*\{[^{}]*["'](start|begin|onset)""", re.IGNORECASE)


@dataclass(frozen=True)
class SpanTable:
    """A table that gives spans to the clips in one of its columns."""

    table: NamesTable
    clips: list[str | None]  # for each row
    column_of_lists: str | None
    read_row: Callable[[int, int], list[Span]]  # from a row's index and its clip's rate

    def by_clip(self, formats: Mapping[str, ClipFormat]) -> dict[str, list[Span]]:
        """Collect the spans of each clip that the table names."""
        spans: dict[str, list[Span]] = {}
        for row, clip in enumerate(self.clips):
            try:
                if clip is None:
                    raise ValueError("it names no clip")
                spans.setdefault(clip, []).extend(self.read_row(row, formats[clip].rate))
            except (ValueError, RecursionError) as error:
                detail = f"{listed(self.table.paths)}, row {row + 1}: {str(error)[:400]}."
                raise InvalidDataset(detail, "bad_annotation") from None
        return spans


def span_table(table: NamesTable) -> SpanTable | None:
    """Find a table's spans, if it has any and names one clip in each row."""
    if len(table.files) != 1:
        return None
    (clips,) = table.files.values()
    columns = {name: column for name, column in table.dataset.columns.items() if name not in table.files}
    for name, column in columns.items():
        if _holds_lists(name, column):
            lists = _cells(column)
            return SpanTable(table, clips, name, lambda row, rate: _in_a_list(lists[row], rate))  # noqa: B023
    fields = SpanFields.among(name for name, column in columns.items() if column.ndim == 1)
    if fields is None:
        return None
    cells = {name: _cells(columns[name]) for name in (fields.start, fields.end, fields.label) if name}

    def in_a_row(row: int, rate: int) -> list[Span]:
        span = fields.span({name: values[row] for name, values in cells.items()}, rate)
        return [span] if span else []

    return SpanTable(table, clips, None, in_a_row)


def _cells(column: Column) -> list[Any]:
    if isinstance(column, TextColumn):
        return column.texts(np.arange(len(column)))
    cells: list[Any] = column[:].tolist()
    return cells


def _holds_lists(name: str, column: Column) -> bool:
    """Whether a column has a list of spans in each cell. Plain pairs of numbers could be anything, so names count."""
    is_named = bool(_NAME_OF_A_LIST.search(name))
    if not isinstance(column, TextColumn):  # lists of one length were read as an array
        return is_named and column.ndim == 3 and column.shape[2] in (2, 3)
    starts = [cell[:200].lstrip() for cell in _cells(column)]
    if any(map(_LIST_OF_OBJECTS.match, starts)):
        return True
    return (is_named or name.lower() in ("label", "labels", "target")) and any(map(_LIST_OF_PAIRS.match, starts))


def _in_a_list(cell: Any, rate: int) -> list[Span]:
    if isinstance(cell, str):
        cell = _parsed(cell)
    elif np.isnan(np.array(cell, float)).all():  # an empty cell of an array
        return []
    if not isinstance(cell, list):
        raise ValueError("its spans are not a list")
    spans = []
    for entry in cell:
        if isinstance(entry, list) and len(entry) in (2, 3):
            spans.append(checked_span(*entry))
        elif isinstance(entry, dict) and (fields := SpanFields.among(entry)):
            spans += filter(None, [fields.span(entry, rate)])
        else:
            raise ValueError(f"{str(entry)[:100]} is neither [start, end] nor an object with a `start` and an `end`")
    return spans


def _parsed(cell: str) -> Any:
    """Read JSON, or the same in Python's notation, as pandas saves lists of tuples."""
    try:
        return json.loads(cell.strip() or "[]")
    except ValueError:
        return json.loads(cell.translate(str.maketrans("()'", '[]"')))
