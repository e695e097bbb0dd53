"""How numbers, truth values and missing values are written. The patterns suit both Python and Arrow."""

import re

MARKS = (".", ",")
GROUP_SPACES = " \u00a0\u202f\u2009'\u2019"
MINUS = "\u2212"


def _number(decimal: str, thousands: str) -> str:
    """The pattern of a number with this decimal mark and this thousands separator."""
    groupings = [f"[1-9][0-9]{{0,2}}(?:[{marks}][0-9]{{3}})+" for marks in (thousands, GROUP_SPACES)]
    if thousands == ",":
        groupings.append("[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}")  # as in India
    plain = f"(?:[0-9]+(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][-+]?[0-9]+)?"
    digits = f"{plain}|(?:{'|'.join(groupings)})(?:[{decimal}][0-9]*)?"
    return f"^[-+{MINUS}]?(?:{digits}|(?i:inf|infinity))$"


NUMBER = {".": _number(".", ","), ",": _number(",", ".")}  # by decimal mark
DOUBTFUL = f"^[-+{MINUS}]?[1-9][0-9]{{0,2}}[.,][0-9]{{3}}$"  # such as 1.234, whose value depends on the decimal mark

MISSING = (
    *("NA", "N/A", "n/a", "N/a", "na", "n.a.", "N.A.", "<NA>", "NaN", "nan", "NAN", "-nan", "NaT", "NULL", "null"),
    *("Null", "\\N", "#N/A", "#NA", "#NV", "#NULL!", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NAME?"),
)
# Among words, these may well be a class.
MISSING_AMONG_NUMBERS = (
    *("None", "none", "NONE", "nil", "missing", "Missing", "undefined", "Na", "k.A.", "?", ".", "..", "-", "--"),
    *("\u2013", "\u2014"),
)

TRUE_WORDS = ("true", "yes", "wahr", "ja", "vrai", "oui", "verdadero", "t", "y")
FALSE_WORDS = ("false", "no", "falsch", "nein", "faux", "non", "falso", "f", "n")
TRUTH_WORDS = frozenset(TRUE_WORDS + FALSE_WORDS)

_DOUBTFUL = re.compile(DOUBTFUL)
_NUMBERS = {mark: re.compile(pattern) for mark, pattern in NUMBER.items()}


def is_number(cell: str, marks: tuple[str, ...] = MARKS) -> bool:
    return any(_NUMBERS[mark].match(cell) for mark in marks)


def is_missing(cell: str) -> bool:
    return not cell or cell in MISSING or cell in MISSING_AMONG_NUMBERS


def are_truth_values(words: set[str]) -> bool:
    """Whether a column's distinct words, in lower case, all mean true or false.

    Single letters count only as a pair: a column of nothing but F more likely holds a sex or a grade.
    """
    letters = {word for word in words if len(word) == 1}
    return bool(words) and words <= TRUTH_WORDS and letters in (set(), {"t", "f"}, {"y", "n"})


def float_text(value: float, decimal: str) -> str:
    """Write a float so that it reads back as the same number, whatever marks the cells around it have."""
    text = repr(value).replace(".", decimal)
    if _DOUBTFUL.match(text):
        return text + "0"  # four decimals cannot be mistaken for a group of thousands
    return text
