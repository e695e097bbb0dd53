"""Reports how a table's columns were read: which hold amounts, and which are text because of a cell or two."""

from collections.abc import Collection
from typing import Any

import pyarrow as pa

from onnxfit.data.tables.amounts import has_a_decimal_point
from onnxfit.data.tables.cells import TEXT, CellCounts, CellReader
from onnxfit.data.tables.spellings import MARKS
from onnxfit.schemas.descriptions import Notice

_MOST_NAMED = 10


def mark_of_amounts(
    counts: CellCounts, allowed: tuple[str, ...] = MARKS, proven: Collection[str] = (), points_are_usual: bool = True
) -> str | None:
    """Choose the decimal mark of a column of amounts. Returns None if the column must stay text.

    `proven` are the marks that the table's other columns are known to have.
    """
    marks = counts.marks(allowed)
    if len(marks) < 2 or not counts.doubt:
        return next(iter(marks), None)
    if len(proven) == 1:
        return next(iter(proven))
    if has_a_decimal_point(counts.doubt[1], points_are_usual):
        return "."
    return None


class ColumnReporter:
    """Gives each column its facts, as `TextColumn` describes them, and collects the warnings that go with those."""

    def __init__(self, reader: CellReader, date_order: str | None) -> None:
        self._reader, self._date_order = reader, date_order
        self._amounts: list[str] = []
        self._texts: list[Notice] = []

    def facts_of(self, name: str, counts: CellCounts, reading: str) -> dict[str, Any]:
        """Return a column's facts, and record any warning about it."""
        facts: dict[str, Any] = {}
        if self._date_order:
            facts["date_order"] = self._date_order
        if reading == TEXT:
            return facts | self._why_text(name, counts)
        if counts.units:
            [(unit, first)] = counts.units.items()
            _, cell = counts.doubt or first
            [value] = self._reader.read(pa.array([cell]), reading, has_units=True).tolist()
            self._amounts.append(f"{cell!r} in {name!r} is {value:.15g}")
            facts["unit"] = unit
        return facts

    def notices(self) -> list[Notice]:
        notices = self._texts[:_MOST_NAMED]
        if self._amounts:
            rest = len(self._amounts) - _MOST_NAMED
            examples = "; ".join(self._amounts[:_MOST_NAMED])
            if rest > 0:
                examples += f"; and so in {rest:,} more"
            notices.append(Notice(code="amounts_read", detail=f"Amounts were read as numbers: {examples}."))
        return notices

    def _why_text(self, name: str, counts: CellCounts) -> dict[str, int]:
        """Warn of a column that is nearly all numbers, and return the rows that make it text."""

        def warn(code: str, row: int, cell: str, more: str = ".") -> None:
            detail = f"Column {name!r} was read as text, not as numbers: row {row + 1} holds {cell[:100]!r}{more}"
            self._texts.append(Notice(code=code, detail=detail))

        allowed = self._reader.marks
        if counts.marks(allowed):
            if not counts.units or not counts.doubt:
                return {}
            advice = "Upload the table with decimal=point or decimal=comma."
            warn("odd_cell", *counts.doubt, f", which may have decimals or a thousands separator. {advice}")
            return {"odd_cell": counts.doubt[0]}
        if (clash := counts.clash()) and not set(allowed) <= set(counts.misfits):
            (first_row, first), (row, cell) = clash
            warn("mixed_units", row, cell, f", but row {first_row + 1} {first[:100]!r}. Give all in one unit.")
            return {"odd_cell": row, "other_unit": first_row}
        if odd := counts.odd_cell(allowed):
            warn("odd_cell", *odd)
            return {"odd_cell": odd[0]}
        return {}
