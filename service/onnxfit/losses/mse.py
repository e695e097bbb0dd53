"""The mean squared error."""

import torch.nn.functional as F
from torch import Tensor

from onnxfit.losses.base import Count, RegressionLoss, implements


@implements("mse")
class MeanSquaredError(RegressionLoss):
    def errors(self, output: Tensor, target: Tensor) -> Tensor:
        return F.mse_loss(output, target, reduction="none")

    def value(self, output: Tensor, target: Tensor | None, weights: Tensor | None, count: Count) -> Tensor:
        is_plain_mean = self.spec.reduction == "mean" and weights is None
        is_whole_batch = isinstance(count, int) and count == output.numel()
        if is_plain_mean and is_whole_batch and target is not None:
            return F.mse_loss(output, target.to(output.dtype))  # one kernel in place of three
        return super().value(output, target, weights, count)
