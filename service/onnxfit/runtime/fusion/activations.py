"""Fuses GELU, exact and approximated by tanh, and SiLU, with or without a gate."""

import math

import torch.nn.functional as F

from onnxfit.runtime.fusion.patterns import ConstantPattern, OneOf, Op, Pattern, add, mul
from onnxfit.runtime.fusion.rules import FusionRule
from onnxfit.runtime.kernels.gated_silu import gated_silu
from onnxfit.runtime.kernels.gelu import exact_gelu

_X, _GATE = Pattern(), Pattern()


def _gated(curve: Pattern) -> Pattern:
    """Match x * (1 + curve) / 2, multiplied in any order."""
    gate, half = add(curve, ConstantPattern(1)), ConstantPattern(0.5)
    return OneOf(mul(mul(_X, gate), half), mul(mul(_X, half), gate), mul(_X, mul(gate, half)))


_ERF = Op("Erf", OneOf(Op("Div", _X, ConstantPattern(math.sqrt(2))), mul(_X, ConstantPattern(math.sqrt(0.5)))))

_TANH_SCALE, _CUBE_FACTOR = ConstantPattern(math.sqrt(2 / math.pi)), ConstantPattern(0.044715)
_CUBE = OneOf(Op("Pow", _X, ConstantPattern(3)), mul(mul(_X, _X), _X))
_MULTIPLIED_OUT = mul(add(_X, mul(_CUBE, _CUBE_FACTOR)), _TANH_SCALE)
_FACTORED = mul(mul(_X, _TANH_SCALE), add(mul(mul(_X, _CUBE_FACTOR), _X), ConstantPattern(1)))
_TANH = Op("Tanh", OneOf(_MULTIPLIED_OUT, _FACTORED))
_SILU = mul(_X, Op("Sigmoid", _X))

RULES = [
    FusionRule("gelu", _gated(_ERF), lambda match: exact_gelu(match.floats(_X))),
    FusionRule("tanh gelu", _gated(_TANH), lambda match: F.gelu(match.floats(_X), approximate="tanh")),
    FusionRule("gated silu", mul(_SILU, _GATE), lambda match: gated_silu(match.floats(_X), match.floats(_GATE))),
    FusionRule("silu", _SILU, lambda match: F.silu(match.floats(_X))),
]
