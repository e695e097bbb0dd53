"""Linear quantisation on integers, for what is left of it in a model's float form. No gradient passes through it."""

from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor

from onnxfit.runtime.ops.common import along, normalise_axis
from onnxfit.runtime.ops.spatial.convolution import conv
from onnxfit.runtime.registry import operator
from onnxfit.runtime.values import Unsupported, torch_dtype, widened


@operator("QuantizeLinear", since=10)
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    """Round `x` to integer levels.

    Like onnxruntime, it divides in single precision whatever the types. `saturate` only bears on 8-bit floats.
    """
    if precision not in (0, TensorProto.FLOAT):
        raise Unsupported(f"dividing with the precision {TensorProto.DataType.Name(precision)}")
    dtype = torch_dtype(output_dtype or TensorProto.UINT8) if zero is None else zero.dtype
    levels = (x.detach().float() / broadcastable(scale.detach().float(), x, axis, block_size)).round()
    if zero is not None:
        levels = levels + broadcastable(zero, x, axis, block_size)
    return levels.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


@operator("DequantizeLinear", since=10)
def dequantize(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Tensor:
    levels = x if zero is None else x.int() - broadcastable(zero, x, axis, block_size)
    values = levels * broadcastable(widened(scale), x, axis, block_size)
    return values.to(torch_dtype(output_dtype) if output_dtype else scale.dtype)


def broadcastable(setting: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """Shape a scale or zero point, for the whole tensor, each slice or each block, to broadcast against `x`."""
    if setting.numel() == 1:
        return setting.reshape(())
    axis = normalise_axis(axis, x.dim())
    if not block_size:
        return along(setting, axis, x.dim())
    return setting.index_select(axis, torch.arange(x.shape[axis], device=x.device) // block_size)


@operator("DynamicQuantizeLinear", since=11)
def quantize_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    scale, zero = dynamic_range(x.detach())
    zero = zero.to(torch.uint8)
    return quantize(x, scale, zero), scale, zero


def dynamic_range(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scale and the zero point with which 256 levels cover all of `x`, and 0."""
    lowest, highest = x.min().clamp(max=0), x.max().clamp(min=0)
    # In double precision, since compiled code multiplies by a constant's reciprocal, which rounds differently.
    scale = torch.where(highest == lowest, 1, ((highest - lowest).double() / 255).to(x.dtype))
    return scale, (-lowest / scale).round().clamp(0, 255)


@operator("MatMulInteger", since=10)
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    if a_zero is not None and a_zero.dim() == 1 and len(a_zero) > 1:  # one for each row
        a_zero = a_zero.unsqueeze(1)
    return _as_int32(_minus_zero_point(a, a_zero) @ _minus_zero_point(b, b_zero))


@operator("ConvInteger", since=10)
def conv_integer(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    if weight_zero is not None:
        weight_zero = broadcastable(weight_zero, weight, 0, 0)
    window: dict[str, Any] = {"auto_pad": auto_pad, "dilations": dilations, "pads": pads, "strides": strides}
    centred = _minus_zero_point(x, x_zero), _minus_zero_point(weight, weight_zero)
    return _as_int32(conv(*centred, group=group, kernel_shape=kernel_shape, **window))


def _minus_zero_point(levels: Tensor, zero: Tensor | None) -> Tensor:
    """Subtract the zero point in double precision, which holds the sums that follow exactly.

    CUDA has no general products of integers.
    """
    return levels.double() if zero is None else levels.double() - zero


def _as_int32(sums: Tensor) -> Tensor:
    """Round the sums, since a convolution's algorithm may be inexact.

    Going through int64 makes an overflow wrap around.
    """
    return sums.round().long().int()
