"""Chooses the alphabet of a recogniser's new head: the old one with the characters that it lacks, or another."""

from typing import NamedTuple

from onnxfit.data.lazy import Column
from onnxfit.errors import InvalidSpec
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import Label
from onnxfit.spec import Loss
from onnxfit.targets.transcripts.alphabet import Alphabet
from onnxfit.targets.transcripts.labels import holds_label_numbers, pieces_by_row
from onnxfit.targets.transcripts.listings import BLANK, Listing, own_listing


class HeadAlphabet(NamedTuple):
    classes: list[Label]
    blank: int
    known: list[Label] | None  # the classes of the layer that is replaced, with its blank named as the new one is


def choose_alphabet(
    model: OnnxFile, old_count: int | None, given: list[Label] | int | None, loss: Loss, texts: Column
) -> HeadAlphabet:
    """Settle the head's classes. `old_count` is that of the layer which it replaces, if it replaces one."""
    if isinstance(given, int) or (given is None and holds_label_numbers(texts, has_alphabet=True)):
        raise InvalidSpec("A head for `ctc` needs texts, or its whole alphabet with the blank in `head.classes`.")
    ends_in_the_blank = loss.blank in (-1, len(given or ()) - 1)
    known, old_blank = None, 0
    listing = own_listing(model)
    if old_count and listing and listing.fits(old_count):
        known, old_blank = listing.fitted(old_count, None, lambda _: old_count - 1 if ends_in_the_blank else 0)

    if given:
        classes, blank = given, loss.blank
        if blank is None:
            blank = Listing(given, "`head.classes`").named_blank or 0
        if not -len(classes) <= blank < len(classes):
            raise InvalidSpec(f"`blank` is {blank}, but the head has {len(classes)} classes.")
    else:
        classes = _extended(known or [BLANK], old_blank, loss, texts, ends_in_the_blank and not known)
        blank = classes.index((known or [BLANK])[old_blank])
    if known:
        known[old_blank] = classes[blank]
    return HeadAlphabet(classes, blank % len(classes), known)


def _extended(classes: list[Label], blank: int, loss: Loss, texts: Column, puts_blank_last: bool) -> list[Label]:
    """Add the symbols that the texts lack. A last blank or space stays last, where decoders expect it."""
    alphabet = Alphabet(classes, blank, loss.ignore_characters or "")
    lacking = {piece for pieces in pieces_by_row(texts, alphabet) for piece in pieces} - alphabet.labels.keys()
    keeps_its_end = puts_blank_last or 0 < blank == len(classes) - 1 or classes[-1] == " "
    place = len(classes) - keeps_its_end
    return [*classes[:place], *sorted(lacking), *classes[place:]]


def renew_characters(whole: OnnxFile, alphabet: HeadAlphabet) -> None:
    """Rewrite the alphabet in RapidOCR's metadata, which has neither the first blank nor the last space."""
    listed = [str(symbol) for place, symbol in enumerate(alphabet.classes) if place != alphabet.blank]
    for entry in whole.proto.metadata_props:
        if entry.key == "character":
            entry.value = "\n".join(listed[:-1] if listed[-1] == " " else listed)
