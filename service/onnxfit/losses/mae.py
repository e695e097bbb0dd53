"""The mean absolute error."""

from torch import Tensor

from onnxfit.losses.base import RegressionLoss, implements


@implements("mae")
class MeanAbsoluteError(RegressionLoss):
    def errors(self, output: Tensor, target: Tensor) -> Tensor:
        return (output - target).abs()
