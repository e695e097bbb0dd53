"""GELU, on the kernel in C++ where the layer is large."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.runtime.kernels import native

_LARGE = 2**18  # numbers
_WIDE = 512  # features. The model of a narrower layer gains less than it takes to build the kernel.


def exact_gelu(x: Tensor) -> Tensor:
    """Compute the exact GELU, `x` times the normal distribution's share below `x`."""
    is_large = native.runs_eagerly(x) and x.numel() >= _LARGE and x.shape[-1] >= _WIDE
    if is_large and native.takes("gelu", x, x.shape[-1]):
        return _Gelu.apply(x.contiguous())
    return F.gelu(x)


class _Gelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        result = torch.empty_like(x)
        native.call("gelu", x.numel(), x, result)
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        of_x = torch.empty_like(x)
        native.call("gelu_backward", x.numel(), x, gradient.contiguous(), of_x)
        return of_x
