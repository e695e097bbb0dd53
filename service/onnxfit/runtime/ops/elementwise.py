"""Elementwise operators: arithmetic, casts, comparisons, logic and bitwise logic."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnxfit.runtime.registry import Raw, operator
from onnxfit.runtime.values import Known, Unsupported, Value, to_device, to_number, torch_dtype, widened


def register_unary(name: str, since: int, function: Callable[[Tensor], Tensor]) -> None:
    """Register one of torch's functions as an operator with one input and no attributes."""

    @operator(name, since=since)
    def apply(x: Tensor) -> Tensor:
        return function(x)


def _register_binary(name: str, since: int, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    @operator(name, since=since)
    def apply(a: Tensor, b: Tensor) -> Tensor:
        return function(a, b)


# Arithmetic

register_unary("Abs", 6, torch.abs)
register_unary("Acos", 7, torch.acos)
register_unary("Acosh", 9, torch.acosh)
register_unary("Asin", 7, torch.asin)
register_unary("Asinh", 9, torch.asinh)
register_unary("Atan", 7, torch.atan)
register_unary("Atanh", 9, torch.atanh)
register_unary("Ceil", 6, torch.ceil)
register_unary("Cos", 7, torch.cos)
register_unary("Cosh", 9, torch.cosh)
register_unary("Exp", 6, torch.exp)
register_unary("Expm1", 29, torch.expm1)
register_unary("Floor", 6, torch.floor)
register_unary("Log", 6, torch.log)
register_unary("Log1p", 29, torch.log1p)
register_unary("Neg", 6, torch.neg)
register_unary("Reciprocal", 6, torch.reciprocal)
register_unary("Round", 11, torch.round)
register_unary("Sign", 9, torch.sign)
register_unary("Sin", 7, torch.sin)
register_unary("Sinh", 9, torch.sinh)
register_unary("Sqrt", 6, torch.sqrt)
register_unary("Tan", 7, torch.tan)
_register_binary("Add", 7, torch.add)
_register_binary("Mul", 7, torch.mul)
_register_binary("Sub", 7, torch.sub)


@operator("Div", since=7)
def divide(a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point() or b.is_floating_point():
        return torch.div(a, b)
    return torch.div(a, b, rounding_mode="trunc")


@operator("Erf", since=9)
def erf(x: Tensor) -> Tensor:
    """Before opset 13, it takes integers too, and keeps their type."""
    return x.erf().to(x.dtype)


@operator("Pow", since=7)
def power(x: Tensor, exponent: Raw) -> Tensor:
    """Raise `x` to a power. The result has the type of the base, whatever that of the exponent."""
    number = _constant_number(exponent, x)
    if number is not None and x.is_floating_point():
        return x.pow(number)  # torch turns squares and cubes into products
    exponent = to_device(exponent, x.device)
    if exponent.is_floating_point() and not x.is_floating_point():
        common = torch.float64
    else:
        common = torch.promote_types(widened(x).dtype, exponent.dtype)
    return x.to(common).pow(exponent.to(common)).to(x.dtype)


@operator("Mod", since=10)
def modulo(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return torch.fmod(a, b) if fmod else torch.remainder(a, b)


@operator("Sum", since=6)
def total(*terms: Tensor) -> Tensor:
    return reduce(torch.add, terms)


@operator("Mean", since=6)
def mean(*terms: Tensor) -> Tensor:
    return (total(*map(widened, terms)) / len(terms)).to(terms[0].dtype)


@operator("Max", since=6)
def largest(*candidates: Tensor) -> Tensor:
    return reduce(torch.maximum, candidates)


@operator("Min", since=6)
def smallest(*candidates: Tensor) -> Tensor:
    return reduce(torch.minimum, candidates)


@operator("Clip", since=6)
def clip_by_attributes(x: Tensor, *, min: float | None = None, max: float | None = None) -> Tensor:
    if min is None and max is None:
        return x
    return widened(x).clamp(min, max).to(x.dtype)  # a bound may be too large for half precision


@operator("Clip", since=11)
def clip(x: Tensor, low: Raw = None, high: Raw = None) -> Tensor:
    """Clip `x` to bounds that are inputs. A bound that is not a constant stays a tensor: it may be learned."""
    low_number, high_number = _constant_number(low, x), _constant_number(high, x)
    if low_number is not None and high_number is not None:
        return x.clamp(low_number, high_number)
    if low is not None:
        x = x.clamp(min=to_device(low, x.device) if low_number is None else low_number)
    if high is not None:
        x = x.clamp(max=to_device(high, x.device) if high_number is None else high_number)
    return x


def _constant_number(value: Raw, other: Tensor) -> float | None:
    """Return a constant's one element, if a Python number would broadcast with `other` as the constant does."""
    if not (isinstance(value, Known) and isinstance(value.value, Tensor)):
        return None
    if value.value.numel() != 1 or value.value.dim() > other.dim():
        return None
    return to_number(value)


# Casts


@operator("Cast", since=6)
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """Convert `x` to another type.

    `saturate` and `round_mode` only bear on 8-bit floats, which `torch_dtype` refuses.
    """
    return x.to(torch_dtype(to))


@operator("CastLike", since=15)
def cast_like(x: Raw, like: Raw, *, device: torch.device, saturate: int = 1, round_mode: str = "up") -> Value:
    dtype = _dtype_of(like)
    if _dtype_of(x) == dtype:
        return x  # a constant stays one
    return to_device(x, device).to(dtype)


@operator("BitCast", since=26)
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = torch_dtype(to)
    if dtype.itemsize != x.dtype.itemsize:
        raise Unsupported("BitCast between types of different widths")
    return x.view(dtype)


def _dtype_of(value: Raw) -> torch.dtype:
    held: Any = value.value if isinstance(value, Known) else value
    if isinstance(held, np.ndarray):
        raise Unsupported(f"values of type {held.dtype}")
    return held.dtype


# Comparisons and logic

_register_binary("Equal", 7, torch.eq)
_register_binary("Greater", 7, torch.greater)
_register_binary("GreaterOrEqual", 12, torch.greater_equal)
_register_binary("Less", 7, torch.less)
_register_binary("LessOrEqual", 12, torch.less_equal)
_register_binary("And", 7, torch.logical_and)
_register_binary("Or", 7, torch.logical_or)
_register_binary("Xor", 7, torch.logical_xor)
register_unary("Not", 1, torch.logical_not)


@operator("Where", since=9)
def where(condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    return torch.where(condition, if_true, if_false)


@operator("IsNaN", since=9)
def is_nan(x: Tensor) -> Tensor:
    return x.isnan()


@operator("IsInf", since=10)
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    if detect_negative and detect_positive:
        return x.isinf()
    if detect_positive:
        return x == math.inf
    if detect_negative:
        return x == -math.inf
    return torch.zeros_like(x, dtype=torch.bool)


# Bitwise logic


@operator("BitwiseAnd", since=18)
def bitwise_and(a: Tensor, b: Tensor) -> Tensor:
    return a & b


@operator("BitwiseOr", since=18)
def bitwise_or(a: Tensor, b: Tensor) -> Tensor:
    return a | b


@operator("BitwiseXor", since=18)
def bitwise_xor(a: Tensor, b: Tensor) -> Tensor:
    return a ^ b


@operator("BitwiseNot", since=18)
def bitwise_not(x: Tensor) -> Tensor:
    return ~x


@operator("BitShift", since=11)
def bit_shift(x: Tensor, places: Tensor, *, direction: str) -> Tensor:
    if direction == "LEFT":
        return torch.bitwise_left_shift(x, places)
    if direction == "RIGHT":
        return torch.bitwise_right_shift(x, places)
    raise Unsupported(f"the direction {direction!r}")
