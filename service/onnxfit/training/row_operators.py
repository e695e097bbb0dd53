"""Operators on whole rows of a table. Each stays one node in a trace, which a replay runs as one native call."""

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("onnxfit", "FRAGMENT")


def _shared_places(indices: Tensor) -> Tensor:
    """For each index, a place below their count, which it shares with its repeats and with no other."""
    return torch.searchsorted(indices.sort().values, indices)


def _take_rows(table: Tensor, indices: Tensor) -> Tensor:
    return table.index_select(0, indices).contiguous()


def _sum_rows(rows: Tensor, places: Tensor) -> Tensor:
    """Each row added to zeros, at its place."""
    return rows.new_zeros(rows.shape).index_add_(0, places, rows)


for _name, _function, _result in (
    ("shared_places", _shared_places, lambda indices: indices.new_empty(indices.shape, dtype=torch.int64)),
    ("take_rows", _take_rows, lambda table, indices: table.new_empty((len(indices), *table.shape[1:]))),
    ("sum_rows", _sum_rows, lambda rows, _: rows.new_empty(rows.shape)),
):
    _LIBRARY.define(_name + torch.library.infer_schema(_function, mutates_args=()))
    _LIBRARY.impl(_name, _function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"onnxfit::{_name}", _result, lib=_LIBRARY)

shared_places = torch.ops.onnxfit.shared_places.default
take_rows = torch.ops.onnxfit.take_rows.default
sum_rows = torch.ops.onnxfit.sum_rows.default
