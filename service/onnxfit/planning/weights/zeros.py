"""Finds the matrices whose zeros mean something, as a pruned network's or a sparse linear model's do."""

from collections.abc import Mapping

import numpy as np

from onnxfit.graph.quantised.tensors import StoredQuantised
from onnxfit.graph.roles import Role
from onnxfit.graph.stored import Array
from onnxfit.graph.weights import Weight
from onnxfit.planning.weight_patterns import matching
from onnxfit.spec import JobSpec

# A feature that never varied in the first training leaves a whole line of zeros, and so does a padding token. Pruning
# is the likelier cause only of many such lines. In a single row of coefficients, the two look alike.
_SCATTERED, _IN_A_VECTOR, _IN_LINES = 0.02, 0.09, 0.2
_OVER_OTHER_VALUES = 2  # weights that were once quantised have about as many of each small value as they have zeros


def zeros_to_keep(
    spec: JobSpec, weights: Mapping[str, Weight], trained: list[str]
) -> tuple[list[str], bool | list[str]]:
    """The trained weights whose zeros stay, and the value of `keep_zeros` that says so."""
    asked = spec.keep_zeros
    if isinstance(asked, list):
        named = {name for pattern in asked for name in matching(weights, pattern, "keep_zeros")}
        return [name for name in trained if name in named], asked
    if asked is False or (asked == "auto" and spec.init != "keep"):
        return [], False
    with_zeros, pruned = [], []
    for name in trained:
        if weights[name].role is not Role.MATRIX or weights[name].needs_solver:
            continue
        stored = weights[name].stored
        values = stored.centred_levels() if isinstance(stored, StoredQuantised) else stored.read()
        if 0 < np.count_nonzero(values) < values.size:  # a matrix of nothing but zeros is yet to be learned
            with_zeros.append(name)
            is_rounded_away = isinstance(stored, StoredQuantised) and _rounding_explains_zeros(values)
            if asked is True or (not is_rounded_away and _is_pruned(_as_matrix(weights[name], values))):
                pruned.append(name)
    if asked is True or (pruned and pruned == with_zeros):
        return pruned, True
    return pruned, pruned or False


def _as_matrix(weight: Weight, values: Array) -> Array:
    """Reshape a weight to have a line for each input or output.

    The linear models of `ai.onnx.ml` store their rows end to end.
    """
    attributes = weight.uses[0].node.attributes
    if values.ndim == 1:
        labels = attributes.get("classlabels_ints") or attributes.get("classlabels_strings") or ()
        rows = attributes.get("targets", len(labels)) or 1
        values = values.reshape(rows if values.size % rows == 0 else 1, -1)
        if rows == len(labels) == 2:  # one row, and its negative
            return values[:1]
        return values
    values = values.squeeze()
    if values.ndim < 2:
        return np.atleast_2d(values)
    return values.reshape(len(values), -1)


def _rounding_explains_zeros(levels: Array) -> bool:
    """Tell whether the levels 2 and 1 lead one to expect so many zeros. On a coarse grid most weights round to 0."""
    zeros, ones, twos = (int(np.count_nonzero(np.abs(levels) == level)) for level in (0, 1, 2))
    expected = ones / 2 * max(1, ones / max(twos, 1))
    return zeros < _OVER_OTHER_VALUES * expected


def _is_pruned(matrix: Array) -> bool:
    """Tell whether a matrix's zeros look like pruning, and not like quantisation or unused features."""
    zeros = matrix == 0
    if zeros.mean() < _SCATTERED:
        return False
    repeats = np.unique(matrix[~zeros], return_counts=True)[1]
    is_typed_in = len(repeats) == 1 and repeats[0] > 1  # as an identity is
    if is_typed_in or (repeats.max() > 1 and zeros.sum() < _OVER_OTHER_VALUES * repeats.max()):
        return False
    if len(matrix) == 1:
        return bool(zeros.mean() >= _IN_A_VECTOR)
    in_lines = zeros.all(axis=0) | zeros.all(axis=1, keepdims=True)
    return bool((zeros & ~in_lines).mean() >= _SCATTERED or zeros.mean() >= _IN_LINES)
