"""Scores rows together where they are compared with each other, so that no score depends on the batch size."""

import numpy as np
import torch
from torch import Tensor

from onnxfit.graph.stored import Array
from onnxfit.losses.base import LossFunction
from onnxfit.planning.examples import Examples
from onnxfit.training.evaluation.ranking import RankingMetrics

MOST_TEXTS = 2**13  # in one pool, since each is compared with each


class PooledRows:
    """Keeps one loss's outputs as the batches come, and scores them once all have."""

    def __init__(self, loss: LossFunction) -> None:
        self._loss, self.metrics = loss, RankingMetrics(loss)
        self.ranks = loss.spec.compares_texts or loss.term.queries is not None
        self._batches: list[tuple[Tensor | None, ...]] = []

    def keep(self, output: Tensor, target: Tensor | None, weights: Tensor | None) -> None:
        self._batches.append(tuple(None if each is None else each.cpu() for each in (output, target, weights)))

    @torch.no_grad()
    def score(self, examples: Examples, places: Array) -> tuple[Array | None, Array | None]:
        """Score the kept rows, and forget them. `places` brings them into the order of `examples`.

        Returns each row's loss if that depends on the others, and its credit if the rows are ranked.
        """
        parts, self._batches = zip(*self._batches, strict=True), []
        kept = [None if each[0] is None else torch.cat(each)[places] for each in parts]
        losses, credit = np.zeros((2, len(places)))
        queries = self._loss.term.queries
        for rows in self._pools(len(places)):
            output, target, weights = (None if each is None else each[rows] for each in kept)
            assert output is not None
            if self._loss.couples_rows:
                losses[rows] = self._loss.by_row(output, target, weights).numpy()
            if self.ranks and target is not None:
                credit[rows] = self.metrics.add(output, target, queries.numbers[examples.rows] if queries else None)
        return losses if self._loss.couples_rows else None, credit if self.ranks else None

    def _pools(self, rows: int) -> list[Array]:
        """Deal the rows into as few pools as will do. The file may be sorted, so each has rows from all over it."""
        count = 1
        if self._loss.couples_rows:
            count = -(-rows * (1 + len(self._loss.term.views)) // MOST_TEXTS)
        return [np.arange(first, rows, count) for first in range(count)]
