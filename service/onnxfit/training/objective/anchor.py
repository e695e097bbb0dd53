"""Pulls training back towards the starting model: for `preserve`, and for classes that the data lacks."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.losses.base import LossFunction
from onnxfit.losses.classification import ClassificationLoss
from onnxfit.planning.plan import Plan
from onnxfit.runtime.module import OnnxModule
from onnxfit.spec import Preserve
from onnxfit.targets.labels import IGNORED

# Leaving absent classes out of the loss is not enough: shared layers drift, and the other classes' scores outgrow
# theirs. The pull on a logit is bounded, and well below a wrong label's, so real errors are still corrected.
_ON_ABSENT, _ON_PRESENT = 0.1, 0.015


class Anchor:
    """Holds a copy of the starting weights, and computes the penalties for moving away from them."""

    def __init__(self, plan: Plan, module: OnnxModule) -> None:
        """The module must hold the weights that the job starts from."""
        self._preserve, self._trained = plan.spec.preserve or Preserve(), plan.trained
        pairs = zip(plan.train.terms, plan.absent, strict=True)
        keeps_classes = any(absent and not term.has_nothing_to_learn(absent) for term, absent in pairs)
        self.holds_weights = bool(self._preserve.weights)
        self.holds_outputs = bool(self._preserve.outputs or keeps_classes)
        self.weights: dict[str, Tensor] = {}
        if self.holds_weights or self.holds_outputs:
            self.weights = {name: module.weights[name].detach().clone() for name in plan.changing}

    def pull_on_weights(self, weights: Mapping[str, Tensor]) -> Tensor:
        """Return the penalty on the squared distance from the starting weights."""
        distances = [(weights[name] - self.weights[name]).square().sum() for name in self._trained]
        return self._preserve.weights * torch.stack(distances).sum()

    def pull_on_output(self, loss: LossFunction, output: Tensor, at_start: Tensor, target: Tensor | None) -> Tensor:
        """Return each row's penalty for the change in one loss's output. `at_start` is the starting model's."""
        pull = output.new_zeros(output.shape[0], 1)
        if self._preserve.outputs:
            pull = pull + self._preserve.outputs * _by_position(_distance(loss, output, at_start))
        if isinstance(loss, ClassificationLoss) and loss.present is not None and not loss.has_nothing_to_learn:
            pull = pull + _by_position(_drift(loss, loss.present, loss.logits(output) - loss.logits(at_start)))
        if (drift := loss.drift(output, at_start)) is not None:
            pull = pull + _by_position(drift)
        if loss.term.class_axis is None or loss.term.soft_labels or target is None:
            return loss.spec.weight * pull.mean(dim=1)
        counted = _by_position(target != IGNORED)  # padding has no output to keep
        return loss.spec.weight * ((pull * counted).sum(dim=1) / counted.sum(dim=1).clamp(min=1))


def _distance(loss: LossFunction, output: Tensor, at_start: Tensor) -> Tensor:
    """Measure how far an output has moved: the KL divergence for classes, and the squared difference otherwise."""
    if not isinstance(loss, ClassificationLoss):
        return loss.distance(output, at_start)
    now, then = loss.logits(output), loss.logits(at_start)
    if loss.term.uses_sigmoids:
        now, then = (torch.stack([torch.zeros_like(each), each], dim=-1) for each in (now, then))
    divergence = F.kl_div(now.log_softmax(-1), then.log_softmax(-1), reduction="none", log_target=True).sum(dim=-1)
    if loss.term.is_one_against_the_rest:
        return divergence.sum(dim=-1)
    return divergence


def _drift(loss: LossFunction, present: Tensor, change: Tensor) -> Tensor:
    """Penalise logits for moving against each other, mainly those of absent classes. `change` has the classes last."""
    shares = present.to(change.dtype) / present.sum()
    absent_shares = (~present).to(change.dtype) / (~present).sum()
    if loss.term.uses_sigmoids:  # each class has a score of its own
        return _ON_ABSENT * _huber(change) @ absent_shares
    change = change - (change * shares).sum(dim=-1, keepdim=True)
    return (_huber(change) * (_ON_ABSENT * absent_shares + _ON_PRESENT * shares)).sum(dim=-1)


def _huber(values: Tensor) -> Tensor:
    return F.huber_loss(values, torch.zeros_like(values), reduction="none")


def _by_position(values: Tensor) -> Tensor:
    return values.reshape(values.shape[0], -1)
