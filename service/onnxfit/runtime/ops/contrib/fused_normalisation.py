"""Layer normalisations that onnxruntime's optimizers join with the sums before them."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.graph.ir import MICROSOFT
from onnxfit.runtime.registry import operator
from onnxfit.runtime.values import widened

_EPSILON = 1e-12


def _residual_sum(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    total = x + skip
    return total if bias is None else total + bias


@operator("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    used: Sequence[bool],
    epsilon: float = _EPSILON,
) -> tuple[Tensor | None, ...]:
    total = _residual_sum(x, skip, bias)
    y = F.layer_norm(total, scale.shape, scale, shift, epsilon)
    if not any(used[1:3]):
        return y, None, None, total
    variance, mean = torch.var_mean(widened(total), -1, correction=0, keepdim=True)
    return y, mean.float(), (variance + epsilon).rsqrt().float(), total


@operator("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_normalization(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    used: Sequence[bool],
    epsilon: float = _EPSILON,
) -> tuple[Tensor | None, ...]:
    total = _residual_sum(x, skip, bias)
    y = F.rms_norm(total, scale.shape, scale, epsilon)
    if not any(used[1:3]):
        return y, None, None, total
    inverse = (widened(total).square().mean(-1, keepdim=True) + epsilon).rsqrt().float()
    return y, torch.zeros_like(inverse), inverse, total


@operator("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(
    word_ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = _EPSILON,
    mask_index_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    """Add up word, position and segment embeddings, and normalise the sum.

    The second result counts the tokens of each row that the mask keeps. The third is the sum itself.
    """
    position_embeddings = (
        positions[: word_ids.shape[1]] if position_ids is None else F.embedding(position_ids, positions)
    )
    total = F.embedding(word_ids, words) + position_embeddings
    if segment_ids is not None and segments is not None:
        total = total + F.embedding(segment_ids, segments)
    kept = torch.zeros_like(word_ids) if mask is None else mask == 1
    return F.layer_norm(total, scale.shape, scale, shift, epsilon), kept.sum(1, dtype=torch.int32), total
