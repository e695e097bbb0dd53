"""Reads the trained weights out of a module, as its file will store them."""

from typing import NamedTuple

import numpy as np
import torch

from onnxfit.graph.estimators.mirrored_rows import mirrored, mirrored_weights
from onnxfit.graph.quantised.grids import Quantised
from onnxfit.graph.quantised.tensors import StoredQuantised
from onnxfit.graph.stored import Array
from onnxfit.planning.plan import Plan
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.values import from_numpy, to_numpy
from onnxfit.training.writing.quantised import encoded, merged


class _Values(NamedTuple):
    floats: dict[str, Array]  # the file's float tensors, in its types
    adapted: dict[str, Quantised]  # the quantised matrices into which a LoRA update was merged
    quantised: dict[str, Array]  # the file's levels, scales and zero points


def file_values(plan: Plan, module: OnnxModule) -> dict[str, Array]:
    """Return the file's tensors that training has changed, with LoRA adapters merged in. The module stays as it is."""
    values = _read(plan, module)
    return values.floats | values.quantised


@torch.no_grad()
def trained_values(plan: Plan, module: OnnxModule) -> dict[str, Array]:
    """Do what `file_values` does, and give the module the same numbers, so that it can be checked against the file."""
    values = _read(plan, module)
    for name in values.floats.keys() & module.weights.keys():
        module.weights[name].copy_(from_numpy(values.floats[name]))
    for adapter in plan.adapters:
        base, stored = adapter.part("base"), plan.model.program.stored[adapter.matrix]
        if base in module.compact:
            module.compact[base].load(values.adapted[adapter.matrix])
        elif isinstance(stored, StoredQuantised):
            module.weights[base].copy_(from_numpy(stored.grid.dequantised(values.adapted[adapter.matrix])))
        else:
            module.weights[base].copy_(from_numpy(values.floats[adapter.matrix]))
            # The file's matrix then takes no memory beside the module's.
            values.floats[adapter.matrix] = to_numpy(module.weights[base]).astype(stored.dtype, copy=False)
        module.weights[adapter.part("up")].zero_()
    return values.floats | values.quantised


def _read(plan: Plan, module: OnnxModule) -> _Values:
    stored = plan.model.program.stored
    tensors = {name: to_numpy(weight) for name, weight in module.weights.items()}
    ranges = set(plan.following.names)
    floats, adapted = {}, {}
    with np.errstate(over="ignore", invalid="ignore"):
        for name in plan.changing:
            if name in stored and name not in ranges and not isinstance(stored[name], StoredQuantised):
                floats[name] = tensors[name].astype(stored[name].dtype, copy=False)
        floats |= {name: mirrored(floats[name]) for name in mirrored_weights(plan.model.program) & floats.keys()}
        for adapter in plan.adapters:
            matrix = stored[adapter.matrix]
            if isinstance(matrix, StoredQuantised):
                adapted[adapter.matrix] = merged(plan, adapter, matrix, tensors)
            else:
                updated = adapter.merged(tensors[adapter.part("base")], tensors)
                floats[adapter.matrix] = updated.astype(matrix.dtype, copy=False)
        return _Values(floats, adapted, encoded(plan, tensors, adapted))
