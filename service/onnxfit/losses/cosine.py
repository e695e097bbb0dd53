"""1 minus the cosine between the output and the target, along their last axis."""

import math

import torch.nn.functional as F
from torch import Tensor

from onnxfit.losses.base import LossFunction, implements, on_numbers
from onnxfit.targets.output_and_target import OutputAndTarget
from onnxfit.targets.terms import LossTerm


@implements("cosine")
class CosineDistance(LossFunction):
    @classmethod
    def fit(cls, term: LossTerm, pair: OutputAndTarget) -> LossTerm:
        if pair.lines_up and not pair.shape:
            raise pair.mismatch("`cosine` compares vectors, not single numbers")
        return on_numbers(term, pair)

    def elements(self, output: Tensor, target: Tensor | None) -> Tensor:
        assert target is not None
        return 1 - F.cosine_similarity(output, target.to(output.dtype), dim=-1)

    def elements_per_row(self) -> int:
        assert self.term.row_shape
        return math.prod(self.term.row_shape[:-1])
