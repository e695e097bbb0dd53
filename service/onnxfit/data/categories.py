"""Matches a column's cells to a list of known names, however the file spells them."""

import math
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np

from onnxfit.data.lazy import Array, Column, TextColumn
from onnxfit.data.tables import spellings


@dataclass(frozen=True)
class DistinctValues:
    """A column of single values, dictionary-encoded: its distinct values, and each row's position among them."""

    values: list[Any]
    codes: Array
    guesses_gaps: bool  # whether `NA` and the like are missing, unless they are known names

    @classmethod
    def of(cls, column: Column) -> "DistinctValues":
        if isinstance(column, TextColumn):
            encoded = column.in_arrow().dictionary_encode()
            guesses_gaps = "as_typed" in column.facts and "quoted" not in column.facts
            return cls(encoded.dictionary.to_pylist(), encoded.indices.to_numpy(), guesses_gaps)
        values, codes = np.unique(np.ravel(column[:]), return_inverse=True)
        if values.dtype.kind == "f":
            values = values.astype(str).astype(float)  # a float32's 1.1 is then a float64's too
        return cls(values.tolist(), codes, guesses_gaps=False)

    def count(self, names: Sequence[Any]) -> Counter[Any]:
        """Count the rows of each name. `names` has one for each of the distinct values."""
        counts: Counter[Any] = Counter()
        for name, rows in zip(names, np.bincount(self.codes).tolist(), strict=True):
            counts[name] += rows
        return counts

    def spelt_as(self, known: Sequence[str]) -> list[str | None]:
        """Map each distinct value to the known name that it means, else to its own text, or to None if missing."""
        exact = set(known)
        by_letters = _unambiguous(known, _letters)
        # Where the file tells 1.1 from 1.10, they are two codes, and only the very spelling counts.
        in_file = _unambiguous(map(text_of, self.values), _number)
        by_number = {number: name for number, name in _unambiguous(known, _number).items() if number in in_file}
        names: list[str | None] = []
        for text in map(text_of, self.values):
            if text in exact:
                names.append(text)
                continue
            name = by_letters.get(_letters(text), by_number.get(_number(text)))
            if name is not None:
                names.append(name)
            elif not text or (self.guesses_gaps and text in spellings.MISSING):
                names.append(next((each for each in ("", "nan") if each in exact), None))  # as encoders name a gap
            else:
                names.append(text)
        return names


def text_of(value: Any) -> str:
    """Write a value as it would be typed. Whole floats get no decimals, as a missing value makes integers floats."""
    if isinstance(value, float):
        if math.isnan(value):
            return ""
        return repr(value).removesuffix(".0")
    return str(value)


def _letters(text: str) -> str:
    """Normalise text, so that letter case and spacing do not count."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def _number(text: str) -> Decimal | None:
    """The value of a plain number. With an exponent, a code such as `1E5` is more likely a name."""
    text = text.strip().replace(",", ".")
    digits = text.removeprefix("-").removeprefix("+").replace(".", "", 1)
    is_plain = digits.isascii() and digits.isdigit() and text.count("-") + text.count("+") <= 1
    return Decimal(text) if is_plain else None


def _unambiguous(names: Iterable[str], key: Callable[[str], Hashable]) -> dict[Hashable, str]:
    """Index names by `key`, leaving out those whose key is None or is shared."""
    groups = defaultdict(set)
    for name in names:
        groups[key(name)].add(name)
    return {value: group.pop() for value, group in groups.items() if value is not None and len(group) == 1}
