"""Each anchor must pick its positive among all positives and negatives of the batch, by their cosines."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.data.feeds import ColumnFeed
from onnxfit.losses.base import LossFunction, implements
from onnxfit.targets.embeddings import TEXT_NUMBERS, fit_embeddings
from onnxfit.targets.output_and_target import OutputAndTarget
from onnxfit.targets.terms import LossTerm


@implements("contrastive")
class Contrastive(LossFunction):
    """The output is [rows, texts, features], with the anchor and the positive first. The target numbers those texts."""

    couples_rows = True

    @classmethod
    def fit(cls, term: LossTerm, pair: OutputAndTarget) -> LossTerm:
        numbers = ColumnFeed((TEXT_NUMBERS,), np.dtype(np.int64), (len(term.spec.texts),))
        return replace(fit_embeddings(term, pair), target=numbers)

    @classmethod
    def usual_metrics(cls, term: LossTerm) -> list[str]:
        return ["recall_at_1", "recall_at_10", "mrr", "ndcg_at_10"]

    def elements(self, output: Tensor, target: Tensor | None) -> Tensor:
        assert target is not None
        assert self.spec.temperature
        own = torch.arange(output.shape[0], device=output.device)
        is_own = own[:, None] == torch.arange(target[:, 1:].numel(), device=output.device)
        is_negative = is_candidate(target) & ~is_relevant(target)
        scores = cosines(output) / self.spec.temperature
        return F.cross_entropy(scores.masked_fill(~(is_own | is_negative), -torch.inf), own, reduction="none")

    def elements_per_row(self) -> int:
        return 1


def cosines(embeddings: Tensor) -> Tensor:
    """Compare each anchor with each candidate. The candidates are all positives, then each column of negatives."""
    unit = F.normalize(embeddings, dim=-1)
    return unit[:, 0] @ _candidates(unit).T


def is_candidate(numbers: Tensor) -> Tensor:
    """For each anchor, the candidates that count: a text counts only once, and never against itself."""
    candidates = _candidates(numbers)
    is_repeat = (candidates[:, None] == candidates).tril(-1).any(dim=1)
    return ~is_repeat & (numbers[:, :1] != candidates)


def is_relevant(numbers: Tensor) -> Tensor:
    """For each anchor, the candidates that are its positive in any row. They are no negatives."""
    same_anchor = numbers[:, :1] == numbers[:, 0]
    same_as_positive = numbers[:, 1:2] == _candidates(numbers)
    return same_anchor.float() @ same_as_positive.float() > 0


def _candidates(by_text: Tensor) -> Tensor:
    return by_text[:, 1:].transpose(0, 1).flatten(0, 1)
