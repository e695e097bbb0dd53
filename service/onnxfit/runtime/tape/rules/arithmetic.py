"""Rules for arithmetic, comparisons and reductions."""

import math
import operator
from collections.abc import Sequence

import torch

from onnxfit.runtime.tape.builder import Number, require
from onnxfit.runtime.tape.rules.registry import rule
from onnxfit.runtime.tape.values import Term, Value

rule("mul")(operator.mul)
rule("neg")(operator.neg)
rule("abs")(abs)
rule("lt")(operator.lt)
rule("le")(operator.le)
rule("gt")(operator.gt)
rule("ge")(operator.ge)
rule("eq")(Value.equals)
rule("ne")(Value.differs)
rule("maximum", "clamp_min")(Value.at_least)
rule("minimum", "clamp_max")(Value.at_most)
rule("where.self")(Value.choose)
rule("sqrt")(Value.sqrt)
rule("exp")(Value.exp)
rule("expm1")(Value.expm1)
rule("log")(Value.log)
rule("log1p")(Value.log1p)
rule("erf")(Value.erf)


@rule("add")
def add(x: Value, y: Term, alpha: Number = 1) -> Value:
    return x + alpha * y


@rule("sub")
def subtract(x: Value, y: Term, alpha: Number = 1) -> Value:
    return x - alpha * y


@rule("rsub")
def subtract_from(x: Value, y: Term, alpha: Number = 1) -> Value:
    return y - x * alpha


@rule("div")
def divide(x: Value, y: Term, rounding_mode: str | None = None) -> Value:
    require(rounding_mode is None)
    return x / y


@rule("reciprocal")
def reciprocal(x: Value) -> Value:
    return 1 / x


@rule("rsqrt")
def reciprocal_root(x: Value) -> Value:
    return 1 / x.sqrt()


@rule("pow.Tensor_Scalar")
def power(x: Value, exponent: Number) -> Value:
    """The exponents that squares, roots and their derivatives have."""
    require(abs(exponent) in (0.5, 1, 2, 3))
    result = x.sqrt() if abs(exponent) == 0.5 else x
    for _ in range(int(abs(exponent)) - 1):
        result = result * x
    return result if exponent > 0 else 1 / result


@rule("sign", "sgn")
def sign(x: Value) -> Value:
    return (x > 0) - (x < 0)


@rule("clamp")
def clamp(x: Value, low: Term | None = None, high: Term | None = None) -> Value:
    if low is not None:
        x = x.at_least(low)
    return x if high is None else x.at_most(high)


@rule("lerp")
def interpolate(start: Value, end: Value, share: Term) -> Value:
    return start + (end - start) * share


@rule("xlogy.Tensor")
def x_log_y(x: Value, y: Value) -> Value:
    return (x.equals(0) * y.equals(y)).choose(0, x * y.log())


@rule("masked_fill")
def masked_fill(x: Value, mask: Value, filling: Term) -> Value:
    return mask.choose(filling, x)


@rule("isnan")
def is_nan(x: Value) -> Value:
    return x.differs(x)


@rule("isneginf")
def is_minus_infinity(x: Value) -> Value:
    return x.equals(-math.inf)


@rule("logical_not")
def logical_not(x: Value) -> Value:
    return x.equals(0)


@rule("logical_and")
def logical_and(x: Value, y: Value) -> Value:
    return x.differs(0) * y.differs(0)


@rule("logical_or")
def logical_or(x: Value, y: Value) -> Value:
    return x.differs(0).at_least(y.differs(0))


@rule("bitwise_not")
def bitwise_not(x: Value) -> Value:
    require(x.operand.dtype == torch.bool)
    return x.equals(0)


@rule("bitwise_and.Tensor")
def bitwise_and(x: Value, y: Value) -> Value:
    require(isinstance(y, Value) and x.operand.dtype == y.operand.dtype == torch.bool)
    return x * y


def _reduced(x: Value, result: Value, axes: Sequence[int] | None, keep: bool) -> Value:
    """Drop the axes that were reduced, unless they are to be kept."""
    dropped = [] if keep else x.axes(axes)
    return result.reshaped(*(length for axis, length in enumerate(result.shape) if axis not in dropped))


@rule("sum")
def total(x: Value, axes: Sequence[int] | None = None, keep: bool = False, dtype: object = None) -> Value:
    return _reduced(x, x.sum(axes), axes, keep)


@rule("mean")
def mean(x: Value, axes: Sequence[int] | None = None, keep: bool = False, dtype: object = None) -> Value:
    return _reduced(x, x.mean(axes), axes, keep)


@rule("amax", "max.default")
def largest(x: Value, axes: Sequence[int] | None = None, keep: bool = False) -> Value:
    return _reduced(x, x.largest(axes), axes, keep)


@rule("amin", "min.default")
def smallest(x: Value, axes: Sequence[int] | None = None, keep: bool = False) -> Value:
    return -largest(-x, axes, keep)


@rule("all.default")
def all_true(x: Value) -> Value:
    return total(x.equals(0)).equals(0)


@rule("linalg_vector_norm")
def norm(
    x: Value, order: Number = 2, axes: Sequence[int] | None = None, keep: bool = False, dtype: object = None
) -> Value:
    require(order == 2)
    return total(x * x, axes, keep).sqrt()
