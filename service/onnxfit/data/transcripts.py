"""Reads a column of transcripts as it was typed, whatever its cells look like."""

import json

import numpy as np
import pyarrow.compute as pc

from onnxfit.data.columns import ColumnDataset
from onnxfit.data.lazy import Categories, Column, TextColumn
from onnxfit.data.lists import first_cells, holds_lists, lists_in
from onnxfit.errors import InvalidSpec

TRANSCRIPT_NAMES = ("text", "transcript", "transcription", "sentence", "words", "word")  # of such a column
_MOST_LABELS = 2**28  # of all rows, padded to the longest
_PADDING = -1


def as_transcripts(dataset: ColumnDataset, name: str) -> Column:
    """Return a column of texts or of padded lists. In a table, `007` and `null` stay text, and stray spaces go."""
    column = dataset.columns[name]
    if column.ndim == 1:
        column = dataset.as_typed.get(name, column)
    if not isinstance(column, TextColumn):
        return column
    if holds_lists(column) or _holds_lists_of_numbers(column):
        return _padded(name, column)
    single_spaced = pc.replace_substring_regex(column.in_arrow(), r"[\s\p{Z}]+", " ")
    _, offsets, content = pc.utf8_trim(single_spaced, " ").buffers()
    # Without its other facts, a text such as `["a"]` is not taken for a list later.
    facts = {"quoted": True, "files": column.facts.get("files", [])}
    return TextColumn(np.frombuffer(offsets, np.int64, len(column) + 1), np.frombuffer(content, np.uint8), facts)


def _holds_lists_of_numbers(column: TextColumn) -> bool:
    """Whether its cells are lists of whole numbers in JSON, as pandas writes them into a CSV file."""
    try:
        cells = [json.loads(cell) for cell in first_cells(column)]
    except (ValueError, RecursionError):
        return False
    are_lists = all(isinstance(cell, list) and all(type(item) is int for item in cell) for cell in cells)
    return are_lists and "quoted" not in column.facts and any(len(cell) > 1 for cell in cells)


def _padded(name: str, column: TextColumn) -> Column:
    """Pad lists of numbers with a negative one, and lists of symbols with empty ones. A missing list stays missing."""
    lists = list(lists_in(name, column))
    longest = max(2, *map(len, lists))
    if longest * len(lists) > _MOST_LABELS:
        raise InvalidSpec(f"Column {name!r} has a list of {longest:,} labels, which is too long.", "text_too_long")
    are_numbers = all(type(item) is int and abs(item) < 2**24 for items in lists for item in items)
    if are_numbers:
        numbers = np.full((len(lists), longest), _PADDING, np.float32)
        for row, items in zip(numbers, lists, strict=True):
            row[: len(items)] = items
        numbers[column.missing()] = np.nan
        return numbers
    places = {"": 0}
    codes = np.zeros((len(lists), longest), np.int32)
    for row_codes, items in zip(codes, lists, strict=True):
        row_codes[: len(items)] = [places.setdefault(str(item)[:100], len(places)) for item in items]
    codes[column.missing()] = len(places)
    return Categories([*places, None], codes)
