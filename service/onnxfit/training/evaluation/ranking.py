"""Metrics of how well a model ranks: an encoder's candidates, a reranker's passages, or pairs by their likeness."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from onnxfit.graph.stored import Array
from onnxfit.losses import contrastive
from onnxfit.losses.base import LossFunction
from onnxfit.losses.classification import ClassificationLoss
from onnxfit.losses.cosent import Cosent, pair_cosines

_CUT_OFF = 10  # of the nDCG by which two models are compared


class _Query(NamedTuple):
    """Where a query's relevant candidates were ranked."""

    places: Array  # from 1, in ascending order
    gains: Array

    def score(self, metric: str) -> float:
        if metric == "mrr":
            return 1 / self.places[0]
        name, _, k = metric.rpartition("_at_")
        is_found = self.places <= int(k)
        if name == "recall":
            return float(is_found.mean())
        best = np.sort(self.gains)[::-1][: int(k)]
        ideal = np.sum(best / np.log2(np.arange(len(best)) + 2))
        return float(np.sum(self.gains[is_found] / np.log2(self.places[is_found] + 1)) / ideal)


class RankingMetrics:
    """Accumulates the rankings of one loss. It needs all rows of a query at once, whatever batches they came in."""

    def __init__(self, loss: LossFunction) -> None:
        self._loss = loss
        self._queries: list[_Query] = []
        self._pairs: list[Array] = []  # each is [2, rows]: cosines and scores

    def add(self, output: Tensor, target: Tensor, queries: Array | None) -> Array:
        """Add rows that are ranked together. `queries` numbers a reranker's. Returns each row's share of the credit."""
        output, target = output.cpu(), target.cpu()
        if isinstance(self._loss, Cosent):
            return self._add_pairs(pair_cosines(output).numpy(), target.numpy())
        if queries is None:
            return self._add_retrieval(output, target)
        return self._add_reranking(output, target, queries)

    def score(self, metric: str) -> float:
        """Return `spearman`, or the mean over the queries of `mrr`, `recall_at_<k>` or `ndcg_at_<k>`."""
        if metric == "spearman":
            return float(_agreement(*np.hstack(self._pairs)).mean())
        return float(np.mean([query.score(metric) for query in self._queries])) if self._queries else math.nan

    def quality(self) -> float:
        """Return the score that `preserve.max_drop` goes by."""
        return self.score("spearman" if self._pairs else f"ndcg_at_{_CUT_OFF}")

    def _add_pairs(self, cosines: Array, scores: Array) -> Array:
        self._pairs.append(np.stack([cosines, scores]))
        return np.nan_to_num(_agreement(cosines, scores))

    def _add_retrieval(self, embeddings: Tensor, numbers: Tensor) -> Array:
        """Each distinct anchor looks for its positives among all positives and negatives."""
        cosines = contrastive.cosines(embeddings).numpy()
        counts, is_relevant = contrastive.is_candidate(numbers).numpy(), contrastive.is_relevant(numbers).numpy()
        credit = np.zeros(len(numbers))
        for rows in _rows_by_number(numbers[:, 0].numpy()):
            first = rows[0]
            credit[rows] = self._add_query(cosines[first, counts[first]], is_relevant[first, counts[first]]) / len(rows)
        return credit

    def _add_reranking(self, output: Tensor, target: Tensor, queries: Array) -> Array:
        """Each query's passages are ranked among themselves. Those with a higher label than its lowest are relevant."""
        if isinstance(self._loss, ClassificationLoss) and self._loss.term.class_axis is not None:
            output = self._loss.logits(output).diff()
            target = target[:, 1] if self._loss.term.soft_labels else target
        scores, labels = output.flatten().numpy(), target.to(torch.float64).flatten().numpy()
        credit = np.zeros(len(scores))
        for rows in _rows_by_number(queries):
            credit[rows] = self._add_query(scores[rows], labels[rows] - labels[rows].min()) / len(rows)
        return credit

    def _add_query(self, scores: Array, gains: Array) -> float:
        """Return the query's nDCG. One with nothing to find is left out."""
        if not gains.any():
            return 0.0
        # In a tie the more relevant come last, or a model that gives all the same score would profit from their order.
        ranked = gains[np.lexsort((gains, -scores))].astype(np.float64)
        places = np.flatnonzero(ranked)
        self._queries.append(_Query(places + 1, ranked[places]))
        return self._queries[-1].score(f"ndcg_at_{_CUT_OFF}")


def _rows_by_number(numbers: Array) -> list[Array]:
    order = np.argsort(numbers, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1)


def _agreement(first: Array, second: Array) -> Array:
    """For each row, how well its two ranks agree. The mean is Spearman's correlation, or NaN if one never varies."""
    with np.errstate(invalid="ignore"):
        return 1 - np.square(_standard_ranks(first) - _standard_ranks(second)) / 2


def _standard_ranks(values: Array) -> Array:
    """Rank the values, with a mean of 0 and a variance of 1. Equal ones share a rank."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks = (counts.cumsum() - counts / 2)[places]
    return np.asarray((ranks - ranks.mean()) / ranks.std())
