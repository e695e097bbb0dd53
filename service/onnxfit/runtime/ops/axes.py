"""Axes and indices, which ONNX lets count from the end."""

import torch
from torch import Tensor


def from_front(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise IndexError(f"axis {axis} is out of range for a tensor of rank {rank}")
    return axis % rank


def wrapped(indices: Tensor, size: int) -> Tensor:
    """As int64, counted from the front. An index that is out of range stays so, for torch to refuse."""
    indices = indices.long()
    return torch.where(indices < 0, indices + size, indices)


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """The vector, laid along one axis of a tensor of this rank so that it broadcasts over the others."""
    shape = [1] * rank
    shape[axis] = vector.shape[0]
    return vector.reshape(shape)
