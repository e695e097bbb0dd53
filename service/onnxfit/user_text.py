"""What text from a user's file or request needs before it is kept or shown."""

from collections import Counter
from typing import Any


def is_unicode(text: str) -> bool:
    """Python's strings may hold lone surrogates, which UTF-8 cannot."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def printable(text: str) -> str:
    """Spells out control characters and the like, which XML cannot hold and a terminal would obey."""
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook`, without which JSON's reader keeps a repeated key's last value in silence."""
    found = dict(pairs)
    if len(found) < len(pairs):
        repeated = next(key for key, count in Counter(key for key, _ in pairs).items() if count > 1)
        raise ValueError(f"the key {repeated[:100]!r} appears twice")
    return found
