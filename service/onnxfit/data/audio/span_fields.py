"""Reads one span from its fields, as tables, lists and label files name and spell them."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from onnxfit.data.audio.spans import Span

_UNIT = r"(?:time)?(?:(?P<milliseconds>ms|msec|millis|milliseconds)|(?P<samples>samples?)|s|secs?|seconds)?"
_START = re.compile(rf"(?:t|time|segment|speech|event)?(?:start|begin|onset|from){_UNIT}")
_END = re.compile(rf"(?:t|time|segment|speech|event)?(?:end|stop|offset|to){_UNIT}")
_DURATION = re.compile(rf"(?:duration|dur){_UNIT}")
_LABELS = (
    *("label", "labels", "class", "eventlabel", "event", "target", "category", "tag", "annotation", "classname"),
    *("labelname", "eventname", "eventtype", "eventclass", "soundevent", "species", "classid", "labelid"),
)
_LONGEST_LABEL = 200


@dataclass(frozen=True)
class SpanFields:
    """Which of a table's columns, or of an object's keys, make a span."""

    start: str
    end: str
    label: str | None

    @classmethod
    def among(cls, names: Iterable[str]) -> Self | None:
        """Find the fields by their names. Returns None unless there is a start, and an end or a duration."""
        plain = {_plain(name): name for name in names}
        start = next(filter(_START.fullmatch, plain), None)
        end = next(filter(_END.fullmatch, plain), None) or next(filter(_DURATION.fullmatch, plain), None)
        if not (start and end):
            return None
        return cls(plain[start], plain[end], next((plain[name] for name in _LABELS if name in plain), None))

    def span(self, values: Mapping[str, Any], rate: int) -> Span | None:
        """Read one span of a clip of this rate, or None if it has no times. Raises `ValueError` for a faulty one."""
        start, end = (_in_seconds(name, values[name], rate) for name in (self.start, self.end))
        if math.isnan(start) and math.isnan(end):
            return None
        if _DURATION.fullmatch(_plain(self.end)):
            end += start
        return checked_span(start, end, values[self.label] if self.label else "")

    def segment(self, values: Mapping[str, Any], rate: int) -> Span | None:
        """Like `span`, but a row with only a duration starts at 0, as in NeMo's manifests."""
        if math.isnan(_number(values[self.start])) and not math.isnan(_number(values[self.end])):
            values = {**values, self.start: 0}
        return self.span(values, rate)


def is_a_time(value: Any) -> bool:
    """Whether a cell holds a time within a clip, or nothing."""
    try:
        _number(value)
    except ValueError:
        return False
    return True


def checked_span(start: Any, end: Any, label: Any = "") -> Span:
    """Make a span of two times in seconds, which may be text. Raises `ValueError` if they are none."""
    start, end = _number(start), _number(end)
    if not (math.isfinite(start) and math.isfinite(end)):
        raise ValueError("a span needs both a start and an end")
    if end < start:
        raise ValueError(f"the span from {start:g} to {end:g} s ends before it starts")
    return Span(max(start, 0), max(end, 0), _label(label))


def _plain(name: str) -> str:
    return re.sub(r"[^a-z]", "", name[:100].lower())


def _in_seconds(name: str, value: Any, rate: int) -> float:
    """Convert a time by the unit in its field's name, such as `start_ms`."""
    match = next(filter(None, (pattern.fullmatch(_plain(name)) for pattern in (_START, _END, _DURATION))))
    return _number(value) / {"milliseconds": 1000, "samples": rate}.get(match.lastgroup or "", 1)


def _number(value: Any) -> float:
    """Read a number, also with a decimal comma or as `minutes:seconds`. An empty cell gives NaN."""
    if value is None or value == "":
        return math.nan
    try:
        total = 0.0
        for part in str(value)[:100].replace(",", ".").split(":"):
            total = 60 * total + float(part)
    except ValueError:
        raise ValueError(f"{str(value)[:100]!r} is not a time") from None
    return total


def _label(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1:  # as Label Studio writes it
        value = value[0]
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    label = str(value).strip().encode(errors="replace").decode()
    if len(label) > _LONGEST_LABEL or "\0" in label:
        raise ValueError(f"the label that begins {label[:50]!r} has a NUL, or over {_LONGEST_LABEL} characters")
    return label
