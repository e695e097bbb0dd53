"""A tagger's metrics. It is judged by whole entities, since one that finds none still gets most words right."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from onnxfit.graph.stored import Array
from onnxfit.losses.classification import ClassificationLoss
from onnxfit.targets.labels import IGNORED
from onnxfit.training.evaluation.metrics import ClassificationMetrics

Entity = tuple[str, int, int]  # its type, its first word, and the word after its last
_OUTSIDE = ("O", "_")


class EntityMetrics(ClassificationMetrics):
    """Also counts the entities that the tags spell. One is right if its type and both its ends are."""

    def __init__(self, loss: ClassificationLoss, metrics: Collection[str]) -> None:
        super().__init__(loss, metrics)
        self._tags = [str(name) for name in self.term.spec.classes or ()]
        self._right = self._true_or_found = 0

    def _row_scores(self, labels: Array, predicted: Array) -> Array:
        for row_labels, row_predicted in zip(labels, predicted, strict=True):
            kept = row_labels != IGNORED
            true, found = (entities([self._tags[at] for at in each[kept]]) for each in (row_labels, row_predicted))
            self._right += len(true & found)
            self._true_or_found += len(true) + len(found)
        return np.asarray(super()._row_scores(labels, predicted))

    def score(self, metric: str) -> float:
        if metric != "entity_f1":
            return super().score(metric)
        return 2 * self._right / self._true_or_found if self._true_or_found else math.nan

    def quality(self) -> float:
        return self.score("entity_f1")


def entities(tags: Sequence[str]) -> set[Entity]:
    """Read the entities from a sentence's tags, by CoNLL's rules, which are seqeval's default.

    They take IOB1, IOB2 and IOBES alike: an `I-` that follows no tag of its type starts an entity too.
    """
    found, start = set(), 0
    before, kind_before = _OUTSIDE
    for at, (mark, kind) in enumerate([*map(_parts, tags), _OUTSIDE]):
        changes = kind != kind_before
        if before in "ES" or (before in "BI" and mark in "BSO") or (before not in "O." and changes):
            found.add((kind_before, start, at))
        if mark in "BS" or (before in "ESO" and mark in "EI") or (mark not in "O." and changes):
            start = at
        before, kind_before = mark, kind
    return found


def _parts(tag: str) -> tuple[str, str]:
    """Split a tag such as `B-creative-work` into its mark and its type."""
    return tag[:1] or "O", tag[1:].split("-", 1)[-1] or "_"
