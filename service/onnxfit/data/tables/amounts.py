"""Reads sums of money and percentages, such as `$5`, `(1.200,50 €)` and `12%`, as numbers with a unit."""

import re
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from onnxfit.data.tables.spellings import GROUP_SPACES, MINUS, is_number

PERCENT = "%"
_SIGNS = "[A-Z]{0,2}[$]|[€£¥₹₩₽₺₪₫฿₱₦₴%]"
_CODES = (
    "USD|EUR|GBP|JPY|CHF|CAD|AUD|NZD|CNY|HKD|SGD|INR|KRW|SEK|NOK|DKK|PLN|CZK|HUF|RON|TRY|RUB|BRL|MXN|ZAR|AED|ILS"
    "|kr[.]?|zł|Kč|Ft"
)
_SAME_CURRENCY = {"EUR": "€", "GBP": "£", "INR": "₹", "US$": "USD", "kr.": "kr"}
_BLANK = "[ \u00a0\u202f\u2009]"
# Accountants put a loss in brackets, and write a dash for nothing.
_NUMBER = f"[-+{MINUS}(]?[.,]?[0-9](?:[0-9.,{GROUP_SPACES}]*[0-9])?[)]?|-"
# Letters need a blank beside the number, or an id such as CAD12 would pass.
_UNIT_FIRST = f"(?P<sign>[-+{MINUS}(]?)(?P<before>(?:{_SIGNS}){_BLANK}*|(?:{_CODES}){_BLANK}+)(?P<second>{_NUMBER})"
_UNIT_LAST = f"(?P<first>{_NUMBER})(?P<after>{_BLANK}*(?:{_SIGNS})|{_BLANK}+(?:{_CODES}))(?P<bracket>[)]?)"
_AMOUNT = re.compile(f"^(?:{_UNIT_FIRST}|{_UNIT_LAST})$")  # Arrow's regex engine takes this pattern too
_NUMBER_PARTS = ("sign", "second", "first", "bracket")


@dataclass(frozen=True)
class Amounts:
    """Cells, split into numbers and units. A cell that is not an amount stays as it is, with a null unit."""

    numbers: pa.Array  # as text
    units: pa.Array

    @classmethod
    def of(cls, cells: pa.Array) -> "Amounts":
        matches = pc.extract_regex(cells, _AMOUNT.pattern)

        def joined(*groups: str) -> pa.Array:
            return pc.binary_join_element_wise(*(pc.struct_field(matches, group) for group in groups), "")

        numbers = pc.replace_substring_regex(joined(*_NUMBER_PARTS), r"^\((.*)\)$", r"-\1")
        numbers = pc.if_else(pc.equal(numbers, "-"), "0", numbers)
        return cls(pc.coalesce(numbers, cells), pc.utf8_trim_whitespace(joined("before", "after")))

    def first_rows(self) -> dict[str, int]:
        """The first row of each unit."""
        rows: dict[str, int] = {}
        for unit in self.units.unique().drop_null().to_pylist():
            rows.setdefault(_SAME_CURRENCY.get(unit, unit), pc.index(self.units, unit).as_py())
        return rows

    def scaled(self) -> pa.Array:
        """The numbers as text, with percentages as fractions.

        It appends an exponent, because dividing 12.3 by 100 would differ from a workbook's 0.123 by a rounding error.
        """
        is_percent = pc.equal(self.units, PERCENT).fill_null(False)
        if not is_percent.true_count:
            return self.numbers
        return pc.if_else(is_percent, pc.binary_join_element_wise(self.numbers, "e-2", ""), self.numbers)


def is_amount(cell: str) -> bool:
    if not (match := _AMOUNT.match(cell)):
        return False
    number = "".join(match[group] or "" for group in _NUMBER_PARTS)
    return number == "-" or is_number(number.strip("()"))


def has_a_decimal_point(cell: str, points_are_usual: bool) -> bool:
    """Whether convention gives an ambiguous amount a decimal point, as it does `$1,200` but not `1.200 €`."""
    match = _AMOUNT.match(cell)
    if not match or PERCENT in cell:
        return points_are_usual and "." in cell
    return match["before"] in ("$", "£") or (bool(match["before"]) and "," in cell)
