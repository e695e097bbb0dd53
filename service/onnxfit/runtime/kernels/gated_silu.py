"""The gated SiLU of a decoder's widest layers, which keeps one value less for the backward pass."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.runtime.kernels import native

_LARGE = 2**16  # numbers


def gated_silu(x: Tensor, gate: Tensor) -> Tensor:
    """Compute `silu(x) * gate`."""
    are_alike = x.shape == gate.shape and x.dtype == gate.dtype
    if are_alike and native.runs_eagerly(x) and x.numel() >= _LARGE:
        return _GatedSilu.apply(x, gate)
    return F.silu(x) * gate


class _GatedSilu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor) -> Tensor:
        ctx.save_for_backward(x, gate)
        return F.silu(x).mul_(gate)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        x, gate = ctx.saved_tensors
        return torch.ops.aten.silu_backward(gradient * gate, x), F.silu(x).mul_(gradient)
