"""Uses a model's outputs on real rows to settle the choices that its graph leaves open."""

import numpy as np

from onnxfit.data.feeds import ColumnFeed
from onnxfit.data.lazy import Array
from onnxfit.targets.output_and_target import OutputAndTarget

_MARGIN = 0.25  # by which a regression's outputs may leave the range of its target
_CLOSE_FIT = 0.25  # of a constant guess's error
_FAR_OUT = 1.5  # from the middle of the range; further than the outputs of a fresh layer go
_STANDARD_ERRORS = 2.5  # by which one explanation must beat another


def holds_logits(pair: OutputAndTarget, class_axis: int | None) -> bool | None:
    """Whether the outputs' sigmoid or softmax predicts a target from 0 to 1 better than the outputs do.

    Returns None if neither beats a constant guess, as for an untrained model.
    """
    outputs, target = _outputs_and_target(pair)
    values = outputs / pair.scale
    by_constant = np.square(target.mean() - target)
    by_values = np.square(values - target)
    by_logits = np.square(_activated(outputs, class_axis) - target)
    if by_values.mean() < min(by_logits.mean(), by_constant.mean()):
        return False
    # A regression that has drifted upwards comes near its own sigmoid, so that must also have the target's slope.
    stays_in_range = pair.scale == 1 and np.mean(np.abs(values - 0.5) <= 0.5 + _MARGIN) >= 0.9
    gains = by_constant * (_CLOSE_FIT if stays_in_range else 1) - by_logits
    if gains.mean() > _STANDARD_ERRORS * gains.std() / np.sqrt(gains.size):
        return True
    return None


def spreads_like_logits(pair: OutputAndTarget) -> bool:
    """Whether the outputs go far beyond 0 to 1, while their sigmoid is spread as the target is."""
    outputs, target = (np.sort(each, axis=None) for each in _outputs_and_target(pair))
    goes_far = np.mean(np.abs(outputs - 0.5) > _FAR_OUT) >= 0.1
    return bool(goes_far and np.mean((_activated(outputs, None) - target) ** 2) < target.var())


def class_axis_by_outputs(pair: OutputAndTarget, possible: list[int]) -> int | None:
    """Return the axis whose argmax matches the labels clearly more often than any other axis's, or a constant guess."""
    if pair.is_text or pair.lines_up or not pair.label_axes:
        return None
    rows, outputs = pair.tried
    labels = ColumnFeed(tuple(pair.columns), pair.float, (-1,)).take(pair.dataset, rows).reshape(-1)
    hits = {axis: outputs.argmax(axis + 1).reshape(-1) == labels for axis in possible}
    best, second = sorted(possible, key=lambda axis: -hits[axis].sum())[:2]
    values, counts = np.unique(labels, return_counts=True)
    rivals = (hits[second], labels == values[counts.argmax()])
    leads = (hits[best].astype(np.int64) - rival for rival in rivals)
    if all(lead.sum() > _STANDARD_ERRORS * np.sqrt(np.count_nonzero(lead)) for lead in leads):
        return best
    return None


def _outputs_and_target(pair: OutputAndTarget) -> tuple[Array, Array]:
    rows, outputs = pair.tried
    return outputs, pair.numbers.take(pair.dataset, rows).astype(np.float64) / pair.scale


def _activated(logits: Array, class_axis: int | None) -> Array:
    if class_axis is None:
        return (1 + np.tanh(logits / 2)) / 2
    return np.exp(logits - np.logaddexp.reduce(logits, class_axis + 1, keepdims=True))
