"""What operators share: axes that count from the end, and tables of indices or weights.

A table is worked out with NumPy and copied to the device once. A copy on every call would wait for the device, and
could not be captured in a CUDA graph.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from onnxfit.graph.stored import Array
from onnxfit.runtime.values import untraced


def normalise_axis(axis: int, rank: int) -> int:
    """Turn an axis that may count from the end into one that counts from the front."""
    if not -rank <= axis < rank:
        raise IndexError(f"axis {axis} is out of range for a tensor of rank {rank}")
    return axis % rank


def normalise_indices(indices: Tensor, size: int) -> Tensor:
    """Turn indices that may be negative into int64 indices from the front.

    One that is out of range stays so, for torch to refuse.
    """
    indices = indices.long()
    return torch.where(indices < 0, indices + size, indices)


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """Lay a vector along one axis of a tensor of this rank, so that it broadcasts over the other axes."""
    shape = [1] * rank
    shape[axis] = vector.shape[0]
    return vector.reshape(shape)


def table(array: Array, like: Tensor) -> Tensor:
    """Return a cached copy of the array on the device of `like`. Floating-point numbers take its type too."""
    dtype = like.dtype if array.dtype.kind == "f" else None
    return _placed(array.tobytes(), array.dtype.str, array.shape, like.device, dtype)


def table_along(array: Array, axis: int, like: Tensor) -> Tensor:
    """Return a `table` with an entry for each position on one axis of `like`, shaped to broadcast against it."""
    return table(array.reshape(-1, *[1] * (like.ndim - axis - 1)), like)


@lru_cache(maxsize=4096)
def _placed(data: bytes, kind: str, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype | None) -> Tensor:
    # Whichever mode the first caller is in, later ones need an ordinary tensor.
    with torch.inference_mode(False), untraced():
        return torch.tensor(np.frombuffer(data, kind).reshape(shape), dtype=dtype, device=device)
