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
    to_rotate, unrotated = heads[..., : 2 * pairs], heads[..., 2 * pairs :]
    if interleaved:
        pair_axis, pair_shape = -1, (pairs, 2)
    else:
        pair_axis, pair_shape = -2, (2, pairs)
    first, second = to_rotate.unflatten(3, pair_shape).unbind(pair_axis)
    rotated = torch.stack([first * cos - second * sin, first * sin + second * cos], pair_axis).flatten(3).to(x.dtype)
    if unrotated.shape[3]:
        rotated = torch.cat([rotated, unrotated], 3)
    return rotated if x.ndim == 4 else merge_heads(rotated)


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
    """onnxruntime's form of the operator.

    A single position is that of the first token, and `scale` is ignored, as it is there.
    """
    if is_packed_batching:
        raise Unsupported("packed batches")
    if not rotary_embedding_dim:  # each head is rotated whole, so the angles give its width
        num_heads = x.shape[-1] // (2 * cos.shape[1])
    heads = split_heads(x, num_heads)
    if position_ids.ndim < 2:
        position_ids = position_ids.reshape(1, 1) + positions(heads)
    rotated = rotary_embedding(
        heads, cos, sin, position_ids, interleaved=interleaved, rotary_embedding_dim=rotary_embedding_dim
    )
    return rotated if x.ndim == 4 else merge_heads(rotated)
