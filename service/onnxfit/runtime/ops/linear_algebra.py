"""Matrix products and determinants. MatMul comes from onnx2torch."""

import torch
from torch import Tensor

from onnxfit.runtime.registry import operator
from onnxfit.runtime.values import widened


@operator("Gemm", since=7)
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a = a.t() if transA else a
    b = b.t() if transB else b
    if not a.is_floating_point():
        return _integer_gemm(a, b, c, alpha, beta)
    if c is not None:
        return torch.addmm(c, a, b, beta=beta, alpha=alpha)
    product = torch.mm(a, b)
    return product if alpha == 1 else product * alpha


def _integer_gemm(a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float) -> Tensor:
    """torch would round the factors to integers before using them."""
    result = _scaled(torch.mm(a, b), alpha)
    if c is not None:
        result = result + _scaled(c, beta)
    return result.to(a.dtype)


def _scaled(integers: Tensor, factor: float) -> Tensor:
    return integers if factor == 1 else integers.double() * factor


@operator("Einsum", since=12)
def einsum(*operands: Tensor, equation: str) -> Tensor:
    result = torch.einsum(equation.replace(" ", ""), *operands)
    return result if result.is_floating_point() else result.to(operands[0].dtype)  # torch sums integers as int64


@operator("Det", since=11)
def determinant(x: Tensor) -> Tensor:
    return torch.linalg.det(widened(x)).to(x.dtype)
