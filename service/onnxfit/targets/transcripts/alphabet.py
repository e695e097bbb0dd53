"""A recogniser's alphabet, which turns texts into labels and labels into texts."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from onnxfit.data.lazy import Array

_WORD_START = "\u2581"  # SentencePiece's mark
_SPACES = (" ", "<space>", "[space]", "<sp>", _WORD_START)
_SPECIAL = re.compile(r"<.+>|\[.+\]")
# What word processors put in the place of the keys that were typed.
_PLAIN_FORMS = dict.fromkeys("\u2018\u2019\u02bc", "'") | dict.fromkeys("\u201c\u201d\u201e", '"')
_PLAIN_FORMS |= dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-")


class Alphabet:
    """The symbols of an output's classes. A symbol is a character, a piece of a word, or a unit such as a phoneme."""

    def __init__(self, classes: Sequence[str | int], blank: int, ignored: str = "") -> None:
        self.blank, self._ignored = blank, frozenset(ignored)
        self._symbols = [str(name) for name in classes]
        self._symbols[blank] = ""
        # A symbol that is listed twice has its last label, as in PaddleOCR.
        self.labels = {symbol: label for label, symbol in enumerate(self._symbols) if symbol}
        self._plain = [symbol for symbol in self.labels if not _SPECIAL.fullmatch(symbol)]
        self._marks_word_starts = any(len(symbol) > 1 and symbol[0] == _WORD_START for symbol in self._plain)
        self._space = self._find_space()
        # Phonemes and whole words are written with spaces between them.
        self._has_units = self._space is None and 2 * sum(len(symbol) > 1 for symbol in self._plain) > len(self._plain)
        self._forms: dict[str, str] = {}

    def pieces(self, text: str) -> list[str]:
        """Split a text into symbols, respelt where the alphabet needs that. What it lacks stays, and is in no label."""
        pieces = self._split(text)
        if all(piece in self.labels and piece not in self._ignored for piece in pieces):
            return pieces
        kept = (piece for piece in self._split(unicodedata.normalize("NFC", text)) if piece not in self._ignored)
        separator = " " if self._has_units else ""
        respelt = separator.join(" " if piece == self._space else self._respelt(piece) for piece in kept)
        if self._ignored or self._marks_word_starts:
            respelt = " ".join(respelt.split())
        return self._split(respelt)

    def characters(self, labels: Sequence[int]) -> Sequence[str]:
        """What the character error rate counts: a text's characters, or its units."""
        symbols = [self._symbols[label] for label in labels]
        if self._has_units:
            return symbols
        return "".join(symbols).replace(self._space or " ", " ").strip()

    def words(self, labels: Sequence[int]) -> Sequence[str]:
        """What the word error rate counts."""
        characters = self.characters(labels)
        return characters.split() if isinstance(characters, str) else characters

    def _find_space(self) -> str | None:
        if self._marks_word_starts:
            return _WORD_START
        if space := next((symbol for symbol in _SPACES if symbol in self.labels), None):
            return space
        # Speech models write a bar between words. In an alphabet of all printable characters, it is one of them.
        return "|" if "|" in self.labels and "{" not in self.labels else None

    def _split(self, text: str) -> list[str]:
        if self._has_units:
            return text.split()
        if self._marks_word_starts and text:
            text = " " + text
        return self._longest_symbol.findall(text.replace(" ", self._space or " "))

    @cached_property
    def _longest_symbol(self) -> re.Pattern[str]:
        """Matches the longest symbol that comes next, or else any one character."""
        longer = sorted((symbol for symbol in self.labels if len(symbol) > 1), key=len, reverse=True)
        return re.compile("|".join([*map(re.escape, longer), "."]), re.DOTALL)

    def _respelt(self, piece: str) -> str:
        """The form of a character or a unit that the alphabet has, or else the piece as it is."""
        if piece in self.labels:
            return piece
        if piece not in self._forms:
            self._forms[piece] = next(filter(self._can_spell, self._other_forms(piece)), piece)
        return self._forms[piece]

    def _other_forms(self, piece: str) -> list[str]:
        if piece.isspace():
            return [" "]
        if len(piece) == 1 and unicodedata.category(piece) == "Cf":  # invisible, as a soft hyphen is
            return [""]
        forms = [piece, _PLAIN_FORMS.get(piece, piece)]
        forms += [unicodedata.normalize(form, piece) for form in ("NFKC", "NFD", "NFKD")]
        # An alphabet with both cases tells them apart, so a letter that it lacks is not its other case.
        letters = "".join(self._plain)
        if letters.isupper():
            forms += [form.upper() for form in forms]
        elif letters.islower():
            forms += [form.lower() for form in forms]
        return forms

    def _can_spell(self, form: str) -> bool:
        if form == " ":
            return self._space is not None
        return form in self.labels or (not self._has_units and all(each in self.labels for each in form))


def collapsed(path: Array, blank: int) -> list[int]:
    """Decode each frame's best class: repeats merge, and then the blanks go."""
    is_new = np.diff(path, prepend=blank) != 0
    return list(path[is_new & (path != blank)].tolist())
