"""Rules that read and write at indices."""

import torch

from onnxfit.runtime.tape.builder import LeftToTorch, Number, require
from onnxfit.runtime.tape.operands import Operand
from onnxfit.runtime.tape.rules.registry import rule
from onnxfit.runtime.tape.values import Value


@rule("index_select")
def index_select(table: Value, axis: int, indices: Value) -> Value:
    require(table.ndim and indices.ndim)
    return table.of(table.builder.take(table.operand, axis % table.ndim, indices.operand))


@rule("index_add")
def index_add(table: Value, axis: int, indices: Value, rows: Value, alpha: Number = 1) -> Value:
    require(table.ndim and indices.ndim)
    result = table.new(table.shape, table)
    table.builder.put(result.operand, axis % table.ndim, indices.operand, (rows * alpha).operand, add=True)
    return result


@rule("embedding")
def embedding(table: Value, indices: Value, *_: object) -> Value:
    return table.of(table.builder.take(table.operand, 0, indices.operand))


@rule("embedding_dense_backward")
def embedding_backward(gradient: Value, indices: Value, rows: int, padding: int, by_frequency: bool) -> Value:
    require(padding < 0 and not by_frequency)
    result = gradient.new((rows, gradient.shape[-1]), 0)
    gradient.builder.put(result.operand, 0, indices.operand, gradient.operand, add=True)
    return result


def _one_index(table: Value, indices: list[Value | None]) -> tuple[int, Operand]:
    """The axis and the indices, where only one axis has any. Negative ones count from the end."""
    *before, last = indices
    if any(before) or last is None or last.operand.dtype not in (torch.int64, torch.int32):
        raise LeftToTorch
    axis, last = len(before), last.to(torch.int64)
    return axis, (last < 0).choose(last + table.shape[axis], last).operand


@rule("index.Tensor")
def index(table: Value, indices: list[Value | None]) -> Value:
    return table.of(table.builder.take(table.operand, *_one_index(table, indices)))


@rule("index_put_", "_index_put_impl_")
def put_in_place(table: Value, indices: list[Value | None], rows: Value, add: bool = False, *_: object) -> Value:
    table.builder.put(table.operand, *_one_index(table, indices), rows.operand, add)
    return table


@rule("index_put")
def put(table: Value, indices: list[Value | None], rows: Value, add: bool = False) -> Value:
    return put_in_place(table.new(table.shape, table), indices, rows, add)


def _require_last_axis(table: Value, axis: int, indices: Value) -> None:
    require(table.ndim and axis % table.ndim == table.ndim - 1)
    require(indices.ndim and indices.shape[:-1] == table.shape[:-1])


@rule("gather")
def gather(table: Value, axis: int, indices: Value, sparse_grad: bool = False) -> Value:
    _require_last_axis(table, axis, indices)
    return table.of(table.builder.take(table.operand, table.ndim - 1, indices.operand, shared=False))


@rule("scatter_add")
def scatter_add(table: Value, axis: int, indices: Value, rows: Value) -> Value:
    _require_last_axis(table, axis, indices)
    require(rows.shape == indices.shape)
    result = table.new(table.shape, table)
    table.builder.put(result.operand, table.ndim - 1, indices.operand, rows.operand, add=True, shared=False)
    return result


# These two are onnxfit's own operators, from `training/optim/row_operators.py`.


@rule("shared_places")
def shared_places(indices: Value) -> Value:
    return indices.of(indices.builder.first_places(indices.operand))


@rule("sum_rows")
def sum_rows(rows: Value, places: Value) -> Value:
    result = rows.new(rows.shape, 0)
    rows.builder.put(result.operand, 0, places.operand, rows.operand, add=True)
    return result
