"""Operators that sample an image at coordinates which the graph computes."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.runtime.ops.common import table
from onnxfit.runtime.ops.spatial.windows import Window, sliding, spatial_rank
from onnxfit.runtime.registry import Ints, operator
from onnxfit.runtime.values import Unsupported, widened

# Opset 20 renamed the modes.
_TORCH_MODES = {
    "nearest": "nearest",
    "linear": "bilinear",
    "bilinear": "bilinear",
    "cubic": "bicubic",
    "bicubic": "bicubic",
}


@operator("GridSample", since=16)
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    rank = spatial_rank(x)
    if mode not in _TORCH_MODES or (rank == 3 and _TORCH_MODES[mode] == "bicubic"):
        raise Unsupported(f"the mode {mode!r} with {rank} spatial axes")
    if not x.is_floating_point():
        raise Unsupported("sampling of integers")
    if rank == 1:  # as an image of one row
        points = F.pad(grid, [0, 1]).unsqueeze(1)
        y = grid_sample(x.unsqueeze(2), points, align_corners=align_corners, mode=mode, padding_mode=padding_mode)
        return y.squeeze(2)
    image = widened(x)  # half precision cannot tell the pixels of a large image apart
    return F.grid_sample(image, grid.to(image.dtype), _TORCH_MODES[mode], padding_mode, bool(align_corners)).to(x.dtype)


@operator("AffineGrid", since=20)
def affine_grid(theta: Tensor, size: Ints, *, align_corners: int = 0) -> Tensor:
    """Build the sampling grid of an affine transformation.

    `F.affine_grid` differs: with aligned corners it puts an axis of length 1 at 0, where onnxruntime puts it at 1.
    """
    lengths = size[2:]
    lines = []
    for length in lengths:
        extent = 1 if align_corners else 1 - 1 / length
        lines.append(np.linspace(1, -1, length)[::-1] * extent)
    wide = widened(theta)
    coordinates = torch.meshgrid([table(line, wide) for line in lines], indexing="ij")
    points = torch.stack([*reversed(coordinates), torch.ones_like(coordinates[0])], dim=-1)
    return (points.flatten(0, -2) @ wide.mT).unflatten(1, lengths).to(theta.dtype)


@operator("DeformConv", since=19)
def deform_conv(
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    offset_group: int = 1,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    """Samples what each element of the kernel sees, and then mixes those columns as channels."""
    rank, rows = spatial_rank(x), len(x)
    windows = sliding(x.shape[2:], kernel_shape or weight.shape[2:], strides, dilations, pads)
    counts = [window.count for window in windows]
    taps, outputs = math.prod(weight.shape[2:]), math.prod(counts)

    shifts = widened(offset).reshape(rows * offset_group, taps, rank, outputs)
    coordinates = [_deformed(shifts[:, :, axis], windows, axis) for axis in reversed(range(rank))]
    grid = torch.stack(coordinates, dim=-1).reshape(len(shifts), *[1] * (rank - 1), taps * outputs, rank)
    columns = grid_sample(x.reshape(len(shifts), x.shape[1] // offset_group, *x.shape[2:]), grid)
    if mask is not None:
        columns = columns * mask.reshape(len(shifts), *[1] * rank, taps * outputs)
    columns = columns.reshape(rows, x.shape[1] * taps, outputs)
    return F.conv1d(columns, weight.flatten(1).unsqueeze(2), bias, groups=group).unflatten(2, counts)


def _deformed(shifts: Tensor, windows: list[Window], axis: int) -> Tensor:
    """Compute GridSample's coordinate along one axis, for each element of the kernel at each output position."""
    rank, window = len(windows), windows[axis]
    shape = [other.kernel for other in windows] + [other.count for other in windows]
    other_axes = [other for other in range(2 * rank) if other % rank != axis]
    regular = table(np.expand_dims(window.positions().T.astype(float), other_axes), shifts)
    positions = shifts.reshape(len(shifts), *shape) + regular
    return (2 * positions + 1) / window.length - 1
