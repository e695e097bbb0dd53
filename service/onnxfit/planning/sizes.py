"""The shapes of a graph's values, as passes over a few real rows show them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnxfit.data.feeds import ConstantFeed
from onnxfit.data.streams import Steps
from onnxfit.graph.ir import SHAPE_READERS, Node, Program
from onnxfit.graph.recurrence import Recurrence
from onnxfit.graph.roles import Role, role_of
from onnxfit.graph.stored import Array
from onnxfit.planning.examples import Examples
from onnxfit.runtime.batches import as_values, feeds_for
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.values import Value, on_device, to_numpy, widened

_WORK_OF_A_RESULT = 8  # in multiplications, for the way through memory


@dataclass(frozen=True)
class BatchLayout:
    """How a value holds its rows."""

    axis: int | None  # None where the graph takes one row at a time, so that the whole value is that row's
    row_shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * self.dtype.itemsize


@dataclass(frozen=True)
class ShapeFeed(ConstantFeed):
    """The shape of a value that is no longer computed. `value` is the shape for no rows."""

    per_row: Array

    def for_rows(self, count: int) -> Array:
        return np.asarray(self.value + count * self.per_row)


def one_call(
    examples: Examples, module: OnnxModule, rows: int, tokens: int | None = None
) -> tuple[dict[str, Array], dict[str, Value]]:
    """Make all inputs for one call of the graph on the first rows: as arrays for onnxruntime, and for the module.

    Rows whose padding may be cut are cut to so many `tokens`, if that is given.
    """
    flat = examples.take(np.resize(examples.rows, rows))
    if tokens and examples.padding:
        flat = examples.padding.cut(flat, tokens)
    feeds = feeds_for(examples.batch(flat).inputs, examples.binding, rows)
    return feeds, as_values(dict(zip(feeds, on_device(list(feeds.values()), module.options.device), strict=True)))


class _Pass:
    """One forward pass on some rows, which records the shape and the size of every value."""

    @torch.no_grad()
    def __init__(self, program: Program, examples: Examples, module: OnnxModule, rows: int, tokens: int | None) -> None:
        self.rows = rows
        self.shapes = {name: tuple(stored.shape) for name, stored in program.stored.items()}
        self.types: dict[str, torch.dtype] = {}  # of the tensors among the values
        self.numbers: dict[str, int] = {}  # of tensors and sequences, over all turns of a loop
        self.shapes_read: dict[str, Array] = {}
        self.calls = 0  # of nodes that compute a tensor, over all turns of a loop
        inputs = one_call(examples, module, rows, tokens)[1]
        for name, value in inputs.items():
            self._note(name, widened(value) if isinstance(value, Tensor) else value)
        module.eval()(inputs, watch=self._watch)

    def _watch(self, node: Node, results: Sequence[Value]) -> Mapping[str, Value]:
        self.calls += any(isinstance(value, Tensor) for value in results)
        for name, value in zip(node.outputs, results, strict=False):
            self._note(name, value)
        if node.op_type in SHAPE_READERS:
            self.shapes_read[node.outputs[0]] = to_numpy(results[0])
        return {}

    def _note(self, name: str, value: Value) -> None:
        if isinstance(value, Tensor):
            self.shapes[name], self.types[name] = tuple(value.shape), value.dtype
            self._count(name, [value])
        elif isinstance(value, list):
            self._count(name, value)

    def _count(self, name: str, tensors: Sequence[Tensor]) -> None:
        self.numbers[name] = self.numbers.get(name, 0) + sum(tensor.numel() for tensor in tensors)


class ValueSizes:
    """The sizes of a graph's values. It compares passes over two and three rows to see which axis is the batch."""

    def __init__(self, program: Program, examples: Examples, module: OnnxModule, tokens: int | None = None) -> None:
        fixed_rows = examples.binding.fixed_rows
        self._one_at_a_time = fixed_rows == 1
        self._steps = examples.binding.calls_for_a_row
        self._repeated = 0  # nodes that run again for each further step
        if isinstance(stream := examples.binding.stream, Steps):
            state = {name: output for name, output in stream.state.items() if output in program.graph.outputs}
            self._repeated = len(Recurrence.of(program.graph, state, examples.binding.rows).loop.nodes)
        self._few = _Pass(program, examples, module, fixed_rows or 2, tokens)
        self._more = self._few
        if not fixed_rows:
            self._more = _Pass(program, examples, module, 3, tokens)

    @property
    def calls(self) -> int:
        """How many nodes compute a tensor in one pass."""
        return self._few.calls + self._repeated * (self._steps - 1)

    def grows_with_rows(self, name: str) -> bool:
        """Tell whether a value's size is proportional to the rows. A sum over the batch or a table of pairs is not."""
        few, more = self._few, self._more
        return few.numbers.get(name, 0) * more.rows == more.numbers.get(name, 0) * few.rows

    def layout(self, name: str) -> BatchLayout | None:
        """Find the batch axis of a value. None unless it is a non-empty tensor with an axis for the rows alone."""
        if name not in self._few.types or name not in self._more.types or not self._few.numbers[name]:
            return None
        few, more = self._few.shapes[name], self._more.shapes[name]
        dtype = to_numpy(torch.empty(0, dtype=self._few.types[name])).dtype
        if self._one_at_a_time:
            return BatchLayout(None, few, dtype)
        for axis, size in enumerate(few):
            if size == self._few.rows and more == (*few[:axis], self._more.rows, *few[axis + 1 :]):
                return BatchLayout(axis, (*few[:axis], *few[axis + 1 :]), dtype)
        return None

    def shape_feed(self, name: str) -> ShapeFeed | None:
        """Make a feed that gives a Shape or Size node's result for any number of rows. None if its rank varies."""
        few, more = self._few.shapes_read[name], self._more.shapes_read[name]
        if few.shape != more.shape:
            return None
        per_row = more - few
        return ShapeFeed(few - self._few.rows * per_row, few.shape, per_row)

    def numbers(self, name: str) -> float:
        """Count a value's elements for one row."""
        return self._steps * self._few.numbers.get(name, 0) / self._few.rows

    def work(self, node: Node) -> float:
        """Estimate a node's multiplications for one row, its subgraphs' included."""
        inner = [child for body in node.subgraphs.values() for child in body.nodes]
        own = sum(map(self.numbers, node.outputs)) * (_WORK_OF_A_RESULT + self._terms_in_a_result(node))
        return own + sum(map(self.work, inner))

    def _terms_in_a_result(self, node: Node) -> float:
        """Count the products that are summed into each element of a node's result."""
        shapes = self._few.shapes
        matrices = [shapes.get(name, ()) for at, name in enumerate(node.inputs) if role_of(node, at) is Role.MATRIX]
        if not matrices or node.op_type.startswith("Gather") or node.op_type == "EmbedLayerNormalization":
            return 0
        if "Conv" in node.op_type:
            return math.prod(matrices[0][1:])
        if node.op_type in ("RNN", "GRU", "LSTM"):
            return sum(map(math.prod, matrices)) / (matrices[1][-1] if matrices[1] else 1)
        first = shapes.get(node.inputs[0], ())
        return first[-1] if first else 0
