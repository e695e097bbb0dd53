"""Measures a zipped workbook before it is read. The reader holds each sheet as a full grid, empty cells included."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from onnxfit.archives import check_unpacked_size, checked_chunks, open_zip
from onnxfit.errors import InvalidDataset

_CELL_BYTES = 32
_SMALL_GRID = 2**24  # cells
_MOST_CELLS_FOR_A_VALUE = 100
_LONGEST_TAG = 2**12
_XLSX_FILLED_CELL = re.compile(rb"""<(?:\w++:)?c\s[^<>]*?\br=["']([A-Za-z]{1,20})(\d{1,20})["'][^<>]*+(?<!/)>(?!</)""")
_ODS_TAG = re.compile(rb"<table:(?:covered-)?table(-row|-cell|)(?=[\s/>])([^<>]*+)>")
_ODS_REPEATS = re.compile(rb"""-repeated=["'](\d{1,20})""")


@dataclass
class _SheetExtent:
    """How many of a sheet's cells hold a value, and the last column and row that do."""

    count: int = 0
    columns: int = 0
    rows: int = 0


def check_workbook_size(path: Path, most_bytes: int) -> None:
    """Refuse a workbook whose grids would take too much memory. Raises one of `ZIP_DAMAGE` if it is damaged."""
    with open_zip(path, most_bytes, "The workbook") as packed:
        cells = 0
        for entry in packed.infolist():
            measure = _ods_extents if entry.filename == "content.xml" else _xlsx_extents
            for filled in measure(_whole_tags(checked_chunks(packed, entry))):
                grid = filled.rows * filled.columns
                cells += grid
                reach = f"column {filled.columns:,} and row {filled.rows:,} in {entry.filename[:200]!r}"
                check_unpacked_size(cells * _CELL_BYTES, most_bytes, f"With cells up to {reach}, the workbook")
                if grid > max(_SMALL_GRID, filled.count * _MOST_CELLS_FOR_A_VALUE):
                    raise InvalidDataset(
                        f"The workbook has cells up to {reach}, but only {filled.count:,} values. Delete the stray "
                        "cells, or save the table as CSV."
                    )


def _whole_tags(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Regroup chunks of XML so that no tag is cut in two. Each also has the start of the next tag, to look ahead."""
    rest = b""
    for chunk in chunks:
        text = rest + chunk
        end = text.rfind(b"<", -_LONGEST_TAG, -1)
        if end < 0:
            yield text
            rest = text[-1:]
        else:
            yield text[: end + 2]
            rest = text[end:]
    yield rest


def _xlsx_extents(pieces: Iterator[bytes]) -> Iterator[_SheetExtent]:
    filled = _SheetExtent()
    for cells in filter(None, map(_XLSX_FILLED_CELL.findall, pieces)):
        columns, rows = zip(*cells, strict=True)
        filled.count += len(cells)
        filled.columns = max(filled.columns, *map(_column_number, set(columns)))
        filled.rows = max(filled.rows, *map(int, set(rows)))
    yield filled


def _column_number(letters: bytes) -> int:
    """Convert a column's letters to its number: A is 1, and AA is 27."""
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(letters.upper())))


def _ods_extents(pieces: Iterator[bytes]) -> Iterator[_SheetExtent]:
    """Measure each sheet of an OpenDocument file, in which one tag may stand for many rows or cells."""
    filled, row, column = _SheetExtent(), 0, 0
    for piece in pieces:
        for part, attributes in _ODS_TAG.findall(piece):
            repeats = 1
            if match := _ODS_REPEATS.search(attributes):
                repeats = int(match[1])
            if part == b"-cell":
                column += repeats
                if b"value" in attributes:
                    filled.count += 1
                    filled.columns = max(filled.columns, column)
                    filled.rows = row
            elif part == b"-row":
                row += repeats
                column = 0
            else:  # a new sheet begins
                yield filled
                filled, row = _SheetExtent(), 0
    yield filled
