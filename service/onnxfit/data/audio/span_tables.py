"""Reads spans from the table that names the clips: one in each row, or a list of them in a cell."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxfit.data.audio.files import ClipFormat
from onnxfit.data.audio.span_fields import SpanFields, checked_span, is_a_time
from onnxfit.data.audio.spans import Span
from onnxfit.data.lazy import Column, TextColumn
from onnxfit.data.media.names import mostly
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
    columns: set[str]  # all that the spans are read from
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
            lists = cells_of(column)
            return SpanTable(table, clips, name, {name}, lambda row, rate: _in_a_list(lists[row], rate))  # noqa: B023
    fields = span_fields(table)
    if fields is None:
        return None
    fields = replace(fields, label=fields.label or _text_that_varies(table, fields))
    cells = {name: cells_of(columns[name]) for name in (fields.start, fields.end, fields.label) if name}

    def in_a_row(row: int, rate: int) -> list[Span]:
        span = fields.span({name: values[row] for name, values in cells.items()}, rate)
        return [span] if span else []

    return SpanTable(table, clips, None, set(cells), in_a_row)


def span_fields(table: NamesTable) -> SpanFields | None:
    """Find a table's columns of times. Columns of such names may hold other things, such as dates or languages."""
    columns = table.dataset.columns
    fields = SpanFields.among(name for name, column in columns.items() if column.ndim == 1 and name not in table.files)
    if fields and columns[fields.start].dtype.kind != "M" and mostly(map(is_a_time, cells_of(columns[fields.start]))):
        return fields
    return None


def _text_that_varies(table: NamesTable, fields: SpanFields) -> str | None:
    """Find the labels under a name of their own: the only other text that differs between the spans of one clip."""
    (clips,) = table.files.values()
    taken = {fields.start, fields.end, *table.files, *table.dataset.part_columns}
    found = []
    for name, column in table.dataset.columns.items():
        if isinstance(column, TextColumn) and name not in taken:
            cells = cells_of(column)
            are_names_of_rows = len(set(cells)) == len(cells)
            if not are_names_of_rows and len(set(zip(clips, cells, strict=True))) > len(set(clips)):
                found.append(name)
    return found[0] if len(found) == 1 else None


def cells_of(column: Column) -> list[Any]:
    """A column's values as plain Python."""
    if isinstance(column, TextColumn):
        return column.texts(np.arange(len(column)))
    cells: list[Any] = column[:].tolist()
    return cells


def _holds_lists(name: str, column: Column) -> bool:
    """Whether a column has a list of spans in each cell. Plain pairs of numbers could be anything, so names count."""
    is_named = bool(_NAME_OF_A_LIST.search(name))
    if not isinstance(column, TextColumn):  # lists of one length were read as an array
        return is_named and column.ndim == 3 and column.shape[2] in (2, 3)
    starts = [cell[:200].lstrip() for cell in cells_of(column)]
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
