"""The operators that round in a quantised model's float form. Gradients pass straight through the rounding."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from onnxfit.graph.ir import ROUNDING
from onnxfit.runtime.ops.quantisation import broadcastable, dynamic_range
from onnxfit.runtime.quantised.weights import WeightRounding
from onnxfit.runtime.registry import operator

_is_on = True


@contextmanager
def unrounded() -> Iterator[None]:
    """Leave activations unrounded within this block.

    A check that compares two passes needs that. The slightest difference between them would move some values by a
    whole level, and a range that is taken from the batch ties its rows together.
    """
    global _is_on
    before, _is_on = _is_on, False
    try:
        yield
    finally:
        _is_on = before


@operator("Identity", domain=ROUNDING)
def round_activation(
    x: Tensor,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    lowest: int = 0,
    highest: int = 0,
    rectifies: int = 0,
    axis: int = 0,
    block_size: int = 0,
    training: bool,
) -> Tensor:
    """Quantise and dequantise `x`, on a stored range or else on that of its own values.

    A range is only in `training` if it follows its values. It then cuts nothing off, since it will have widened by
    the time that the model is scored, and a value that is cut off would get no gradient.
    """
    if scale is None or zero is None:
        return _StraightThrough.apply(x, _round_dynamically) if _is_on else x
    scale, zero = (broadcastable(each, x, axis, block_size) for each in (scale, zero))
    if not training:
        x = _clipped(x, (lowest - zero) * scale, (highest - zero) * scale)
    elif rectifies:
        x = x.relu()
    return _StraightThrough.apply(x, _round_to_multiples, scale) if _is_on else x


@operator("RoundWeight", domain=ROUNDING)
def round_weight(weight: Tensor, scale: Tensor, zero: Tensor, *, rules: WeightRounding) -> Tensor:
    return _StraightThrough.apply(weight, rules.rounded, scale, zero)


def _clipped(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    if x.requires_grad:
        return x.clamp(low, high).to(x.dtype)
    return torch.minimum(torch.maximum(x, low), high).to(x.dtype)  # which is several times quicker


def _round_to_multiples(x: Tensor, scale: Tensor) -> Tensor:
    return (x.float() / scale).round_().mul_(scale).to(x.dtype)


def _round_dynamically(x: Tensor) -> Tensor:
    scale, zero = dynamic_range(x.float())
    levels = (x.float() / scale).round_().add_(zero).clamp_min_(0).clamp_max_(255)
    return levels.sub_(zero).mul_(scale).to(x.dtype)


class _StraightThrough(torch.autograd.Function):
    """Applies a function in the forward pass, and is the identity in the backward one."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, function: Callable[..., Tensor], *settings: Tensor) -> Tensor:
        return function(x, *settings)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.others = len(inputs) - 1

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * ctx.others
