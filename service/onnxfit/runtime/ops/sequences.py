"""Sequences, which are lists of tensors, and optionals, which are their element or None."""

from typing import Any

import torch
from torch import Tensor

from onnxfit.runtime.registry import Ints, Number, Raw, operator
from onnxfit.runtime.values import Known, Unsupported, Value, known


@operator("SequenceEmpty", since=11)
def sequence_empty(*, dtype: int | None = None) -> list[Tensor]:
    return []


@operator("SequenceConstruct", since=11)
def sequence_construct(*tensors: Tensor) -> list[Tensor]:
    return list(tensors)


@operator("SequenceLength", since=11)
def sequence_length(sequence: list[Tensor]) -> Known:
    return known(len(sequence))


@operator("SequenceAt", since=11)
def sequence_at(sequence: list[Tensor], position: Number) -> Tensor:
    return sequence[position]


@operator("SequenceInsert", since=11)
def sequence_insert(sequence: list[Tensor], tensor: Tensor, position: Number = None) -> list[Tensor]:
    if position is None:
        position = len(sequence)
    if abs(position) > len(sequence):
        raise IndexError(f"position {position} is out of range for a sequence of {len(sequence)}")
    return [*sequence[:position], tensor, *sequence[position:]]


@operator("SequenceErase", since=11)
def sequence_erase(sequence: list[Tensor], position: Number = None) -> list[Tensor]:
    remaining = list(sequence)
    del remaining[-1 if position is None else position]
    return remaining


@operator("SplitToSequence", since=11)
def split_to_sequence(x: Tensor, split: Ints | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Tensor]:
    """Split `x` along an axis. A scalar `split` is the size of every part, and a vector has each part's own."""
    if split == [1] and not keepdims and x.shape[axis] == 1:
        raise Unsupported("keepdims=0 with a split of 1 on an axis of size 1")  # a scalar drops the axis, a vector not
    if split is None or split == [1]:  # against the standard, onnxruntime heeds `keepdims` with a scalar 1
        return [part.unsqueeze(axis) if keepdims else part for part in x.unbind(axis)]
    if len(split) != 1 or split == [0]:
        return list(x.split(split, axis))
    if not x.shape[axis]:
        return []
    return list(x.split(split[0], axis))


@operator("ConcatFromSequence", since=11)
def concat_from_sequence(sequence: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    return torch.stack(sequence, axis) if new_axis else torch.cat(sequence, axis)


@operator("Optional", since=15)
def optional(element: Raw = None, *, type: Any = None) -> Value:
    return element


@operator("OptionalHasElement", since=15)
def optional_has_element(element: Raw = None) -> Known:
    return known(element is not None)


@operator("OptionalGetElement", since=15)
def optional_get_element(element: Raw) -> Value:
    if element is None:
        raise ValueError("the optional is empty")
    return element
