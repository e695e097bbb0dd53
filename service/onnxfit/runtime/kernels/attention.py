"""Self-attention on the kernel in C++, for rows of tokens that lie end to end and may differ in length.

Queries, keys and values are [tokens, heads, width]. That is how dense layers leave them, so nothing is transposed.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.runtime.kernels import native


def kernel_takes(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether `attend_within_rows` can run on these. This may build the kernel."""
    if not all(each.shape == query.shape and each.dtype == query.dtype for each in (key, value)):
        return False
    return all(map(native.runs_eagerly, (query, key, value))) and native.takes("attention", query, query.shape[-1])


def attend_within_rows(
    query: Tensor, key: Tensor, value: Tensor, lengths: Tensor, bias: Tensor | None, scale: float
) -> Tensor:
    """Let each token attend to those of its own row. `lengths` has each row's number of tokens.

    `bias` broadcasts to [rows, heads, queries, keys], has room for the longest row, and gets no gradient.
    """
    longest = int(lengths.max())
    if bias is None:
        bias = query.new_zeros(1, 1, 1, 1)
    keys = max(longest, bias.shape[3])
    bias = F.pad(bias.to(query.dtype).expand(-1, -1, -1, keys), (0, -keys % native.PANEL)).contiguous()
    bias = bias.expand(len(lengths), query.shape[1], max(longest, bias.shape[2]), -1)
    return _Attention.apply(*map(_heads_side_by_side, (query, key, value)), lengths, bias, scale)


def _heads_side_by_side(x: Tensor) -> Tensor:
    return x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous()


def _call(name: str, operands: tuple[Tensor, ...], scale: float, *more: Tensor) -> None:
    """Call a kernel with the description of its work that `Attention` in attention.cpp declares."""
    query, key, value, lengths, bias = operands
    starts, factor = lengths.cumsum(0) - lengths, torch.tensor(scale, dtype=torch.float32)
    words = [len(lengths), *query.shape[1:], starts.data_ptr(), lengths.data_ptr()]
    for vectors in (query, key, value):
        words += [vectors.data_ptr(), vectors.stride(0)]
    words += [bias.data_ptr(), *bias.stride()[:3], factor.data_ptr()]
    native.call(name, torch.tensor(words), *more)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        operands, ctx.scale = arguments[:-1], arguments[-1]
        ctx.save_for_backward(*operands)
        attended = operands[0].new_empty(operands[0].shape)
        _call("attention", operands, ctx.scale, attended)
        return attended

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [gradient.new_empty(gradient.shape) for _ in range(3)]
        _call("attention_backward", ctx.saved_tensors, ctx.scale, gradient.contiguous(), *gradients)
        return *gradients, None, None, None
