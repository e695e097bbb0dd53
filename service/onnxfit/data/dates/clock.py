"""Takes the time of day and its zone out of a date as it is written."""

import re
from functools import lru_cache

_HOURS_AHEAD = {
    **dict.fromkeys(("", "Z", "UT", "UTC", "GMT", "WET"), 0),
    **{"BST": 1, "WEST": 1, "CET": 1, "MEZ": 1, "CEST": 2, "MESZ": 2, "EET": 2, "EEST": 3, "MSK": 3},
    **{"HKT": 8, "SGT": 8, "JST": 9, "KST": 9, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13},
    **{"EDT": -4, "EST": -5, "CDT": -5, "CST": -6, "MDT": -6, "MST": -7, "PDT": -7, "PST": -8, "HST": -10},
}
_HALF = r"(?i:[ap]\.?\s?m\b\.?)"
_ZONE_NAME = r"(?!OCT|SEPT|SAT)(?:[A-Z]{1,4}T|UTC|MSK|MES?Z|Z)\b|[A-Z][a-z]+/[A-Za-z_/]+"
_CLOCK = re.compile(
    rf"""
    (?:(?<=\d)[T_]|(?<![\w.]))
    (?P<hour>\d\d?)(?=[:h\saApP])
    (?:[:h](?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?(?!\d)|(?=\s?{_HALF}))
    \s*(?P<half>{_HALF})?
    \s*(?P<zone>{_ZONE_NAME})?
    (?:\s*(?P<sign>[-+])(?P<hours>\d\d?)(?::?(?P<minutes>\d\d))?\b
        (?:\s*(?:\[[\w/+-]+\]|\([\w ]+\)|{_ZONE_NAME}))?  # the offset says it all
    )?
    """,
    re.VERBOSE,
)
_COMPACT = re.compile(r"(\d{8})[T_ -]?(\d\d)(\d\d)(\d\d)?(?!\d)")
_WITHOUT_COLONS = re.compile(r"(?<=\d[ T_])(\d\d?)[.-](\d\d)(?:[.-](\d\d))?")


def without_clock(text: str) -> tuple[str, float, str]:
    """Split the time of day off a date.

    Returns the rest of the text, the seconds after that day's start in UTC, and any zone whose offset is not known. An
    impossible time stays in the text, which then fails to read as a date.
    """
    if ":" not in text:
        text = _COMPACT.sub(lambda match: f"{match[1]} {match[2]}:{match[3]}:{match[4] or '00'}", text)
        text = _WITHOUT_COLONS.sub(lambda match: f"{match[1]}:{match[2]}:{match[3] or '00'}", text)
    match = _CLOCK.search(text)
    if not match or not (clock := _seconds(*match.groups(""))):
        return text, 0, ""
    return f"{text[: match.start()]} {text[match.end() :]}", *clock


@lru_cache(2**17)  # a long table has the same times day after day
def _seconds(
    hour: str, minute: str, second: str, half: str, zone: str, sign: str, hours_off: str, minutes_off: str
) -> tuple[float, str] | None:
    """Convert the groups of `_CLOCK` to seconds in UTC and any unknown zone. Returns None for an impossible time."""
    hours, minutes, seconds = int(hour), int(minute or 0), float(second.replace(",", ".") or 0)
    if hours > (12 if half else 24) or minutes > 59 or seconds >= 61:
        return None
    if half:
        hours %= 12
        if half[0] in "pP":
            hours += 12
    seconds += 3600 * hours + 60 * minutes
    if sign:
        ahead = 3600 * int(hours_off) + 60 * int(minutes_off or 0)
        if sign == "-":
            ahead = -ahead
        return seconds - ahead, ""
    if zone in _HOURS_AHEAD:
        return seconds - 3600 * _HOURS_AHEAD[zone], ""
    return seconds, zone
