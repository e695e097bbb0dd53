"""The standard's softmax attention."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from onnx import TensorProto
from torch import Tensor

from onnxfit.runtime.ops.attention.common import (
    after,
    attend,
    capped,
    merge_heads,
    positions,
    probabilities_of,
    restricted,
    scores_of,
    split_heads,
    weighted,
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
    """The softmax is never taken in less than single precision, whatever `softmax_precision` says."""
    packed, query = query.ndim == 3, split_heads(query, q_num_heads)
    key, value = after(past_key, split_heads(key, kv_num_heads)), after(past_value, split_heads(value, kv_num_heads))
    bias = None if mask is None else _as_bias(mask, key)
    offset: Tensor | int = 0 if past_key is None else past_key.shape[2]
    if key_lengths is not None:
        key_lengths = key_lengths.reshape(-1, 1, 1, 1)
        bias = restricted(bias, positions(key) < key_lengths, query)
        offset = key_lengths - query.shape[2] if past_key is None else offset
    wants_scores = any(used[3:])
    fused = not (wants_scores or softcap > 0 or softmax_precision == TensorProto.DOUBLE)
    kernel_masks = bool(fused and is_causal and isinstance(offset, int) and offset == 0)
    ahead = 0 if is_causal else right_window_size
    if left_window_size >= 0:
        bias = restricted(bias, positions(key) >= positions(query)[:, None] + offset - left_window_size, query)
    if ahead >= 0 and not kernel_masks:
        bias = restricted(bias, positions(key) <= positions(query)[:, None] + offset + ahead, query)
    if fused:
        y, shown = attend(query, key, value, bias, scale, kernel_masks), None
    else:
        raw = scores_of(query, key, scale)
        limited = capped(raw, softcap)
        biased = limited if bias is None else limited + bias
        probabilities = probabilities_of(biased.double() if softmax_precision == TensorProto.DOUBLE else biased)
        y = weighted(probabilities, value).to(query.dtype)
        shown = (raw, limited, biased, probabilities)[qk_matmul_output_mode].to(query.dtype) if wants_scores else None
    return merge_heads(y) if packed else y, key, value, shown


def _as_bias(mask: Tensor, key: Tensor) -> Tensor:
    """A mask that is too short hides the remaining keys. To onnxruntime, the lowest float is minus infinity."""
    if mask.is_floating_point():
        bias = mask.masked_fill(mask == torch.finfo(mask.dtype).min, -math.inf).to(key.dtype)
    else:
        bias = restricted(None, mask, key) if mask.dtype == torch.bool else mask.to(key.dtype)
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
    scores = scores_of(query, key, scale)
    if softmax_precision is not None:
        scores = scores.to(torch_dtype(softmax_precision))  # the type that the bodies are written for
    probabilities = probabilities_of(_modified(scores, score_mod))
    return weighted(_modified(probabilities, prob_mod), value)


def _modified(x: Tensor, body: Subgraph | None) -> Tensor:
    return x if body is None else to_device(body(x)[0], x.device)
