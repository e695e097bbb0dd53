"""Changes of type."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnxfit.runtime.registry import Raw, operator
from onnxfit.runtime.values import Known, Unsupported, Value, to_device, torch_dtype

# `saturate` and `round_mode` only bear on 8-bit floats, which `torch_dtype` refuses.


@operator("Cast", since=6)
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.to(torch_dtype(to))


@operator("CastLike", since=15)
def cast_like(x: Raw, like: Raw, *, device: torch.device, saturate: int = 1, round_mode: str = "up") -> Value:
    dtype = _dtype_of(like)
    if _dtype_of(x) == dtype:
        return x  # a constant stays one
    return to_device(x, device).to(dtype)


@operator("BitCast", since=26)
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = torch_dtype(to)
    if dtype.itemsize != x.dtype.itemsize:
        raise Unsupported("BitCast between types of different widths")
    return x.view(dtype)


def _dtype_of(value: Raw) -> torch.dtype:
    held: Any = value.value if isinstance(value, Known) else value
    if isinstance(held, np.ndarray):
        raise Unsupported(f"values of type {held.dtype}")
    return held.dtype
