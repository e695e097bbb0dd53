"""Rules that fill, copy, join and pad tensors."""

from typing import Any

import torch

from onnxfit.runtime.tape.builder import Number, require
from onnxfit.runtime.tape.rules.registry import rule
from onnxfit.runtime.tape.values import Term, Value


@rule("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
def empty(*_: object, **options: object) -> None:
    return None


@rule("zero", "zeros", "zeros_like", "new_zeros")
def zeros(*_: object, **options: object) -> int:
    return 0


@rule("ones", "ones_like", "new_ones")
def ones(*_: object, **options: object) -> int:
    return 1


@rule("fill", "full", "full_like", "new_full", "scalar_tensor")
def full(*arguments: Any, **options: object) -> Term:
    content: Term = arguments[-1]
    return content


@rule("arange")
def counting(*limits: Number, **options: Any) -> torch.Tensor:
    return torch.arange(*limits, **options)


@rule("clone", "_to_copy")
def clone(x: Value, **options: object) -> Value:
    return x


@rule("copy")
def copy(_: Value, source: Term, non_blocking: bool = False) -> Term:
    return source


@rule("cat")
def concatenate(parts: list[Value], axis: int = 0) -> Value:
    require(all(part.operand.size for part in parts))
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    result, start = parts[0].new(shape), 0
    for part in parts:
        result.narrow(axis, start, part.shape[axis]).write(part)
        start += part.shape[axis]
    return result


@rule("stack")
def stack(parts: list[Value], axis: int = 0) -> Value:
    axis %= parts[0].ndim + 1
    return concatenate([part.reshaped(*part.shape[:axis], 1, *part.shape[axis:]) for part in parts], axis)


@rule("slice_backward")
def slice_backward(gradient: Value, shape: list[int], axis: int, start: int, end: int, step: int) -> Value:
    taken = range(shape[axis])[start:end:step]
    result = gradient.new(shape, 0)
    result.narrow(axis, taken.start, len(taken), step).write(gradient)
    return result


@rule("select_backward")
def select_backward(gradient: Value, shape: list[int], axis: int, index: int) -> Value:
    result = gradient.new(shape, 0)
    part = result.narrow(axis, index % shape[axis], 1)
    part.write(gradient.reshaped(*part.shape))
    return result


@rule("constant_pad_nd")
def pad(x: Value, pads: list[int], filling: Number = 0) -> Value:
    """The pads come in pairs, from the last axis. Negative ones cut."""
    shape = list(x.shape)
    by_axis = list(zip(range(x.ndim - 1, -1, -1), pads[::2], pads[1::2], strict=False))
    for axis, before, after in by_axis:
        shape[axis] += before + after
    result = inside = x.new(shape, filling)
    for axis, before, after in by_axis:
        length = x.shape[axis] + min(before, 0) + min(after, 0)
        require(length > 0)
        x, inside = x.narrow(axis, max(-before, 0), length), inside.narrow(axis, max(before, 0), length)
    inside.write(x)
    return result
