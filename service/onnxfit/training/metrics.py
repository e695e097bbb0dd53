"""Measures of a model's quality other than its loss, gathered batch by batch."""

import math

import torch
from torch import Tensor

from onnxfit.planning.labels import IGNORED
from onnxfit.planning.terms import Term
from onnxfit.records import ClassScores
from onnxfit.training.losses import logits_of

_MOST_CLASSES_LISTED = 1000


class Classification:
    """For each class: how often it was the truth, the prediction, and both."""

    def __init__(self, term: Term) -> None:
        self.term = term
        self.counts = torch.zeros(3, term.class_count or 2, dtype=torch.float64)

    def add(self, output: Tensor, target: Tensor) -> None:
        logits, axis = logits_of(self.term, output), self.term.class_axis
        if axis is None:
            predicted, true = (logits > 0).long(), (target >= 0.5).long()
        else:
            predicted, true = logits.argmax(-1), target.argmax(axis + 1) if self.term.soft_labels else target
        kept = true != IGNORED
        predicted, true = predicted[kept].cpu(), true[kept].cpu()
        for row, labels in zip(self.counts, (true, predicted, true[predicted == true]), strict=True):
            row += labels.bincount(minlength=len(row))

    def scores(self) -> dict[str, float]:
        true, _, right = self.counts.sum(dim=1).tolist()
        return {"accuracy": right / true if true else math.nan}

    def per_class(self) -> list[ClassScores] | None:
        count = self.counts.shape[1]
        if count > _MOST_CLASSES_LISTED:
            return None
        return [
            ClassScores(
                name=name,
                rows=int(true),
                precision=right / predicted if predicted else None,
                recall=right / true if true else None,
                f1=2 * right / (true + predicted) if true + predicted else None,
            )
            for name, (true, predicted, right) in zip(
                self.term.spec.classes or range(count), self.counts.T.tolist(), strict=True
            )
        ]
