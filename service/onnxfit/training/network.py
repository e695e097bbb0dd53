"""The torch side of a plan: its module, and batches as tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnxfit.graph.ir import Node
from onnxfit.graph.mirrored_rows import mirrored, mirrored_weights
from onnxfit.graph.stored import Array
from onnxfit.planning.plan import Plan
from onnxfit.runtime.batches import as_values, feeds_for
from onnxfit.runtime.interpreter import Options
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.values import Value, from_numpy, to_numpy


def build_module(plan: Plan, device: torch.device) -> OnnxModule:
    """Frozen weights are buffers and not constants, so that a compiled step takes them as arguments."""
    frozen = [name for name, weight in plan.weights.items() if not weight.fixed_because]
    layers = {node for node in plan.program.graph.walk() if node.op_type == "BatchNormalization"}
    options = Options(
        device, widen_halves=True, onnxruntime_helps=True, inference_nodes=frozenset(layers - plan.statistics.keys())
    )
    return OnnxModule(plan.program, set(plan.trained), {*frozen, *plan.changing}, options).fused()


def on_device(arrays: list[Array], device: torch.device) -> list[Any]:
    """Tensors. Text, and the wider unsigned types, stay arrays."""
    return [each if _stays(each) else from_numpy(each).to(device) for each in arrays]


def one_call(plan: Plan, module: OnnxModule, rows: int) -> tuple[dict[str, Array], dict[str, Value]]:
    """All inputs for one call of the graph on the first training rows: for the judge, and for the module."""
    examples = plan.train
    feeds = feeds_for(examples.batch(examples.take(np.resize(examples.rows, rows))).inputs, examples.binding, rows)
    return feeds, as_values(dict(zip(feeds, on_device(list(feeds.values()), module.options.device), strict=True)))


@torch.no_grad()
def numbers_in_a_call(plan: Plan, module: OnnxModule, rows: int) -> tuple[int, int]:
    """How many its inputs hold, and how many the results of all its nodes."""
    feeds, inputs = one_call(plan, module, rows)
    sizes: list[int] = []

    def watch(_: Node, results: Sequence[Value]) -> Mapping[str, Value]:
        sizes.extend(each.numel() for each in results if isinstance(each, Tensor))
        return {}

    module.eval()(inputs, watch=watch)
    return sum(each.size for each in feeds.values()), sum(sizes)


@torch.no_grad()
def trained_values(plan: Plan, module: OnnxModule) -> dict[str, Array]:
    """What goes into the file, in the file's own types. The module is left computing with exactly these numbers."""
    stored, tensors = plan.model.program.stored, {name: to_numpy(each) for name, each in module.weights.items()}
    with np.errstate(over="ignore", invalid="ignore"):
        found = {name: tensors[name].astype(stored[name].dtype, copy=False) for name in plan.changing if name in stored}
        found |= {name: mirrored(found[name]) for name in mirrored_weights(plan.model.program) & found.keys()}
        for name, values in found.items():
            module.weights[name].copy_(from_numpy(values))
        for adapter in plan.adapters:
            base = module.weights[adapter.part("base")]
            base.copy_(from_numpy(adapter.merged(tensors).astype(stored[adapter.matrix].dtype, copy=False)))
            module.weights[adapter.part("up")].zero_()
            found[adapter.matrix] = to_numpy(base).astype(stored[adapter.matrix].dtype, copy=False)
    return found


def _stays(array: Array) -> bool:
    return array.dtype.kind == "O" or (array.dtype.kind == "u" and array.dtype.itemsize > 1)
