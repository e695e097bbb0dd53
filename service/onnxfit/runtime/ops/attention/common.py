"""What the attention operators share. Tensors are (batch, heads, positions, width) unless a name says otherwise."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.runtime.ops.attention.repeatable import strictly_repeatable
from onnxfit.runtime.rows import on_all_rows
from onnxfit.runtime.values import widened

_DROWNS_SCORES = -1e30  # adding this much leaves nothing of a score, even in double precision


def split_heads(packed: Tensor, heads: int) -> Tensor:
    """From (batch, positions, heads * width). A tensor that has its heads apart already is left as it is."""
    return packed if packed.ndim == 4 else packed.unflatten(2, (heads, packed.shape[2] // heads)).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def shared_among(x: Tensor, heads: int) -> Tensor:
    """Each head, repeated for its group of neighbours among `heads`."""
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1)


def after(past: Tensor | None, new: Tensor) -> Tensor:
    return new if past is None or not past.shape[2] else torch.cat([past, new], 2)


def positions(x: Tensor) -> Tensor:
    return torch.arange(x.shape[2], device=x.device)


def restricted(bias: Tensor | None, allowed: Tensor, like: Tensor) -> Tensor:
    """The bias, or zero, with minus infinity for the keys that are not allowed."""
    return torch.where(allowed, like.new_zeros(()) if bias is None else bias, -math.inf)


def scores_of(query: Tensor, key: Tensor, scale: float | None) -> Tensor:
    """In at least single precision."""
    scaled = widened(query) * (query.shape[3] ** -0.5 if scale is None else scale)
    return scaled @ shared_among(widened(key), query.shape[1]).mT


def capped(scores: Tensor, softcap: float) -> Tensor:
    return (scores / softcap).tanh() * softcap if softcap > 0 else scores


def probabilities_of(scores: Tensor) -> Tensor:
    """A query that may see no key gets zeros, and so does its gradient."""
    blind = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)


def weighted(probabilities: Tensor, value: Tensor) -> Tensor:
    return probabilities.to(value.dtype) @ shared_among(value, probabilities.shape[1])


def attend(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float | None, causal: bool = False
) -> Tensor:
    """Attention on torch's fused kernels. With `causal`, a query sees the keys up to its own index."""
    # On a GPU, `enable_gqa` would rule out the one kernel that takes a bias or single precision.
    key, value = shared_among(key, query.shape[1]), shared_among(value, query.shape[1]).to(query.dtype)
    if bias is None:
        return dot_product_attention(query, key, value, None, scale, causal=causal)
    if causal:
        bias = restricted(bias, positions(key) <= positions(query)[:, None], query)
    # The kernels keep the logarithm of each row's sum for the backward pass, and lose it beside a huge bias. So each
    # row's bias is shifted to peak at zero, and where it would have drowned the scores, they are zeroed instead.
    peak = bias.detach().amax(-1, keepdim=True)
    blind = peak.isneginf()
    bias = (bias - peak).masked_fill(blind, 0).to(query.dtype)
    bias = bias[(None,) * (4 - bias.ndim)].expand(query.shape[0], -1, query.shape[2], key.shape[2])
    query = query.masked_fill(widened(peak) < _DROWNS_SCORES, 0)
    return dot_product_attention(query, key, value, bias, scale).masked_fill(blind, 0)


def dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    scale: float | None,
    *,
    causal: bool = False,
    dropout: float = 0.0,
) -> Tensor:
    """torch's kernel, called once even under vmap. `bias` has an entry for each row of the batch."""

    def kernel(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
        with strictly_repeatable():  # or torch may choose cuDNN's kernel, which has no fixed order
            return F.scaled_dot_product_attention(query, key, value, bias, dropout, causal, scale=scale)

    arguments = [query, key, value] if bias is None else [query, key, value, bias]
    return on_all_rows(kernel, arguments, [0] * len(arguments), 0)
