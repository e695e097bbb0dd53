"""What the attention operators share. Tensors are (batch, heads, positions, width) unless a name says otherwise."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.runtime.ops.attention.repeatable import strictly_repeatable
from onnxfit.runtime.rows import on_all_rows
from onnxfit.runtime.values import widened

_SWAMPS_SCORES = -1e30  # adding this much leaves nothing of a score, even in double precision


def split_heads(packed: Tensor, heads: int) -> Tensor:
    """Split the heads out of (batch, positions, heads * width). A tensor of four axes is left as it is."""
    if packed.ndim == 4:
        return packed
    return packed.unflatten(2, (heads, packed.shape[2] // heads)).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def repeat_heads(x: Tensor, heads: int) -> Tensor:
    """Repeat each head for its group of neighbours among `heads`, as grouped-query attention shares them."""
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1)


def append_to_cache(past: Tensor | None, new: Tensor) -> Tensor:
    """Append new keys or values to the cached ones."""
    return new if past is None or not past.shape[2] else torch.cat([past, new], 2)


def positions(x: Tensor) -> Tensor:
    return torch.arange(x.shape[2], device=x.device)


def masked_bias(bias: Tensor | None, allowed: Tensor, like: Tensor) -> Tensor:
    """Return the bias, or zero, with minus infinity for the keys that are not allowed."""
    return torch.where(allowed, like.new_zeros(()) if bias is None else bias, -math.inf)


def attention_scores(query: Tensor, key: Tensor, scale: float | None) -> Tensor:
    """Compute the scaled products of queries and keys, in at least single precision."""
    if scale is None:
        scale = query.shape[3] ** -0.5
    scaled = widened(query) * scale
    return scaled @ repeat_heads(widened(key), query.shape[1]).mT


def soft_capped(scores: Tensor, softcap: float) -> Tensor:
    return (scores / softcap).tanh() * softcap if softcap > 0 else scores


def safe_softmax(scores: Tensor) -> Tensor:
    """Take the softmax over the keys. A query whose keys are all masked gets zeros, and so does its gradient."""
    all_masked = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(all_masked, 0).softmax(-1).masked_fill(all_masked, 0)


def weighted_values(probabilities: Tensor, value: Tensor) -> Tensor:
    return probabilities.to(value.dtype) @ repeat_heads(value, probabilities.shape[1])


def attend(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float | None, causal: bool = False
) -> Tensor:
    """Compute attention on torch's fused kernels. With `causal`, a query sees the keys up to its own index."""
    # On a GPU, `enable_gqa` would rule out the one kernel that takes a bias or single precision.
    key, value = repeat_heads(key, query.shape[1]), repeat_heads(value, query.shape[1]).to(query.dtype)
    if bias is None:
        return dot_product_attention(query, key, value, None, scale, causal=causal)
    if causal:
        bias = masked_bias(bias, positions(key) <= positions(query)[:, None], query)
    # The kernels keep the logarithm of each row's sum for the backward pass, and lose it beside a huge bias. So each
    # row's bias is shifted to peak at zero, and where it would have swamped the scores, they are zeroed instead.
    peak = bias.detach().amax(-1, keepdim=True)
    all_masked = peak.isneginf()
    bias = (bias - peak).masked_fill(all_masked, 0).to(query.dtype)
    bias = bias[(None,) * (4 - bias.ndim)].expand(query.shape[0], -1, query.shape[2], key.shape[2])
    query = query.masked_fill(widened(peak) < _SWAMPS_SCORES, 0)
    return dot_product_attention(query, key, value, bias, scale).masked_fill(all_masked, 0)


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
    """Call torch's attention kernel, only once even under vmap. `bias` has an entry for each row of the batch."""

    def kernel(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
        with strictly_repeatable():  # or torch may choose cuDNN's kernel, which has no fixed order
            return F.scaled_dot_product_attention(query, key, value, bias, dropout, causal, scale=scale)

    arguments = [query, key, value] if bias is None else [query, key, value, bias]
    return on_all_rows(kernel, arguments, [0] * len(arguments), 0)
