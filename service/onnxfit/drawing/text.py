"""Shortens, escapes and measures text for a drawing."""

import html
from unicodedata import east_asian_width

from onnxfit.user_text import printable

_LONGEST_CAPTION = 48
_NARROW, _WIDE = frozenset(" !'(),./:;I[]fijlrt|"), frozenset("%@MWmw…")


def shortened(text: str, most: int) -> str:
    """Shorten text by cutting out its middle, since long names tend to differ at their ends."""
    if len(text) <= most:
        return text
    head = most // 3
    return f"{text[:head]}…{text[head + 1 - most :]}"


def caption(text: str) -> str:
    """Make text into one short, printable line."""
    return shortened(printable(text), _LONGEST_CAPTION)


def xml_text(text: str) -> str:
    """Escape text for an XML element's content or an attribute's value."""
    return html.escape(printable(text))


def text_width(text: str, font_size: float) -> float:
    """Estimate the width of text in a sans-serif font, generously. Only the viewer knows the real font."""
    return font_size * sum(map(_ems, text))


def _ems(character: str) -> float:
    if character in _NARROW:
        return 0.36
    if character in _WIDE or east_asian_width(character) in "WF":
        return 1.0
    return 0.72 if character.isupper() else 0.6
