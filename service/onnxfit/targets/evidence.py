"""What a model's own outputs on real rows say about a choice that its graph leaves open."""

import numpy as np

from onnxfit.data.feeds import ColumnFeed
from onnxfit.data.lazy import Array
from onnxfit.targets.output_and_target import OutputAndTarget

_MARGIN = 0.25  # by which a regression's outputs may leave the range of its target
_CLOSE_FIT = 0.25  # of a constant guess's error
_FAR_OUT = 1.5  # from the middle of the range; further than the outputs of a fresh layer go
_SURE = 2.5  # standard errors


def holds_logits(pair: OutputAndTarget, class_axis: int | None) -> bool | None:
    """Whether a target from 0 to 1 is predicted by the outputs' sigmoid or softmax, or by the outputs themselves.

    None where neither beats a constant guess, as for an untrained model.
    """
    outputs, target = _side_by_side(pair)
    values = outputs / pair.scale
    by_constant, by_values, by_logits = (
        np.square(guess - target) for guess in (target.mean(), values, _activated(outputs, class_axis))
    )
    if by_values.mean() < min(by_logits.mean(), by_constant.mean()):
        return False
    # A regression that has drifted upwards comes near its own sigmoid, so that must also have the target's slope.
    stays_in_range = pair.scale == 1 and np.mean(np.abs(values - 0.5) <= 0.5 + _MARGIN) >= 0.9
    gains = by_constant * (_CLOSE_FIT if stays_in_range else 1) - by_logits
    return True if gains.mean() > _SURE * gains.std() / np.sqrt(gains.size) else None


def spreads_like_logits(pair: OutputAndTarget) -> bool:
    """Whether the outputs go far beyond 0 to 1, while their sigmoid is spread as the target is."""
    outputs, target = (np.sort(each, axis=None) for each in _side_by_side(pair))
    goes_far = np.mean(np.abs(outputs - 0.5) > _FAR_OUT) >= 0.1
    return bool(goes_far and np.mean((_activated(outputs, None) - target) ** 2) < target.var())


def class_axis_by_outputs(pair: OutputAndTarget, possible: list[int]) -> int | None:
    """The axis along which the highest score is clearly more often the label than any other's, or a constant."""
    if pair.is_text or pair.lines_up:
        return None
    rows, outputs = pair.tried
    labels = ColumnFeed(tuple(pair.columns), pair.float, (-1,)).take(pair.dataset, rows).reshape(-1)
    hits = {axis: outputs.argmax(axis + 1).reshape(-1) == labels for axis in possible}
    best, second = sorted(possible, key=lambda axis: -hits[axis].sum())[:2]
    values, counts = np.unique(labels, return_counts=True)
    rivals = (hits[second], labels == values[counts.argmax()])
    leads = (hits[best].astype(np.int64) - rival for rival in rivals)
    return best if all(lead.sum() > _SURE * np.sqrt(np.count_nonzero(lead)) for lead in leads) else None


def _side_by_side(pair: OutputAndTarget) -> tuple[Array, Array]:
    rows, outputs = pair.tried
    return outputs, pair.numbers.take(pair.dataset, rows).astype(np.float64) / pair.scale


def _activated(logits: Array, class_axis: int | None) -> Array:
    if class_axis is None:
        return (1 + np.tanh(logits / 2)) / 2
    return np.exp(logits - np.logaddexp.reduce(logits, class_axis + 1, keepdims=True))
