"""Builds a plan's torch module, and its variants."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from onnxfit.graph.ir import ROUNDING, Node, Program
from onnxfit.planning.plan import Plan
from onnxfit.planning.sizes import one_call
from onnxfit.runtime.interpreter import RunOptions
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.values import Known, Value, from_numpy, widened


def build_module(plan: Plan, device: torch.device) -> OnnxModule:
    """Turn a plan's graph into a torch module, with the trained weights as its parameters.

    Frozen weights are buffers and not constants, so that a compiled step takes them as arguments.
    """
    frozen = [name for name, weight in plan.weights.items() if not weight.fixed_because]
    return OnnxModule(plan.program, set(plan.trained), {*frozen, *plan.changing}, _options(plan, device)).fused()


def free_weights(module: OnnxModule) -> None:
    """Release the weights' memory, even if other objects still hold the tensors. The module cannot run again."""
    for weight in module.weights.values():
        weight.data = weight.new_empty(0)


def with_fixed_statistics(plan: Plan, module: OnnxModule, statistics: Collection[str]) -> OnnxModule:
    """Return a module in which these BatchNorm statistics are constants. It shares the other weights' tensors."""
    fixed = OnnxModule(Program(plan.program.graph, {}), options=_options(plan, module.options.device))
    constants = {name: Known(widened(from_numpy(plan.program.stored[name].read()))) for name in statistics}
    fixed.constants = module.constants | constants
    fixed.weights = {name: weight for name, weight in module.weights.items() if name not in constants}
    return fixed.fused()


def _options(plan: Plan, device: torch.device) -> RunOptions:
    nodes, following = list(plan.program.graph.walk()), set(plan.following.names)
    fixed = {node for node in nodes if node.op_type == "BatchNormalization" and node not in plan.statistics}
    fixed |= {node for node in nodes if node.domain == ROUNDING and following.isdisjoint(node.inputs)}
    return RunOptions(device, widen_halves=True, onnxruntime_helps=True, inference_nodes=frozenset(fixed))


@torch.no_grad()
def numbers_in_a_call(plan: Plan, module: OnnxModule, rows: int) -> tuple[int, int]:
    """Run the model on this many rows, and count the elements in its inputs and in all its nodes' results."""
    feeds, inputs = one_call(plan.train, module, rows)
    sizes: list[int] = []

    def watch(_: Node, results: Sequence[Value]) -> Mapping[str, Value]:
        sizes.extend(each.numel() for each in results if isinstance(each, Tensor))
        return {}

    module.eval()(inputs, watch=watch)
    calls = plan.train.binding.calls_for_a_row
    return calls * sum(each.size for each in feeds.values()), calls * sum(sizes)
