"""The standard's softmax attention."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from onnx import TensorProto
from torch import Tensor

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
from onnxfit.runtime.registry import Subgraph, operator
from onnxfit.runtime.values import to_device, torch_dtype


@operator("Attention", since=23)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    key_lengths: Tensor | None = None,
    *,
    used: Sequence[bool],
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
) -> tuple[Tensor | None, ...]:
    """Compute attention with an optional cache. Returns the output, the present keys and values, and the scores.

    The softmax is never taken in less than single precision, whatever `softmax_precision` says.
    """
    packed = query.ndim == 3
    query = split_heads(query, q_num_heads)
    key = append_to_cache(past_key, split_heads(key, kv_num_heads))
    value = append_to_cache(past_value, split_heads(value, kv_num_heads))
    bias = None if mask is None else _as_bias(mask, key)
    # The position of the first query among the keys.
    offset: Tensor | int = 0 if past_key is None else past_key.shape[2]
    if key_lengths is not None:
        key_lengths = key_lengths.reshape(-1, 1, 1, 1)
        bias = masked_bias(bias, positions(key) < key_lengths, query)
        if past_key is None:
            offset = key_lengths - query.shape[2]
    wants_scores = any(used[3:])
    fused = not (wants_scores or softcap > 0 or softmax_precision == TensorProto.DOUBLE)
    # torch's own causal mask fits only where the queries start at the first key.
    kernel_is_causal = bool(fused and is_causal and isinstance(offset, int) and offset == 0)
    lookahead = 0 if is_causal else right_window_size
    if left_window_size >= 0:
        bias = masked_bias(bias, positions(key) >= positions(query)[:, None] + offset - left_window_size, query)
    if lookahead >= 0 and not kernel_is_causal:
        bias = masked_bias(bias, positions(key) <= positions(query)[:, None] + offset + lookahead, query)
    scores = None
    if fused:
        y = attend(query, key, value, bias, scale, kernel_is_causal)
    else:
        raw = attention_scores(query, key, scale)
        limited = soft_capped(raw, softcap)
        biased = limited if bias is None else limited + bias
        probabilities = safe_softmax(biased.double() if softmax_precision == TensorProto.DOUBLE else biased)
        y = weighted_values(probabilities, value).to(query.dtype)
        if wants_scores:
            scores = (raw, limited, biased, probabilities)[qk_matmul_output_mode].to(query.dtype)
    if packed:
        y = merge_heads(y)
    return y, key, value, scores


def _as_bias(mask: Tensor, key: Tensor) -> Tensor:
    """Turn a mask into a bias to add to the scores.

    A mask that is too short hides the remaining keys. To onnxruntime, the lowest float is minus infinity.
    """
    if mask.is_floating_point():
        bias = mask.masked_fill(mask == torch.finfo(mask.dtype).min, -math.inf).to(key.dtype)
    elif mask.dtype == torch.bool:
        bias = masked_bias(None, mask, key)
    else:
        bias = mask.to(key.dtype)
    missing = key.shape[2] - bias.shape[-1]
    return F.pad(bias, (0, missing), value=-math.inf) if missing > 0 else bias


@operator("FlexAttention", domain="ai.onnx.preview")
def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    prob_mod: Subgraph | None = None,
    scale: float | None = None,
    score_mod: Subgraph | None = None,
    softmax_precision: int | None = None,
) -> Tensor:
    if score_mod is None and prob_mod is None and softmax_precision is None:
        return attend(query, key, value, None, scale)
    scores = attention_scores(query, key, scale)
    if softmax_precision is not None:
        scores = scores.to(torch_dtype(softmax_precision))  # the type that the bodies are written for
    probabilities = safe_softmax(_modified(scores, score_mod))
    return weighted_values(_modified(probabilities, prob_mod), value)


def _modified(x: Tensor, body: Subgraph | None) -> Tensor:
    return x if body is None else to_device(body(x)[0], x.device)
