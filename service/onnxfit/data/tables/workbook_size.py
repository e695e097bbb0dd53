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
class _Extent:
    """Of the cells that hold a value."""

    count: int = 0
    columns: int = 0
    rows: int = 0


def check_workbook_size(path: Path, most_bytes: int) -> None:
    """Raises one of `ZIP_DAMAGE` for a damaged file."""
    with open_zip(path, most_bytes, "The workbook") as packed:
        cells = 0
        for entry in packed.infolist():
            measure = _ods_extents if entry.filename == "content.xml" else _xlsx_extents
            for filled in measure(_whole_tags(checked_chunks(packed, entry))):
                cells += (grid := filled.rows * filled.columns)
                reach = f"column {filled.columns:,} and row {filled.rows:,} in {entry.filename[:200]!r}"
                check_unpacked_size(cells * _CELL_BYTES, most_bytes, f"With cells up to {reach}, the workbook")
                if grid > max(_SMALL_GRID, filled.count * _MOST_CELLS_FOR_A_VALUE):
                    raise InvalidDataset(
                        f"The workbook has cells up to {reach}, but only {filled.count:,} values. Delete the stray "
                        "cells, or save the table as CSV."
                    )


def _whole_tags(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Pieces of XML that cut no tag in two. Each also has the start of the next tag, to look ahead at."""
    rest = b""
    for chunk in chunks:
        text = rest + chunk
        end = text.rfind(b"<", -_LONGEST_TAG, -1)
        yield text if end < 0 else text[: end + 2]
        rest = text[-1:] if end < 0 else text[end:]
    yield rest


def _xlsx_extents(pieces: Iterator[bytes]) -> Iterator[_Extent]:
    filled = _Extent()
    for found in filter(None, map(_XLSX_FILLED_CELL.findall, pieces)):
        columns, rows = zip(*found, strict=True)
        filled.count += len(found)
        filled.columns = max(filled.columns, *map(_column_number, set(columns)))
        filled.rows = max(filled.rows, *map(int, set(rows)))
    yield filled


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(letters.upper())))


def _ods_extents(pieces: Iterator[bytes]) -> Iterator[_Extent]:
    filled, row, column = _Extent(), 0, 0
    for piece in pieces:
        for part, attributes in _ODS_TAG.findall(piece):
            repeats = int(found[1]) if (found := _ODS_REPEATS.search(attributes)) else 1
            if part == b"-cell":
                column += repeats
                if b"value" in attributes:
                    filled.count, filled.columns, filled.rows = filled.count + 1, max(filled.columns, column), row
            elif part == b"-row":
                row, column = row + repeats, 0
            else:
                yield filled
                filled, row = _Extent(), 0
    yield filled
