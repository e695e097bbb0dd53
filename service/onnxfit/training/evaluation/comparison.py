"""Whether one model beats another on the same rows by more than the luck of which rows those are."""

import math
from typing import Any

import numpy as np

from onnxfit.graph.stored import Array
from onnxfit.planning.plan import Plan
from onnxfit.training.evaluation.average_precision import DetectionMetrics
from onnxfit.training.evaluation.scoring import Measurement
from onnxfit.training.evaluation.segmentation import SegmentationMetrics
from onnxfit.training.evaluation.transcripts import TranscriptMetrics

# The significance level grows with the number of units. With few rows, a wrong choice costs more, and the trials had
# more luck to pick from.
_LEAST_ALPHA, _MOST_ALPHA, _ALPHA_PER_UNIT = 0.01, 0.05, 1e-4
# A large gain often comes from a few rows, which makes a t-test slow to believe it.
_LARGE_GAIN, _UNITS_FOR_A_LARGE_GAIN, _ALPHA_OF_A_LARGE_GAIN = 0.2, 64, 0.1
_ROUNDING = 1e-6  # of the loss
# Fewer rows than these may all agree by chance, at 1%. That matters to the solver, which can move a model all the way
# to a few rows, and to a loss that compares rows, which makes them gain alike.
_FEWEST_ROWS = 7


def has_too_few_rows(plan: Plan) -> bool:
    """Whether a job is measured on so few rows that no gain counts as evidence."""
    needs_more = plan.is_solved or any(term.couples_rows for term in plan.train.terms)
    return needs_more and len(plan.measured.rows) < _FEWEST_ROWS


def is_clearly_better(before: Measurement, after: Measurement, units: Array | None) -> bool:
    """Whether `after` is significantly better than `before`, on the same rows.

    `units` gives the same number to rows that are not independent evidence. With None, any gain counts. A classifier's
    loss also falls when it only grows less confident, so its answers must not get worse.
    """
    old, new = before.scores["loss"], after.scores["loss"]
    if not math.isfinite(old) or not math.isfinite(new):
        return math.isfinite(new)
    if old - new <= _ROUNDING * abs(old) or before.summary().is_exact:
        return False
    if finds_less(before, after) or _finds_nothing(after):
        return False
    # A few images are too few for a test, but with an upload that finds nothing there is nothing to lose.
    if units is None or _has_learned_to_find(before, after):
        return True
    is_large = old - new > _LARGE_GAIN * abs(old)
    loss_fell = _is_significant(before.row_losses - after.row_losses, units, is_large)
    if before.row_hits is None or after.row_hits is None:
        return loss_fell
    hits = after.row_hits - before.row_hits
    return _is_significant(hits, units) or (loss_fell and hits.sum() >= 0)


def finds_less(before: Measurement, after: Measurement) -> bool:
    """Whether the boxes, masks or texts got worse. The loss may still fall when a model gives up on a rare class."""
    pairs = zip(_metrics_of_finds(before), _metrics_of_finds(after), strict=True)
    return any(new.finds_less_than(old) for old, new in pairs)


def _metrics_of_finds(measured: Measurement) -> list[Any]:
    of_texts = [each for each in measured.metrics.values() if isinstance(each, TranscriptMetrics)]
    return [*_box_and_mask_metrics(measured), *of_texts]


def _finds_nothing(measured: Measurement) -> bool:
    if not _has_only_boxes_or_masks(measured):
        return False
    return not any(each.beats_a_constant() for each in _box_and_mask_metrics(measured))


def _has_learned_to_find(before: Measurement, after: Measurement) -> bool:
    pairs = zip(_box_and_mask_metrics(before), _box_and_mask_metrics(after), strict=True)
    return _has_only_boxes_or_masks(after) and all(new.has_learned_to_find(old) for old, new in pairs)


def _box_and_mask_metrics(measured: Measurement) -> list[Any]:
    """The metrics of each loss on boxes or masks. Two of the same loss can be compared."""
    return [each for each in measured.metrics.values() if isinstance(each, DetectionMetrics | SegmentationMetrics)]


def _has_only_boxes_or_masks(measured: Measurement) -> bool:
    return 0 < len(_box_and_mask_metrics(measured)) == len(measured.metrics)


def _is_significant(gains: Array, units: Array, is_large: bool = False) -> bool:
    """A one-sided t-test of the units' gains."""
    by_unit = np.bincount(np.unique(units, return_inverse=True)[1], gains)
    if len(by_unit) < 2:
        return False
    standard_error = by_unit.std(ddof=1) / math.sqrt(len(by_unit))
    alpha = np.clip(_ALPHA_PER_UNIT * len(by_unit), _LEAST_ALPHA, _MOST_ALPHA)
    if is_large and len(by_unit) >= _UNITS_FOR_A_LARGE_GAIN:
        alpha = _ALPHA_OF_A_LARGE_GAIN
    return bool(chance_of_exceeding(by_unit.mean(), standard_error, len(by_unit) - 1) < alpha)


def chance_of_exceeding(mean: float, standard_error: float, degrees: int) -> float:
    """The chance that Student's t exceeds `mean / standard_error`. scipy has it too, but is slow to import.

    With whole degrees of freedom, it is a finite series in powers of a cosine.
    """
    angle = math.atan2(mean, standard_error * math.sqrt(degrees))
    sine, cosine = math.sin(angle), math.cos(angle)
    powers = np.arange(degrees % 2, degrees - 1, 2)
    factors = cosine**2 * (powers[1:] - 1) / powers[1:]  # from each term to the next
    series = 1 + np.cumprod(factors).sum() if len(powers) else 0.0
    if degrees % 2:
        return float(0.5 - (angle + sine * cosine * series) / math.pi)
    return float(0.5 - sine * series / 2)
