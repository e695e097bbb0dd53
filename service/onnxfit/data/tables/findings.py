"""What users and jobs are told of a table's columns: which hold amounts, and which are text for a cell or two."""

from collections.abc import Collection
from typing import Any

import pyarrow as pa

from onnxfit.data.tables.amounts import has_a_decimal_point
from onnxfit.data.tables.cells import TEXT, CellCounts, CellReader
from onnxfit.data.tables.spellings import MARKS
from onnxfit.schemas.descriptions import Notice

_MOST_NAMED = 10


def mark_of_amounts(
    tally: CellCounts, allowed: tuple[str, ...] = MARKS, proven: Collection[str] = (), points_are_usual: bool = True
) -> str | None:
    """The decimal mark of a column of amounts, or None if it stays text. `proven` are those of the other columns."""
    marks = tally.marks(allowed)
    if len(marks) < 2 or not tally.doubt:
        return next(iter(marks), None)
    if len(proven) == 1:
        return next(iter(proven))
    return "." if has_a_decimal_point(tally.doubt[1], points_are_usual) else None


class Findings:
    """Gives each column its facts, as `TextColumn` describes them, and collects the warnings that go with those."""

    def __init__(self, reader: CellReader, date_order: str | None) -> None:
        self._reader, self._date_order = reader, date_order
        self._amounts: list[str] = []
        self._texts: list[Notice] = []

    def facts_of(self, name: str, tally: CellCounts, reading: str) -> dict[str, Any]:
        facts: dict[str, Any] = {"date_order": self._date_order} if self._date_order else {}
        if reading == TEXT:
            return facts | self._why_text(name, tally)
        if tally.units:
            [(unit, first)] = tally.units.items()
            _, cell = tally.doubt or first
            [value] = self._reader.read(pa.array([cell]), reading, has_units=True).tolist()
            self._amounts.append(f"{cell!r} in {name!r} is {value:.15g}")
            facts["unit"] = unit
        return facts

    def notices(self) -> list[Notice]:
        notices = self._texts[:_MOST_NAMED]
        if self._amounts:
            rest = len(self._amounts) - _MOST_NAMED
            examples = "; ".join(self._amounts[:_MOST_NAMED]) + (f"; and so in {rest:,} more" if rest > 0 else "")
            notices.append(Notice(code="amounts_read", detail=f"Amounts were read as numbers: {examples}."))
        return notices

    def _why_text(self, name: str, tally: CellCounts) -> dict[str, int]:
        def tell(code: str, row: int, cell: str, more: str = ".") -> None:
            detail = f"Column {name!r} was read as text, not as numbers: row {row + 1} holds {cell[:100]!r}{more}"
            self._texts.append(Notice(code=code, detail=detail))

        allowed = self._reader.marks
        if tally.marks(allowed):
            if not tally.units or not tally.doubt:
                return {}
            advice = "Upload the table with decimal=point or decimal=comma."
            tell("odd_cell", *tally.doubt, f", which may have decimals or a thousands separator. {advice}")
            return {"odd_cell": tally.doubt[0]}
        if (clash := tally.clash()) and not set(allowed) <= set(tally.misfits):
            (first_row, first), (row, cell) = clash
            tell("mixed_units", row, cell, f", but row {first_row + 1} {first[:100]!r}. Give all in one unit.")
            return {"odd_cell": row, "other_unit": first_row}
        if odd := tally.odd_cell(allowed):
            tell("odd_cell", *odd)
            return {"odd_cell": odd[0]}
        return {}
