"""Reads CSV, TSV and their like."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from onnxfit.data.tables.amounts import is_amount
from onnxfit.data.tables.assembly import Block, CellTable, write_cells
from onnxfit.data.tables.fast_csv import regular_blocks
from onnxfit.data.tables.layout import SAMPLE_ROWS, Row, blocks_of, find_layout, sample_of, usual_length
from onnxfit.data.tables.spellings import is_missing, is_number
from onnxfit.data.tables.splitting import BLANKS, LONGEST_ROW, Dialect, StrayQuote
from onnxfit.data.tables.text_file import head_of
from onnxfit.data.tables.units_row import is_units_row
from onnxfit.errors import InvalidDataset, TooLarge
from onnxfit.schemas.descriptions import Notice
from onnxfit.spec.tables import TableOptions

_DELIMITERS = "\t;|,"  # a tie goes to the one that is least often part of a value
_ONE_COLUMN = "\x1f"  # a control character, as the delimiter of a table whose lines must not be split
_STATED_DELIMITER = re.compile(r'"?sep=([\t -/:-@|~^])"?[\s,;]*', re.IGNORECASE)
_SAMPLE_CHARACTERS = 2**21


def convert_delimited(path: Path, target: Path, options: TableOptions, most_bytes: int) -> list[Notice]:
    """Store a delimited text file as a dataset, and return the warnings. The file must be in UTF-8."""
    options.allow_only("a text file", *(name for name in TableOptions.model_fields if name != "sheet"))
    text = _TextLines(path)
    stated = _STATED_DELIMITER.fullmatch(next(text.lines(text.start), ""))
    first_line = max(options.skip_rows or 0, bool(stated)) + 1
    lines = _sample(text.lines(text.offset_of(first_line)))
    has_quotes = options.quotes is not False
    if options.delimiter:
        delimiter = options.delimiter
    elif stated:
        delimiter = stated[1]
    else:
        delimiter = _find_delimiter(lines, has_quotes)
    # Free text between tabs is often saved without any quoting.
    dialect = Dialect(delimiter, has_quotes, doubts_quotes=options.quotes is None and delimiter == "\t")
    try:
        return _convert(text, first_line, dialect, target, options, most_bytes)
    except StrayQuote as stray:
        if not dialect.doubts_quotes:
            raise
        detail = f"Line {stray.line} has a stray quote, so all quotes were read as ordinary characters."
        notice = Notice(code="quotes_kept", detail=f"{detail} The upload option quotes overrides that.")
        return [notice, *_convert(text, first_line, replace(dialect, quotes=False), target, options, most_bytes)]


class _TextLines:
    """A UTF-8 file as lines, with the byte offsets at which they begin.

    Offsets are counted by reading it as Latin-1, which has one character for each byte.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.start = len(codecs.BOM_UTF8) if head_of(path).startswith(codecs.BOM_UTF8) else 0

    def lines(self, offset: int, encoding: str = "utf-8", newline: str | None = None) -> Iterator[str]:
        with self.path.open("rb") as file:
            file.seek(offset)
            with io.TextIOWrapper(file, encoding, newline=newline) as lines:
                while line := lines.readline(LONGEST_ROW + 1):
                    if len(line) > LONGEST_ROW:
                        raise TooLarge(
                            f"The line that begins {line[:60]!r} is longer than the limit of {LONGEST_ROW:,} bytes."
                        )
                    yield line

    def offset_of(self, line: int) -> int:
        """The byte offset at which a line begins. Lines count from 1."""
        return self.start + sum(map(len, islice(self.lines(self.start, "latin-1", ""), line - 1)))

    def line_at(self, offset: int) -> int:
        """The number of the line that begins at this byte offset."""
        number, position = 1, self.start
        for line in self.lines(self.start, "latin-1", ""):
            if position >= offset:
                break
            number += 1
            position += len(line)
        return number


def _convert(
    text: _TextLines, first_line: int, dialect: Dialect, target: Path, options: TableOptions, most_bytes: int
) -> list[Notice]:
    sample = sample_of(dialect.rows(text.lines(text.offset_of(first_line)), first_line))
    layout = find_layout(sample, options)
    start = text.offset_of(layout.first_line)
    width = len(layout.names)
    length = usual_length([row for row in sample if row[0] >= layout.first_line])

    def rows(offset: int) -> Iterator[Row]:
        return islice(dialect.rows(text.lines(offset), text.line_at(offset)), options.max_rows)

    def blocks() -> Iterator[Block]:
        """Read with Arrow for as long as the rows are regular, and the rest with the slower, strict parser."""
        rest: int | None = start
        if dialect.delimiter != BLANKS and not options.max_rows and length >= width:
            rest = yield from regular_blocks(text.path, start, dialect, length, width)
        if rest is not None:
            yield from blocks_of(rows(rest), width)

    def place(row: int) -> str:
        return f"line {next(islice(rows(start), row, None))[0]}"

    points_are_usual = dialect.delimiter in (",", BLANKS, _ONE_COLUMN)
    table = CellTable(layout.names, blocks, place, layout.has_header, points_are_usual, units=layout.units)
    return layout.notices + write_cells(table, target, options, most_bytes)


def _sample(lines: Iterator[str]) -> list[str]:
    """The first lines that are not blank, and fewer of them if they are long."""
    taken, size = [], 0
    for line in islice((line for line in lines if line.strip()), SAMPLE_ROWS):
        taken.append(line)
        size += len(line)
        if size > _SAMPLE_CHARACTERS and (len(taken) > 10 or size > LONGEST_ROW):
            break
    return taken


def _find_delimiter(lines: list[str], quotes: bool) -> str:
    """Choose the delimiter that gives the most rows the same number of cells."""
    if len(lines) > 1 and "," not in lines[0]:
        cells = [line.strip() for line in lines[1:]]
        if is_units_row(cells[:1], [[cell] for cell in cells[1:]]):
            del cells[0]
        if all(is_number(cell) or is_amount(cell) or is_missing(cell) for cell in cells):
            header_words = len(lines[0].strip().split(" "))
            if header_words > 1 and {len(cell.split(" ")) for cell in cells} == {header_words}:
                raise InvalidDataset(
                    f"{cells[0][:100]!r} may be one number or several, as the first line has as many words. Upload the "
                    "table with delimiter=space, or with delimiter=comma for a single column.",
                    "ambiguous_table",
                )
            return _ONE_COLUMN  # any commas are inside the numbers
    shares = {delimiter: _regular_share(_split(lines, delimiter, quotes)) for delimiter in _DELIMITERS}
    best = max(shares, key=shares.__getitem__)
    if shares[best]:
        return best
    rows = _split(lines, BLANKS, quotes)
    words = [cell for _, cells in rows[1:] for cell in cells]
    if _regular_share(rows) > 0.7 and 2 * sum(map(is_number, words)) > len(words):
        return BLANKS
    return next((delimiter for delimiter in _DELIMITERS if lines and delimiter in lines[0]), _ONE_COLUMN)


def _split(lines: list[str], delimiter: str, quotes: bool) -> list[Row]:
    """Split a sample of lines into rows, even if its quotes do not match.

    The sample may just end inside a quoted cell, or the quotes may be ordinary characters.
    """
    rows: list[Row] = []
    with suppress(StrayQuote):
        rows.extend(Dialect(delimiter, quotes).rows(lines))
        return rows
    if 2 * len(rows) > len(lines):
        return rows
    plain = list(Dialect(delimiter, quotes=False).rows(lines))
    if len(rows) > 1 and _regular_share(rows) > _regular_share(plain):
        return rows
    return plain


def _regular_share(rows: list[Row]) -> float:
    """The share of rows that have the most common number of cells. It is 0 for a single column."""
    if not rows or (length := usual_length(rows)) < 2:
        return 0
    return sum(len(cells) == length for _, cells in rows) / len(rows)
