"""BatchNormalization: the one operator that changes its inputs, for it keeps its running statistics there."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from onnxfit.runtime import collectives
from onnxfit.runtime.kernels.custom_ops import custom_ops_allowed, is_exporting
from onnxfit.runtime.ops.normalisation.shared_statistics import WithSharedStatistics
from onnxfit.runtime.registry import operator
from onnxfit.runtime.rows import is_mapped, on_all_rows
from onnxfit.runtime.values import widened

_ROWS_THEN_WEIGHTS = (0, None, None, None, None)  # the batch axis of each input, for `on_all_rows`
_MAX_SEQUENTIAL_SUM = 2**15  # values in a channel. Beyond that, `_WithExactStatistics` takes over.


@operator("BatchNormalization", since=14)
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    training: bool,
    n_outputs: int = 1,
) -> tuple[Tensor, ...]:
    """Normalise each channel, by the batch's statistics or by the running ones.

    `training` is onnxfit's mode, and updates the running statistics in place. `training_mode` is what the file asks
    for, and has no lasting effect.
    """
    channels = x if x.ndim > 1 else x.unsqueeze(1)
    statistics: tuple[Tensor, ...] = ()
    if training_mode and (n_outputs > 1 or not training):
        axes = [0, *range(2, channels.ndim)]
        batch_variance, batch_mean = torch.var_mean(widened(channels), axes, correction=0)
        statistics = (
            (mean * momentum + batch_mean * (1 - momentum)).to(mean.dtype),
            (variance * momentum + batch_variance * (1 - momentum)).to(variance.dtype),
            batch_mean.to(x.dtype),
            (batch_variance + epsilon).rsqrt().to(x.dtype),  # onnxruntime's meaning of `saved_var`
        )
        if not training:
            mean, variance = batch_mean, batch_variance
    arguments = (channels, scale, bias, mean, variance)
    if training:
        y = on_all_rows(partial(_train, epsilon=epsilon, momentum=momentum), arguments, _ROWS_THEN_WEIGHTS, 0)
    elif any(tensor.requires_grad or is_mapped(tensor) for tensor in (mean, variance)):
        y = _infer_differentiably(*arguments, epsilon=epsilon)
    else:
        y = on_all_rows(partial(_infer, epsilon=epsilon), arguments, _ROWS_THEN_WEIGHTS, 0)
    if x.ndim <= 1:
        y = y.squeeze(1)
    return (y, *statistics[: n_outputs - 1])


@operator("BatchNormalization", since=7)
def batch_normalization_by_outputs(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training: bool,
    n_outputs: int = 1,
) -> tuple[Tensor, ...]:
    """BatchNormalization before opset 14, where a node asks for training mode by having more than one output."""
    normalise = partial(
        batch_normalization,
        epsilon=epsilon,
        momentum=momentum,
        training_mode=n_outputs > 1,
        training=training,
        n_outputs=n_outputs,
    )
    if spatial:
        return normalise(x, scale, bias, mean, variance)
    # Every element of a row is a channel. The statistics are passed as views, so that updates reach them.
    y, *statistics = normalise(x.flatten(1), scale.flatten(), bias.flatten(), mean.view(-1), variance.view(-1))
    return (y.reshape_as(x), *(tensor.reshape_as(mean) for tensor in statistics))


def _train(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *, epsilon: float, momentum: float
) -> Tensor:
    """Normalise by the batch's statistics, and update `mean` and `variance` in place.

    ONNX's momentum weighs the old statistics, and torch's the new ones.
    """
    mean, variance = mean.detach(), variance.detach()
    shared = collectives.current
    has_no_variance = x.numel() <= x.shape[1] and not (shared and shared.rows_of_all > 1)  # one value in a channel
    if has_no_variance:
        return _infer(x, scale, bias, mean, variance, epsilon=epsilon)
    scale, bias, new_mean, new_variance = _in_one_type(x, scale, bias, mean, variance)
    count = x.numel() // x.shape[1]
    if shared:
        y, batch_mean, batch_variance = WithSharedStatistics.apply(x, scale, bias, epsilon, shared)
        new_mean = new_mean.lerp(batch_mean, 1 - momentum)
        new_variance = new_variance.lerp(batch_variance, 1 - momentum)
    elif x.is_cpu and x.ndim == 4 and custom_ops_allowed() and x.stride(1) == 1 and count > _MAX_SEQUENTIAL_SUM:
        y, batch_mean, batch_variance = _WithExactStatistics.apply(x, scale, bias, epsilon)
        new_mean = new_mean.lerp(batch_mean, 1 - momentum)
        new_variance = new_variance.lerp(batch_variance * (count / (count - 1)), 1 - momentum)
    else:
        y = _torch_batch_norm(
            x, scale, bias, new_mean, new_variance, True, 1 - momentum, epsilon, torch.backends.cudnn.enabled
        )
    for stored, updated in ((mean, new_mean), (variance, new_variance)):
        if updated is not stored:
            stored.copy_(updated)
    return y


class _WithExactStatistics(torch.autograd.Function):
    """Batch normalisation in training, with accurate statistics for large images.

    Where the channels lie last, torch's kernel adds values up one by one: a million of them are 0.1% off.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, bias: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
        mean = x.mean((0, 2, 3), dtype=scale.dtype)
        variance = (x - mean[:, None, None]).square_().mean((0, 2, 3))
        ctx.save_for_backward(x, scale, mean, (variance + epsilon).rsqrt())
        ctx.mark_non_differentiable(mean, variance)
        ctx.epsilon = epsilon
        return torch.batch_norm(x, scale, bias, mean, variance, False, 0.0, epsilon, False), mean, variance

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        x, scale, *statistics = ctx.saved_tensors
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        wanted = [True] * 3
        backward = torch.ops.aten.native_batch_norm_backward
        return *backward(gradient, x, scale, None, None, *statistics, True, ctx.epsilon, wanted), None


def _infer(x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *, epsilon: float) -> Tensor:
    scale, bias, mean, variance = _in_one_type(x, scale, bias, mean, variance)
    return _torch_batch_norm(x, scale, bias, mean, variance, False, 0.0, epsilon, torch.backends.cudnn.enabled)


def _torch_batch_norm(x: Tensor, *arguments: Any) -> Tensor:
    """Call torch's kernel, with images flattened where an axis of length 1 could hide that the channels lie last.

    On the CPU, its backward pass would then read `x` and the gradient in one memory order, though they lie in two.
    """
    if not x.is_cpu or x.ndim < 4 or is_exporting() or 1 not in (len(x), *x.shape[2:]):
        return torch.batch_norm(x, *arguments)
    if x.stride(1) != 1:
        return torch.batch_norm(x.flatten(2), *arguments).reshape(x.shape)
    pixels = x.movedim(1, -1)
    return torch.batch_norm(pixels.flatten(end_dim=-2), *arguments).reshape(pixels.shape).movedim(-1, 1)


def _infer_differentiably(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *, epsilon: float
) -> Tensor:
    """Normalise by statistics that the graph computes, to which torch's kernel would pass no gradient."""
    per_channel = (-1, *[1] * (x.ndim - 2))
    gain = scale * (widened(variance) + epsilon).rsqrt()
    return ((x - mean.reshape(per_channel)) * gain.reshape(per_channel) + bias.reshape(per_channel)).to(x.dtype)


def _in_one_type(x: Tensor, *weights: Tensor) -> list[Tensor]:
    """Convert the weights to the type that torch's kernel takes: single precision beside half, else that of `x`.

    From opset 15, their types may all differ.
    """
    dtype = torch.promote_types(x.dtype, torch.float32)
    return [tensor.to(dtype) for tensor in weights]
