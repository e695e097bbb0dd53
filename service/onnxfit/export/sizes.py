"""Shape arithmetic on a batch size that is not known yet.

The runtime turns `Shape` into numbers on the host, which would write one batch size into an exported graph.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor

from onnxfit.graph.ir import Node
from onnxfit.graph.stored import Array
from onnxfit.runtime.values import Known, Value, untraced

Compute = Callable[[list[Value]], Sequence[Value]]
_MOVING = ("Identity", "Gather", "Slice", "Squeeze", "Unsqueeze", "Reshape", "Concat")
_ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.floor_divide}


class SymbolicSizes(Known):
    """Integers, some of them symbols. Operators read them as they read any shape."""

    def __init__(self, entries: Array) -> None:
        super().__init__(entries)
        self.entries = entries

    def python(self) -> Any:
        return self.entries.tolist()

    def on(self, device: torch.device) -> Tensor:
        each = [torch.full((), entry, dtype=torch.int64, device=device) for entry in self.entries.flat]
        return torch.stack(each).reshape(self.entries.shape)


def compute_with_sizes(node: Node, inputs: list[Value], compute: Compute) -> Sequence[Value]:
    """The node's results. `compute` is the runtime's own way to them."""
    first = inputs[0] if inputs else None
    if node.kind == "Shape" and isinstance(first, Tensor):
        return [_held(list(first.shape)[node.attributes.get("start", 0) : node.attributes.get("end")])]
    if node.kind == "Size" and isinstance(first, Tensor):
        return [_held(first.numel())]
    if node.kind == "Shape" and isinstance(first, SymbolicSizes):
        return compute([_held(np.zeros(first.entries.shape, int))])
    if not any(isinstance(each, SymbolicSizes) for each in inputs) or any(
        isinstance(each, Tensor | list) for each in inputs
    ):
        return compute(inputs)
    if node.kind == "Cast" and node.attributes["to"] in (TensorProto.INT32, TensorProto.INT64):
        return inputs
    if node.kind in _ARITHMETIC:
        return [_held(_ARITHMETIC[node.kind](*map(_entries, inputs)))]
    moved = len(inputs) if node.kind == "Concat" else 1
    if node.kind in _MOVING and not any(isinstance(each, SymbolicSizes) for each in inputs[moved:]):
        return [_moved(inputs[:moved], inputs[moved:], compute)]
    return compute(inputs)


def _moved(parts: list[Value], settings: list[Value], compute: Compute) -> Known:
    """The runtime moves each entry's position, and the entry follows."""
    entries: list[Any] = []
    positions: list[Value] = []
    for part in map(_entries, parts):
        positions.append(_held(len(entries) + np.arange(part.size).reshape(part.shape)))
        entries += part.flat
    (found,) = compute([*positions, *settings])
    return _held(np.array(entries, object)[_entries(found).astype(int)])


def _entries(value: Value) -> Array:
    assert isinstance(value, Known)
    return np.array(value.python(), object)


def _held(values: Any) -> Known:
    entries = np.array(values, object)
    if any(isinstance(each, torch.SymInt) for each in entries.flat):
        return SymbolicSizes(entries)
    with untraced():
        return Known(torch.from_numpy(entries.astype(np.int64)))
