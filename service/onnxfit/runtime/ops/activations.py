"""Activation functions, and the softmax with its relatives."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.runtime.kernels.gelu import exact_gelu
from onnxfit.runtime.ops.common import along, normalise_axis
from onnxfit.runtime.ops.elementwise import register_unary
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

register_unary("HardSwish", 14, F.hardswish)
register_unary("Relu", 6, torch.relu)
register_unary("Sigmoid", 6, torch.sigmoid)
register_unary("Softplus", 1, F.softplus)
register_unary("Softsign", 1, F.softsign)
register_unary("Tanh", 6, torch.tanh)


@operator("Elu", since=6)
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.elu(x, alpha)


@operator("Celu", since=12)
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.celu(x, alpha)


@operator("HardSigmoid", since=6)
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return (x * alpha + beta).clamp(0.0, 1.0)


@operator("LeakyRelu", since=6)
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return F.leaky_relu(x, alpha)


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
    return exact_gelu(x) if approximate == "none" else F.gelu(x, approximate="tanh")


@operator("GeGLU", since=29)
def gated_gelu(gate: Tensor, value: Tensor, *, approximate: str = "none") -> Tensor:
    return gelu(gate, approximate=approximate) * value


@operator("Swish", since=24)
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.silu(x) if alpha == 1 else x * torch.sigmoid(x * alpha)


@operator("SwiGLU", since=28)
def gated_swish(gate: Tensor, value: Tensor, *, alpha: float = 1.0) -> Tensor:
    return swish(gate, alpha=alpha) * value


@operator("Softmax", since=13)
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return x.softmax(axis)


@operator("LogSoftmax", since=13)
def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return x.log_softmax(axis)


@operator("Hardmax", since=13)
def hardmax(x: Tensor, *, axis: int = -1) -> Tensor:
    if not x.numel():
        return x
    positions = along(torch.arange(x.shape[axis], device=x.device), axis, x.dim())
    return (positions == x.argmax(axis, keepdim=True)).to(x.dtype)


# Before opset 13, `axis` and every axis after it count as one.


@operator("Softmax")
def softmax_flattened(x: Tensor, *, axis: int = 1) -> Tensor:
    return softmax(x.flatten(axis)).reshape(x.shape)


@operator("LogSoftmax")
def log_softmax_flattened(x: Tensor, *, axis: int = 1) -> Tensor:
    return log_softmax(x.flatten(axis)).reshape(x.shape)


@operator("Hardmax")
def hardmax_flattened(x: Tensor, *, axis: int = 1) -> Tensor:
    return hardmax(x.flatten(normalise_axis(axis, x.dim()))).reshape(x.shape)
