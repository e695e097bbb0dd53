"""Operators that make a tensor from a description of it."""

import math

import torch
from onnx import TensorProto, helper
from torch import Tensor

from onnxfit.graph.stored import Array
from onnxfit.runtime.ops.common import along, normalise_axis, normalise_indices
from onnxfit.runtime.registry import Ints, Number, Raw, operator
from onnxfit.runtime.values import Unsupported, to_device, to_number, torch_dtype, widened


@operator("ConstantOfShape", since=9)
def constant_of_shape(shape: Ints, *, device: torch.device, value: Array | None = None) -> Tensor:
    if value is None:
        return torch.zeros(shape, dtype=torch.float32, device=device)
    dtype = torch_dtype(helper.np_dtype_to_tensor_dtype(value.dtype))
    return torch.full(shape, value.item(), dtype=dtype, device=device)


@operator("Range", since=11)
def range_of(start: Raw, limit: Number, step: Raw, *, device: torch.device, stash_type: int = 1) -> Tensor:
    """Count from `start` up to `limit`.

    The start and the step are read as numbers to find the length, and used as tensors to keep their gradients.
    """
    first, stride = to_device(start, device).reshape(()), to_device(step, device).reshape(())
    if stash_type != TensorProto.FLOAT and widened(first).dtype != first.dtype:
        raise Unsupported(f"the stash_type {stash_type}")
    span, step_size = limit - to_number(start), to_number(step)
    # Both round up. Integers do not go through floats, which would lose digits.
    count = math.ceil(span / step_size) if first.is_floating_point() else -(-span // step_size)
    counts = torch.arange(max(count, 0), device=device)
    return (widened(first) + counts * widened(stride)).to(first.dtype)


@operator("EyeLike", since=9)
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape)
    return (rows.unsqueeze(1) + k == columns).to(x.dtype if dtype is None else torch_dtype(dtype))


@operator("OneHot", since=9)
def one_hot(indices: Tensor, depth: Number, values: Tensor, *, axis: int = -1) -> Tensor:
    """OneHot before opset 11.

    An index that is out of range selects nothing. That includes every negative one.
    """
    rank = indices.dim() + 1
    axis = normalise_axis(axis, rank)
    classes = along(torch.arange(int(depth), device=indices.device), axis, rank)
    off, on = values.unbind()
    return torch.where(indices.long().unsqueeze(axis) == classes, on, off)


@operator("OneHot", since=11)
def one_hot_from_either_end(indices: Tensor, depth: Number, values: Tensor, *, axis: int = -1) -> Tensor:
    return one_hot(normalise_indices(indices, int(depth)), depth, values, axis=axis)
