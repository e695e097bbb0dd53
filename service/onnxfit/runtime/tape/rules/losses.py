"""Rules for the losses that torch computes in one operator."""

import math

import torch

from onnxfit.runtime.tape.builder import require
from onnxfit.runtime.tape.rules.registry import rule
from onnxfit.runtime.tape.values import Value

_NONE, _MEAN, _SUM = range(3)  # torch's numbers for `reduction`


def _reduced(losses: Value, reduction: int) -> Value:
    if reduction == _NONE:
        return losses
    return (losses.mean() if reduction == _MEAN else losses.sum()).reshaped()


def _share(output: Value, reduction: int) -> float:
    """How much each element counts in the loss."""
    return 1 / math.prod(output.shape) if reduction == _MEAN else 1


@rule("mse_loss")
def squared_error(output: Value, target: Value, reduction: int = _MEAN) -> Value:
    error = output - target
    return _reduced(error * error, reduction)


@rule("mse_loss_backward")
def squared_error_backward(gradient: Value, output: Value, target: Value, reduction: int) -> Value:
    return (output - target) * (gradient * (2 * _share(output, reduction)))


@rule("huber_loss")
def huber(output: Value, target: Value, reduction: int = _MEAN, delta: float = 1) -> Value:
    error = abs(output - target)
    return _reduced((error < delta).choose(error * error * 0.5, (error - delta / 2) * delta), reduction)


@rule("huber_loss_backward")
def huber_backward(gradient: Value, output: Value, target: Value, reduction: int, delta: float) -> Value:
    return (output - target).at_least(-delta).at_most(delta) * _share(output, reduction) * gradient


@rule("binary_cross_entropy_with_logits")
def binary_cross_entropy(
    logits: Value,
    target: Value,
    weights: Value | None = None,
    of_positives: Value | None = None,
    reduction: int = _MEAN,
) -> Value:
    require(weights is None and of_positives is None)
    minus_log_sigmoid = (-abs(logits)).exp().log1p() - logits.at_most(0)
    return _reduced((1 - target) * logits + minus_log_sigmoid, reduction)


def _counted_labels(scores: Value, labels: Value, class_weights: Value | None, ignored: int) -> tuple[Value, Value]:
    """Return the labels with 0 for an ignored one, and how much each counts."""
    labels = labels.to(torch.int64)
    is_counted = labels.differs(ignored)
    labels = labels * is_counted
    weights = is_counted.to(scores.dtype)
    if class_weights is not None:
        weights = weights * scores.of(scores.builder.take(class_weights.operand, 0, labels.operand))
    return labels, weights


@rule("nll_loss_forward")
def likelihood(
    scores: Value, labels: Value, class_weights: Value | None, reduction: int, ignored: int
) -> tuple[Value, int]:
    require(scores.ndim == 2 and reduction == _NONE)
    labels, weights = _counted_labels(scores, labels, class_weights, ignored)
    picked = scores.of(scores.builder.take(scores.operand, 1, labels.operand, shared=False))
    return weights.choose(-picked * weights, 0), 0


@rule("nll_loss_backward")
def likelihood_backward(
    gradient: Value, scores: Value, labels: Value, class_weights: Value | None, reduction: int, ignored: int, _: Value
) -> Value:
    require(scores.ndim == 2 and reduction == _NONE)
    labels, weights = _counted_labels(scores, labels, class_weights, ignored)
    result, at_labels = scores.new(scores.shape, 0), weights.choose(-gradient * weights, 0)
    scores.builder.put(result.operand, 1, labels.operand, at_labels.operand, add=False, shared=False)
    return result
