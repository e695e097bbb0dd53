"""CoSENT: of any two pairs in a batch, the one with the higher score should have the higher cosine.

Only the scores' order counts, so they may be on any scale.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.losses.base import Count, LossFunction, implements
from onnxfit.targets.embeddings import fit_embeddings
from onnxfit.targets.output_and_target import OutputAndTarget
from onnxfit.targets.terms import LossTerm


@implements("cosent")
class Cosent(LossFunction):
    """The output is [rows, 2, features]. The loss is one number for the batch, which its rows share."""

    couples_rows = True

    @classmethod
    def fit(cls, term: LossTerm, pair: OutputAndTarget) -> LossTerm:
        if pair.target_shape:
            raise pair.mismatch("`cosent` needs one score for each pair")
        if pair.extremes[0] == pair.extremes[1]:
            raise pair.mismatch("every pair has the same score. To take them all for matches, `ignore` that column")
        return replace(fit_embeddings(term, pair), target=pair.numbers)

    @classmethod
    def usual_metrics(cls, term: LossTerm) -> list[str]:
        return ["spearman"]

    def elements(self, output: Tensor, target: Tensor | None) -> Tensor:
        return self.value(output, target, None, 1).expand(output.shape[0])

    def elements_per_row(self) -> int:
        return 1

    def value(self, output: Tensor, target: Tensor | None, weights: Tensor | None, count: Count) -> Tensor:
        violations = self._violations(output, target, weights).flatten()
        return torch.cat([violations.new_zeros(1), violations]).logsumexp(0)

    def by_row(self, output: Tensor, target: Tensor | None, weights: Tensor | None) -> Tensor:
        """Share the loss out by each row's influence on it, so that the rows' spread shows how far it is luck."""
        loss = self.value(output, target, weights, 1)
        shares = (self._violations(output, target, weights) - loss).exp()
        influence = shares.sum(0) + shares.sum(1)
        return self.count(target, weights, len(output)) * (loss / len(output) + influence - influence.mean())

    def _violations(self, output: Tensor, target: Tensor | None, weights: Tensor | None) -> Tensor:
        """By how much each pair's cosine lies above that of each pair with a higher score, or else -inf."""
        assert target is not None
        assert self.spec.temperature
        scores = pair_cosines(output) / self.spec.temperature
        gaps = scores[:, None] - scores
        if weights is not None:  # a row of weight 2 counts as two rows
            logarithms = weights.to(gaps.dtype).log()
            gaps = gaps + logarithms[:, None] + logarithms
        return gaps.masked_fill(target[:, None] >= target, -torch.inf)


def pair_cosines(embeddings: Tensor) -> Tensor:
    """The cosine of each row's two texts."""
    unit = F.normalize(embeddings, dim=-1)
    return (unit[:, 0] * unit[:, 1]).sum(-1)
