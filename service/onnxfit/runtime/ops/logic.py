"""Tests of floats, and bitwise operators. Comparisons and Boolean logic come from onnx2torch."""

import math

import torch
from torch import Tensor

from onnxfit.runtime.registry import operator
from onnxfit.runtime.values import Unsupported


@operator("IsNaN", since=9)
def is_nan(x: Tensor) -> Tensor:
    """onnx2torch's converter starts at opset 13."""
    return x.isnan()


@operator("IsInf", since=10)
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    if detect_negative and detect_positive:
        return x.isinf()
    if detect_negative or detect_positive:
        return x == (math.inf if detect_positive else -math.inf)
    return torch.zeros_like(x, dtype=torch.bool)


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
    if direction not in ("LEFT", "RIGHT"):
        raise Unsupported(f"the direction {direction!r}")
    return torch.bitwise_left_shift(x, places) if direction == "LEFT" else torch.bitwise_right_shift(x, places)
