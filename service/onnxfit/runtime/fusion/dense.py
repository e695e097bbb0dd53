"""Fuses a matrix product with the bias, or the low-rank update, that is added to it."""

from torch import Tensor

from onnxfit.runtime.fusion.patterns import ConstantPattern, OneOf, Op, Pattern, add, mul
from onnxfit.runtime.fusion.rules import FusionRule, MatchedValues, require
from onnxfit.runtime.kernels import native
from onnxfit.runtime.kernels.products import linear

_X, _MATRIX, _BIAS = Pattern(), Pattern(), Pattern()
_PRODUCT = Op("MatMul", _X, _MATRIX)
_NARROWING, _WIDENING, _SCALE = Pattern(), Pattern(), ConstantPattern()
_UPDATE = Op("MatMul", mul(Op("MatMul", _X, _NARROWING), _SCALE), _WIDENING)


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


def _adapted(match: MatchedValues) -> Tensor:
    """Add the update in place. Its own tensors would leave two holes in the heap for each layer, as wide as that."""
    x = match.floats(_X)
    matrix, narrowing, widening = (match.tensor(each) for each in (_MATRIX, _NARROWING, _WIDENING))
    require(x.ndim >= 2 and matrix.ndim == narrowing.ndim == widening.ndim == 2)
    require(matrix.shape[1] == widening.shape[1])
    rows = x.flatten(end_dim=-2)
    product, narrow = linear(rows, matrix), linear(rows, narrowing) * match.number(_SCALE)
    total = product.addmm_(narrow, widening) if native.runs_eagerly(x) else product + narrow @ widening
    return total.unflatten(0, x.shape[:-1])


RULES = [
    FusionRule("adapted dense", add(_PRODUCT, _UPDATE), _adapted),
    FusionRule("dense", OneOf(add(_PRODUCT, _BIAS), _PRODUCT), _dense),
]
