"""Checks and escapes text from a user's file or request, before it is stored or shown."""

from collections import Counter
from typing import Any


def is_unicode(text: str) -> bool:
    """Whether the text can be encoded as UTF-8. Python's strings may hold lone surrogates, which cannot."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def printable(text: str) -> str:
    """Escape control characters and the like, which XML cannot hold and a terminal would obey."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object, and refuse a repeated key.

    Use it as `object_pairs_hook`. By default, `json` silently keeps the last value of such a key.
    """
    by_key = dict(pairs)
    if len(by_key) < len(pairs):
        repeated = next(key for key, count in Counter(key for key, _ in pairs).items() if count > 1)
        raise ValueError(f"the key {repeated[:100]!r} appears twice")
    return by_key
