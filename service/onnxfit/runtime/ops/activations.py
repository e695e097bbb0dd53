"""Activations that onnx2torch lacks or gets wrong. `onnx2torch_ops` lists the rest."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.runtime.ops.common import along, normalise_axis
from onnxfit.runtime.registry import operator
from onnxfit.runtime.values import Unsupported

# Activations by the name that other operators' attributes use, in lower case. Each takes its parameters by position.
ACTIVATIONS_BY_NAME: dict[str, Callable[..., Tensor]] = {
    "affine": lambda x, alpha, beta: alpha * x + beta,
    "clip": torch.clamp,
    "elu": F.elu,
    "hardsigmoid": lambda x, alpha, beta: (alpha * x + beta).clamp(0, 1),
    "hardswish": F.hardswish,
    "leakyrelu": F.leaky_relu,
    "parametricsoftplus": lambda x, alpha, beta: alpha * F.softplus(beta * x),
    "relu": torch.relu,
    "scaledtanh": lambda x, alpha, beta: alpha * torch.tanh(beta * x),
    "selu": lambda x, alpha, gamma: gamma * F.elu(x, alpha),
    "sigmoid": torch.sigmoid,
    "softplus": F.softplus,
    "softsign": F.softsign,
    "tanh": torch.tanh,
    "thresholdedrelu": lambda x, alpha: F.threshold(x, alpha, 0.0),
}


@operator("PRelu", since=7)
def parametric_relu(x: Tensor, slope: Tensor) -> Tensor:
    if x.is_floating_point() and x.dtype == slope.dtype and _is_single_or_per_channel(slope, x):
        return F.prelu(x, slope.reshape(-1))
    return torch.where(x < 0, x * slope, x)


def _is_single_or_per_channel(slope: Tensor, x: Tensor) -> bool:
    """Whether torch's PReLU takes this slope. ONNX aligns a slope with the last axes, and torch with the second."""
    missing_axes = x.dim() - slope.dim()
    if missing_axes < 0:
        return False
    aligned = [1] * missing_axes + list(slope.shape)
    return slope.numel() == 1 or (x.dim() > 1 and aligned[1] == x.shape[1] == slope.numel())


@operator("Selu", since=6)
def selu(x: Tensor, *, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875) -> Tensor:
    return F.elu(x, alpha) * gamma


@operator("ThresholdedRelu", since=10)
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return torch.where(x > alpha, x, 0)


@operator("Shrink", since=9)
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    real = x if x.is_floating_point() else x.double()
    upper_part = torch.where(real > lambd, real - bias, 0)
    return torch.where(real < -lambd, real + bias, upper_part).to(x.dtype)


@operator("Mish", since=18)
def mish(x: Tensor) -> Tensor:
    return F.mish(x)


@operator("Gelu", since=20)
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise Unsupported(f"the approximation {approximate!r}")
    return F.gelu(x, approximate=approximate)


@operator("GeGLU", since=29)
def gated_gelu(gate: Tensor, value: Tensor, *, approximate: str = "none") -> Tensor:
    return gelu(gate, approximate=approximate) * value


@operator("Swish", since=24)
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.silu(x) if alpha == 1 else x * torch.sigmoid(x * alpha)


@operator("SwiGLU", since=28)
def gated_swish(gate: Tensor, value: Tensor, *, alpha: float = 1.0) -> Tensor:
    return swish(gate, alpha=alpha) * value


@operator("Hardmax", since=13)
def hardmax(x: Tensor, *, axis: int = -1) -> Tensor:
    if not x.numel():
        return x
    positions = along(torch.arange(x.shape[axis], device=x.device), axis, x.dim())
    return (positions == x.argmax(axis, keepdim=True)).to(x.dtype)


@operator("Hardmax")
def hardmax_flattened(x: Tensor, *, axis: int = 1) -> Tensor:
    """Hardmax on a flattened input. Before opset 13, `axis` and every axis after it count as one."""
    return hardmax(x.flatten(normalise_axis(axis, x.dim()))).reshape(x.shape)
