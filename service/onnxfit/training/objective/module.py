"""The torch side of a plan: its module, and the numbers that it leaves for the file."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from onnxfit.graph.estimators.mirrored_rows import mirrored, mirrored_weights
from onnxfit.graph.ir import Node, Program
from onnxfit.graph.stored import Array
from onnxfit.planning.plan import Plan
from onnxfit.planning.sizes import one_call
from onnxfit.runtime.interpreter import RunOptions
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.values import Known, Value, from_numpy, to_numpy, widened


def build_module(plan: Plan, device: torch.device) -> OnnxModule:
    """Frozen weights are buffers and not constants, so that a compiled step takes them as arguments."""
    frozen = [name for name, weight in plan.weights.items() if not weight.fixed_because]
    return OnnxModule(plan.program, set(plan.trained), {*frozen, *plan.changing}, _options(plan, device)).fused()


def free_weights(module: OnnxModule) -> None:
    """Give back their memory, whoever else still holds the tensors. The module runs no more."""
    for weight in module.weights.values():
        weight.data = weight.new_empty(0)


def with_fixed_statistics(plan: Plan, module: OnnxModule, statistics: Collection[str]) -> OnnxModule:
    """The module for a plan in which these statistics no longer follow the data. It shares the weights' tensors."""
    fixed = OnnxModule(Program(plan.program.graph, {}), options=_options(plan, module.options.device))
    held = {name: Known(widened(from_numpy(plan.program.stored[name].read()))) for name in statistics}
    fixed.constants = module.constants | held
    fixed.weights = {name: each for name, each in module.weights.items() if name not in held}
    return fixed.fused()


def _options(plan: Plan, device: torch.device) -> RunOptions:
    layers = {node for node in plan.program.graph.walk() if node.op_type == "BatchNormalization"}
    return RunOptions(
        device, widen_halves=True, onnxruntime_helps=True, inference_nodes=frozenset(layers - plan.statistics.keys())
    )


@torch.no_grad()
def numbers_in_a_call(plan: Plan, module: OnnxModule, rows: int) -> tuple[int, int]:
    """How many its inputs hold, and how many the results of all its nodes."""
    feeds, inputs = one_call(plan.train, module, rows)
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
