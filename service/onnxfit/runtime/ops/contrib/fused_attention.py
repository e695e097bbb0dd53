"""The attention operators that onnxruntime's optimizers write, as its CPU kernels compute them."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.graph.ir import MICROSOFT
from onnxfit.runtime.ops.attention.common import (
    append_to_cache,
    attend,
    attention_scores,
    masked_bias,
    merge_heads,
    positions,
    safe_softmax,
    soft_capped,
    split_heads,
    weighted_values,
)
from onnxfit.runtime.ops.attention.rotary import rotary_embedding
from onnxfit.runtime.registry import Raw, operator
from onnxfit.runtime.values import Known, Unsupported, to_device, to_number, widened


@operator("Attention", domain=MICROSOFT)
def attention_with_projection(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    used: Sequence[bool],
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, Tensor | None]:
    if do_rotary or past_present_share_buffer:
        raise Unsupported("do_rotary" if do_rotary else "a buffer that past and present share")
    projected = F.linear(x, weight.T, bias).split(list(qkv_hidden_sizes) or weight.shape[1] // 3, 2)
    query, key, value = (split_heads(part, num_heads) for part in projected)
    if past is not None:
        key, value = append_to_cache(past[0], key), append_to_cache(past[1], value)
    y = _attend_masked(query, key, value, mask, attention_bias, mask_filter_value, scale, unidirectional, x.shape[1])
    present = torch.stack([key, value]) if any(used[1:]) else None
    return y, present


@operator("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, ...]:
    if key is None or value is None:
        raise Unsupported("packed keys and values, which onnxruntime runs only on a GPU")
    is_cache = key.ndim == 4  # of an encoder's keys and values, which have their biases already
    if is_cache and past_key is not None:
        raise Unsupported("past_key together with a key input of four axes, which is already a cache")
    if bias is not None:
        width = query.shape[2]
        query = query + bias[:width]
        if not is_cache:
            key, value = key + bias[width : 2 * width], value + bias[2 * width :]
    query, key, value = (split_heads(part, num_heads) for part in (query, key, value))
    new_keys = key.shape[2]
    key, value = append_to_cache(past_key, key), append_to_cache(past_value, value)
    y = _attend_masked(query, key, value, mask, attention_bias, mask_filter_value, scale, unidirectional, new_keys)
    return (y,) if is_cache else (y, key, value)


def _attend_masked(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    penalty: float,
    scale: float,
    unidirectional: int,
    new_keys: int,
) -> Tensor:
    """Compute attention with onnxruntime's masks, and merge the heads.

    Padding costs a finite penalty, so a query that has only padding to look at still attends to it.
    """
    queries, keys = query.shape[2], key.shape[2]
    causal = bool(unidirectional) and queries > 1
    if causal and new_keys != queries:
        raise Unsupported("unidirectional attention between sequences of different lengths")
    if mask is None and bias is None and keys == new_keys:
        return merge_heads(attend(query, key, value, None, scale or None, causal))
    penalties = widened(query.new_zeros(1, keys))
    if mask is not None:
        penalties = torch.where(_allowed_keys(mask, key), penalties, penalty)
    if causal:
        future = positions(key) > positions(query)[:, None] + keys - queries
        penalties = torch.where(future, torch.finfo(torch.float32).min, penalties)
    if bias is not None:
        penalties = penalties + bias
    return merge_heads(attend(query, key, value, penalties, scale or None))


def _allowed_keys(mask: Tensor, key: Tensor) -> Tensor:
    """Turn any of onnxruntime's mask forms into booleans that broadcast against the scores.

    A mask has a flag for each key, or for each query and key, or else the rows' ends and then perhaps their starts.
    """
    batch = key.shape[0]
    if mask.ndim == 2:
        return mask[:, None, None] > 0
    if mask.ndim == 3:
        return mask[:, None] > 0
    if mask.ndim != 1 or len(mask) not in (batch, 2 * batch, 3 * batch + 2):
        raise Unsupported(f"a mask of shape {list(mask.shape)}")
    bounds = mask.reshape(-1, 1, 1, 1)
    visible = positions(key) < bounds[:batch]
    if len(mask) == 2 * batch:
        visible = visible & (positions(key) >= bounds[batch:])
    return visible


@operator("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_positions: Tensor,
    total_length: Raw,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    *,
    used: Sequence[bool],
    kv_num_heads: int,
    num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
) -> tuple[Tensor, ...]:
    """Compute grouped-query attention with a cache.

    Rows are padded on the right, and each has its own length of past.
    """
    if key is None or value is None:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        query, key, value = split_heads(query, sum(counts)).split(counts, 1)
    query, key, value = split_heads(query, num_heads), split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    length = query.shape[2]
    if key.shape[2] != length:
        raise Unsupported("a different number of new keys than queries")
    last = last_positions.long().reshape(-1, 1, 1, 1)
    start = (last + 1 - length).clamp(min=0)
    query_positions = start + positions(query)[:, None]
    if do_rotary and cos is not None and sin is not None:
        ids = query_positions[:, 0, :, 0]
        if position_ids is not None:  # for a first prompt, onnxruntime reads only the very first id
            is_prompt = to_device(total_length, query.device) == length
            ids = torch.where(is_prompt, position_ids[:1, :1] + positions(query), position_ids)
        query, key = (
            rotary_embedding(part, cos, sin, ids, interleaved=rotary_interleaved, rotary_embedding_dim=2 * cos.shape[1])
            for part in (query, key)
        )
    key, value = _write_into_cache(start, past_key, key), _write_into_cache(start, past_value, value)
    allowed = positions(key) <= (query_positions.minimum(last) if causal else last)
    if local_window_size >= 0:
        allowed = allowed & (positions(key) > query_positions - local_window_size)
    if bias is not None:
        bias = F.pad(bias, (0, key.shape[2] - bias.shape[3]))
    bias = masked_bias(bias, allowed, query)
    if sinks is None and smooth_softmax == 1:
        sinks = query.new_zeros(num_heads)
    if sinks is None and softcap <= 0:
        y = attend(query, key, value, bias, scale or None)
    else:
        scores = soft_capped(attention_scores(query, key, scale or None), softcap) + bias
        if sinks is not None:  # a further key, whose value is zero
            scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], 3)
        y = weighted_values(safe_softmax(scores)[..., : key.shape[2]], value)
    if not any(used[1:]):
        return (merge_heads(y),)
    size = _present_length(total_length, key.shape[2] - length, length)
    return merge_heads(y), key[:, :, :size], value[:, :, :size]


def _write_into_cache(start: Tensor, past: Tensor | None, new: Tensor) -> Tensor:
    """Build the present cache: each row's past up to its `start`, then the new entries, then zeros."""
    if past is None or not past.shape[2]:
        return new
    joined = torch.cat([past, new], 2)
    slots = positions(joined)[:, None]
    sources = torch.where(slots < start, slots, slots - start + past.shape[2])
    taken = joined.gather(2, sources.clamp(max=joined.shape[2] - 1).expand_as(joined))
    return taken.masked_fill(sources >= joined.shape[2], 0)


def _present_length(total_length: Raw, past_length: int, new_length: int) -> int:
    if not past_length:
        return new_length
    if not isinstance(total_length, Known):
        raise Unsupported("a present cache whose length depends on the data")
    return max(past_length, to_number(total_length))
