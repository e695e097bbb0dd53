"""Huber's loss: the squared error up to `delta`, and the absolute error beyond."""

import torch.nn.functional as F
from torch import Tensor

from onnxfit.losses.base import RegressionLoss, implements
from onnxfit.targets.output_and_target import OutputAndTarget
from onnxfit.targets.terms import LossTerm


@implements("huber")
class HuberLoss(RegressionLoss):
    @classmethod
    def fit(cls, term: LossTerm, pair: OutputAndTarget) -> LossTerm:
        return super().fit(term, pair).choosing(delta=term.spec.delta or 1.0)

    def errors(self, output: Tensor, target: Tensor) -> Tensor:
        assert self.spec.delta is not None
        return F.huber_loss(output, target, reduction="none", delta=self.spec.delta)
