"""3x3 convolutions of stride 1 by Winograd's method, which needs a quarter to a half of the multiplications."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from onnxfit.runtime.kernels import native
from onnxfit.runtime.kernels.custom_ops import define_custom_op
from onnxfit.runtime.ops.spatial.winograd_tiles import TAPS, filter_matrix, patches

NATIVE_TILE = 4  # the one that the kernel in C++ has
_FILTERS_AT_ONCE = 2**16  # where each is used once, they are turned into points in blocks that stay in the cache


def convolve_by_tiles(x: Tensor, weight: Tensor, bias: Tensor | None, padding: Sequence[int], tile: int) -> Tensor:
    """Convolve images with 3x3 filters, in tiles of `tile` outputs a side.

    `tile` is 2 or 4, and the padding at most 2. The result has its channels last in memory.
    """
    return _Winograd.apply(x, weight, bias, list(padding), tile)


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, padding: list[int], tile: int) -> Tensor:
    y = _empty_output(x, weight, bias, padding, tile)
    if _is_native(x, weight, tile):
        inputs = _as_nhwc(x), weight.contiguous(), None if bias is None else bias.contiguous()
        native.call("winograd", *x.shape, len(weight), *padding, *inputs, y)
        return y
    source, target = x.permute(0, 2, 3, 1), y.permute(0, 2, 3, 1)
    every_patch = patches(len(x), x.shape[2:], tuple(padding), tile)
    filters = _Filters(weight, tile, reused=len(every_patch) > 1)
    for patch in every_patch:
        data = patch.input_at_points(source)
        products = [torch.bmm(data, filters.at_points(block).mT) for block in filters.blocks]
        part = patch.as_output_part(torch.cat(products, 2) if len(products) > 1 else products[0])
        if bias is None:
            patch.output_part(target).copy_(part)
        else:
            torch.add(part, bias, out=patch.output_part(target))
    return y


def _backward(
    grad_output: Tensor, x: Tensor, weight: Tensor, padding: list[int], tile: int, needs_x: bool, needs_weight: bool
) -> tuple[Tensor, Tensor]:
    """Compute the gradients of the input and of the weight.

    The input's points are computed again: keeping them would more than double a network's memory.
    """
    grad_x, grad_weight = _empty_gradients(grad_output, x, weight, padding, tile, needs_x, needs_weight)
    if _is_native(x, weight, tile):
        inputs = _as_nhwc(x), weight.contiguous(), _as_nhwc(grad_output)
        results = grad_x if needs_x else None, grad_weight if needs_weight else None
        native.call("winograd_backward", *x.shape, len(weight), *padding, *inputs, *results)
        return grad_x, grad_weight
    grad_x.zero_()
    source, grad_output = x.permute(0, 2, 3, 1), grad_output.permute(0, 2, 3, 1)
    every_patch = patches(len(x), x.shape[2:], tuple(padding), tile)
    filters = _Filters(weight, tile, reused=len(every_patch) > 1)
    grad_filters = None
    for patch in every_patch:
        grad_points = patch.output_at_points(grad_output)
        grad_data = None
        data = patch.input_at_points(source) if needs_weight else None
        for block in filters.blocks:
            if needs_x:
                grad_data = _add_product(grad_data, grad_points[:, :, block], filters.at_points(block))
            if data is not None:
                grad_filters = _add_product(grad_filters, grad_points[:, :, block].mT, data)
                if patch is every_patch[-1]:
                    filters.write_taps(grad_filters, grad_weight[block])
                    grad_filters = None
        if grad_data is not None:
            patch.input_part(grad_x.permute(0, 2, 3, 1)).add_(patch.as_input_part(grad_data))
    return grad_x, grad_weight


def _is_native(x: Tensor, weight: Tensor, tile: int) -> bool:
    return tile == NATIVE_TILE and native.takes("winograd", x, *weight.shape[:2])


def _as_nhwc(images: Tensor) -> Tensor:
    return images.permute(0, 2, 3, 1).contiguous()


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    return torch.bmm(left, right) if total is None else total.baddbmm_(left, right)


class _Filters:
    """The filters at Winograd's points, in blocks of output channels, as [point, output channel, input channel].

    Where several patches reuse them, they are all one block, which is transformed once.
    """

    def __init__(self, weight: Tensor, tile: int, reused: bool) -> None:
        self.weight, self.matrix, self.reused = weight, filter_matrix(tile), reused
        size = len(weight) if reused else max(32, _FILTERS_AT_ONCE // weight.shape[1])
        self.blocks = [slice(start, start + size) for start in range(0, len(weight), size)]
        self.latest: Tensor | None = None

    def at_points(self, block: slice) -> Tensor:
        if self.latest is None or not self.reused:
            taps = self.weight[block].reshape(-1, TAPS**2).t()
            self.latest = _product_with_gaps(self.matrix, taps).view(len(self.matrix), -1, self.weight.shape[1])
        return self.latest

    def write_taps(self, values: Tensor, target: Tensor) -> None:
        # A product that gave the taps last would spare the copy, but is ten times slower.
        taps = _product_with_gaps(self.matrix.t(), values.flatten(1))
        target.flatten(2).permute(2, 0, 1).copy_(taps.view(TAPS**2, *values.shape[1:]))


def _product_with_gaps(left: Tensor, right: Tensor) -> Tensor:
    """Multiply into a padded buffer: rows that lay a power of two apart would drive each other out of the cache."""
    columns = right.shape[1]
    return torch.mm(left, right, out=left.new_empty(len(left), columns + 16)[:, :columns])


def _empty_output(x: Tensor, weight: Tensor, bias: Tensor | None, padding: list[int], tile: int) -> Tensor:
    lengths = [length + 2 * margin - TAPS + 1 for length, margin in zip(x.shape[2:], padding, strict=True)]
    return _channels_last(x, [len(x), len(weight), *lengths])


def _empty_gradients(
    grad_output: Tensor, x: Tensor, weight: Tensor, padding: list[int], tile: int, needs_x: bool, needs_weight: bool
) -> tuple[Tensor, Tensor]:
    grad_x = _channels_last(x, x.shape) if needs_x else x.new_empty(0)
    grad_weight = x.new_empty(weight.shape if needs_weight else 0)
    return grad_x, grad_weight


def _channels_last(like: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last)


_FORWARD = define_custom_op("winograd", _forward, _empty_output)
_BACKWARD = define_custom_op("winograd_backward", _backward, _empty_gradients)


class _Winograd(torch.autograd.Function):
    """Joins the two kernels for autograd."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, padding: list[int], tile: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.layout = padding, tile
        return _FORWARD(x, weight, bias, padding, tile)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        grad_x = grad_weight = None
        if needs_x or needs_weight:
            grad_x, grad_weight = _BACKWARD(grad_output, *ctx.saved_tensors, *ctx.layout, needs_x, needs_weight)
        grad_bias = grad_output.sum((0, 2, 3)) if needs_bias else None
        if not needs_x:
            grad_x = None
        if not needs_weight:
            grad_weight = None
        return grad_x, grad_weight, grad_bias, None, None
