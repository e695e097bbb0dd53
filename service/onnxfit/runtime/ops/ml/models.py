"""The linear models of ai.onnx.ml, with onnxruntime's quirks."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.graph.ir import ML
from onnxfit.runtime.ops.common import table
from onnxfit.runtime.registry import operator
from onnxfit.runtime.values import Unsupported, widened

_WINITZKI = 0.147  # the constant of his approximation to the inverse error function
_COUNTS_AS_ZERO = 1e-7  # for SOFTMAX_ZERO, which leaves such scores out


@operator("LinearRegressor", domain=ML)
def linear_regressor(
    x: Tensor, coefficients: Tensor, intercepts: Tensor | None = None, *, post_transform: str = "NONE", targets: int = 1
) -> Tensor:
    if intercepts is not None and intercepts.numel() != targets:
        intercepts = None  # onnxruntime ignores them
    return regressor_scores(_scores(x, coefficients, intercepts, targets), post_transform)


@operator("LinearClassifier", domain=ML)
def linear_classifier(
    x: Tensor,
    coefficients: Tensor,
    intercepts: Tensor | None = None,
    *,
    used: Sequence[bool],
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> tuple[Tensor | None, Tensor]:
    if used[0] and classlabels_strings:
        raise Unsupported("text labels")
    classes = len(classlabels_strings or classlabels_ints)
    rows = coefficients.numel() // x.shape[-1]
    if rows != classes and (rows, classes) != (1, 2):
        raise Unsupported(f"{rows} rows of coefficients for {classes} classes")
    scores = _scores(x, coefficients, intercepts, rows)
    label = None
    if used[0]:
        winners = scores.argmax(1) if rows == classes else (scores[:, 0] > 0).long()
        label = table(np.array(classlabels_ints, np.int64), x)[winners]
    if classes > 1:
        return label, classifier_scores(scores, post_transform)
    return label, transformed(scores, post_transform)


def regressor_scores(sums: Tensor, transform: str) -> Tensor:
    """Apply a regressor's `post_transform`. To a single column, onnxruntime applies only the probit."""
    return transformed(sums, transform) if sums.shape[1] > 1 or transform == "PROBIT" else sums


def classifier_scores(sums: Tensor, transform: str) -> Tensor:
    """Apply a classifier's `post_transform`. A single column is the second of two classes, and becomes two columns."""
    return transformed(sums, transform) if sums.shape[1] > 1 else _both_classes(sums, transform)


def _scores(x: Tensor, coefficients: Tensor, intercepts: Tensor | None, rows: int) -> Tensor:
    return F.linear(torch.atleast_2d(x).to(coefficients.dtype), coefficients.reshape(rows, -1), intercepts)


def _both_classes(score: Tensor, transform: str) -> Tensor:
    """Score both classes from the second one's score.

    onnxruntime takes that for a probability unless the transform is the logistic.
    """
    if transform == "PROBIT":
        raise Unsupported("PROBIT on one row of coefficients, where onnxruntime leaves half of the scores unwritten")
    if transform == "LOGISTIC":
        return torch.cat([-score, score], 1).sigmoid()
    return torch.cat([1 - score, score], 1)


def transformed(scores: Tensor, transform: str) -> Tensor:
    match transform:
        case "NONE":
            return scores
        case "LOGISTIC":
            return scores.sigmoid()
        case "SOFTMAX":
            return scores.softmax(1)
        case "SOFTMAX_ZERO":
            zero = scores.abs() <= _COUNTS_AS_ZERO
            return scores.masked_fill(zero, torch.finfo(scores.dtype).min).softmax(1).masked_fill(zero, 0)
        case "PROBIT":
            return _probit(widened(scores)).to(scores.dtype)
    raise Unsupported(f"the post_transform {transform!r}")


def _probit(probability: Tensor) -> Tensor:
    """Compute the normal distribution's quantile by Winitzki's approximation, as onnxruntime does.

    The formula is rearranged to keep its digits and its gradient around 0.5.
    """
    centred = 2 * probability - 1
    square = centred.square().clamp(min=1e-12)
    logarithm = torch.log1p(-square)
    middle = 2 / (math.pi * _WINITZKI) + logarithm / 2
    denominator = _WINITZKI * (middle + (middle.square() - logarithm / _WINITZKI).sqrt())
    quantile = centred * (-2 * logarithm / square / denominator).sqrt()
    return torch.where(square == 1, centred.detach() * math.inf, quantile)
