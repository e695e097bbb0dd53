"""Keeps the best epoch's weights, and says when to stop waiting for a better one."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from onnxfit.planning.metrics import gain
from onnxfit.spec import EarlyStopping


class Snapshot:
    """A copy of the weights, in the host's memory."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weights = weights
        self.copies = {name: torch.zeros_like(weight, device="cpu") for name, weight in weights.items()}

    @torch.no_grad()
    def take(self) -> None:
        for name, weight in self._weights.items():
            self.copies[name].copy_(weight)

    @torch.no_grad()
    def restore(self) -> None:
        for name, weight in self._weights.items():
            weight.copy_(self.copies[name])


@dataclass
class EarlyStoppingState:
    best: float | None = None
    best_epoch: int | None = None
    to_beat: float | None = None  # the score that last renewed the patience
    misses: int = 0


class EarlyStopper:
    def __init__(self, spec: EarlyStopping, best: Snapshot) -> None:
        self.spec, self.best = spec, best
        self.standing = EarlyStoppingState()

    @property
    def has_given_up(self) -> bool:
        return self.standing.misses >= self.spec.patience

    def observe(self, epoch: int, scores: Mapping[str, float]) -> None:
        standing, score = self.standing, scores[self.spec.metric]
        if self._beats(score, standing.best, 0):
            standing.best, standing.best_epoch = score, epoch
            self.best.take()
        if self._beats(score, standing.to_beat, self.spec.min_delta):
            standing.to_beat, standing.misses = score, 0
        elif epoch:
            standing.misses += 1

    def restore_best(self) -> None:
        if self.standing.best is not None:
            self.best.restore()

    def _beats(self, score: float, other: float | None, margin: float) -> bool:
        return math.isfinite(score) and (other is None or gain(self.spec.metric, other, score) > margin)
