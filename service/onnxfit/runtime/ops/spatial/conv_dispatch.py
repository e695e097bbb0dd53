"""Chooses how a convolution over two axes is computed. Each way rounds differently, so shapes decide, not timing."""

import math
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.runtime.kernels import native
from onnxfit.runtime.kernels.custom_ops import custom_ops_allowed
from onnxfit.runtime.kernels.products import linear
from onnxfit.runtime.ops.spatial.winograd import NATIVE_TILE, convolve_by_tiles
from onnxfit.runtime.rows import on_all_rows
from onnxfit.torch_internals import vmap

# These two are for Winograd's method on torch's operators. Wider vectors speed up oneDNN's direct kernel, but not that.
_WINOGRAD_PAYS = torch.backends.cpu.get_cpu_capability() == "AVX2"
_MOST_WINOGRAD_THREADS = 4  # it is many short calls, which share out badly
_WORTH_A_CALL = 20_000_000  # multiplications
_FEW_PIXELS, _MANY_CHANNELS = 1024, 128  # here oneDNN spends more on reordering the weights than on multiplying
_WIDEST_WITH_CHANNELS_LAST = 11  # for a wider kernel, oneDNN's backward pass may take 20 times as long in that order


class ConvOptions(NamedTuple):
    """The arguments of `F.conv2d` that follow the tensors, in its order."""

    strides: list[int]
    padding: list[int]
    dilations: list[int]
    groups: int


def convolve_images(x: Tensor, weight: Tensor, bias: Tensor | None, settings: ConvOptions) -> Tensor:
    """Compute `F.conv2d`, by the method that is fastest for these shapes."""
    return on_all_rows(partial(_convolve, settings=settings), (x, weight, bias), (0, None, None), 0)


def channels_last(images: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Put images in channels-last memory order, and in `dtype`, with one copy at most.

    Elementwise operators, pools and BatchNorm keep this order, so a network changes it only once.
    """
    if vmap.in_transform():  # vmap knows only the default order
        return images
    # `contiguous` would leave an image of one channel as it is, and torch would take that for the default order.
    return images.to(dtype or images.dtype, memory_format=torch.channels_last)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, *, settings: ConvOptions) -> Tensor:
    device = x.device.type
    if (x.is_cpu or x.is_cuda) and torch.is_autocast_enabled(device) and x.dtype != torch.float64:
        low = torch.get_autocast_dtype(device)
        x, weight = channels_last(x, low), channels_last(weight, low)
    elif x.is_cpu and x.dtype in (torch.float32, torch.bfloat16):  # cuDNN gains only in half precision
        if _is_plain(x, weight, bias, settings):
            if tile := _winograd_tile(x, weight, settings):
                return convolve_by_tiles(channels_last(x), weight, bias, settings.padding, tile)
            if _is_small_and_pointwise(x, weight, settings):
                pixels = x[:, :, :: settings.strides[0], :: settings.strides[1]].permute(0, 2, 3, 1)
                return linear(pixels, weight.flatten(1).t(), bias).permute(0, 3, 1, 2)
        x = channels_last(x) if weight.shape[-1] <= _WIDEST_WITH_CHANNELS_LAST else x.contiguous()
    return F.conv2d(x, weight, bias, *settings)


def _is_plain(x: Tensor, weight: Tensor, bias: Tensor | None, settings: ConvOptions) -> bool:
    """Whether our own methods can take it: ungrouped, in float32, with shapes that fit. torch takes all others."""
    fits = settings.groups == 1 and weight.ndim == 4 and x.shape[1] == weight.shape[1] and x.numel() > 0
    fits = fits and (bias is None or (bias.shape == weight.shape[:1] and bias.dtype == x.dtype))
    return fits and x.dtype == weight.dtype == torch.float32 and custom_ops_allowed()


def _is_small_and_pointwise(x: Tensor, weight: Tensor, settings: ConvOptions) -> bool:
    """Whether it is a 1x1 convolution that is faster as a matrix product."""
    pixels = x.numel() // x.shape[1] // math.prod(settings.strides)
    pointwise = weight.shape[2:] == (1, 1) and not any(settings.padding)
    return pointwise and pixels <= _FEW_PIXELS and min(weight.shape[:2]) >= _MANY_CHANNELS


def _winograd_tile(x: Tensor, weight: Tensor, settings: ConvOptions) -> int | None:
    """Choose the tile size for Winograd's method, or None where the direct one is as fast.

    The costs were measured on a Zen 3, and are counted in multiplications.
    """
    if weight.shape[2:] != (3, 3) or {*settings.strides, *settings.dilations} != {1} or max(settings.padding) > 2:
        return None
    lengths = [length + 2 * margin - 2 for length, margin in zip(x.shape[2:], settings.padding, strict=True)]
    filters = math.prod(weight.shape[:2])  # one for each pair of an input and an output channel
    channels = sum(weight.shape[:2])
    direct = 9 * filters * (len(x) * math.prod(lengths) + 100)
    if min(lengths) < 1 or direct < _WORTH_A_CALL:
        return None

    def cost(tile: int, per_channel: int, per_filter: int) -> int:
        tiles = len(x) * math.prod(-(-length // tile) for length in lengths)
        return (tile + 2) ** 2 * (tiles * (filters + per_channel * channels) + per_filter * filters)

    if cost(NATIVE_TILE, 12, 12) < direct and native.takes("winograd", x, *weight.shape[:2]):
        return NATIVE_TILE
    if not _WINOGRAD_PAYS or torch.get_num_threads() > _MOST_WINOGRAD_THREADS:
        return None
    least, tile = min((cost(tile, 44, 32), tile) for tile in (2, 4))
    return tile if least + _WORTH_A_CALL < 0.9 * direct else None
