"""Convolutions, and the scattering of columns back into an image."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.runtime.kernels.custom_ops import is_exporting
from onnxfit.runtime.ops.common import table
from onnxfit.runtime.ops.spatial.conv_dispatch import ConvOptions, convolve_images
from onnxfit.runtime.ops.spatial.windows import SAME, Window, padded, sliding, spatial_rank, split_padding
from onnxfit.runtime.registry import Ints, operator
from onnxfit.runtime.rows import on_all_rows

_CONVOLVE: dict[int, Callable[..., Tensor]] = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
_CONVOLVE_TRANSPOSED = {1: F.conv_transpose1d, 2: F.conv_transpose2d, 3: F.conv_transpose3d}


@operator("Conv")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    convolve = _CONVOLVE[spatial_rank(x)]
    windows = sliding(x.shape[2:], kernel_shape or weight.shape[2:], strides, dilations, pads, auto_pad)
    padding = [window.before for window in windows]
    if not all(window.fits_even_padding() for window in windows):
        x = padded(x, [(window.before, window.after) for window in windows])
        padding = [0] * len(windows)
    if len(windows) == 2 and not is_exporting():
        return convolve_images(x, weight, bias, ConvOptions(strides or [1, 1], padding, dilations or [1, 1], group))
    # vmap's own rule would fix the number of rows in an exported graph.
    settings = strides or 1, padding, dilations or 1, group
    return on_all_rows(lambda *tensors: convolve(*tensors, *settings), (x, weight, bias), (0, None, None), 0)


@operator("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    rank = spatial_rank(x)
    convolve = _CONVOLVE_TRANSPOSED[rank]
    windows = sliding(x.shape[2:], kernel_shape or weight.shape[2:], strides, dilations, pads, auto_pad)
    lengths = output_shape[-rank:] if output_shape else [None] * rank
    axes = zip(windows, output_padding or [0] * rank, lengths, strict=True)
    crops = [_cropping(window, extra, length, auto_pad) for window, extra, length in axes]

    # torch crops both ends alike, and can give back less than a stride at the far one.
    if all(0 <= crop.before - crop.after < crop.stride for crop in crops):
        padding, given_back = [crop.before for crop in crops], [crop.before - crop.after for crop in crops]
        return convolve(x, weight, bias, strides or 1, padding, given_back, group, dilations or 1)
    whole = convolve(x, weight, None, strides or 1, 0, 0, group, dilations or 1)
    y = padded(whole, [(-crop.before, -crop.after) for crop in crops])
    return y if bias is None else y + bias.reshape(-1, *[1] * rank)


def _cropping(window: Window, extra: int, length: int | None, auto_pad: str) -> Window:
    """Return the window with its padding replaced by what is cut from each end of the full transposed convolution."""
    uncropped = (window.length - 1) * window.stride + window.extent + extra
    before, after = window.before, window.after
    if length is not None:
        before, after = split_padding(max(0, uncropped - length), auto_pad)
        after = uncropped - before - length  # a longer output grows at its far end
    elif auto_pad in SAME:
        before, after = split_padding(max(0, uncropped - window.length * window.stride), auto_pad)
    return replace(window, before=before, after=after - extra)


@operator("Col2Im", since=18)
def col2im(
    columns: Tensor,
    image_shape: Ints,
    block_shape: Ints,
    *,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    windows = sliding(image_shape, block_shape, strides, dilations, pads)
    if len(windows) == 2 and columns.is_floating_point() and all(window.fits_even_padding() for window in windows):
        padding = [window.before for window in windows]
        return torch.ops.aten.col2im(columns, image_shape, block_shape, dilations or [1, 1], padding, strides or [1, 1])

    # The blocks overlap along each axis independently, so they are added up one axis at a time.
    channels = columns.shape[1] // math.prod(block_shape)
    image = columns.reshape(len(columns), channels, *block_shape, *(window.count for window in windows))
    for done, window in enumerate(windows):
        blocks = image.movedim((2, 2 + len(windows) - done), (-2, -1)).flatten(-2)
        targets = table(np.ravel(window.positions().T + window.before), columns)
        canvas = blocks.new_zeros(*blocks.shape[:-1], window.before + window.length + window.after)
        image = canvas.index_add(-1, targets, blocks).narrow(-1, window.before, window.length)
    return image
