"""Runs the model on a few real rows, to learn what its outputs look like. Declared shapes may be missing or wrong."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxfit.data.columns import Dataset
from onnxfit.data.feeds import Binding
from onnxfit.data.lazy import Array
from onnxfit.errors import InvalidSpec
from onnxfit.graph.judge import Judge, JudgeFailed
from onnxfit.graph.scores import Reading
from onnxfit.graph.stored import is_float
from onnxfit.runtime.batches import judge_rows


@dataclass(frozen=True)
class Output:
    name: str
    dtype: np.dtype[Any]
    row_shape: tuple[int, ...] | None  # None for one number that stands for the whole batch
    needs_single_rows: bool  # the graph claims to take any batch, but only one row at a time comes out right
    sample: Array  # of a few rows


def probe(judge: Judge, names: list[str], binding: Binding, dataset: Dataset) -> list[Output]:
    """Those of the outputs `names` that are float tensors."""

    def run(count: int, fixed_rows: int | None) -> dict[str, Any]:
        rows = np.arange(count) % dataset.rows
        inputs = {name: feed.take(dataset, rows) for name, feed in binding.rows.items()}
        found = judge_rows(judge, replace(binding, fixed_rows=fixed_rows), inputs, count)
        tensors = {name: found[Reading(name).name] for name in names}
        return {name: each for name, each in tensors.items() if isinstance(each, np.ndarray) and is_float(each.dtype)}

    size = binding.fixed_rows
    outputs: dict[str, Output] = {}
    if size is None:
        try:
            pairs, triples = run(2, None), run(3, None)
        except JudgeFailed:
            pairs = {}
        for name, pair in pairs.items():
            triple = triples[name]
            if pair.size == triple.size == 1:
                outputs[name] = Output(name, pair.dtype, None, False, triple)
            elif (shape := _row_shape(pair, 2)) is not None and shape == _row_shape(triple, 3):
                outputs[name] = Output(name, pair.dtype, shape, False, triple)
        if pairs and len(outputs) == len(pairs):
            return list(outputs.values())
    try:
        groups = run(2 * (size or 1), size or 1)
    except JudgeFailed as failure:
        raise InvalidSpec(f"The model does not run on the first rows of this data: {failure}", "model_fails") from None
    for name, found in groups.items():
        shape = _row_shape(found[0], size or 1)
        if name not in outputs and (shape is not None or found[0].size == 1):
            outputs[name] = Output(name, found.dtype, shape, size is None, found)
    return [outputs[name] for name in names if name in outputs]


def _row_shape(values: Array, rows: int) -> tuple[int, ...] | None:
    if not values.ndim:
        return () if rows == 1 else None
    if values.shape[0] % rows or not math.prod(values.shape):
        return None
    return values.shape[1:] if values.shape[0] == rows else (values.shape[0] // rows, *values.shape[1:])
