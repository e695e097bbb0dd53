"""Pools over sliding windows and over whole images, and the inverse of max pooling."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.runtime.kernels.custom_ops import is_exporting
from onnxfit.runtime.ops.common import table_along
from onnxfit.runtime.ops.spatial.conv_dispatch import channels_last
from onnxfit.runtime.ops.spatial.windows import SAME, Window, padded, sliding, spatial_rank
from onnxfit.runtime.registry import Ints, operator
from onnxfit.runtime.rows import on_all_rows
from onnxfit.runtime.values import Unsupported, widened

_MAX_POOL: dict[int, Callable[..., Any]] = {1: F.max_pool1d, 2: F.max_pool2d, 3: F.max_pool3d}
_AVERAGE_POOL: dict[int, Callable[..., Tensor]] = {1: F.avg_pool1d, 2: F.avg_pool2d, 3: F.avg_pool3d}
_CHANNELS_WORTH_MOVING = 4  # torch's MaxPool uses vector instructions only across channels that lie last in memory


@operator("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    storage_order: int = 0,
    strides: list[int] | None = None,
    n_outputs: int = 1,
) -> Tensor | tuple[Tensor, Tensor]:
    pool = _MAX_POOL[spatial_rank(x)]
    windows = sliding(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    windows = [_as_in_onnxruntime(window, auto_pad) for window in windows]
    source = x if x.is_floating_point() else x.float()  # the 8-bit integers, which not every device pools
    rounds_up = _torch_ceil_mode(windows)
    if rounds_up is None:
        margins = [(window.before, window.overhang) for window in windows]
        padding = [0] * len(windows)
    else:
        margins = [(0, 0)] * len(windows)
        padding = [window.before for window in windows]
    source = padded(source, margins, -math.inf)
    settings = kernel_shape, strides or 1, padding, dilations or 1, bool(rounds_up)
    if n_outputs > 1:
        y, torch_indices = pool(source, *settings, return_indices=True)
        return y.to(x.dtype), _flat_indices(torch_indices, x.shape, margins, column_major=bool(storage_order))
    move_channels = x.ndim == 4 and x.is_cpu and x.shape[1] >= _CHANNELS_WORTH_MOVING and not is_exporting()
    y = on_all_rows(lambda rows: pool(channels_last(rows) if move_channels else rows, *settings), [source], [0], 0)
    return y.to(x.dtype)


def _as_in_onnxruntime(window: Window, auto_pad: str) -> Window:
    """Adjust a window to onnxruntime's pools, which depart from the standard in two corner cases."""
    if auto_pad in SAME:  # it pads as if there were no dilation, and crops where the windows leave elements over
        total = window.kernel - 1 - (window.length - 1) % window.stride
        before = math.trunc((total if auto_pad == "SAME_UPPER" else total + 1) / 2)
        window = replace(window, before=before, after=total - before)
    # A window that overshoots the whole padded axis by less than a stride still gives one output.
    return replace(window, ceil_mode=True) if window.count < 1 else window


def _torch_ceil_mode(windows: list[Window]) -> bool | None:
    """Find the `ceil_mode` with which torch's own padding gives these windows. Returns None if neither does.

    Rounding up often stands in for one more element of padding at the far end, which saves a padded copy.
    """
    if all(window.before <= window.kernel // 2 for window in windows):
        for ceil_mode in (False, True):
            if all(window.fits_even_padding(ceil_mode) for window in windows):
                return ceil_mode
    return None


def _flat_indices(
    torch_indices: Tensor, shape: torch.Size, margins: list[tuple[int, int]], column_major: bool
) -> Tensor:
    """Convert indices within one padded image (torch's) to indices through the whole unpadded tensor (ONNX's)."""
    lengths = shape[2:]
    images = torch.arange(shape[0] * shape[1], device=torch_indices.device).reshape(*shape[:2], *[1] * len(lengths))
    indices = images * math.prod(lengths)
    for axis in reversed(range(len(lengths))):
        before, after = margins[axis]
        padded_length = before + lengths[axis] + after
        position = (torch_indices % padded_length - before).clamp(0, lengths[axis] - 1)
        indices = indices + position * math.prod(lengths[:axis] if column_major else lengths[axis + 1 :])
        torch_indices = torch_indices // padded_length
    return indices


@operator("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    rank = spatial_rank(x)
    windows = sliding(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    windows = [_as_in_onnxruntime(window, auto_pad) for window in windows]
    if count_include_pad and not ceil_mode and any(window.ceil_mode for window in windows):
        # The standard gives it no output, and onnxruntime's kernels disagree on the divisor.
        raise Unsupported("count_include_pad with a window larger than the padded input")
    rounds_up = _torch_ceil_mode(windows)
    plain = all(window.dilation == 1 and window.kernel <= window.length for window in windows)
    same_divisors = not count_include_pad or all(window.before == window.after for window in windows)
    if rounds_up is not None and plain and same_divisors:
        source = widened(x) if rank == 3 else x  # torch has no half-precision kernel for volumes on the CPU
        padding = [window.before for window in windows]
        y = _AVERAGE_POOL[rank](source, kernel_shape, strides or 1, padding, rounds_up, bool(count_include_pad))
        return y.to(x.dtype)

    # torch's kernel does not fit. Sum each window, and divide by the elements that count, one axis at a time.
    y = _window_sums(widened(x), windows)
    for axis, window in enumerate(windows, start=2):
        start, end = 0, window.length
        if count_include_pad:
            start, end = -window.before, window.length + window.after
        positions = window.positions()
        counted = np.count_nonzero((start <= positions) & (positions < end), axis=1)
        y = y * table_along(1 / np.maximum(counted, 1), axis, y)
    return y.to(x.dtype)


@operator("LpPool")
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: list[int] | None = None,
    p: float = 2,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    windows = sliding(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    windows = [_as_in_onnxruntime(window, auto_pad) for window in windows]
    sums = _window_sums(widened(x).abs() ** p, windows)
    empty = sums == 0  # where the root's derivative is infinite
    return (sums.masked_fill(empty, 1) ** (1 / p)).masked_fill(empty, 0).to(x.dtype)


def _window_sums(x: Tensor, windows: list[Window]) -> Tensor:
    x = padded(x, [(window.before, window.overhang) for window in windows])
    for axis, window in enumerate(windows, start=2):
        x = x.unfold(axis, window.extent, window.stride)[..., :: window.dilation].sum(-1)
    return x


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(_spatial_axes(x), keepdim=True) if x.ndim > 2 else x


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(_spatial_axes(x), keepdim=True) if x.ndim > 2 else x


@operator("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: float = 2) -> Tensor:
    return torch.linalg.vector_norm(x, p, _spatial_axes(x), keepdim=True) if x.ndim > 2 else x.abs()


def _spatial_axes(x: Tensor) -> list[int]:
    return list(range(2, x.ndim))


@operator("MaxUnpool", since=9)
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Ints | None = None,
    *,
    kernel_shape: list[int],
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    """Scatter `x` to its `indices`. As in onnxruntime, they count through `output_shape` where that is given."""
    if not output_shape:
        windows = sliding(x.shape[2:], kernel_shape, strides, None, pads)
        lengths = [
            (window.length - 1) * window.stride + window.kernel - window.before - window.after for window in windows
        ]
        output_shape = [*x.shape[:2], *lengths]
    return x.new_zeros(math.prod(output_shape)).scatter(0, indices.flatten(), x.flatten()).reshape(output_shape)
