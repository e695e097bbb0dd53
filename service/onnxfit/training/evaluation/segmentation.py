"""A segmenter's metrics. It is judged by Dice, since a model that finds nothing still gets most pixels right."""

import math

import numpy as np
from torch import Tensor

from onnxfit.graph.stored import Array
from onnxfit.schemas.descriptions import ClassScores
from onnxfit.targets.labels import IGNORED
from onnxfit.training.evaluation.metrics import LEAST_SKILL, ClassificationMetrics

_SCORES_AT_ONCE = 2**19  # so that what is computed from them stays small, and in the processor's cache
_LITTLE_SKILL, _CLEAR_GAIN = 0.1, 0.2  # in kappa


class SegmentationMetrics(ClassificationMetrics):
    """Accumulates the counts of an output that has a label for each pixel."""

    def add(self, output: Tensor, target: Tensor) -> Array:
        """Add a batch. Returns each row's Dice, as the mean over the classes that the row has."""
        rows = max(1, _SCORES_AT_ONCE // output[0].numel())
        add = super().add
        return np.concatenate([add(*part) for part in zip(output.split(rows), target.split(rows), strict=True)])

    def _row_scores(self, labels: Array, predicted: Array) -> Array:
        rows, classes = len(labels), self.counts.shape[1]
        first_cell = np.arange(rows)[:, None] * classes

        def count(values: Array, where: Array) -> Array:
            return np.bincount((first_cell + values)[where], minlength=rows * classes).reshape(rows, classes)

        kept = labels != IGNORED
        true, found, right = count(labels, kept), count(predicted, kept), count(labels, labels == predicted)
        dice = 2 * right / np.maximum(true + found, 1)
        return np.asarray(dice.sum(axis=1) / np.maximum(np.count_nonzero(true, axis=1), 1))

    def quality(self) -> float:
        return self.score("dice")

    def skill(self) -> float:
        """Return the mean Dice beyond chance, which is Cohen's kappa for each class. It is NaN with a single class.

        It is 0 for any constant answer, even for one that marks all pixels and so gets a high Dice.
        """
        varies = (self.counts[0] > 0) & (self.counts[0] < self.entries)
        if not varies.any():
            return math.nan
        true, predicted, right = self.counts[:, varies] / self.entries
        by_chance = true * predicted
        return float(np.mean(2 * (right - by_chance) / (true + predicted - 2 * by_chance)))

    def beats_a_constant(self) -> bool:
        return not self.skill() <= LEAST_SKILL

    def finds_less_than(self, other: "SegmentationMetrics") -> bool:
        """Whether this model's masks are worse than another's, on the same rows, whatever their losses say."""
        if not self.beats_a_constant():
            return other.beats_a_constant()
        # The other model may owe its Dice to marking nearly every pixel.
        return self.quality() < other.quality() and not self.skill() > other.skill() + _CLEAR_GAIN

    def has_learned_to_find(self, other: "SegmentationMetrics") -> bool:
        """Whether this model clearly finds things, on rows in which another finds next to nothing."""
        return other.skill() < _LITTLE_SKILL and self.skill() > max(other.skill(), 0) + _CLEAR_GAIN

    def per_class(self) -> list[ClassScores] | None:
        if (classes := super().per_class()) is None:
            return None
        for scores, iou in zip(classes, self._iou().tolist(), strict=True):
            if scores.f1 is not None:
                scores.dice, scores.iou = scores.f1, iou
        return classes
