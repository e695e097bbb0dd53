"""Rotary position embeddings."""

import torch
from torch import Tensor

from onnxfit.graph.ir import MICROSOFT
from onnxfit.runtime.ops.attention.common import merge_heads, positions, split_heads
from onnxfit.runtime.registry import operator
from onnxfit.runtime.values import Unsupported


@operator("RotaryEmbedding", since=23)
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = split_heads(x, num_heads)
    pairs = (rotary_embedding_dim or heads.shape[3]) // 2
    if cos.shape[-1] != pairs:
        raise Unsupported(f"{cos.shape[-1]} angles for {pairs} pairs of values")
    if position_ids is not None:
        cos, sin = cos[position_ids], sin[position_ids]
    cos, sin = cos.unsqueeze(-3), sin.unsqueeze(-3)
    turning, resting = heads[..., : 2 * pairs], heads[..., 2 * pairs :]
    pair_axis = -1 if interleaved else -2
    first, second = turning.unflatten(3, (pairs, 2) if interleaved else (2, pairs)).unbind(pair_axis)
    turned = torch.stack([first * cos - second * sin, first * sin + second * cos], pair_axis).flatten(3).to(x.dtype)
    if resting.shape[3]:
        turned = torch.cat([turned, resting], 3)
    return turned if x.ndim == 4 else merge_heads(turned)


@operator("RotaryEmbedding", domain=MICROSOFT)
def microsoft_rotary_embedding(
    x: Tensor,
    position_ids: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """A lone position is that of the first token. onnxruntime ignores `scale`."""
    if is_packed_batching:
        raise Unsupported("packed batches")
    heads = split_heads(x, num_heads if rotary_embedding_dim else x.shape[-1] // (2 * cos.shape[1]))
    if position_ids.ndim < 2:
        position_ids = position_ids.reshape(1, 1) + positions(heads)
    turned = rotary_embedding(
        heads, cos, sin, position_ids, interleaved=interleaved, rotary_embedding_dim=rotary_embedding_dim
    )
    return turned if x.ndim == 4 else merge_heads(turned)
