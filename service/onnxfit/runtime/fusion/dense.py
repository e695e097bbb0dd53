"""Fuses a matrix product with the bias that is added to it."""

from torch import Tensor

from onnxfit.runtime.fusion.patterns import OneOf, Op, Pattern, add
from onnxfit.runtime.fusion.rules import FusionRule, MatchedValues
from onnxfit.runtime.kernels.products import linear

_X, _MATRIX, _BIAS = Pattern(), Pattern(), Pattern()
_PRODUCT = Op("MatMul", _X, _MATRIX)


def _dense(match: MatchedValues) -> Tensor:
    x, matrix = match.floats(_X), match.tensor(_MATRIX)
    bias = match.tensor(_BIAS) if _BIAS in match else None
    if x.ndim < 2 or matrix.ndim != 2:
        product = x @ matrix
    elif bias is not None and bias.shape == matrix.shape[1:]:
        return linear(x, matrix, bias)
    else:
        product = linear(x, matrix)
    return product if bias is None else product + bias


RULES = [FusionRule("dense", OneOf(add(_PRODUCT, _BIAS), _PRODUCT), _dense)]
