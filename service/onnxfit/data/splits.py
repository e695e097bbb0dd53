"""Chooses the rows to hold out for validation."""

import numpy as np

from onnxfit.data.columns import Array
from onnxfit.errors import InvalidSpec


def hold_out(rows: int, fraction: float, seed: int, classes: Array | None = None) -> tuple[Array, Array]:
    """The rows to train on and those to validate on, each in order. Every class gives up its share."""
    if rows < 2:
        raise InvalidSpec("`validation.fraction` needs a dataset of at least 2 rows.")
    count = min(max(1, round(rows * fraction)), rows - 1)
    order = np.random.default_rng([seed, 1]).permutation(rows)
    if classes is not None:
        order = order[np.argsort(_place_within_class(classes[order]), kind="stable")]
    return np.sort(order[count:]), np.sort(order[:count])


def _place_within_class(classes: Array) -> Array:
    """From 0 to 1, evenly spaced within each class. A class's last row comes last of all, so that it still trains."""
    _, index, sizes = np.unique(classes, return_inverse=True, return_counts=True)
    rank = np.empty(len(classes))
    rank[np.argsort(index, kind="stable")] = np.arange(len(classes)) - np.repeat(sizes.cumsum() - sizes, sizes)
    return np.where(rank == sizes[index] - 1, 1.0, (rank + 0.5) / sizes[index])
