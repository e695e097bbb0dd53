"""Reads the trained weights out of a module, as its file will store them."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch

from onnxfit.graph.estimators.mirrored_rows import mirrored, mirrored_weights
from onnxfit.graph.quantised.tensors import StoredQuantised
from onnxfit.graph.stored import Array
from onnxfit.planning.plan import Plan
from onnxfit.planning.weights.lora import Adapter
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.values import from_numpy, to_numpy
from onnxfit.training.writing.quantised import QuantisedValues


@np.errstate(over="ignore", invalid="ignore")
def file_values(plan: Plan, module: OnnxModule) -> dict[str, Array]:
    """Return the file's tensors that training has changed, with LoRA adapters merged in. The module stays as it is."""
    tensors = {name: to_numpy(weight) for name, weight in module.weights.items()}
    merged = {adapter.matrix: matrix for adapter, matrix in _merged_floats(plan, tensors)}
    return _floats(plan, tensors) | merged | QuantisedValues(plan, tensors).in_file()


@torch.no_grad()
@np.errstate(over="ignore", invalid="ignore")
def trained_values(plan: Plan, module: OnnxModule) -> dict[str, Array]:
    """Do what `file_values` does, and give the module the same numbers, so that it can be checked against the file."""
    stored = plan.model.program.stored
    tensors = {name: to_numpy(weight) for name, weight in module.weights.items()}
    floats, quantised = _floats(plan, tensors), QuantisedValues(plan, tensors)
    encoded = quantised.in_file()
    for name, values in (floats | quantised.biases()).items():
        if name in module.weights:
            module.weights[name].copy_(from_numpy(values))
    for adapter, matrix in _merged_floats(plan, tensors):
        base = module.weights[adapter.part("base")]
        base.copy_(from_numpy(matrix))
        floats[adapter.matrix] = to_numpy(base).astype(matrix.dtype, copy=False)  # which takes no further memory
    for adapter in plan.adapters:
        if isinstance(tensor := stored[adapter.matrix], StoredQuantised):
            module.load_quantised(adapter.part("base"), tensor.grid, quantised.parts[adapter.matrix])
        module.weights[adapter.part("up")].zero_()
    return floats | encoded


def _floats(plan: Plan, tensors: Mapping[str, Array]) -> dict[str, Array]:
    """Return the file's float tensors that have changed, in its types."""
    stored, ranges = plan.model.program.stored, set(plan.following.names)
    floats = {}
    for name in plan.changing:
        if name in stored and name not in ranges and not isinstance(stored[name], StoredQuantised):
            floats[name] = tensors[name].astype(stored[name].dtype, copy=False)
    return floats | {name: mirrored(floats[name]) for name in mirrored_weights(plan.model.program) & floats.keys()}


def _merged_floats(plan: Plan, tensors: Mapping[str, Array]) -> Iterator[tuple[Adapter, Array]]:
    """Yield each float matrix with its LoRA update added, one at a time."""
    for adapter in plan.adapters:
        stored = plan.model.program.stored[adapter.matrix]
        if not isinstance(stored, StoredQuantised):
            yield adapter, adapter.merged(tensors[adapter.part("base")], tensors).astype(stored.dtype, copy=False)
