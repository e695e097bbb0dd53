"""Tells a row of units, such as `kg` and `[°C]`, from a table's first row of data."""

import re
import unicodedata

from onnxfit.data.tables.amounts import is_amount
from onnxfit.data.tables.spellings import is_missing, is_number

# T and M are not among them, as they also stand for a trace and for a missing reading.
_METRIC = "[pnμumcdhkMGT]?(?:m|g|s|l|L|t|A|V|W|Wh|Ah|VA|J|N|Nm|Pa|Hz|mol|bar|cal|eV|Ω|S|Sv|Gy|Bq|B|bit|bps|rad|lm|lx)"
_SYMBOLS = "[%‰$€£¥₹#°]|[°o] ?[CFKNE]|[CFKhdyaU]|[mμun]M|[μunp]F|mH"
_WORDS = (
    "deg(?:ree)?s?(?:[ _]?(?:[cfk]|celsius|fahrenheit|north|east))?|celsius|fahrenheit|kelvin|percent|pct|pp[mbt]|ph"
    "|(?:kilo|centi|milli|micro)?(?:met(?:er|re)|gram|lit(?:er|re)|second|watt|volt|amp|ohm|byte|joule|newton)s?"
    "|(?:sec|min|minute|hr|hour|day|week|wk|month|year|yr|lb|pound|ton|tonne|mile|knot|kt|acre|gallon|pixel)s?"
    "|kg|km|kw|kwh|mwh|hpa|kpa|mbar|in|inch|inches|ft|feet|yd|mi|oz|gal|ha|cc|hp|psi|atm|mmhg|inhg|torr|btu|db|dba|dbm"
    "|mph|kph|kmh|mpg|rpm|bpm|fps|gpm|cfm|cfs|ntu|psu|iu|px|kb|pcs|pieces|counts?|units?|points|ratio|fraction"
    "|usd|eur|gbp|chf|jpy|dollars?|euros?|unitless|dimensionless"
)
_FACTOR = rf"(?:{_METRIC}|{_SYMBOLS}|(?i:{_WORDS}))\.?(?:(?:\^|\*\*)?[-\u2212]?[1-4])?"
_ONE_UNIT = re.compile(_FACTOR)
_BETWEEN_FACTORS = re.compile(r" per |(?<!\*)\*(?!\*)|[/·⋅ ()]")
_TIME_FORMAT = re.compile(r"UTC|GMT|TS|(?i:(?:yy|mm|dd|hh|jj|tt)[ymdhsjt]*(?:[-/.: ][ymdhsjt]+)*)")
_IN_BRACKETS = re.compile(r"\[(.*)\]|\((.*)\)")
_NO_UNIT = re.compile(r"[\[(]?[-\u2013\u2014]?[\])]?")
_CAPTION = re.compile(r"#? ?(units?|einheit(en)?|unités?|unidad(es)?):?", re.IGNORECASE)
_LONGEST = 40


def unit_of(cell: str) -> str:
    """The unit in a cell, without its brackets. It is empty where the cell stands for no unit."""
    unit = cell
    if match := _IN_BRACKETS.fullmatch(cell):
        unit = (match[1] or match[2] or "").strip()
    return "" if is_missing(unit) else unit


def is_units_row(cells: list[str], below: list[list[str]]) -> bool:
    """Whether a row holds units: none of its cells could be data, and units stand above the numbers.

    In doubt, a row is data.
    """
    if all(_NO_UNIT.fullmatch(cell) for cell in cells):  # unless that is how the table writes its gaps
        return bool(below) and not any(cell and cell in row for cell in set(cells) for row in below)
    above_numbers = []
    for position, cell in enumerate(cells):
        if not unit_of(cell) or (position == 0 and _CAPTION.fullmatch(cell) and _is_alone(cell, below)):
            continue
        column = [row[position] for row in below if position < len(row) and not is_missing(row[position])]
        if len(cell) > _LONGEST or _is_quantity(cell) or cell in column:
            return False
        if 2 * sum(map(_is_quantity, column)) > len(column):
            above_numbers.append(cell)
        elif not _is_unit_of_text(cell, column):
            return False
    known = sum(_is_known(unit_of(cell)) for cell in above_numbers)
    # One word in brackets may be a remark, such as (pending). Several different ones are a convention.
    in_brackets = {cell for cell in above_numbers if _IN_BRACKETS.fullmatch(cell) and not is_number(unit_of(cell))}
    return len(in_brackets) > 1 or (known > 0 and 2 * known >= len(above_numbers))


def _is_alone(cell: str, below: list[list[str]]) -> bool:
    return all(row[0] != cell for row in below)


def _is_quantity(cell: str) -> bool:
    return is_number(cell) or is_amount(cell)


def _is_unit_of_text(cell: str, column: list[str]) -> bool:
    """Whether a cell above a column of text is a unit or a date format. Above words, even `m` may be a word."""
    if _IN_BRACKETS.fullmatch(cell):
        return not any(map(_IN_BRACKETS.fullmatch, column))
    if all(re.search(r"\d", text) for text in column):  # dates, or nothing yet
        return bool(_TIME_FORMAT.fullmatch(cell)) or _is_known(cell)
    return False


def _is_known(unit: str) -> bool:
    """Whether a unit is a product or a quotient of known ones, such as `kg/m²`."""
    plain = unicodedata.normalize("NFKC", unit).removeprefix("1/")  # ² becomes 2, and ℃ becomes °C
    factors = [factor for factor in _BETWEEN_FACTORS.split(plain) if factor]
    return bool(factors) and all(map(_ONE_UNIT.fullmatch, factors))
