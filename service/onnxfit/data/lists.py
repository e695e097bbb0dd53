"""Reads columns whose cells are lists, such as words, tags or messages."""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from onnxfit.data.lazy import Column, TextColumn, blocks
from onnxfit.errors import InvalidSpec

# As JSON and pandas write a list of strings or of objects into a cell. `[0, 10]` may well be a class.
_LIST_OF_WORDS = re.compile(r"""\[\s*["'{].*["'}]\s*\]""", re.DOTALL)
_CELLS_TRIED = 100


def first_cells(values: TextColumn) -> list[str]:
    """Return the first few cells that are not missing."""
    return values.texts(np.flatnonzero(~values.missing())[:_CELLS_TRIED])


def holds_lists(values: Column) -> bool:
    """Whether a column of text stands for lists: its file says so, or its cells look like lists of words."""
    if not isinstance(values, TextColumn) or "quoted" in values.facts:
        return False
    filled = [cell for cell in first_cells(values) if cell != "[]"]
    return "lists" in values.facts or (bool(filled) and all(map(_LIST_OF_WORDS.fullmatch, filled)))


def holds_messages(values: Column) -> bool:
    """Whether a column holds lists of objects with a role, and not, say, answers that are lists in JSON."""
    if not isinstance(values, TextColumn) or not holds_lists(values):
        return False
    items = (item for cell in map(_parsed, first_cells(values)) if isinstance(cell, list) for item in cell)
    return any(isinstance(item, dict) and item.keys() & {"role", "from"} for item in items)


def lists_in(column: str, values: Column) -> Iterator[list[Any]]:
    """Yield each row's list. A missing cell gives an empty one."""
    if not isinstance(values, TextColumn):
        if values.ndim != 2:
            raise InvalidSpec(f"Column {column!r} must hold a list in each row.", "type_mismatch")
        for _, block in blocks(values):
            yield from block.tolist()
        return
    for row, cell in enumerate(texts_in(values)):
        parsed = _parsed(cell) if cell else []
        if not isinstance(parsed, list):
            raise InvalidSpec(f"Column {column!r}, {values.place(row)}: {cell[:80]!r} is not a list.", "type_mismatch")
        yield parsed


def texts_in(values: Column) -> Iterator[str]:
    """Yield each row's text, from a column that has one for each row."""
    for start in range(0, len(values), _CELLS_TRIED):
        rows = np.arange(start, min(start + _CELLS_TRIED, len(values)))
        yield from values.texts(rows) if isinstance(values, TextColumn) else values[rows].ravel().tolist()


def place_of(values: Column, row: int) -> str:
    """Say where a user finds a row, for a message."""
    return values.place(row) if isinstance(values, TextColumn) else f"row {row + 1}"


def _parsed(cell: str) -> object:
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        return None
