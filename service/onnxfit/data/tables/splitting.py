"""Splits lines into cells, strictly and with line numbers. It is the judge of what Arrow's parser may skim."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from onnxfit.data.tables.layout import Row, is_empty
from onnxfit.errors import InvalidDataset

BLANKS = " "  # as a delimiter, any run of spaces and tabs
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
        """All rows but the empty ones."""
        numbered = enumerate(lines, first_line)
        for number, line in numbered:
            if self.quotes and '"' in line:
                cells = self._quoted_cells(number, line, numbered)
            else:
                cells = line.split() if self.delimiter == BLANKS else line.rstrip("\n").split(self.delimiter)
            if not is_empty(cells) and cells != ["\x1a"]:  # DOS ends a file with that
                yield number, cells

    def _quoted_cells(self, number: int, first: str, later: Iterator[tuple[int, str]]) -> list[str]:
        cells, lines = [], [first]
        delimiter = self.delimiter
        rest = first.replace("\t", " ").strip() if delimiter == BLANKS else first
        while True:
            if (opened := rest.lstrip(" ")).startswith('"'):
                rest, parts = opened[1:], []
                while not (closed := _UP_TO_CLOSING_QUOTE.match(rest)):
                    parts.append(rest)
                    rest = next(later, (0, ""))[1]
                    lines.append(rest)
                    if not rest or len(parts) > _MOST_LINES_IN_A_CELL:
                        raise StrayQuote(number, first)
                cells.append("".join([*parts, closed[0][:-1]]).replace('""', '"'))
                after, more, rest = rest[closed.end() :].partition(delimiter)
                if after.strip():
                    raise StrayQuote(number, first)
            else:
                cell, more, rest = opened.partition(delimiter)
                cells.append(cell.rstrip("\n"))
            if not more:
                break
        counts = {line.count(delimiter) for line in lines if line.strip()}
        if self.doubts_quotes and len(lines) > 1 and len(counts) == 1 and 0 not in counts:
            raise StrayQuote(number, first)
        return cells
