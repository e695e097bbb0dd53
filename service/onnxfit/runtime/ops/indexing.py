"""Operators that pick elements out of a tensor, or give a copy of it with some elements updated."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.runtime.ops.common import along, normalise_axis, normalise_indices
from onnxfit.runtime.quantised.compact import Compact
from onnxfit.runtime.registry import Raw, operator
from onnxfit.runtime.sparse import SparseTable
from onnxfit.runtime.values import Known, Unsupported, to_device, widened

_TORCH_REDUCTIONS = {"mul": "prod", "max": "amax", "min": "amin"}  # torch's names for those of the Scatter operators


@operator("Gather")
def gather(data: Raw, indices: Raw, *, axis: int = 0, device: torch.device) -> Tensor:
    if isinstance(data, Compact) and axis == 0:
        return data.rows(normalise_indices(to_device(indices, device), data.shape[0]))
    x: Tensor | SparseTable = to_device(data, device)
    if isinstance(x, SparseTable):
        return x.look_up(normalise_indices(to_device(indices, x.table.device), len(x.table)))
    axis = normalise_axis(axis, x.dim())
    if isinstance(indices, Known) and isinstance(indices.python(), int):
        return x.select(axis, indices.python())
    positions = normalise_indices(to_device(indices, x.device), x.shape[axis])
    if axis == 0 and x.dim() == 2:
        return F.embedding(positions, x)
    picked = x.index_select(axis, positions.reshape(-1))
    return picked.reshape(x.shape[:axis] + positions.shape + x.shape[axis + 1 :])


@operator("GatherElements", since=11)
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, normalise_indices(indices, x.shape[axis]))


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
    """Find the distinct values or slices.

    The values are picked from the input where they first occur, since `torch.unique` has no gradient.
    """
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


@operator("Scatter", since=9)
@operator("ScatterElements", since=11)
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    return _scatter(x, axis, normalise_indices(indices, x.shape[axis]), updates, reduction)


@operator("ScatterND", since=11)
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    """Update the slices that `indices` name.

    The indexed axes are flattened into one, so that each tuple of indices names a row of a matrix.
    """
    indexed, rest = x.shape[: indices.shape[-1]], x.shape[indices.shape[-1] :]
    height, width = math.prod(indexed), math.prod(rest)
    count = math.prod(indices.shape[:-1])
    # Looking the rows up, where arithmetic would do, has torch check each index against its own axis.
    row_numbers = torch.arange(height, device=x.device).reshape(indexed)
    rows = row_numbers[indices.long().unbind(-1)].expand(indices.shape[:-1])
    targets = rows.reshape(count, 1).expand(count, width)
    return _scatter(x.reshape(height, width), 0, targets, updates.reshape(count, width), reduction).reshape(x.shape)


@operator("TensorScatter", since=24)
def tensor_scatter(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    if mode not in ("linear", "circular"):
        raise Unsupported(f"the mode {mode!r}")
    rank = cache.dim()
    axis = normalise_axis(axis, rank)
    positions = along(torch.arange(update.shape[axis], device=cache.device), axis, rank)
    if starts is not None:
        positions = positions + along(starts, 0, rank)
    if mode == "circular":
        positions = positions % cache.shape[axis]
    return _scatter(cache, axis, positions.expand(update.shape), update, "none")


def _scatter(x: Tensor, axis: int, positions: Tensor, updates: Tensor, reduction: str) -> Tensor:
    updates = updates.to(x.dtype)  # they can differ under autocast
    if reduction == "none":
        return x.scatter(axis, positions, updates)
    if reduction == "add":
        return x.scatter_add(axis, positions, updates)
    if reduction == "mean":
        wide = widened(x) if x.is_floating_point() else x.long()  # the sum may not fit the type
        return wide.scatter_reduce(axis, positions, updates.to(wide.dtype), "mean").to(x.dtype)
    if reduction not in _TORCH_REDUCTIONS:
        raise Unsupported(f"the reduction {reduction!r}")
    return x.scatter_reduce(axis, positions, updates, _TORCH_REDUCTIONS[reduction])
