"""The losses that a graph may compute itself. Half precision is summed in single."""

import torch
from torch import Tensor

from onnxfit.runtime.ops.common import normalise_indices
from onnxfit.runtime.registry import operator
from onnxfit.runtime.values import Unsupported, widened


@operator("NegativeLogLikelihoodLoss", since=12)
def negative_log_likelihood(
    log_probabilities: Tensor,
    target: Tensor,
    class_weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    if reduction not in ("none", "sum", "mean"):
        raise Unsupported(f"the reduction {reduction!r}")
    counted = torch.ones_like(target, dtype=torch.bool) if ignore_index is None else target != ignore_index
    classes = normalise_indices(torch.where(counted, target, 0), log_probabilities.shape[1])
    picked = widened(log_probabilities.gather(1, classes.unsqueeze(1)).squeeze(1))
    weights = counted.to(picked.dtype)
    if class_weights is not None:
        weights = weights * class_weights.index_select(0, classes.reshape(-1)).reshape(classes.shape)
    loss = torch.where(counted, -picked, 0) * weights
    if reduction == "mean":
        loss = loss.sum() / weights.sum()
    elif reduction == "sum":
        loss = loss.sum()
    return loss.to(log_probabilities.dtype)


@operator("SoftmaxCrossEntropyLoss", since=12)
def softmax_cross_entropy(
    scores: Tensor,
    target: Tensor,
    class_weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> tuple[Tensor, Tensor]:
    log_probabilities = widened(scores).log_softmax(1)
    loss = negative_log_likelihood(
        log_probabilities, target, class_weights, ignore_index=ignore_index, reduction=reduction
    )
    return loss.to(scores.dtype), log_probabilities.to(scores.dtype)
