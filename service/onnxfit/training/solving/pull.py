"""Chooses how strongly the weights are regularised towards the uploaded ones, by the loss on held-out rows."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from onnxfit.training.solving.descent import Descent
from onnxfit.training.solving.problem import WeightedRows

_PULLS = [10.0**power for power in range(2, -9, -1)]
_OUTLYING = 20  # times a high loss at the first pull. No row counts for more, or one outlier would make the choice.
_NO_CHANGE = 1e-3  # of the loss
_CLEAR, _VERY_CLEAR = 0.3, 2.0  # standard errors


def choose_pull(
    descent: Descent, held: WeightedRows, allows: Callable[[Tensor], bool], show: Callable[[int], None]
) -> float:
    """Return the strongest `pull` that is about as good as the best.

    It tries pulls from strong to weak, for as long as that helps. Each run is scored on its share of `held`. `allows`
    may rule a run's coordinates out, and `show` is told each trial's number.
    """
    problem, counted = descent.problem, held.shares.sum(1) > 0
    coordinates = problem.model.origin(held.shares.shape[1])
    tried: dict[float, Tensor] = {}
    ceiling = math.inf
    for pull in _PULLS:
        show(len(tried) + 1)
        coordinates = replace(descent, pull=pull).epoch(coordinates).coordinates
        if tried and not allows(coordinates[0]):
            break
        losses = problem.row_losses(held.rows, coordinates)
        losses = torch.where(held.shares > 0, losses * held.shares, 0).sum(1)[counted].nan_to_num(math.inf, math.inf)
        if not tried:
            ceiling = _OUTLYING * float(losses.abs().quantile(0.98, interpolation="lower")) or math.inf
        losses = losses.clamp(max=ceiling)
        if not tried:
            tried[pull] = losses
            continue
        best = _lowest(tried)
        tried[pull] = losses
        # A pull above 1 may change so little that weaker ones must still be tried.
        has_gained = losses.sum() < best.sum() - _NO_CHANGE * best.sum().abs()
        if _is_behind(losses, best, _VERY_CLEAR) or not (has_gained or pull >= 1):
            break
    best = _lowest(tried)
    return next(pull for pull, losses in tried.items() if losses is best or not _is_behind(losses, best, _CLEAR))


def _lowest(tried: dict[float, Tensor]) -> Tensor:
    return min(tried.values(), key=lambda losses: float(losses.sum()))


def _is_behind(losses: Tensor, others: Tensor, standard_errors: float) -> bool:
    """Whether `losses` are worse than `others` by more than so many standard errors, paired by row."""
    behind = losses - others
    return not behind.mean() <= standard_errors * behind.std(correction=0) / math.sqrt(len(behind))
