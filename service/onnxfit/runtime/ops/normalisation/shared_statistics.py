"""BatchNormalization in training, on a batch whose rows are spread over replicas."""

from typing import Any

import torch
from torch import Tensor

from onnxfit.runtime.collectives import SharedBatch
from onnxfit.runtime.values import widened


class WithSharedStatistics(torch.autograd.Function):
    """Gives the output, and the whole batch's mean and unbiased variance. Each pass has one sum over the replicas."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, scale: Tensor, bias: Tensor, epsilon: float, batch: SharedBatch
    ) -> tuple[Tensor, Tensor, Tensor]:
        wide, own = widened(x), 0 if batch.is_stand_in else x.numel() // x.shape[1]
        centre = wide.mean(_axes(x))
        spread = (wide - _by_channel(centre, x)).square_().mean(_axes(x)).double()
        # In double precision, where the mean of squares less the square of the mean loses nothing that matters.
        moments = torch.stack([torch.ones_like(spread), centre.double(), spread + centre.double().square()])
        count, total, squares = batch.sums.over_replicas(moments * own)
        variance = (squares / count - (total / count).square()).clamp_min(0)
        mean, inverse_deviation = (total / count).to(scale.dtype), (variance + epsilon).rsqrt().to(scale.dtype)
        unbiased = (variance * count / (count - 1)).to(scale.dtype)
        ctx.save_for_backward(x, scale, mean, inverse_deviation, count.to(scale.dtype))
        ctx.mark_non_differentiable(mean, unbiased)
        ctx.batch = batch
        gain = _by_channel(scale * inverse_deviation, x)
        return torch.addcmul(_by_channel(bias, x), wide - _by_channel(mean, x), gain).to(x.dtype), mean, unbiased

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, slope: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        """The gradients of the scale and the bias are this replica's part, and are added up with all others later."""
        x, scale, mean, inverse_deviation, count = ctx.saved_tensors
        slope, normalised = widened(slope), (widened(x) - _by_channel(mean, x)) * _by_channel(inverse_deviation, x)
        of_bias, of_scale = slope.sum(_axes(x)), (slope * normalised).sum(_axes(x))
        if not ctx.needs_input_grad[0]:
            return None, of_scale, of_bias, None, None
        level, tilt = ctx.batch.sums.over_replicas(torch.stack([of_bias, of_scale])) / count
        gain = scale * inverse_deviation * (0 if ctx.batch.is_stand_in else 1)
        of_x = (slope - torch.addcmul(_by_channel(level, x), normalised, _by_channel(tilt, x))) * _by_channel(gain, x)
        return of_x.to(x.dtype), of_scale, of_bias, None, None


def _axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.ndim - 2))
