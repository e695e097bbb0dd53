"""The strict CSV parser, which knows line numbers. It defines what Arrow's faster parser must agree with."""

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
    """A quote that does not enclose a whole cell."""

    def __init__(self, line: int, text: str) -> None:
        super().__init__(
            f"Line {line} has a quote that does not enclose a whole cell: {text.strip()[:100]!r}. Double each quote "
            "inside a quoted cell, or upload the table with quotes=false if they are ordinary characters."
        )
        self.line = line


@dataclass(frozen=True)
class Dialect:
    """How a file separates and quotes its cells."""

    delimiter: str
    quotes: bool = True
    doubts_quotes: bool = False  # quotes that span lines which are whole rows by themselves count as stray

    def rows(self, lines: Iterable[str], first_line: int = 1) -> Iterator[Row]:
        """Split lines into rows, and skip the empty ones. A row is cut off once it has too many cells for any table."""
        numbered = enumerate(lines, first_line)
        for number, line in numbered:
            if self.quotes and '"' in line:
                cells = self._quoted_cells(number, line, numbered)
            else:
                cells = line.rstrip("\n").split(None if self.delimiter == BLANKS else self.delimiter, MOST_COLUMNS)
            if not is_empty(cells) and cells != ["\x1a"]:  # DOS ends a file with that
                yield number, cells

    def _quoted_cells(self, number: int, first: str, later: Iterator[tuple[int, str]]) -> list[str]:
        """Split a row that has quotes. A quoted cell may go on in the `later` lines, which it then consumes."""
        cells: list[str] = []
        lines, size = [first], len(first)
        delimiter = self.delimiter
        text, at = first, 0
        if delimiter == BLANKS:
            text = first.replace("\t", " ").strip()
        while len(cells) <= MOST_COLUMNS:
            # Spaces before a quote are padding. Those before other text are part of the cell, as they are for Arrow.
            if (spaces := _SPACES.match(text, at)) and (delimiter == BLANKS or text.startswith('"', spaces.end())):
                at = spaces.end()
            quoted = None
            if text.startswith('"', at):
                at += 1
                parts = []
                while not (closed := _UP_TO_CLOSING_QUOTE.match(text, at)):
                    parts.append(text[at:])
                    _, text = next(later, (0, ""))
                    at = 0
                    size += len(text)
                    lines.append(text)
                    if not text or len(parts) > _MOST_LINES_IN_A_CELL or size > LONGEST_ROW:
                        raise StrayQuote(number, first)
                quoted = "".join([*parts, closed[0][:-1]]).replace('""', '"')
                at = closed.end()
            end = text.find(delimiter, at)
            plain = text[at:] if end < 0 else text[at:end]
            if quoted is None:
                cells.append(plain.rstrip("\n"))
            elif plain.strip():
                raise StrayQuote(number, first)
            else:
                cells.append(quoted)
            if end < 0:
                break
            at = end + 1
        counts = {line.count(delimiter) for line in lines if line.strip()}
        if self.doubts_quotes and len(lines) > 1 and len(counts) == 1 and 0 not in counts:
            raise StrayQuote(number, first)
        return cells
