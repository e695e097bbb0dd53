"""Products and convolutions that onnxruntime's optimizers join with their activations, and its forms of GELU."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from onnxfit.graph.ir import MICROSOFT
from onnxfit.runtime.kernels.gelu import exact_gelu
from onnxfit.runtime.ops.activations import ACTIVATIONS_BY_NAME, swish
from onnxfit.runtime.ops.linear_algebra import gemm
from onnxfit.runtime.ops.spatial.convolution import conv
from onnxfit.runtime.registry import operator
from onnxfit.runtime.values import Unsupported

# How many parameters each activation has. There are no defaults: the optimizers write them all.
_PARAMETER_COUNTS = {
    **dict.fromkeys(("", "HardSwish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), 0),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), 1),
    **dict.fromkeys(("Clip", "HardSigmoid", "ParametricSoftplus", "ScaledTanh", "Selu"), 2),
}


def _activated(x: Tensor, name: str, parameters: Sequence[float]) -> Tensor:
    if _PARAMETER_COUNTS.get(name) != len(parameters):
        raise Unsupported(f"the activation {name!r} with {len(parameters)} parameters")
    return ACTIVATIONS_BY_NAME[name.lower()](x, *parameters) if name else x


@operator("FusedConv", domain=MICROSOFT)
def fused_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    y = conv(
        x,
        weight,
        bias,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return _activated(y if residual is None else y + residual, activation, activation_params)


@operator("FusedGemm", domain=MICROSOFT)
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    parameters = [each for each in (activation_alpha, activation_beta, activation_gamma) if each is not None]
    return _activated(gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB), activation, parameters)


@operator("FusedMatMul", domain=MICROSOFT)
@operator("TransposeMatMul", domain=MICROSOFT)  # its earlier name
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    product = _transposed(a, transA, transBatchA) @ _transposed(b, transB, transBatchB)
    return product if alpha == 1 else product * alpha


def _transposed(x: Tensor, transposed: int, rows_come_first: int) -> Tensor:
    if rows_come_first:
        x = x.movedim(0, -2)
    if transposed and x.ndim > 1:
        x = x.mT
    return x


@operator("Gelu", domain=MICROSOFT)
@operator("BiasGelu", domain=MICROSOFT)
def bias_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return exact_gelu(x if bias is None else x + bias)


@operator("FastGelu", domain=MICROSOFT)
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.gelu(x if bias is None else x + bias, approximate="tanh")


@operator("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return swish(x, alpha=alpha)
