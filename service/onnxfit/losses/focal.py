"""The focal loss of Lin and others (2017): cross-entropy that discounts what the model already gets right.

A label to which the model gives the probability p counts (1 - p) ** gamma times.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.losses.base import implements
from onnxfit.losses.classification import ClassificationLoss
from onnxfit.targets.classification import fit_sigmoids, fit_softmax
from onnxfit.targets.defaults import has_a_softmax
from onnxfit.targets.output_and_target import OutputAndTarget
from onnxfit.targets.terms import LossTerm

_USUAL_GAMMA = 2.0


@implements("focal")
class FocalLoss(ClassificationLoss):
    @classmethod
    def fit(cls, term: LossTerm, pair: OutputAndTarget) -> LossTerm:
        if term.spec.gamma is None:
            term = term.choosing(gamma=_USUAL_GAMMA)
        if has_a_softmax(pair):
            return fit_softmax(term, pair)
        return fit_sigmoids(term, pair)

    def softmax_losses(self, logits: Tensor, labels: Tensor, class_weights: Tensor | None) -> Tensor:
        classes = logits.shape[1]
        shares = labels
        if not self.term.soft_labels:  # an ignored label matches no class, and so adds nothing
            shares = (labels[:, None] == torch.arange(classes, device=labels.device)).to(logits.dtype)
        if smoothing := self.spec.label_smoothing:
            shares = (1 - smoothing) * shares + smoothing * shares.mean(1, keepdim=True)
        if class_weights is not None:
            shares = shares * class_weights
        # A masked class has a logit of minus infinity, which times a share of 0 would be NaN.
        log_probabilities = logits.log_softmax(1).clamp_min(torch.finfo(logits.dtype).min)
        return -(shares * self._discount(log_probabilities.exp()) * log_probabilities).sum(1)

    def sigmoid_losses(self, logits: Tensor, target: Tensor) -> Tensor:
        positive = logits.sigmoid()
        of_the_label = positive * target + (1 - positive) * (1 - target)
        return self._discount(of_the_label) * F.binary_cross_entropy_with_logits(logits, target, reduction="none")

    def _discount(self, probability: Tensor) -> Tensor:
        assert self.spec.gamma is not None
        # With a gamma below 1, the power has an infinite slope at 0.
        return (1 - probability).clamp_min(torch.finfo(probability.dtype).eps) ** self.spec.gamma
