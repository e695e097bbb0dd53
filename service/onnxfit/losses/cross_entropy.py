"""The cross-entropy of a softmax over the classes."""

import torch.nn.functional as F
from torch import Tensor

from onnxfit.losses.base import implements
from onnxfit.losses.classification import ClassificationLoss
from onnxfit.targets.classification import fit_softmax
from onnxfit.targets.labels import IGNORED
from onnxfit.targets.output_and_target import OutputAndTarget
from onnxfit.targets.terms import LossTerm


@implements("cross_entropy")
class CrossEntropy(ClassificationLoss):
    @classmethod
    def fit(cls, term: LossTerm, pair: OutputAndTarget) -> LossTerm:
        return fit_softmax(term, pair)

    def softmax_losses(self, logits: Tensor, labels: Tensor, class_weights: Tensor | None) -> Tensor:
        smoothing = self.spec.label_smoothing or 0.0
        return F.cross_entropy(
            logits, labels, class_weights, ignore_index=IGNORED, reduction="none", label_smoothing=smoothing
        )
