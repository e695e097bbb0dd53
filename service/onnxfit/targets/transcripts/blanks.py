"""Tells whether a recogniser's blank is its first class, as in torch, or its last, as in Keras, where nothing says."""

import numpy as np

from onnxfit.data.lazy import Array
from onnxfit.targets.output_and_target import OutputAndTarget
from onnxfit.targets.transcripts import labels
from onnxfit.targets.transcripts.alphabet import Alphabet, collapsed
from onnxfit.targets.transcripts.listings import Listing

_ROWS_TO_GUESS_BY = 4096
_CLEAR_LEAD = 0.15  # in the share of the symbols that are read right
_FEWEST_SYMBOLS = 20


def likely_blank(pair: OutputAndTarget, class_axis: int, listing: Listing | None, is_unlisted: bool) -> int | None:
    """Find the blank, or return None if nothing shows it. `is_unlisted` says that the listing leaves it out.

    No text has the blank. A trained model reads the texts only with the right one, and often gives it for most frames.
    """
    count = pair.shape[class_axis]
    last = count - 1
    sample = pair.values[np.linspace(0, len(pair.values) - 1, min(len(pair.values), _ROWS_TO_GUESS_BY)).astype(int)]
    if labels.holds_label_numbers(pair.values, has_alphabet=listing is not None):
        lists = np.nan_to_num(sample.reshape(len(sample), -1), nan=-1)
        is_in_a_text = [bool((lists[labels.before_the_padding(lists, each)] == each).any()) for each in (0, last)]
        return last if is_in_a_text == [True, False] else 0
    assert listing is not None
    if not is_unlisted:
        text = " ".join(map(str, sample.ravel().tolist())).casefold()
        is_in_a_text = [str(listing.symbols[each]).casefold() in text for each in (0, last)]
        if any(is_in_a_text):
            return last if is_in_a_text == [True, False] else 0

    rows, scores = pair.tried
    paths = scores.argmax(class_axis + 1)
    alphabets = [Alphabet(*listing.fitted(count, blank, lambda _: 0)) for blank in (0, last)]
    with_first, with_last = (_share_read_right(each, paths, pair.values[rows]) for each in alphabets)
    if abs(with_first - with_last) > _CLEAR_LEAD:
        return last if with_last > with_first else 0
    for blank in (0, last):
        if np.mean(paths == blank) > 0.5:
            return blank
    return last if pair.model.proto.producer_name in ("tf2onnx", "keras2onnx") else None


def _share_read_right(alphabet: Alphabet, paths: Array, texts: Array) -> float:
    """The share of these texts' symbols that the paths spell, less any errors. It is 0 for too few to tell."""
    from rapidfuzz.distance import Levenshtein

    wanted = [[alphabet.labels.get(piece) for piece in pieces] for pieces in labels.pieces_by_row(texts, alphabet)]
    edits = sum(
        Levenshtein.distance(true, collapsed(path, alphabet.blank)) for true, path in zip(wanted, paths, strict=True)
    )
    symbols = sum(map(len, wanted))
    return max(0, 1 - edits / symbols) if symbols >= _FEWEST_SYMBOLS else 0
