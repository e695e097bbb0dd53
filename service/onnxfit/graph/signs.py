"""Signs, in a tensor's values, that it was computed or typed in and not learned."""

import numpy as np

from onnxfit.graph.stored import Array

_MASKING = 1e4  # masks add numbers at least this large; weights are far smaller


def is_uniform(values: Array) -> bool:
    return bool((values == values.flat[0]).all())


def is_mask(values: Array) -> bool:
    """Zeros and hugely negative numbers, or anything that is not finite."""
    return not np.isfinite(values).all() or bool(values.min() <= -_MASKING and len(np.unique(values)) <= 3)


def is_round(values: Array) -> bool:
    """Short decimals, not all alike: training does not leave those."""
    short = np.round(values, 2).astype(np.float32) == values.astype(np.float32)
    return bool(short.all()) and not is_uniform(values)


def is_grid(values: Array) -> bool:
    """A table that repeats a few numbers. Weights that were once in half precision repeat theirs too."""
    if len(values) > 1 and (values == values[0]).all():  # a copy for each row of a fixed batch
        values = values[0]
    has_all_digits, distinct = (values.astype(np.float32).view(np.uint32) & 0xFF).any(), len(np.unique(values))
    return values.squeeze().ndim > 1 and 1 < distinct <= (
        values.size / 2 if has_all_digits else min(values.size / 4, 16)
    )


def is_sinusoid(values: Array) -> bool:
    """Position 0 holds sin 0 and cos 0; the other positions hold other numbers up to 1."""
    table = values.squeeze()
    if table.ndim < 2 or np.abs(table).max() > 1.001 or is_uniform(table):
        return False
    first, second = table.reshape(-1, table.shape[-1])[:2]
    has_position_one = np.isclose(second[:, None], [np.sin(1), np.cos(1)], atol=1e-3).any()
    return bool(np.isin(first, (0, 1)).all() and has_position_one)


def is_falling(values: Array) -> bool:
    values = values.squeeze()
    return bool(values.ndim == 1 and (values > 0).all() and (np.diff(values) < 0).all())


def is_filter_bank(values: Array) -> bool:
    """Many zeros and never negative, as a mel bank or an adjacency matrix. Zeros or the identity may be a start."""
    filled = int(np.count_nonzero(values))
    is_a_start = not filled or filled == np.count_nonzero(values == 1) <= min(values.shape)
    return bool(
        values.ndim > 1 and values.min() >= 0 and 4 <= values.size / 4 <= values.size - filled and not is_a_start
    )


def is_projection(values: Array) -> bool:
    """Columns at right angles, as principal components are."""
    if values.ndim != 2 or not 1 < values.shape[1] <= values.shape[0]:
        return False
    lengths = np.linalg.norm(values, axis=0)
    return bool(lengths.all()) and np.allclose(
        (values / lengths).T @ (values / lengths), np.eye(len(lengths)), atol=1e-4
    )
