"""Holds the torch module against the judge, on a real batch."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from onnxfit.errors import TrainingFailed
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.ir import Node
from onnxfit.graph.judge import Judge
from onnxfit.graph.roles import QUANTISED
from onnxfit.graph.stored import Array, is_half
from onnxfit.planning.plan import Plan
from onnxfit.planning.sizes import one_call
from onnxfit.runtime.batches import as_values
from onnxfit.runtime.judging import judge_for
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.registry import draws_in_inference
from onnxfit.runtime.values import Known, Value, on_device, to_numpy
from onnxfit.training.evaluation import by_judge, by_module

_MOST_ROWS = 16
_TOLERANCE, _COARSE_TOLERANCE = 1e-3, 2e-2  # of the output's scale
_NOISE = 1e-6


def verify(plan: Plan, module: OnnxModule, model: OnnxFile, judge: Judge, what: str) -> None:
    """Fail the job unless the module computes what `model` does. `judge` runs that, and `what` names it."""
    tolerance = _tolerance(plan)
    if any(draws_in_inference(node) for node in plan.program.graph.walk()):
        gaps = _gaps_by_value(plan, module, model)
        gap = max(gaps[reading.name][1] for reading in plan.readings)
    else:
        arrays = next(plan.train.in_order(min(plan.spec.batch_size, _MOST_ROWS)))
        ours, theirs = by_module(module, plan.train)(arrays), by_judge(judge, plan.train)(arrays)
        gap = max(_gap(to_numpy(ours[name]), to_numpy(theirs[name])) for name in theirs)
    if gap <= tolerance:
        return
    gaps = _gaps_by_value(plan, module, model)
    first = next((node for node, each in gaps.values() if each > tolerance), None)
    place = f"The first to differ is {first.label}." if first else "They agree on single rows, but not on a batch."
    raise TrainingFailed(
        f"onnxfit and onnxruntime disagree on {what}, by {gap:.2g} of the output's scale. {place} No model is "
        "returned, since it could not be trusted.",
        "onnxruntime_mismatch",
    )


@torch.no_grad()
def verify_loss_graphs(plan: Plan) -> None:
    """Fail the job unless each custom loss gives what onnxruntime gave for its example."""
    for graph in filter(None, (term.graph for term in plan.train.terms)):
        inputs = as_values({name: graph.example[name] for name in graph.program.graph.inputs})
        ((name, found),) = OnnxModule(graph.program)(inputs).items()
        if _gap(to_numpy(found), graph.example[name]) > (
            _COARSE_TOLERANCE if is_half(graph.output_dtype) else _TOLERANCE
        ):
            raise TrainingFailed(
                "onnxfit and onnxruntime disagree on the graph of the custom loss.", "onnxruntime_mismatch"
            )


def _tolerance(plan: Plan) -> float:
    halves = any(is_half(stored.dtype) for stored in plan.program.stored.values())
    rounds = any(node.op_type in QUANTISED for node in plan.program.graph.walk())
    return _COARSE_TOLERANCE if halves or rounds else _TOLERANCE


def _gap(ours: Array, theirs: Array) -> float:
    """The largest difference, as a share of the largest value."""
    if ours.shape != theirs.shape:
        return np.inf
    if theirs.dtype.kind in "OU":
        return 0.0 if np.array_equal(ours, theirs) else np.inf
    ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
    finite = np.isfinite(theirs)
    if not np.isfinite(ours[finite]).all() or not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
        return np.inf
    difference = np.abs(ours[finite] - theirs[finite]).max(initial=0)
    return 0.0 if difference <= _NOISE else float(difference / max(np.abs(theirs[finite]).max(), _NOISE))


@torch.no_grad()
def _gaps_by_value(plan: Plan, module: OnnxModule, model: OnnxFile) -> dict[str, tuple[Node, float]]:
    """For each value of the main graph, in order. Where a node draws random numbers, both go on with the judge's."""
    binding, graph = plan.train.binding, plan.program.graph
    in_file = {name for node in model.proto.graph.node for name in node.output}
    in_file -= model.program.stored.keys()
    names = [name for node in graph.nodes for name in node.outputs if name in in_file and name in module.used_values]
    feeds, inputs = one_call(plan.train, module, binding.fixed_rows or min(plan.spec.batch_size, _MOST_ROWS))
    theirs = judge_for(model, [*names, *plan.readings]).run(feeds)
    gaps = {}

    def watch(node: Node, results: Sequence[Value]) -> Mapping[str, Value]:
        if draws_in_inference(node):
            drawn = [name for name in node.outputs if name in theirs]
            return dict(zip(drawn, on_device([theirs[name] for name in drawn], module.options.device), strict=True))
        for name, value in zip(node.outputs, results, strict=False):
            if isinstance(value, Tensor | Known) and isinstance(theirs.get(name), np.ndarray):
                gaps[name] = (node, _gap(to_numpy(value), theirs[name]))
        return {}

    module.eval()(inputs, watch=watch)
    return gaps
