"""Makes any text fit to show."""

import html
from unicodedata import east_asian_width

from onnxfit.user_text import printable

_LONGEST_CAPTION = 48
_NARROW, _WIDE = frozenset(" !'(),./:;I[]fijlrt|"), frozenset("%@MWmw…")


def shortened(text: str, most: int) -> str:
    """Cuts out the middle, since long names tend to differ at their ends."""
    head = most // 3
    return text if len(text) <= most else f"{text[:head]}…{text[head + 1 - most :]}"


def caption(text: str) -> str:
    """One short line."""
    return shortened(printable(text), _LONGEST_CAPTION)


def xml_text(text: str) -> str:
    """For an element's content or an attribute's value."""
    return html.escape(printable(text))


def text_width(text: str, font_size: float) -> float:
    """A generous guess for a sans-serif font. Only the viewer knows the real one."""
    return font_size * sum(map(_ems, text))


def _ems(character: str) -> float:
    if character in _NARROW:
        return 0.36
    if character in _WIDE or east_asian_width(character) in "WF":
        return 1.0
    return 0.72 if character.isupper() else 0.6
