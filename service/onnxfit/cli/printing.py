"""Writes to the terminal. Whatever is printed is text: never markup, and never a control sequence."""

import json
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress

from pydantic_core import to_jsonable_python
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from onnxfit.cli.streams import write_out
from onnxfit.logs import for_a_terminal
from onnxfit.schemas.descriptions import Notice

_WIDTH_IN_A_FILE = 10_000  # so that a script finds a row on one line
Cell = str | Text


class Printer:
    """Prints lines and tables to stdout, and warnings to stderr. A `quiet` printer prints only the warnings."""

    def __init__(self, quiet: bool = False) -> None:
        self._out = Console(width=None if sys.stdout.isatty() else _WIDTH_IN_A_FILE)
        self._quiet = quiet
        self._err = Console(stderr=True)
        self._warned: list[Notice] = []

    def line(self, text: str = "") -> None:
        self._write(styled(text))

    def facts(self, facts: Iterable[tuple[str, str]]) -> None:
        """Print pairs of a title and a text, in two columns."""
        table = Table(Column(style="bold", width=13), Column(overflow="fold"), show_header=False)
        self._print(table, facts)

    def table(self, titles: Sequence[str], rows: Iterable[Sequence[Cell]], numbers_from: int | None = None) -> None:
        """Print a table. The columns from `numbers_from` on are aligned to the right."""
        table = Table(header_style="bold")
        for index, title in enumerate(titles):
            is_number = numbers_from is not None and index >= numbers_from
            table.add_column(
                styled(title), justify="right" if is_number else "left", overflow="fold", no_wrap=title == "id"
            )
        self._print(table, rows)

    def warn(self, notices: Iterable[Notice]) -> None:
        """Print each warning that has not been printed yet."""
        for notice in notices:
            if notice not in self._warned:
                self._warned.append(notice)
                self._err.print(styled("Warning:", "yellow"), styled(notice.detail), soft_wrap=True)

    def _print(self, table: Table, rows: Iterable[Sequence[Cell]]) -> None:
        table.box, table.pad_edge = None, False
        for row in rows:
            table.add_row(*(cell if isinstance(cell, Text) else styled(cell) for cell in row))
        for segments in self._out.render_lines(table, pad=False):
            line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
            line.rstrip()
            self._write(line)

    def _write(self, line: Text) -> None:
        if not self._quiet:
            with self._out.capture() as rendered:
                self._out.print(line, soft_wrap=True)
            with suppress(BrokenPipeError):  # as after `| head`, which must not cost the job its model
                write_out(rendered.get())


def styled(text: str, style: str = "") -> Text:
    return Text(for_a_terminal(text), style)


def print_json(value: object) -> None:
    write_out(json.dumps(to_jsonable_python(value, inf_nan_mode="null"), indent=2) + "\n")
