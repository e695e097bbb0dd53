"""Normalisations that keep no statistics between calls.

Half precision is always reduced in single, and double in double, whatever `stash_type` says. onnxruntime does the same.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.runtime.registry import operator
from onnxfit.runtime.rows import on_all_rows
from onnxfit.runtime.values import torch_dtype, widened


@operator("InstanceNormalization", since=6)
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return group_normalization(x, scale, bias, num_groups=x.shape[1], epsilon=epsilon)


@operator("GroupNormalization", since=21)
def group_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    def normalise(rows: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        rows = rows.contiguous()  # with the channels last, torch's variance is wrong where the mean is large
        return torch.group_norm(rows, num_groups, scale, bias, epsilon)  # F.group_norm refuses groups of one value

    return on_all_rows(normalise, (x, scale, bias), (0, None, None), 0)


@operator("GroupNormalization", since=18)
def group_normalization_scaled_by_group(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5
) -> Tensor:
    """GroupNormalization before opset 21, with a scale and a bias for each group, not for each channel."""
    scale, bias = (each.reshape(num_groups).repeat_interleave(x.shape[1] // num_groups) for each in (scale, bias))
    return group_normalization(x, scale, bias, num_groups=num_groups, epsilon=epsilon)


@operator("LayerNormalization")  # standard from opset 17, but onnxruntime's optimizers write it at any opset
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    n_outputs: int = 1,
) -> Tensor | tuple[Tensor, ...]:
    shape = x.shape[axis:]
    if scale.shape == shape and (bias is None or bias.shape == shape):
        y = F.layer_norm(x, shape, scale, bias, epsilon)
    else:
        y = F.layer_norm(x, shape, eps=epsilon) * scale
        if bias is not None:
            y = y + bias
    if n_outputs == 1:
        return y
    variance, mean = torch.var_mean(widened(x), _axes_from(axis, x), correction=0, keepdim=True)
    stash = torch_dtype(stash_type)
    return (y, mean.to(stash), (variance + epsilon).rsqrt().to(stash))[:n_outputs]


@operator("RMSNormalization", since=23)
@operator("SimplifiedLayerNormalization")  # onnxruntime's earlier name for it, with a second output
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1, n_outputs: int = 1
) -> Tensor | tuple[Tensor, Tensor]:
    shape = x.shape[axis:]
    if scale.shape == shape and scale.dtype == x.dtype:
        y = F.rms_norm(x, shape, scale, epsilon)
    else:
        y = F.rms_norm(widened(x), shape, eps=epsilon).to(scale.dtype) * scale
    if n_outputs == 1:
        return y
    mean_square = widened(x).square().mean(_axes_from(axis, x), keepdim=True)
    return y, (mean_square + epsilon).rsqrt().to(torch_dtype(stash_type))


def _axes_from(axis: int, x: Tensor) -> list[int]:
    return list(range(x.ndim))[axis:]


@operator("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norm = torch.linalg.vector_norm(widened(x), p, axis, keepdim=True)
    return (x / norm.masked_fill(norm == 0, 1)).to(x.dtype)


@operator("MeanVarianceNormalization", since=9)
def mean_variance_normalization(x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    axes = list(axes or range(x.ndim))
    centred = _centred(x, axes)
    count = math.prod(x.shape[axis] for axis in axes)
    # Unlike the root of the variance, a norm has a finite gradient where the values are all the same.
    deviation = torch.linalg.vector_norm(centred, 2, axes, keepdim=True) / math.sqrt(count)
    return (centred / (deviation + epsilon)).to(x.dtype)


@operator("MeanVarianceNormalization")
def experimental_mean_variance_normalization(
    x: Tensor, *, across_channels: int = 0, normalize_variance: int = 1
) -> Tensor:
    axes = [axis for axis in range(x.ndim) if across_channels or axis != 1]
    if normalize_variance:
        return mean_variance_normalization(x, axes=axes)
    return _centred(x, axes).to(x.dtype)


def _centred(x: Tensor, axes: list[int]) -> Tensor:
    wide = widened(x)
    return wide - wide.mean(axes, keepdim=True)


@operator("LRN")
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    """Normalise across neighbouring channels.

    torch's own function puts a window of even size one channel earlier, and has no single kernel either.
    """
    squares = F.pad(widened(x).square(), [0, 0] * (x.ndim - 2) + [(size - 1) // 2, size // 2])
    sums = squares.unfold(1, size, 1).sum(-1)
    return (x / (bias + sums * (alpha / size)) ** beta).to(x.dtype)
