"""Parses the files that list a recogniser's alphabet, and tells them from other files of their names."""

import json
import re
from collections.abc import Iterable
from typing import NamedTuple

from onnxfit.user_text import is_unicode

MOST_VOCABULARY_BYTES = 2**24
MOST_SYMBOLS = 2**20
_LONGEST_SYMBOL = 32  # of a file that is found by its name alone
_USUAL_NAMES = ("vocab.json", "tokens.txt")
_DICTIONARY = re.compile(r".*(dict|keys|charset|alphabet|vocab).*\.txt", re.IGNORECASE)
_NUMBERED = re.compile(r"(.*?)[ \t]([0-9]{1,7})[ \t]*")


class Vocabulary(NamedTuple):
    """The symbols of a vocabulary file, in the order of the model's classes."""

    symbols: list[str | None]  # None where the file skips a number
    is_numbered: bool  # if not, it may leave out the blank and the space, as PaddleOCR's dictionaries do

    @property
    def has_mostly_characters(self) -> bool:
        return 2 * sum(len(symbol or "") == 1 for symbol in self.symbols) > len(self.symbols)


def parse_vocabulary(text: str) -> Vocabulary:
    """Parse a JSON object of numbers, a JSON list, lines of a symbol and its number, or lines of one symbol each.

    Raises `ValueError` with the fault, worded to follow the file's name.
    """
    text = text.removeprefix("\ufeff")
    if re.match(r'\s*[{[]\s*".*"', text) and (vocabulary := _from_json(text)):
        return vocabulary
    # `splitlines` would also split at characters that a dictionary may list.
    lines = text.replace("\r\n", "\n").rstrip("\n").split("\n")
    if len(lines) > MOST_SYMBOLS:
        raise ValueError(f"has more than {MOST_SYMBOLS:,} lines")
    pairs = [pair for line in lines if (pair := _NUMBERED.fullmatch(line))]
    if len(pairs) == len(lines):
        return _in_order([(pair[1].strip(" \t") or " ", int(pair[2])) for pair in pairs])
    if len(lines) == 1:  # all characters in one line
        lines = list(lines[0])
    if len(lines) < 2:
        raise ValueError("lists fewer than two symbols")
    return Vocabulary(list(lines), is_numbered=False)


def vocabulary_names(names: Iterable[str]) -> list[str]:
    """Pick the files of one folder that may be its model's vocabulary. Of several dictionaries, none is picked."""
    names = set(names)
    dictionaries = list(filter(_DICTIONARY.fullmatch, names))
    usual = [name for name in _USUAL_NAMES if name in names]
    return usual + dictionaries if len(dictionaries) == 1 else usual


def is_an_alphabet(content: bytes, beside_a_tokenizer: bool) -> bool:
    """Whether a file that was found by its name belongs to the model. Any program may keep secrets in a `keys.txt`."""
    try:
        text = content.decode()
        vocabulary = parse_vocabulary(text)
    except ValueError:
        return False
    if len(text.split()) == 1 and not vocabulary.is_numbered:  # one word, which was split into its characters
        return False
    if any(len(symbol or "") > _LONGEST_SYMBOL for symbol in vocabulary.symbols):
        return False
    return vocabulary.has_mostly_characters or (vocabulary.is_numbered and not beside_a_tokenizer)


def _from_json(text: str) -> Vocabulary | None:
    """Parse JSON. Returns None for a dictionary that merely begins with a bracket and a quote."""
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        if re.search(r'"\s*:\s*[0-9]+\s*,', text):
            raise ValueError("is not valid JSON") from None
        return None
    if isinstance(content, list) and all(isinstance(symbol, str) for symbol in content):
        return _in_order([(symbol, place) for place, symbol in enumerate(content)])._replace(is_numbered=False)
    if isinstance(content, dict) and all(type(number) is int for number in content.values()):
        return _in_order(list(content.items()))
    raise ValueError("must give each symbol its number, for one language")


def _in_order(numbered: list[tuple[str, int]]) -> Vocabulary:
    by_number = {number: symbol for symbol, number in numbered}
    if not all(map(is_unicode, by_number.values())):
        raise ValueError("has a symbol that is not valid Unicode text")
    if min(by_number) < 0 or max(by_number) >= min(2 * len(by_number), MOST_SYMBOLS):
        raise ValueError(f"must number its symbols from 0, and have at most {MOST_SYMBOLS:,}")
    return Vocabulary([by_number.get(number) for number in range(max(by_number) + 1)], is_numbered=True)
