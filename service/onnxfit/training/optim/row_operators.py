"""Operators on whole rows of a table. Each stays one node in a trace, and has a kernel of its own on a tape."""

import torch
from torch import Tensor

from onnxfit.runtime.kernels.custom_ops import define_custom_op


def _shared_places(indices: Tensor) -> Tensor:
    """Give each index a place below their count, which it shares with its repeats and with no other index."""
    return torch.searchsorted(indices.sort().values, indices)


def _sum_rows(rows: Tensor, places: Tensor) -> Tensor:
    """Add up the rows that have the same place, at that place. All other places are zeros."""
    return rows.new_zeros(rows.shape).index_add_(0, places, rows)


shared_places = define_custom_op(
    "shared_places", _shared_places, lambda indices: indices.new_empty(indices.shape, dtype=torch.int64)
)
sum_rows = define_custom_op("sum_rows", _sum_rows, lambda rows, _: rows.new_empty(rows.shape))
