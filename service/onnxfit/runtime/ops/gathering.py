"""Operators that pick elements out of a tensor."""

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.runtime.ops.axes import along, from_front, wrapped
from onnxfit.runtime.registry import Raw, operator
from onnxfit.runtime.sparse import SparseTable
from onnxfit.runtime.values import Known, to_device


@operator("Gather")
def gather(x: Tensor | SparseTable, indices: Raw, *, axis: int = 0) -> Tensor:
    if isinstance(x, SparseTable):
        return x.look_up(wrapped(to_device(indices, x.table.device), len(x.table)))
    axis = from_front(axis, x.dim())
    if isinstance(indices, Known) and isinstance(indices.python(), int):
        return x.select(axis, indices.python())
    positions = wrapped(to_device(indices, x.device), x.shape[axis])
    if axis == 0 and x.dim() == 2:
        return F.embedding(positions, x)
    picked = x.index_select(axis, positions.reshape(-1))
    return picked.reshape(x.shape[:axis] + positions.shape + x.shape[axis + 1 :])


@operator("GatherElements", since=11)
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, wrapped(indices, x.shape[axis]))


@operator("GatherND", since=11)
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    rank = indices.dim() - 1
    batches = [along(torch.arange(x.shape[axis], device=x.device), axis, rank) for axis in range(batch_dims)]
    return x[(*batches, *indices.long().unbind(-1))]


@operator("Compress", since=9)
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    if axis is None:
        x, axis = x.reshape(-1), 0
    return x.index_select(axis, condition[: x.shape[axis]].nonzero().squeeze(1))


@operator("NonZero", since=9)
def non_zero(x: Tensor) -> Tensor:
    return x.nonzero().t()


@operator("Unique", since=11)
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The values are picked from the input where they first occur, since `torch.unique` has no gradient."""
    if axis is None:
        x, axis = x.reshape(-1), 0
    slices = x.detach().movedim(axis, 0)
    _, groups, counts = slices.unique(return_inverse=True, return_counts=True, dim=0 if x.dim() > 1 else None)
    positions = torch.arange(len(groups), device=x.device)
    firsts = torch.zeros_like(counts).scatter_reduce(0, groups, positions, "amin", include_self=False)
    if not sorted:
        firsts, order = firsts.sort()
        groups, counts = order.argsort()[groups], counts[order]
    return x.index_select(axis, firsts), firsts, groups, counts
