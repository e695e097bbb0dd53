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
_REARRANGING = ("Identity", "Gather", "Slice", "Squeeze", "Unsqueeze", "Reshape", "Concat")
_ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.floor_divide}


class SymbolicSizes(Known):
    """Integers, some of them symbols. Operators read them as they read any shape."""

    def __init__(self, entries: Array) -> None:
        super().__init__(entries)
        self.entries = entries

    def python(self) -> Any:
        return self.entries.tolist()

    def on(self, device: torch.device) -> Tensor:
        scalars = [torch.full((), entry, dtype=torch.int64, device=device) for entry in self.entries.flat]
        return torch.stack(scalars).reshape(self.entries.shape)


def compute_with_sizes(node: Node, inputs: list[Value], compute: Compute) -> Sequence[Value]:
    """Compute a node's results, and keep the symbols in any sizes among them. `compute` is the runtime's own way."""
    first = inputs[0] if inputs else None
    if node.kind == "Shape" and isinstance(first, Tensor):
        return [_as_known(list(first.shape)[node.attributes.get("start", 0) : node.attributes.get("end")])]
    if node.kind == "Size" and isinstance(first, Tensor):
        return [_as_known(first.numel())]
    if node.kind == "Shape" and isinstance(first, SymbolicSizes):
        return compute([_as_known(np.zeros(first.entries.shape, int))])
    has_symbols = any(isinstance(each, SymbolicSizes) for each in inputs)
    has_tensors = any(isinstance(each, Tensor | list) for each in inputs)
    if has_tensors or not has_symbols:
        return compute(inputs)
    if node.kind == "Cast" and node.attributes["to"] in (TensorProto.INT32, TensorProto.INT64):
        return inputs
    if node.kind in _ARITHMETIC:
        return [_as_known(_ARITHMETIC[node.kind](*map(_entries, inputs)))]
    # The first inputs hold the entries. The rest are settings, such as indices or axes.
    moved = len(inputs) if node.kind == "Concat" else 1
    if node.kind in _REARRANGING and not any(isinstance(each, SymbolicSizes) for each in inputs[moved:]):
        return [_rearranged(inputs[:moved], inputs[moved:], compute)]
    return compute(inputs)


def _rearranged(parts: list[Value], settings: list[Value], compute: Compute) -> Known:
    """Apply an operator that only moves entries: the runtime moves their positions, and the entries follow."""
    entries: list[Any] = []
    positions: list[Value] = []
    for part in map(_entries, parts):
        positions.append(_as_known(len(entries) + np.arange(part.size).reshape(part.shape)))
        entries += part.flat
    (new_positions,) = compute([*positions, *settings])
    return _as_known(np.array(entries, object)[_entries(new_positions).astype(int)])


def _entries(value: Value) -> Array:
    assert isinstance(value, Known)
    return np.array(value.python(), object)


def _as_known(values: Any) -> Known:
    entries = np.array(values, object)
    if any(isinstance(each, torch.SymInt) for each in entries.flat):
        return SymbolicSizes(entries)
    with untraced():
        return Known(torch.from_numpy(entries.astype(np.int64)))
