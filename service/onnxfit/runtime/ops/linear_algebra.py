"""Matrix products and determinants."""

import torch
from torch import Tensor

from onnxfit.runtime.kernels.products import linear
from onnxfit.runtime.registry import operator
from onnxfit.runtime.values import widened


@operator("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return torch.matmul(a, b)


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
    """Compute alpha * a @ b + beta * c. From opset 29, `a` may have any rank."""
    if transA and a.dim() > 1:
        a = a.mT
    if transB:
        b = b.t()
    is_dense_layer = alpha == 1 and (c is None or (beta == 1 and c.shape == b.shape[1:]))
    if is_dense_layer and a.dim() == b.dim() == 2 and a.is_floating_point():
        return linear(a, b, c)
    if c is not None and a.dim() == 2 and a.is_floating_point():
        return torch.addmm(c, a, b, beta=beta, alpha=alpha)
    result = _scaled(a @ b, alpha)
    if c is not None and beta:
        result = result + _scaled(c, beta)
    return result if a.is_floating_point() else result.to(a.dtype)


def _scaled(x: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return x
    return x * factor if x.is_floating_point() else x.double() * factor


@operator("GroupedMatMul", since=29)
def grouped_matmul(
    x: Tensor, weights: Tensor, groups: Tensor, bias: Tensor | None = None, *, transB: int = 0
) -> Tensor:
    """Multiply each row by the weights of its groups.

    Every row is multiplied with every group, so that no shape depends on the data and no weight is copied for each row.
    """
    products = torch.einsum("mk,gnk->mgn" if transB else "mk,gkn->mgn", x, weights)
    if bias is not None:
        products = products + bias
    return products.gather(1, groups.long().unsqueeze(2).expand(-1, -1, products.shape[2]))


@operator("Einsum", since=12)
def einsum(*operands: Tensor, equation: str) -> Tensor:
    result = torch.einsum(equation.replace(" ", ""), *operands)
    return result if result.is_floating_point() else result.to(operands[0].dtype)  # torch sums integers as int64


@operator("Det", since=11)
def determinant(x: Tensor) -> Tensor:
    return torch.linalg.det(widened(x)).to(x.dtype)
