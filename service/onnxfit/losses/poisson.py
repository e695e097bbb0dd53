"""The Poisson deviance, as scikit-learn defines it. The output is the mean, and the target a count or an amount."""

import torch
from torch import Tensor

from onnxfit.data.casts import refuse_first
from onnxfit.losses.base import RegressionLoss, implements
from onnxfit.targets.output_and_target import OutputAndTarget
from onnxfit.targets.terms import LossTerm


@implements("poisson")
class PoissonDeviance(RegressionLoss):
    @classmethod
    def fit(cls, term: LossTerm, pair: OutputAndTarget) -> LossTerm:
        term = super().fit(term, pair)
        why = "is below 0, so it is no count or amount that `poisson` could fit"
        for name in pair.columns:
            refuse_first(name, pair.dataset.columns[name], lambda block: block < 0, why, "bad_target")
        return term

    def errors(self, output: Tensor, target: Tensor) -> Tensor:
        tiny = torch.finfo(output.dtype).tiny
        log_ratio = target.clamp_min(tiny).log() - output.clamp_min(tiny).log()
        return 2 * (target * log_ratio + output - target)
