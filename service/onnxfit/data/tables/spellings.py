"""How numbers, truth values and missing values are written. The patterns suit both Python and Arrow."""

import re

MARKS = (".", ",")
GROUP_SPACES = " \u00a0\u202f\u2009'\u2019"
MINUS = "\u2212"


def _number(decimal: str, thousands: str) -> str:
    group = f"[{thousands}{GROUP_SPACES}]"
    grouped = f"[1-9][0-9]{{0,2}}(?:{group}[0-9]{{3}})+|[1-9][0-9]?(?:,[0-9]{{2}})+,[0-9]{{3}}"  # the second is Indian
    whole = f"(?:[0-9]+|{grouped if thousands == ',' else grouped.partition('|')[0]})"
    digits = f"(?:{whole}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][-+]?[0-9]+)?"
    return f"^[-+{MINUS}]?(?:{digits}|(?i:inf|infinity))$"


NUMBER = {".": _number(".", ","), ",": _number(",", ".")}  # by decimal mark
DOUBTFUL = f"^[-+{MINUS}]?[1-9][0-9]{{0,2}}[.,][0-9]{{3}}(?:[eE].*)?$"  # a number with either mark, but not the same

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
    """Letters count only as a pair: a column of nothing but F more likely holds a sex or a grade."""
    letters = {word for word in words if len(word) == 1}
    return bool(words) and words <= TRUTH_WORDS and letters in (set(), {"t", "f"}, {"y", "n"})


def float_text(value: float, decimal: str) -> str:
    """Written so that it reads back as the same number, whatever marks the cells around it have."""
    digits, e, exponent = repr(value).partition("e")
    padding = "0" if _DOUBTFUL.match(digits) else ""  # four decimals are no group of thousands
    return digits.replace(".", decimal) + padding + e + exponent
