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
    """The best score so far, and how long it has stood. Checkpoints store these fields by name."""

    best: float | None = None
    best_epoch: int | None = None
    to_beat: float | None = None  # the score that last renewed the patience
    misses: int = 0  # validations since then


class EarlyStopper:
    """Watches the validation scores, takes a snapshot at each best one, and counts down the patience."""

    def __init__(self, spec: EarlyStopping, best: Snapshot, share_of_loss: float = 0.0) -> None:
        """`share_of_loss` times the loss counts against the metric, to break ties between epochs."""
        self.spec, self.best, self._share_of_loss = spec, best, share_of_loss
        self.state = EarlyStoppingState()

    @property
    def is_out_of_patience(self) -> bool:
        return self.state.misses >= self.spec.patience

    def observe(self, epoch: int, scores: Mapping[str, float]) -> None:
        """Record an epoch's validation scores. Epoch 0 is the starting weights, and uses up no patience."""
        state, score = self.state, scores[self.spec.metric]
        if self._share_of_loss:
            score -= gain(self.spec.metric, 0, self._share_of_loss * scores["loss"])
        if self._beats(score, state.best, 0):
            state.best, state.best_epoch = score, epoch
            self.best.take()
        if self._beats(score, state.to_beat, self.spec.min_delta):
            state.to_beat, state.misses = score, 0
        elif epoch:
            state.misses += 1

    def restore_best(self) -> None:
        if self.state.best is not None:
            self.best.restore()

    def _beats(self, score: float, other: float | None, margin: float) -> bool:
        return math.isfinite(score) and (other is None or gain(self.spec.metric, other, score) > margin)
