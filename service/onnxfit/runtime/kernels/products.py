"""A dense layer's product, on the library that is fastest for each of its three multiplications."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from onnxfit.runtime.kernels import matmul_backend
from onnxfit.runtime.kernels.matmul_backend import Product, blas_product
from onnxfit.torch_internals import vmap

_LARGE = 2**22  # multiplications. Below this, the way round through Python costs more than a library can save.


def linear(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ matrix + bias`, for floats. `x` has at least two axes, and `bias` one number for each column."""
    if x.ndim > 2:
        return linear(x.flatten(end_dim=-2), matrix, bias).unflatten(0, x.shape[:-1])
    products = _products(x, matrix, bias)
    if products is None:
        return blas_product(x, matrix, bias)
    return _Linear.apply(x, matrix, bias, *products)


def _products(x: Tensor, matrix: Tensor, bias: Tensor | None) -> tuple[Product, Product, Product] | None:
    """Choose the functions for the result, the gradient of `x` and that of `matrix`. None if all are torch's own."""
    chooser = matmul_backend.current
    if chooser is None or x.shape[0] * matrix.numel() < _LARGE or x.shape[1] != matrix.shape[0]:
        return None
    if not all(each is None or (each.is_cpu and each.dtype == torch.float32) for each in (x, matrix, bias)):
        return None
    if torch.is_autocast_enabled("cpu") or vmap.in_transform():
        return None
    rows, inner = x.shape
    columns = matrix.shape[1]
    transposed = not matrix.is_contiguous()
    choose = partial(chooser.product_for, with_kernel=matmul_backend.kernel_takes(matrix))
    for_x: Product = blas_product
    for_matrix: Product = blas_product
    forward = choose(rows, inner, columns, (not x.is_contiguous(), transposed))
    if torch.is_grad_enabled() and x.requires_grad:
        for_x = choose(rows, columns, inner, (False, not transposed))
    if torch.is_grad_enabled() and matrix.requires_grad:
        first, last = (columns, inner) if transposed else (inner, columns)
        for_matrix = choose(first, rows, last, (True, False))
    if forward is for_x is for_matrix is blas_product:
        return None
    return forward, for_x, for_matrix


class _Linear(torch.autograd.Function):
    """A dense layer whose three products may each use another library. Only torch's own has a derivative."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor, bias: Tensor | None, forward: Product, *back: Product) -> Tensor:
        wants_x, wants_matrix, *_ = ctx.needs_input_grad
        ctx.save_for_backward(x if wants_matrix else None, matrix if wants_x else None)
        ctx.products = back
        ctx.transposed = not matrix.is_contiguous()
        return forward(x, matrix, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, matrix = ctx.saved_tensors
        for_x, for_matrix = ctx.products
        gradient = gradient.contiguous()
        of_x = None if matrix is None else for_x(gradient, matrix.t(), None)
        if x is None:
            of_matrix = None
        elif ctx.transposed:  # laid out as the weight is, or the update would have to copy it
            of_matrix = for_matrix(gradient.t(), x, None).t()
        else:
            of_matrix = for_matrix(x.t(), gradient, None)
        of_bias = gradient.sum(0) if ctx.needs_input_grad[2] else None
        return of_x, of_matrix, of_bias, None, None, None
