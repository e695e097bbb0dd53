"""BatchNormalization in training, on a batch whose rows are spread over replicas."""

from typing import Any

import torch
from torch import Tensor

from onnxfit.runtime.collectives import SharedBatch
from onnxfit.runtime.values import widened


class WithSharedStatistics(torch.autograd.Function):
    """Synchronised batch normalisation: gives the output, and the whole batch's mean and unbiased variance.

    The forward and the backward pass each have one sum over the replicas.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, scale: Tensor, bias: Tensor, epsilon: float, batch: SharedBatch
    ) -> tuple[Tensor, Tensor, Tensor]:
        wide = widened(x)
        local_count = 0 if batch.is_stand_in else x.numel() // x.shape[1]
        local_mean = wide.mean(_axes(x))
        local_variance = (wide - _by_channel(local_mean, x)).square_().mean(_axes(x)).double()
        # In double precision, where the mean of squares less the square of the mean loses nothing that matters.
        moments = torch.stack(
            [torch.ones_like(local_variance), local_mean.double(), local_variance + local_mean.double().square()]
        )
        count, total, squares = batch.sums.over_replicas(moments * local_count)
        variance = (squares / count - (total / count).square()).clamp_min(0)
        mean = (total / count).to(scale.dtype)
        inverse_deviation = (variance + epsilon).rsqrt().to(scale.dtype)
        unbiased = (variance * count / (count - 1)).to(scale.dtype)
        ctx.save_for_backward(x, scale, mean, inverse_deviation, count.to(scale.dtype))
        ctx.mark_non_differentiable(mean, unbiased)
        ctx.batch = batch
        gain = _by_channel(scale * inverse_deviation, x)
        return torch.addcmul(_by_channel(bias, x), wide - _by_channel(mean, x), gain).to(x.dtype), mean, unbiased

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        """The gradients of the scale and the bias are this replica's part, and are added up with all others later."""
        x, scale, mean, inverse_deviation, count = ctx.saved_tensors
        gradient = widened(gradient)
        normalised = (widened(x) - _by_channel(mean, x)) * _by_channel(inverse_deviation, x)
        grad_bias, grad_scale = gradient.sum(_axes(x)), (gradient * normalised).sum(_axes(x))
        if not ctx.needs_input_grad[0]:
            return None, grad_scale, grad_bias, None, None
        mean_grad_bias, mean_grad_scale = ctx.batch.sums.over_replicas(torch.stack([grad_bias, grad_scale])) / count
        gain = scale * inverse_deviation * (0 if ctx.batch.is_stand_in else 1)
        through_statistics = torch.addcmul(_by_channel(mean_grad_bias, x), normalised, _by_channel(mean_grad_scale, x))
        grad_x = (gradient - through_statistics) * _by_channel(gain, x)
        return grad_x.to(x.dtype), grad_scale, grad_bias, None, None


def _axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.ndim - 2))
