"""Operators that give a copy of a tensor with some elements updated."""

import math

import torch
from torch import Tensor

from onnxfit.runtime.ops.axes import along, from_front, wrapped
from onnxfit.runtime.registry import operator
from onnxfit.runtime.values import Unsupported, widened

_REDUCTIONS = {"mul": "prod", "max": "amax", "min": "amin"}


@operator("Scatter", since=9)
@operator("ScatterElements", since=11)
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    return _scatter(x, axis, wrapped(indices, x.shape[axis]), updates, reduction)


@operator("ScatterND", since=11)
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    """The indexed axes are flattened into one, so that each tuple of indices names a row of a matrix."""
    indexed, rest = x.shape[: indices.shape[-1]], x.shape[indices.shape[-1] :]
    height, width, count = math.prod(indexed), math.prod(rest), math.prod(indices.shape[:-1])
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
    axis = from_front(axis, rank)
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
        roomy = widened(x) if x.is_floating_point() else x.long()  # the sum may not fit the type
        return roomy.scatter_reduce(axis, positions, updates.to(roomy.dtype), "mean").to(x.dtype)
    if reduction not in _REDUCTIONS:
        raise Unsupported(f"the reduction {reduction!r}")
    return x.scatter_reduce(axis, positions, updates, _REDUCTIONS[reduction])
