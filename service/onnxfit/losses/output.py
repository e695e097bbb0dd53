"""A loss that the model computes itself, as one of its outputs."""

from dataclasses import replace

from torch import Tensor

from onnxfit.losses.base import LossFunction, implements, on_values
from onnxfit.targets.output_and_target import OutputAndTarget
from onnxfit.targets.terms import LossTerm


@implements("output")
class OutputAsLoss(LossFunction):
    @classmethod
    def fit(cls, term: LossTerm, pair: OutputAndTarget) -> LossTerm:
        return replace(on_values(term), row_shape=pair.output.row_shape)

    def elements(self, output: Tensor, target: Tensor | None) -> Tensor:
        return output
