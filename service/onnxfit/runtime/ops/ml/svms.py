"""The support vector machines of ai.onnx.ml, with onnxruntime's quirks. Their support vectors are fixed."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from onnxfit.graph.ir import ML
from onnxfit.graph.stored import Array
from onnxfit.runtime.ops.common import table
from onnxfit.runtime.registry import operator
from onnxfit.runtime.values import Unsupported

_MIN_PROBABILITY = 1e-7
_MAX_SWEEPS, _TOLERANCE = 100, 0.005  # where libsvm, and so onnxruntime, stops coupling the pairs


@operator("SVMRegressor", domain=ML)
def svm_regressor(
    x: Tensor,
    coefficients: Tensor,
    rho: Tensor,
    *,
    kernel_params: Sequence[float] = (0.0, 0.0, 0.0),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    support_vectors: Sequence[float] = (),
) -> Tensor:
    """Score the rows with a support vector regressor or a one-class SVM.

    onnxruntime ignores `post_transform` here, and the kernel too if there are no support vectors.
    """
    features = torch.atleast_2d(x).double()
    if n_supports:
        features = kernel_values(features, support_vectors, kernel_type, kernel_params)
    score = features @ coefficients.double()[:, None] + rho[0]
    if one_class:
        score = torch.where(score > 0, 1, -1)
    return score.to(x.dtype if x.is_floating_point() else torch.float)


@operator("SVMClassifier", domain=ML)
def svm_classifier(
    x: Tensor,
    coefficients: Tensor,
    rho: Tensor,
    prob_b: Tensor | None = None,
    *,
    used: Sequence[bool],
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    kernel_params: Sequence[float] = (0.0, 0.0, 0.0),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Sequence[float] = (),
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
) -> tuple[None, Tensor]:
    """Gives a margin for each pair of classes, or with `prob_a` and `prob_b` a probability for each class."""
    if used[0] or post_transform != "NONE" or len(vectors_per_class) < 2:
        raise Unsupported("an SVMClassifier with a used label, with a post_transform, or with no support vectors")
    features = kernel_values(torch.atleast_2d(x).double(), support_vectors, kernel_type, kernel_params)
    cells = table(cells_of_coefficients(vectors_per_class), x)
    by_pair = features.new_zeros(features.shape[1] * len(rho)).index_add(0, cells, coefficients.double())
    margins = features @ by_pair.view(-1, len(rho)) + rho
    if prob_a and prob_b is not None:
        first_wins = (-(margins * table(np.array(prob_a), margins) + prob_b)).sigmoid()
        return None, _couple_pairs(
            first_wins.clamp(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY), len(vectors_per_class)
        ).float()
    if len(rho) == 1:  # two classes
        margins = torch.cat([-margins, margins], 1)
    return None, margins.float()


def kernel_values(x: Tensor, support_vectors: Sequence[float], kind: str, settings: Sequence[float]) -> Tensor:
    """Evaluate the SVM's kernel for each row and support vector.

    `x` should be in double precision, since distances cancel many digits.
    """
    gamma, offset, degree = settings
    vectors = table(np.array(support_vectors).reshape(-1, x.shape[1]), x)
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


def pairs_of(classes: int) -> Array:
    """List the two classes of each margin."""
    return np.array(list(combinations(range(classes), 2)))


def cells_of_coefficients(vectors_per_class: Sequence[int]) -> Array:
    """Find each stored coefficient's flat index in a table of support vectors by pairs of classes.

    A vector has a coefficient against each class but its own.
    """
    classes = len(vectors_per_class)
    pairs = pairs_of(classes)
    pair_of = np.zeros((classes, classes), np.int64)
    pair_of[pairs[:, 0], pairs[:, 1]] = pair_of[pairs[:, 1], pairs[:, 0]] = np.arange(len(pairs))
    own = np.repeat(np.arange(classes), vectors_per_class)
    row = np.arange(classes - 1)[:, None]
    other = row + (row >= own)  # the rows of coefficients skip a vector's own class
    return (np.arange(len(own)) * len(pairs) + pair_of[own, other]).reshape(-1)


def _couple_pairs(first_wins: Tensor, classes: int) -> Tensor:
    """Derive each class's probability from those of the pairs, by the second method of Wu, Lin and Weng (2004)."""
    first, second = (table(each, first_wins) for each in pairs_of(classes).T)
    wins = first_wins.new_zeros(len(first_wins), classes, classes)
    wins[:, first, second], wins[:, second, first] = first_wins, 1 - first_wins
    quadratic = torch.diag_embed(wins.square().sum(1)) - wins * wins.mT
    probabilities = torch.full_like(wins[:, 0], 1 / classes)
    for _ in range(max(_MAX_SWEEPS, classes)):
        unconverged = _excess(quadratic, probabilities).abs().amax(1, keepdim=True) >= _TOLERANCE / classes
        if not unconverged.any():
            break
        for index, unit in enumerate(torch.eye(classes, dtype=wins.dtype, device=wins.device)):
            step = -_excess(quadratic, probabilities)[:, index, None] / quadratic[:, index, index, None] * unconverged
            probabilities = (probabilities + step * unit) / (1 + step)
    return probabilities


def _excess(quadratic: Tensor, probabilities: Tensor) -> Tensor:
    """Return the objective's gradient, less its mean under the probabilities. At the solution it is 0."""
    gradient = (quadratic @ probabilities[:, :, None])[:, :, 0]
    return gradient - (gradient * probabilities).sum(1, keepdim=True)
