"""The cross-entropy of a sigmoid for each score."""

import torch.nn.functional as F
from torch import Tensor

from onnxfit.losses.base import implements
from onnxfit.losses.cross_entropy import CrossEntropy
from onnxfit.targets.classification import fit_sigmoids
from onnxfit.targets.output_and_target import OutputAndTarget
from onnxfit.targets.terms import LossTerm


@implements("binary_cross_entropy")
class BinaryCrossEntropy(CrossEntropy):
    """A segmenter's single channel is viewed as two classes, whose softmax has the same cross-entropy."""

    @classmethod
    def fit(cls, term: LossTerm, pair: OutputAndTarget) -> LossTerm:
        return fit_sigmoids(term, pair)

    def sigmoid_losses(self, logits: Tensor, target: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits, target, reduction="none")
