"""The linear models and the support vector regressor of ai.onnx.ml, with onnxruntime's quirks."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.graph.ir import ML
from onnxfit.runtime.ops.tables import table
from onnxfit.runtime.registry import operator
from onnxfit.runtime.values import Unsupported, widened

_WINITZKI = 0.147  # the constant of his approximation to the inverse error function
_COUNTS_AS_ZERO = 1e-7


@operator("LinearRegressor", domain=ML)
def linear_regressor(
    x: Tensor, coefficients: Tensor, intercepts: Tensor | None = None, *, post_transform: str = "NONE", targets: int = 1
) -> Tensor:
    if intercepts is not None and intercepts.numel() != targets:
        intercepts = None  # onnxruntime ignores them
    scores = _scores(x, coefficients, intercepts, targets)
    # Of the transforms, onnxruntime applies only the probit to a single column.
    return _transformed(scores, post_transform) if targets > 1 or post_transform == "PROBIT" else scores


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
    return label, (_transformed if rows == classes else _both_classes)(scores, post_transform)


def _scores(x: Tensor, coefficients: Tensor, intercepts: Tensor | None, rows: int) -> Tensor:
    return F.linear(torch.atleast_2d(x).to(coefficients.dtype), coefficients.reshape(rows, -1), intercepts)


def _both_classes(score: Tensor, transform: str) -> Tensor:
    """From the second class's score. onnxruntime takes it for a probability unless the transform is the logistic."""
    if transform == "PROBIT":
        raise Unsupported("PROBIT on one row of coefficients, where onnxruntime leaves half of the scores unwritten")
    if transform == "LOGISTIC":
        return torch.cat([-score, score], 1).sigmoid()
    return torch.cat([1 - score, score], 1)


def _transformed(scores: Tensor, transform: str) -> Tensor:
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
    """By Winitzki's approximation, as in onnxruntime, rearranged to keep its digits and its gradient around 0.5."""
    centred = 2 * probability - 1
    square = centred.square().clamp(min=1e-12)
    logarithm = torch.log1p(-square)
    middle = 2 / (math.pi * _WINITZKI) + logarithm / 2
    denominator = _WINITZKI * (middle + (middle.square() - logarithm / _WINITZKI).sqrt())
    quantile = centred * (-2 * logarithm / square / denominator).sqrt()
    return torch.where(square == 1, centred.detach() * math.inf, quantile)


@operator("SVMRegressor", domain=ML)
def svm_regressor(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    kernel_params: Sequence[float] = (0.0, 0.0, 0.0),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    support_vectors: Sequence[float] = (),
) -> Tensor:
    """onnxruntime ignores `post_transform` here, and the kernel too if there are no support vectors."""
    features = torch.atleast_2d(x).double()  # the distances, and the sum over the vectors, cancel many digits
    if n_supports:
        vectors = table(np.array(support_vectors).reshape(n_supports, -1), features)
        features = _kernel(features, vectors, kernel_type, *kernel_params)
    score = features @ table(np.array(coefficients)[:, None], features) + rho[0]
    return (torch.where(score > 0, 1, -1) if one_class else score).to(x.dtype if x.is_floating_point() else torch.float)


def _kernel(x: Tensor, vectors: Tensor, kind: str, gamma: float, offset: float, degree: float) -> Tensor:
    products = x @ vectors.T
    match kind:
        case "LINEAR":
            return products
        case "POLY":
            return (gamma * products + offset) ** degree
        case "SIGMOID":
            return (gamma * products + offset).tanh()
        case "RBF":
            return (-gamma * (x.square().sum(1, keepdim=True) - 2 * products + vectors.square().sum(1))).exp()
    raise Unsupported(f"the kernel {kind!r}")
