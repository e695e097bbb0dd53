"""Matches a target of labels or probabilities to an output's classes, for the losses that classify."""

from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np

from onnxfit.data.casts import check_cast, refuse_first
from onnxfit.data.feeds import ColumnFeed, LabelFeed, ProbabilityFeed, RowFeed
from onnxfit.data.lazy import Array
from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.outputs.readings import nodes_for
from onnxfit.schemas.descriptions import Notice
from onnxfit.targets import defaults
from onnxfit.targets.labels import IGNORED, match_classes
from onnxfit.targets.masks import match_mask_classes, pixel_layouts
from onnxfit.targets.ml_classifiers import check_scores_are_by_class, classes_by_score
from onnxfit.targets.output_and_target import OutputAndTarget, sums_to_one
from onnxfit.targets.terms import LossTerm


def fit_softmax(term: LossTerm, pair: OutputAndTarget) -> LossTerm:
    """Fit a loss on a softmax. The target has labels, or a probability for each class."""
    if pair.has_mask_files:
        return _on_masks(term, pair)
    return _along_a_class_axis(term, pair)


def fit_sigmoids(term: LossTerm, pair: OutputAndTarget) -> LossTerm:
    """Fit a loss on sigmoids. The target has an answer for each score, or labels that train each against the rest."""
    term = replace(term, uses_sigmoids=True)
    if pair.has_mask_files:
        return _on_masks(term, pair)
    if pair.lines_up:
        return _score_by_score(term, pair)
    if not pair.label_axes:
        raise pair.mismatch(f"`{term.spec.kind}` needs the same shape in both")
    return _along_a_class_axis(term, pair)


def _along_a_class_axis(term: LossTerm, pair: OutputAndTarget) -> LossTerm:
    """Choose the axis that holds the classes, and then how the target is read against it."""
    shape = pair.shape
    soft = pair.lines_up  # the target has a probability for each class
    if not shape:
        raise pair.mismatch("a single score needs `binary_cross_entropy`")
    check_scores_are_by_class(pair.model, pair.output.name)
    branches = term.reading.branches
    axes = pair.label_axes
    if soft:
        axes = [axis for axis in range(len(shape)) if pair.decided_axis in (None, axis)]
    if not axes and pair.is_text and len(shape) == 2 and not pair.target_shape:
        raise pair.mismatch(
            "a label for each row needs one score for each class. If the output's frames are to spell the texts, give "
            "the model with its vocabulary file, or list its whole alphabet in `classes`"
        )
    if not axes or (len(pair.columns) > 1 and not soft and not branches):
        raise pair.mismatch("the target must have the output's shape, or for labels, that shape less one axis")
    if soft:
        term = replace(_with_probabilities(term, pair), soft_labels=True)
        axes = [axis for axis in axes if sums_to_one(pair.target_sample(), axis)]
        if not axes:
            raise pair.mismatch("a target of the output's shape must sum to 1 over the classes, in every row")
    term, axis = with_class_axis(term, pair, axes)
    if term.spec.target_type == "tokens":  # token ids are positions in the vocabulary, whichever of them occur
        match_classes(pair.columns[0], pair.values, shape[axis], None, list(range(shape[axis])))
        term = replace(term, target=ColumnFeed(tuple(pair.columns), np.dtype(np.int64), pair.target_shape))
    elif branches and not soft:
        term = _with_branch_labels(term, pair)
    elif not soft and shape[axis] == 2 and not term.uses_sigmoids and _gives_one_probability(term, pair):
        term = replace(_with_probabilities(term, pair, axis), soft_labels=True)
    elif not soft:
        term = _with_labels(term, pair, shape[axis], np.dtype(np.int64), pair.without(axis))
    elif term.spec.classes and len(term.spec.classes) != shape[axis]:
        raise InvalidSpec(f"`classes` must name {shape[axis]} classes, as the model's output has that many.")
    if term.is_one_against_the_rest:
        return reading_scores(term, pair, "logits")
    return reading_scores(term, pair, "log_probabilities")


def with_class_axis(term: LossTerm, pair: OutputAndTarget, axes: list[int]) -> tuple[LossTerm, int]:
    """Choose which of these axes holds the classes. Returns it too."""
    # The spec counts the output's axes as they are, batch included; a term leaves out those of size 1.
    places = [place for place, size in enumerate(pair.output.row_shape or (), start=1) if size != 1]
    if (given := term.spec.class_axis) is not None:
        axes = [axis for axis in axes if places[axis] == given % (len(pair.output.row_shape or ()) + 1)]
        if not axes:
            raise pair.mismatch(f"its classes cannot lie along the `class_axis` {given}")
    axis, warning = defaults.class_axis(pair, axes)
    return replace(term.choosing(warning, class_axis=places[axis]), class_axis=axis), axis


def _on_masks(term: LossTerm, pair: OutputAndTarget) -> LossTerm:
    """Fit a segmenter's output to a column of mask files."""
    layouts = {layout.class_axis: layout for layout in pixel_layouts(pair.shape, pair.given_shape)}
    if not layouts:
        raise pair.mismatch("a segmenter's output must have the masks' height and width, or a half, a third and so on")
    if term.spec.target_scale:
        raise pair.mismatch("mask files hold classes, so they take no `target_scale`")
    if layout := layouts.get(None):
        term = reading_scores(replace(term, uses_sigmoids=False), pair, "logits")
    else:
        term, axis = with_class_axis(term, pair, [axis for axis in layouts if axis is not None])
        layout = layouts[axis]
        term = reading_scores(term, pair, "logits" if term.uses_sigmoids else "log_probabilities")

    column, count, dtype = pair.columns[0], layout.class_count, np.dtype(np.int64)
    own = classes_by_score(pair.model, pair.output.name, count)
    classes = match_mask_classes(column, pair.values, count, term.spec.classes, own)
    feed: RowFeed = ColumnFeed((column,), dtype, pair.given_shape)
    if classes.in_column is not None:
        feed = LabelFeed(column, classes.in_column, dtype, pair.given_shape)
    term = term.choosing(classes=classes.names)
    return replace(term, pixels=layout, row_shape=(count, *pair.given_shape), class_axis=0, target=feed)


def _score_by_score(term: LossTerm, pair: OutputAndTarget) -> LossTerm:
    """Fit a target that has a binary label or a probability for each score."""
    if term.spec.class_axis is not None:
        raise pair.mismatch("`class_axis` is for labels, which lack one of the output's axes")
    values = [] if pair.is_text else pair.two_values or []
    other_labels = len(values) == 2 and not pair.holds_probabilities
    if values and (not pair.shape or pair.decisions) and (own := classes_by_score(pair.model, pair.output.name)):
        other_labels |= len(own) == 2 and own != [0, 1] and set(values) <= set(own)  # such as only 1, of 1 and 2
    if not pair.is_text:
        why = "marks a label to ignore, which only `cross_entropy` can do"
        refuse_first(pair.columns[0], pair.values, lambda block: block == IGNORED, why, "bad_target")
    if len(pair.columns) == 1 and (pair.is_text or term.spec.classes or other_labels):
        term = _with_labels(term, pair, 2, pair.float, pair.shape)
    else:
        term = _with_probabilities(term, pair)
    return reading_scores(term, pair, "logits")


def _gives_one_probability(term: LossTerm, pair: OutputAndTarget) -> bool:
    """Whether the target holds the probability of the second of two classes, as a mask does, and not a label."""
    if term.spec.target_scale or pair.is_text or term.spec.classes:
        return term.spec.target_scale is not None
    return pair.holds_probabilities and (pair.scale != 1 or pair.holds_fractions)


def _with_probabilities(term: LossTerm, pair: OutputAndTarget, class_axis: int | None = None) -> LossTerm:
    """Give the term a target of probabilities.

    With a `class_axis`, the target lacks that axis, and has the probability of the second class.
    """
    numbers, scale = pair.numbers, pair.scale
    why = f"is outside 0 to {scale:g}, so it is no probability. To predict such numbers, set the loss's `kind` to `mse`"
    for name in numbers.columns:
        refuse_first(name, pair.dataset.columns[name], lambda block: (block < 0) | (block > scale), why, "bad_target")
    if scale == 1 and class_axis is None:
        return replace(term, target=numbers)
    shape = numbers.row_shape if class_axis is None else pair.without(class_axis)
    feed = ProbabilityFeed(numbers.columns, numbers.dtype, shape, scale, class_axis)
    return replace(term.choosing(target_scale=float(scale)), target=feed)


def _with_branch_labels(term: LossTerm, pair: OutputAndTarget) -> LossTerm:
    """Give the term a target with a label for each branch. Each branch numbers its own classes from 0."""
    sizes = np.array(term.reading.branches)
    dtype = np.dtype(np.int64)
    if term.spec.classes or (term.spec.label_smoothing and sizes.min() < sizes.max()):
        raise InvalidSpec(
            f"The output {pair.output.name!r} has branches of {sizes.tolist()} classes, so it takes no `classes`, and "
            "`label_smoothing` only if they are equal."
        )
    why = f"is not a class of its branch. The branches have {sizes.tolist()} classes, numbered from 0"
    widths = [pair.dataset.columns[name][0].size for name in pair.columns]
    for name, counts in zip(pair.columns, np.split(sizes, np.cumsum(widths)[:-1]), strict=True):
        check_cast(name, pair.dataset.columns[name], dtype, "a class label")
        refuse_first(name, pair.dataset.columns[name], partial(_is_no_class, counts), why, "unknown_class")
    return replace(term, target=ColumnFeed(tuple(pair.columns), dtype, pair.target_shape))


def _is_no_class(counts: Array, labels: Array) -> Array:
    is_too_high = (labels.reshape(-1, len(counts)) >= counts).reshape(labels.shape)
    return (is_too_high | (labels < 0)) & (labels != IGNORED)


def _with_labels(
    term: LossTerm, pair: OutputAndTarget, count: int, dtype: np.dtype[Any], shape: tuple[int, ...]
) -> LossTerm:
    """Give the term a target of labels, matched to the model's `count` classes."""
    column = pair.columns[0]
    own = classes_by_score(pair.model, pair.output.name, count)
    classes = match_classes(column, pair.values, count, term.spec.classes, own)
    feed: RowFeed = ColumnFeed((column,), dtype, shape)
    if classes.in_column is not None:
        feed = LabelFeed(column, classes.in_column, dtype, shape)
    detail = (
        f"The model does not name its classes, so they were taken in sorted order: {listed(classes.names or ())}. If "
        "its output has another order, give that in `classes`."
    )
    warning = Notice(code="classes_guessed", detail=detail) if classes.guessed else None
    return replace(term.choosing(warning, classes=classes.names), target=feed)


def reading_scores(term: LossTerm, pair: OutputAndTarget, before: Literal["log_probabilities", "logits"]) -> LossTerm:
    """Settle whether the output holds logits or probabilities, and what the term reads of it.

    Probabilities are read in the form `before`, if the graph shows how they were made.
    """
    kind = term.spec.output_kind
    if kind == "auto":
        kind = defaults.output_kind(pair, term.class_axis)
    if kind != "logits":  # which may be any numbers
        sample = pair.output_sample()
        low, high = (0, 1) if kind == "probabilities" else (-np.inf, 0)
        if kind == "values" or sample.min() < low - 1e-3 or sample.max() > high + 1e-3:
            raise InvalidSpec(
                f"The `output_kind` {kind!r} does not suit `{term.spec.kind}` on the output {pair.output.name!r}, "
                f"which holds numbers from {sample.min():.3g} to {sample.max():.3g}. Leave it out to have it chosen."
            )
    term = replace(term.choosing(output_kind=kind), holds=kind)
    earlier = replace(term.reading, form=before)
    if kind != "logits" and nodes_for(pair.model.program, earlier):
        return replace(term, reading=earlier, holds=before)
    return term
