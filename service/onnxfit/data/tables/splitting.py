"""Splits lines into cells, strictly and with line numbers. It is the judge of what Arrow's parser may skim."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from onnxfit.data.columns import MOST_COLUMNS
from onnxfit.data.tables.layout import Row, is_empty
from onnxfit.errors import InvalidDataset

BLANKS = " "  # as a delimiter, any run of spaces and tabs
LONGEST_ROW = 2**24
_SPACES = re.compile(" *")
_UP_TO_CLOSING_QUOTE = re.compile(r'(?:[^"]++|"")*+"')
_MOST_LINES_IN_A_CELL = 100_000


class StrayQuote(InvalidDataset):
    def __init__(self, line: int, text: str) -> None:
        super().__init__(
            f"Line {line} has a quote that does not enclose a whole cell: {text.strip()[:100]!r}. Double each quote "
            "inside a quoted cell, or upload the table with quotes=false if they are ordinary characters."
        )
        self.line = line


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quotes: bool = True
    doubts_quotes: bool = False  # quotes that span lines which are whole rows by themselves count as stray

    def rows(self, lines: Iterable[str], first_line: int = 1) -> Iterator[Row]:
        """All rows but the empty ones. Splitting stops once a row has more cells than any table may have."""
        numbered = enumerate(lines, first_line)
        for number, line in numbered:
            if self.quotes and '"' in line:
                cells = self._quoted_cells(number, line, numbered)
            else:
                cells = line.rstrip("\n").split(None if self.delimiter == BLANKS else self.delimiter, MOST_COLUMNS)
            if not is_empty(cells) and cells != ["\x1a"]:  # DOS ends a file with that
                yield number, cells

    def _quoted_cells(self, number: int, first: str, later: Iterator[tuple[int, str]]) -> list[str]:
        cells: list[str] = []
        lines, size, delimiter = [first], len(first), self.delimiter
        text, at = first.replace("\t", " ").strip() if delimiter == BLANKS else first, 0
        while len(cells) <= MOST_COLUMNS:
            if spaces := _SPACES.match(text, at):
                at = spaces.end()
            quoted = None
            if text.startswith('"', at):
                at, parts = at + 1, []
                while not (closed := _UP_TO_CLOSING_QUOTE.match(text, at)):
                    parts.append(text[at:])
                    text, at = next(later, (0, ""))[1], 0
                    lines.append(text)
                    if not text or len(parts) > _MOST_LINES_IN_A_CELL or (size := size + len(text)) > LONGEST_ROW:
                        raise StrayQuote(number, first)
                quoted, at = "".join([*parts, closed[0][:-1]]).replace('""', '"'), closed.end()
            end = text.find(delimiter, at)
            plain = text[at:] if end < 0 else text[at:end]
            if quoted is not None and plain.strip():
                raise StrayQuote(number, first)
            cells.append(plain.rstrip("\n") if quoted is None else quoted)
            if end < 0:
                break
            at = end + 1
        counts = {line.count(delimiter) for line in lines if line.strip()}
        if self.doubts_quotes and len(lines) > 1 and len(counts) == 1 and 0 not in counts:
            raise StrayQuote(number, first)
        return cells
