"""Parses a date without its time of day, such as `3rd Feb 2026`, `03/02/26` or `Q1 2026`, in every possible way."""

import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, timedelta

# The orders of a date's parts. `Jan-26` is a month and a year as Excel writes them, but might be a day with no year.
DMY, MDY, YMD, NO_YEAR = "dmy", "mdy", "ymd", "md"
ORDERS = (MDY, DMY, YMD, NO_YEAR)
NAMED_DAY, NAMED_MONTH = "31-Jan-26", "Jan-26"  # the forms in doubt that have a month's name; others go by their mark

_MONTHS = (  # in English, German, French, Spanish, Italian, Portuguese and Dutch, without accents
    "january januar janner janvier enero gennaio janeiro januari",
    "february februar fevrier febrero febbraio fevereiro februari",
    "march marz maerz mrz mars marzo marco maart mrt",
    "april avril abril aprile",
    "may mai mayo maggio maio mei",
    "june juni juin junio giugno junho",
    "july juli juillet julio luglio julho",
    "august aout agosto augustus",
    "september septembre septiembre settembre setembro",
    "october oktober octobre octubre ottobre outubro",
    "november novembre noviembre novembro",
    "december dezember decembre diciembre dicembre dezembro",
)
_WEEKDAYS = (
    *("monday", "tuesday", "wednesday", "weds", "thursday", "friday", "saturday", "sunday"),
    *("montag", "dienstag", "mittwoch", "donnerstag", "freitag", "samstag", "sonntag"),
    *("lundi", "mardi", "mercredi", "jeudi", "vendredi", "samedi", "dimanche"),
    *("lunes", "martes", "miercoles", "jueves", "viernes", "sabado", "domingo"),
)
_FILLERS = {"st", "nd", "rd", "th", "er", "o", "of", "the", "at", "de", "del", "den", "um", "uhr", "le", "a", "fy"}
_PERIODS = {"q": "Q", "qtr": "Q", "quarter": "Q", "h": "H", "w": "W", "wk": "W", "week": "W", "kw": "W", "cw": "W"}
_PERIODS |= {"m": "P"}  # a month by its number, as in 2026M01
_TOKEN = re.compile(r"[0-9]+|[a-z]+")
_ALLOWED = re.compile(r"[0-9a-z\s_/.,:'\u2019()年月日-]*")
_COMPACT = re.compile(r"((?:19|20)\d\d)(0[1-9]|1[0-2])(\d\d)?")
_COMPACT_YEAR_LAST = re.compile(r"(\d\d)(\d\d)((?:19|20)\d\d)")
_SHORT = re.compile(r"\d\d?([-/.])\d\d?\1\d\d")  # three short numbers need a date's punctuation
_LIKE_A_VERSION = re.compile(r"[1-9]\.[1-9]\d?\.\d\d|1[0-2]\.[1-9]\.\d\d")
_MONTH_AND_SHORT_YEAR = re.compile(r"[a-z]+\.?(-| ?['\u2019])\d\d")
_FIRST_OF_LAST_CENTURY = 50


@dataclass(frozen=True)
class Day:
    """The dates that a text may mean, one for each possible order of its parts. A period means its first day."""

    readings: dict[str, date]
    form: str = ""  # dates of one form share their order; empty where the text itself tells it
    may_be_a_version: bool = False  # as 1.2.10 is, unless the cells around it are plainly dates


def read_day(text: str) -> Day | None:
    """Parse a date that has no time of day. Returns None if the text is not one."""
    text = _without_accents(text).strip(" ,")
    if not _ALLOWED.fullmatch(text):
        return None
    tokens = _tokens(text)
    kinds = "".join(map(_kind, tokens))
    numbers = [int(token) if token.isdigit() else _month(token) for token in tokens if token not in _PERIODS]
    form = ""
    orders: dict[str, Callable[[], date]]
    match kinds, numbers:
        case (("YNN" | "YMN"), [year, month, day]) | ("NMY", [day, month, year]) | ("MNY", [month, day, year]):
            orders = {YMD: lambda: date(year, month, day)}
        case "MNN", [month, day, year]:
            orders = {MDY: lambda: date(_in_full(year), month, day)}
        case "NMN", [first, month, last]:
            form = NAMED_DAY
            orders = {DMY: lambda: date(_in_full(last), month, first), YMD: lambda: date(_in_full(first), month, last)}
        case (("NNY" | "NNN"), [first, second, last]) if kinds == "NNY" or _SHORT.search(text):
            form = next((mark for mark in "/-." if mark in text), " ")
            orders = {
                MDY: lambda: date(_in_full(last), first, second),
                DMY: lambda: date(_in_full(last), second, first),
            }
            if kinds == "NNN" and len(tokens[0]) == 2:
                orders[YMD] = lambda: date(_in_full(first), second, last)
        case "MN", [month, last] if _MONTH_AND_SHORT_YEAR.fullmatch(text):
            form = NAMED_MONTH
            orders = {MDY: lambda: date(_in_full(last), month, 1)}
            if "-" in text:
                orders[NO_YEAR] = lambda: date(2000, month, last)
        case _:
            orders = {YMD: lambda: _start_of_period(kinds, numbers)}
    readings = {}
    for order, make in orders.items():
        with suppress(ValueError, OverflowError):
            readings[order] = make()
    if not readings:
        return None
    return Day(readings, form, bool(_LIKE_A_VERSION.fullmatch(text)))


def _start_of_period(kinds: str, numbers: list[int]) -> date:
    """The first day of a month, a quarter, a half-year or a week, or a day given by its number.

    Raises ValueError if the parts are none of these.
    """
    match kinds, numbers:
        case (("YN" | "YM" | "YPN"), [year, month]) | (("NY" | "MY"), [month, year]):
            return date(year, month, 1)
        case ("YQN", [year, quarter]) | (("QNY" | "NQY" | "QNN" | "NQN"), [quarter, year]) if quarter <= 4:
            return date(_in_full(year), 3 * quarter - 2, 1)
        case "NQN", [year, quarter]:
            return date(_in_full(year), 3 * quarter - 2, 1)
        case ("YHN", [year, half]) | (("HNY" | "NHY"), [half, year]):
            return date(year, 6 * half - 5, 1)
        case ("YWN", [year, week]) | ("WNY", [week, year]):
            return _start_of_week(year, week)
        case "YWNN", [year, week, weekday]:
            return date.fromisocalendar(year, week, weekday)
        case "YD", [year, day] if 1 <= day <= date(year, 12, 31).timetuple().tm_yday:
            return date(year, 1, 1) + timedelta(day - 1)
    raise ValueError(kinds)


def _start_of_week(year: int, week: int) -> date:
    """The first day of an ISO week. Other calendars have a week 0 or 53 in any year, which goes at that end of it."""
    if week == 0:
        return date.fromisocalendar(year, 1, 1) - timedelta(1)
    if week == 53:
        return date.fromisocalendar(year, 52, 1) + timedelta(5)
    return date.fromisocalendar(year, week, 1)


def _tokens(text: str) -> list[str]:
    """The numbers and the words that tell the day."""
    tokens = [token for token in _TOKEN.findall(text) if token not in _FILLERS]
    if len(tokens) == 1 and (match := _COMPACT.fullmatch(tokens[0]) or _COMPACT_YEAR_LAST.fullmatch(tokens[0])):
        return [part for part in match.groups() if part]
    if len(tokens) == 4 and _is_weekday(tokens[0]):
        return tokens[1:]
    if len(tokens) == 4 and _is_weekday(tokens[-1]):
        return tokens[:-1]
    return tokens


def _kind(token: str) -> str:
    """Classify a token with one letter.

    Y is a year, D a day of the year, N a shorter number, and M a month's name. Q, H, W and P name a period.
    """
    if token.isdigit():
        if len(token) == 4 and (token[0] in "12" or token == "9999"):  # databases use 9999 for "never"
            return "Y"
        return {1: "N", 2: "N", 3: "D"}.get(len(token), "?")
    if token in _PERIODS:
        return _PERIODS[token]
    return "M" if _month(token) else "?"


def _month(word: str) -> int:
    """The number of the one month whose name begins so, or else 0."""
    months = [number for number, names in enumerate(_MONTHS, 1) if f" {word}" in f" {names}"]
    return months[0] if len(months) == 1 and len(word) >= 3 else 0


def _is_weekday(word: str) -> bool:
    return len(word) >= 2 and any(name.startswith(word) for name in _WEEKDAYS)


def _in_full(year: int) -> int:
    """Expand a two-digit year, to one from 1950 to 2049."""
    if year >= 100:
        return year
    return year + (1900 if year >= _FIRST_OF_LAST_CENTURY else 2000)


def _without_accents(text: str) -> str:
    return "".join(each for each in unicodedata.normalize("NFKD", text.lower()) if not unicodedata.combining(each))
