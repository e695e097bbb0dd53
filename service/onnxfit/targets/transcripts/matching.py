"""Fits a `ctc` loss to an output: which axis has the frames, what the classes spell, and which is the blank."""

from dataclasses import replace

import numpy as np

from onnxfit.errors import InvalidSpec
from onnxfit.graph.reference_runner import ReferenceRunFailed
from onnxfit.runtime.rounding import differ_by_rounding
from onnxfit.schemas.descriptions import Notice
from onnxfit.targets import defaults
from onnxfit.targets.classification import reading_scores, with_class_axis
from onnxfit.targets.frames import ClipProbe
from onnxfit.targets.output_and_target import OutputAndTarget
from onnxfit.targets.terms import LossTerm
from onnxfit.targets.transcripts import labels
from onnxfit.targets.transcripts.alphabet import Alphabet
from onnxfit.targets.transcripts.blanks import likely_blank
from onnxfit.targets.transcripts.frames import real_frames
from onnxfit.targets.transcripts.listings import Listing, listing_for

_BLANK_GUESSED = (
    "The alphabet leaves out the blank, and the model reads too little of this data to show where it is. It was taken "
    'for class 0. If callers take the last class, give "losses": [{"blank": -1}].'
)
_ROUNDING = 1e-3  # of an output's scale


def fit_transcripts(term: LossTerm, pair: OutputAndTarget) -> LossTerm:
    """Give a term each row's labels and real frames as its target, and fill in its alphabet and its blank."""
    if len(pair.shape) != 2:
        raise pair.mismatch("`ctc` needs an output with an axis of frames and one of classes")
    if len(pair.columns) != 1 or len(pair.target_shape) > 1 or pair.values.dtype.kind == "O":
        raise pair.mismatch("`ctc` needs one column, with a text or a list of labels in each row")
    column, values = pair.columns[0], pair.values
    listing = listing_for(pair.model, term.spec.classes, pair.output.name)
    if listing is None and values.dtype.kind == "U":
        raise InvalidSpec(
            f"The column {column!r} holds text, but nothing names the alphabet of the output {pair.output.name!r}. "
            "List it in `classes`, in the output's order and with the blank, or give the model with its vocabulary "
            "file: vocab.json, tokens.txt, or a dictionary with one character in each line.",
            "alphabet_needed",
        )
    term, class_axis = with_class_axis(term, pair, _possible_class_axes(term, pair, listing))
    term = reading_scores(term, pair, "log_probabilities")
    term = _with_alphabet(term, pair, listing, class_axis)
    assert term.spec.blank is not None

    if labels.holds_label_numbers(values, has_alphabet=listing is not None):
        transcripts = labels.numbered(column, values, pair.shape[class_axis], term.spec.blank)
    else:
        transcripts = labels.spell(column, values, alphabet_of(term, pair.shape[class_axis]))
    frames = real_frames(pair, 1 - class_axis)
    labels.check_texts_fit(column, values, transcripts, frames)
    # It has no class axis in the sense of a classifier's, whose target has a label for each position.
    term = replace(
        term, class_axis=None, frame_axis=1 - class_axis, target=labels.TranscriptFeed.of(transcripts, frames)
    )
    if _has_time_first(pair):
        return replace(term, reading=replace(term.reading, has_time_first=True), needs_single_rows=False)
    return term


def alphabet_of(term: LossTerm, count: int) -> Alphabet:
    """The alphabet of a fitted term with so many classes. Where nothing names them, each label is a unit."""
    spec = term.spec
    assert spec.blank is not None
    return Alphabet(spec.classes or [f"#{label}" for label in range(count)], spec.blank, spec.ignore_characters or "")


def _possible_class_axes(term: LossTerm, pair: OutputAndTarget, listing: Listing | None) -> list[int]:
    """The axes whose size suits the alphabet. If neither does, the refusal is to speak of the likelier one."""
    if listing is None or term.spec.class_axis is not None:
        return [0, 1]
    return [axis for axis in (0, 1) if listing.fits(pair.shape[axis])] or [defaults.class_axis(pair, [0, 1])[0]]


def _with_alphabet(term: LossTerm, pair: OutputAndTarget, listing: Listing | None, class_axis: int) -> LossTerm:
    count, blank = pair.shape[class_axis], term.spec.blank
    if blank is not None:
        if not -count <= blank < count:
            raise InvalidSpec(f"`blank` is {blank}, but the output {pair.output.name!r} has {count} classes.")
        blank %= count
    warning = None

    def guess(is_unlisted: bool) -> int:
        nonlocal warning
        likely = likely_blank(pair, class_axis, listing, is_unlisted)
        if likely is None and is_unlisted:
            warning = Notice(code="blank_guessed", detail=_BLANK_GUESSED)
        return likely or 0

    if listing is None:
        return term.choosing(blank=guess(False) if blank is None else blank)
    classes, blank = listing.fitted(count, blank, guess)
    return term.choosing(warning, classes=classes, blank=blank)


def _has_time_first(pair: OutputAndTarget) -> bool:
    """Whether an output that was probed a row at a time is [frames, rows, classes] for a whole batch."""
    output, rows = pair.output, np.arange(2) % pair.dataset.rows
    if not output.needs_single_rows or output.row_shape != (pair.shape[0], 1, pair.shape[1]):
        return False
    if (clips := ClipProbe.of(output.probe)) and clips.lengths_differ:  # they run one by one anyway
        return False
    try:
        together = output.probe.run(rows, None)[output.name]
    except ReferenceRunFailed:
        return False
    if together.shape != (pair.shape[0], 2, pair.shape[1]):
        return False
    return differ_by_rounding(together.swapaxes(0, 1), output.on_rows(rows).reshape(2, *pair.shape), _ROUNDING)
