"""Softmax(Q K / scale + masks) V, with the scale on either side of the product, and with dropout."""

import math

import torch
from onnx import TensorProto
from torch import Tensor

from onnxfit.runtime.fusion.patterns import ConstantPattern, OneOf, Op, Pattern, add, mul
from onnxfit.runtime.fusion.rules import Found, FusionRule, require
from onnxfit.runtime.ops.attention.common import dot_product_attention
from onnxfit.runtime.values import is_concrete

_SCORE = 16.0  # a number that does not change when this is added to it leaves nothing of a row's scores
_HARMLESS_PEAK = 100.0  # beside a row's largest bias, if no larger than this, the kernels' sums lose no accuracy


class _Scaled(OneOf):
    def __init__(self, inner: Pattern) -> None:
        self.factor, self.divisor = ConstantPattern(), ConstantPattern()
        super().__init__(mul(inner, self.factor), Op("Div", inner, self.divisor), inner)

    def scale(self, found: Found) -> float:
        divisor = found.number(self.divisor) if self.divisor in found else 1.0
        require(divisor)
        return (found.number(self.factor) if self.factor in found else 1.0) / divisor


class _Masked(OneOf):
    def __init__(self, scores: Pattern) -> None:
        self.added, self.kept, self.hidden, self.filling = Pattern(), Pattern(), Pattern(), ConstantPattern()
        filled = Op("Where", self.kept, scores, self.filling), Op("Where", self.hidden, self.filling, scores)
        super().__init__(add(scores, self.added), *filled, scores)

    def bias(self, found: Found, earlier: Tensor | None, query: Tensor) -> Tensor | None:
        """What to add to the scores for this mask and the earlier ones."""
        if self.added in found:
            return found.floats(self.added) if earlier is None else earlier + found.floats(self.added)
        if self.filling not in found:
            return earlier
        # To add the filling is the same as to put it in a score's place only if nothing is left of the score.
        dtype, filling = found.floats(self.filling).dtype, found.number(self.filling)
        require(filling < -4 * _SCORE / torch.finfo(dtype).eps)
        earlier = query.new_zeros((), dtype=dtype) if earlier is None else earlier
        if self.kept in found:
            return torch.where(found.tensor(self.kept), earlier, filling)
        return torch.where(found.tensor(self.hidden), filling, earlier)


_QUERY, _KEY, _VALUE = Pattern(), Pattern(), Pattern()  # the key is transposed
_SCALED_QUERY, _SCALED_KEY = _Scaled(_QUERY), _Scaled(_KEY)
_SCORES = _Scaled(Op("MatMul", _SCALED_QUERY, _SCALED_KEY))
_FIRST_MASK = _Masked(_SCORES)
_SECOND_MASK = _Masked(_FIRST_MASK)
_SOFTMAX = Op("Softmax", _SECOND_MASK)
_WITHOUT_NAN = Op("Where", Op("IsNaN", _SOFTMAX), ConstantPattern(0), _SOFTMAX)
_SHARES = OneOf(_WITHOUT_NAN, _SOFTMAX)
_WIDENED = Op("Cast", _SHARES)
_CAST_BACK = Op("Cast", _WIDENED)
_CAST_SHARES = OneOf(_CAST_BACK, _WIDENED, _SHARES)
_DROPOUT = Op("Dropout", _CAST_SHARES)


def _attention(found: Found) -> Tensor:
    query, key, value = (found.floats(each) for each in (_QUERY, _KEY, _VALUE))
    require(query.ndim in (3, 4) and query.ndim == key.ndim == value.ndim)
    require(query.shape[:-2] == key.shape[:-2] == value.shape[:-2] and query.numel() and value.numel())
    require(query.shape[-1] == key.shape[-2] and key.shape[-1] == value.shape[-2])
    softmax = found.node(_SOFTMAX)
    require(softmax.attributes.get("axis", -1 if softmax.opset >= 13 else 1) in (-1, query.ndim - 1))
    for cast in (each for each in (_WIDENED, _CAST_BACK) if each in found):
        require(found.node(cast).attributes["to"] == TensorProto.FLOAT and query.dtype != torch.float64)
    scale = math.prod(each.scale(found) for each in (_SCALED_QUERY, _SCALED_KEY, _SCORES))
    dropout = _dropout_ratio(found)
    bias = _SECOND_MASK.bias(found, _FIRST_MASK.bias(found, None, query), query)
    require(0 < scale < math.inf and dropout < 1 and found.least_rank <= query.ndim)
    if bias is not None:
        scores = (*query.shape[:-1], key.shape[-1])
        require(bias.ndim <= query.ndim)
        bias = bias[(None,) * (query.ndim - bias.ndim)]
        require(all(size in (1, full) for size, full in zip(bias.shape, scores, strict=True)))
    key = key.mT if key.stride(-2) == 1 else key.mT.contiguous()

    if not query.is_cpu:
        return attend_without_looking(query, key, value, bias, scale, dropout, zero_if_blind=_WITHOUT_NAN in found)
    # The CPU's kernel has no dropout and no gradient for a bias. Rows that are masked whole are left to the nodes.
    require(not dropout)
    if bias is not None:
        require(not bias.requires_grad and is_concrete(bias) and bias.amax(-1).abs().max() <= _HARMLESS_PEAK)
    return _attend(query, key, value, bias, scale, dropout)


def _dropout_ratio(found: Found) -> float:
    if _DROPOUT not in found or not (found.training or found.setting(_DROPOUT, "training_mode", 2)):
        return 0.0
    ratio = found.setting(_DROPOUT, "ratio", 1, 0.5)
    require(isinstance(ratio, float))
    return float(ratio)


def attend_without_looking(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float, dropout: float, zero_if_blind: bool
) -> Tensor:
    """Right for rows that are masked whole too, without waiting for the device to tell whether there are any.

    The kernels keep the logarithm of each row's sum for the backward pass, and lose it beside a huge bias. So the bias
    is shifted to peak at zero, and where it would have drowned the scores, they are zeroed instead.
    """
    if bias is None:
        return _attend(query, key, value, None, scale, dropout)
    peak = bias.detach().amax(-1, keepdim=True)
    blind, drowned = peak.isneginf(), peak + _SCORE == peak
    attended = _attend(query.masked_fill(drowned, 0), key, value, (bias - peak).masked_fill(blind, 0), scale, dropout)
    return attended.masked_fill(blind, 0 if zero_if_blind else math.nan)


def _attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float, dropout: float) -> Tensor:
    if query.ndim == 3:  # the heads lie along the batch
        bias = None if bias is None else bias.unsqueeze(1)
        return _attend(query.unsqueeze(1), key.unsqueeze(1), value.unsqueeze(1), bias, scale, dropout).squeeze(1)
    if bias is not None:
        bias = bias.to(query.dtype).expand(query.shape[0], -1, query.shape[2], key.shape[2])
    return dot_product_attention(query, key.to(query.dtype), value.to(query.dtype), bias, scale, dropout=dropout)


RULES = [FusionRule("attention", Op("MatMul", OneOf(_DROPOUT, _CAST_SHARES), _VALUE), _attention)]
