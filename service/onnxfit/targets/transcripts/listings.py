"""Finds the list of a recogniser's symbols, and fits it to the classes of an output."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from onnxfit.errors import InvalidSpec
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import BLANK_KEY, CLASSES_KEY, Label, recorded
from onnxfit.graph.outputs.class_lists import exporters_classes

BLANK = "<blank>"
# Best first: a model with a blank of its own may pad with another symbol.
_BLANK_NAMES = (r"[<\[]?(ctc_?)?(blank|blk)[>\]]?", r"[<\[]pad[>\]]", r"<eps>|")
_MOST_ADDED_TOKENS = 4  # transformers appends its special tokens to those in `vocab.json`


class Listing(NamedTuple):
    """A list of symbols as its source gives it."""

    symbols: Sequence[Label | None]  # None where it skips a number
    source: str  # for a message
    is_numbered: bool = False  # each symbol's place is its class, so nothing can be put before it
    is_a_dictionary: bool = False  # as PaddleOCR's, to which a blank and a space are added
    blank: int | None = None  # as the model's files say

    @property
    def named_blank(self) -> int | None:
        """The place of the symbol that is called a blank, if any is."""
        for pattern in _BLANK_NAMES:
            is_blank = re.compile(pattern, re.IGNORECASE).fullmatch
            places = (place for place, symbol in enumerate(self.symbols) if symbol is None or is_blank(str(symbol)))
            if (place := next(places, None)) is not None:
                return place
        return None

    def fits(self, count: int) -> bool:
        """Whether it can be the alphabet of an output with so many classes."""
        lacking = count - len(self.symbols)
        if self.is_numbered:
            return abs(lacking) <= _MOST_ADDED_TOKENS and (lacking >= 0 or self._has_specials_from(count))
        if self.named_blank is not None and not self.is_a_dictionary:
            return lacking == 0
        return lacking in (0, 1) or (lacking == 2 and self.is_a_dictionary)

    def fitted(self, count: int, blank: int | None, guess_blank: Callable[[bool], int]) -> tuple[list[Label], int]:
        """Return the `count` classes and the blank's place among them. `blank` is the spec's.

        `guess_blank` is asked where nothing else tells, and is told whether the list leaves the blank out.
        """
        if not self.fits(count):
            raise InvalidSpec(
                f"The model's output has {count:,} classes, but {self.source} lists {len(self.symbols):,} symbols. "
                "List them all in `classes`, in the output's order and with the blank.",
                "shape_mismatch",
            )
        symbols, lacking = list(self.symbols[:count]), count - len(self.symbols)
        if blank is None and self.blank is not None and self.blank < count:
            blank = self.blank
        if lacking > 0 and not self.is_numbered:
            if blank is None:
                blank = 0 if lacking == 2 else guess_blank(True)
            symbols += [" "] * (lacking - 1)
            symbols.insert(blank, None)
        if blank is None:
            blank = self.named_blank
        if blank is None:
            blank = count - 1 if lacking > 0 else guess_blank(False)
        symbols += [None] * (count - len(symbols))
        if symbols[blank] is None:
            symbols[blank] = BLANK
        return [f"<{place}>" if symbol is None else symbol for place, symbol in enumerate(symbols)], blank

    def _has_specials_from(self, place: int) -> bool:
        return all(str(symbol).startswith(("<", "[", "#")) for symbol in self.symbols[place:])


def own_listing(model: OnnxFile, output: str | None = None) -> Listing | None:
    """Find the alphabet that marks a model as a recogniser: in its record, its vocabulary file or its metadata."""
    classes = recorded(model, CLASSES_KEY)
    for name, (blank, *_) in recorded(model, BLANK_KEY).items():
        if output in (None, name) and name in classes and isinstance(blank, int) and blank >= 0:
            return Listing(classes[name], "the record of its last training", blank=blank)
    if vocabulary := model.configs.vocabulary:
        numbered = vocabulary.is_numbered
        listing = Listing(vocabulary.symbols, "its vocabulary file", numbered, is_a_dictionary=not numbered)
        pad = model.configs.model.pad_token_id if model.configs.model else None
        # transformers' CTC models take the padding token for the blank.
        return listing._replace(blank=pad) if numbered and type(pad) is int and pad >= 0 else listing
    if characters := model.metadata.get("character"):  # RapidOCR's
        lines = characters.replace("\r\n", "\n").removesuffix("\n").split("\n")
        return Listing(lines, "its metadata", is_a_dictionary=True)
    return None


def listing_for(model: OnnxFile, given: list[Label] | None, output: str | None = None) -> Listing | None:
    """Choose the alphabet: the spec's, the model's own, or else any list of classes in its metadata."""
    own = own_listing(model, output)
    if given and not (own and own.symbols == given):
        return Listing(given, "`classes`")
    if not own and (classes := exporters_classes(model)):
        return Listing(classes, "its metadata")
    return own
