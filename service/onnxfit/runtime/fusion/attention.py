"""Fuses attention: Softmax(Q K / scale + masks) V, with the scale on either side of the product, and with dropout."""

import math
from typing import NamedTuple

import torch
from onnx import TensorProto
from torch import Tensor

from onnxfit.runtime.fusion.patterns import ConstantPattern, OneOf, Op, Pattern, add, mul
from onnxfit.runtime.fusion.rules import FusedGroup, FusionRule, MatchedValues, require
from onnxfit.runtime.kernels.attention import attend_within_rows, kernel_takes
from onnxfit.runtime.ops.attention.common import dot_product_attention
from onnxfit.runtime.values import is_concrete

_TYPICAL_SCORE = 16.0  # a bias so large that adding this does not change it swamps a row's scores
_MAX_SAFE_BIAS = 100.0  # while a row's largest bias is within this, the kernels' sums lose no accuracy
_WORTH_BUILDING = 2**23  # multiplications for the scores
_MOST_KEYS = 512  # for the kernel in C++, which does not split the keys into blocks as torch's does


class _Scaled(OneOf):
    """Matches `inner` times a constant, divided by a constant, or as it is."""

    def __init__(self, inner: Pattern) -> None:
        self.factor, self.divisor = ConstantPattern(), ConstantPattern()
        super().__init__(mul(inner, self.factor), Op("Div", inner, self.divisor), inner)

    def scale(self, match: MatchedValues) -> float:
        divisor = match.number(self.divisor) if self.divisor in match else 1.0
        require(divisor)
        factor = match.number(self.factor) if self.factor in match else 1.0
        return factor / divisor


class _Masked(OneOf):
    """Matches `scores` with a mask that is applied by Add or by Where, or with no mask."""

    def __init__(self, scores: Pattern) -> None:
        self.added, self.kept, self.hidden, self.filling = Pattern(), Pattern(), Pattern(), ConstantPattern()
        filled = Op("Where", self.kept, scores, self.filling), Op("Where", self.hidden, self.filling, scores)
        super().__init__(add(scores, self.added), *filled, scores)

    def bias(self, match: MatchedValues, earlier: Tensor | None, query: Tensor) -> Tensor | None:
        """Compute what to add to the scores for this mask and the `earlier` ones."""
        if self.added in match:
            added = match.floats(self.added)
            return added if earlier is None else earlier + added
        if self.filling not in match:
            return earlier
        # Adding the filling equals replacing the score by it only if the score is lost in the rounding.
        dtype = match.floats(self.filling).dtype
        filling = match.number(self.filling)
        require(filling < -4 * _TYPICAL_SCORE / torch.finfo(dtype).eps)
        if earlier is None:
            earlier = query.new_zeros((), dtype=dtype)
        if self.kept in match:
            return torch.where(match.tensor(self.kept), earlier, filling)
        return torch.where(match.tensor(self.hidden), filling, earlier)


_QUERY, _KEY, _VALUE = Pattern(), Pattern(), Pattern()  # the key is transposed
_SCALED_QUERY, _SCALED_KEY = _Scaled(_QUERY), _Scaled(_KEY)
_SCORES = _Scaled(Op("MatMul", _SCALED_QUERY, _SCALED_KEY))
_FIRST_MASK = _Masked(_SCORES)
_SECOND_MASK = _Masked(_FIRST_MASK)
_SOFTMAX = Op("Softmax", _SECOND_MASK)
_WITHOUT_NAN = Op("Where", Op("IsNaN", _SOFTMAX), ConstantPattern(0), _SOFTMAX)
_PROBABILITIES = OneOf(_WITHOUT_NAN, _SOFTMAX)
_WIDENED = Op("Cast", _PROBABILITIES)
_CAST_BACK = Op("Cast", _WIDENED)
_CAST_PROBABILITIES = OneOf(_CAST_BACK, _WIDENED, _PROBABILITIES)
_DROPOUT = Op("Dropout", _CAST_PROBABILITIES)


class Operands(NamedTuple):
    """What a matched group computes. `bias` has as many axes as the scores."""

    query: Tensor
    key: Tensor  # transposed
    value: Tensor
    bias: Tensor | None
    scale: float
    dropout: float

    def suits_the_cpu(self) -> bool:
        """Whether the CPU's kernels can run it. They have no dropout, and no gradient for a bias.

        Rows that are masked whole are left to the nodes.
        """
        bias = self.bias
        if self.dropout or bias is None:
            return not self.dropout
        return not bias.requires_grad and is_concrete(bias) and bool(bias.amax(-1).abs().max() <= _MAX_SAFE_BIAS)


def operand_names(group: FusedGroup) -> list[str]:
    """The names of a group's query, key and value."""
    return [group.names[pattern] for pattern in (_QUERY, _KEY, _VALUE)]


def read(match: MatchedValues) -> Operands:
    """Read a matched group's operands. Raises `DoesNotFit` unless its shapes, types and masks suit a kernel."""
    query, key, value = (match.floats(pattern) for pattern in (_QUERY, _KEY, _VALUE))
    require(query.ndim in (3, 4) and query.ndim == key.ndim == value.ndim)
    require(query.shape[:-2] == key.shape[:-2] == value.shape[:-2] and query.numel() and value.numel())
    require(query.shape[-1] == key.shape[-2] and key.shape[-1] == value.shape[-2])
    softmax = match.node(_SOFTMAX)
    default_axis = -1 if softmax.opset >= 13 else 1
    require(softmax.attributes.get("axis", default_axis) in (-1, query.ndim - 1))
    for cast in (_WIDENED, _CAST_BACK):
        if cast in match:
            require(match.node(cast).attributes["to"] == TensorProto.FLOAT and query.dtype != torch.float64)
    scale = math.prod(pattern.scale(match) for pattern in (_SCALED_QUERY, _SCALED_KEY, _SCORES))
    dropout = _dropout_ratio(match)
    bias = _SECOND_MASK.bias(match, _FIRST_MASK.bias(match, None, query), query)
    require(0 < scale < math.inf and dropout < 1 and match.least_rank <= query.ndim)
    if bias is not None:
        scores_shape = (*query.shape[:-1], key.shape[-1])
        require(bias.ndim <= query.ndim)
        bias = bias[(None,) * (query.ndim - bias.ndim)]
        require(all(size in (1, full) for size, full in zip(bias.shape, scores_shape, strict=True)))
    return Operands(query, key, value, bias, scale, dropout)


def _attention(match: MatchedValues) -> Tensor:
    """Run a matched group on an attention kernel."""
    query, key, value, bias, scale, dropout = operands = read(match)
    key = key.mT if key.stride(-2) == 1 else key.mT.contiguous()
    if not query.is_cpu:
        return attend_without_sync(query, key, value, bias, scale, dropout, zero_if_all_masked=_WITHOUT_NAN in match)
    require(operands.suits_the_cpu())
    if _is_for_the_kernel(query, key, value):
        rows, _, length, _ = query.shape
        query, key, value = (each.transpose(1, 2).flatten(end_dim=1) for each in (query, key, value))
        attended = attend_within_rows(query, key, value, torch.full((rows,), length), bias, scale)
        return attended.unflatten(0, (rows, length)).transpose(1, 2)
    return _attend(query, key, value, bias, scale, dropout)


def _is_for_the_kernel(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether the kernel in C++ takes the place of torch's."""
    if query.ndim != 4 or not is_concrete(query):
        return False
    keys = key.shape[2]
    return keys <= _MOST_KEYS and query.numel() * keys >= _WORTH_BUILDING and kernel_takes(query, key, value)


def _dropout_ratio(match: MatchedValues) -> float:
    if _DROPOUT not in match or not (match.training or match.setting(_DROPOUT, "training_mode", 2)):
        return 0.0
    ratio = match.setting(_DROPOUT, "ratio", 1, 0.5)
    require(isinstance(ratio, float))
    return float(ratio)


def attend_without_sync(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    scale: float,
    dropout: float,
    zero_if_all_masked: bool,
) -> Tensor:
    """Compute attention with any mask, without waiting for the device to tell whether a row is masked whole.

    The kernels keep the logarithm of each row's sum for the backward pass, and lose it beside a huge bias. So the bias
    is shifted to peak at zero, and where it would have swamped the scores, they are zeroed instead.
    """
    if bias is None:
        return _attend(query, key, value, None, scale, dropout)
    peak = bias.detach().amax(-1, keepdim=True)
    all_masked = peak.isneginf()
    swamped = peak + _TYPICAL_SCORE == peak
    query = query.masked_fill(swamped, 0)
    bias = (bias - peak).masked_fill(all_masked, 0)
    attended = _attend(query, key, value, bias, scale, dropout)
    return attended.masked_fill(all_masked, 0 if zero_if_all_masked else math.nan)


def _attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float, dropout: float) -> Tensor:
    if query.ndim == 3:  # the heads lie along the batch
        if bias is not None:
            bias = bias.unsqueeze(1)
        return _attend(query.unsqueeze(1), key.unsqueeze(1), value.unsqueeze(1), bias, scale, dropout).squeeze(1)
    if bias is not None:
        bias = bias.to(query.dtype).expand(query.shape[0], -1, query.shape[2], key.shape[2])
    return dot_product_attention(query, key.to(query.dtype), value.to(query.dtype), bias, scale, dropout=dropout)


RULES = [FusionRule("attention", Op("MatMul", OneOf(_DROPOUT, _CAST_PROBABILITIES), _VALUE), _attention)]
