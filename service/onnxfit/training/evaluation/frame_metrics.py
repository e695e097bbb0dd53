"""The errors of an output whose numbers follow each other in time, as a denoiser's samples do."""

import torch
from torch import Tensor

from onnxfit.schemas.descriptions import Predictions
from onnxfit.training.evaluation.metrics import RegressionMetrics


class FrameRegressionMetrics(RegressionMetrics):
    """All of a target's numbers count as values of one quantity, and NaN marks the padding."""

    def __init__(self, all_rows: int) -> None:
        super().__init__(1)
        self._by_row = RegressionMetrics(all_rows)  # for its sample of predictions

    def add(self, output: Tensor, target: Tensor) -> None:
        output, target = output.reshape(len(output), -1), target.reshape(len(target), -1)
        is_real = ~target.isnan()
        super().add(output[is_real], target[is_real])
        # One real number of each row, from a place that does not depend on its batch.
        ranks = is_real.cumsum(1)
        middles = torch.searchsorted(ranks, (ranks[:, -1:] + 1) // 2)
        self._by_row.add(output.gather(1, middles), target.gather(1, middles))

    def predictions(self) -> Predictions:
        return self._by_row.predictions()
