"""Tells whether a network's features or target have scales that no one learning rate would suit."""

import numpy as np
import torch

from onnxfit.graph.estimators.layers import Layer
from onnxfit.graph.ir import Program
from onnxfit.graph.stored import Array
from onnxfit.planning.examples import Examples
from onnxfit.runtime.batches import BatchedModule
from onnxfit.runtime.interpreter import RunOptions
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.values import CPU, on_device, to_numpy

_ROWS = 256
_LARGE, _SMALL = 32.0, 0.02  # a typical value and a spread, beside the 1 of standardised data


@torch.no_grad()
def has_uneven_scales(program: Program, first_layers: list[Layer], examples: Examples) -> bool:
    """Tell whether a feature of the first layers, or a regression target, is far from standardised."""
    sample = examples.sample(_ROWS, 0)
    arrays = sample.take(sample.rows)
    trunk = program.pruned(layer.features for layer in first_layers)
    module = OnnxModule(trunk, options=RunOptions(widen_halves=True, onnxruntime_helps=True))
    batch = sample.batch(on_device(arrays, CPU))
    features = BatchedModule(module, sample.binding)(batch.inputs, batch.rows).values()
    tables = [to_numpy(values).reshape(-1, values.shape[-1]) for values in features]
    for term, target in zip(sample.terms, sample.batch(arrays).targets, strict=True):
        if target is not None and not term.classifies:
            tables.append(target.reshape(len(target), -1))
    return any(map(_is_uneven, tables))


def _is_uneven(table: Array) -> bool:
    """Tell whether some column is very large, or varies very little.

    A column that is mostly the same, such as a rare category or a pixel at the edge, does not count as small.
    """
    table = table.astype(np.float64)
    low, high = np.quantile(table, [0.1, 0.9], axis=0)
    varies = (table != np.median(table, axis=0)).mean(axis=0) > 0.5
    return bool((np.maximum(-low, high) > _LARGE).any() or (high - low < _SMALL)[varies].any())
