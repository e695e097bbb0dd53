"""Holds the torch module against the judge, on a real batch."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnxfit.errors import TrainingFailed
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.ir import Node
from onnxfit.graph.reference_runner import ReferenceRunner
from onnxfit.graph.roles import QUANTISED
from onnxfit.graph.stored import Array, is_half
from onnxfit.planning.plan import Plan
from onnxfit.planning.sizes import one_call
from onnxfit.runtime.batches import as_values
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.reference import reference_runner_for
from onnxfit.runtime.registry import draws_in_inference
from onnxfit.runtime.values import Known, Value, from_numpy, to_numpy
from onnxfit.training.evaluation.scoring import by_module, by_reference

_MOST_ROWS = 16
_TOLERANCE, _COARSE_TOLERANCE = 1e-3, 2e-2  # of the output's scale
_NODE_TOLERANCE = 1e-4  # of the scale of one node's result
_NOISE = 1e-6
_NUDGE = 3e-7  # a few units in the last place of a float32
_MARGIN = 5  # between two samples of the same rounding error


@dataclass(frozen=True)
class _Difference:
    """Between the module's result of a node and the judge's."""

    node: Node
    gap: float
    on_equal_inputs: bool


def verify(plan: Plan, module: OnnxModule, model: OnnxFile, judge: ReferenceRunner, what: str) -> None:
    """Fail the job unless the module computes what `model` does. `judge` runs that, and `what` names it."""
    if model.with_training_mode is not None:  # two runs can be compared only if neither drops values at random
        model = model.for_inference()
        judge = reference_runner_for(model, plan.readings)
    tolerance = _tolerance(plan)
    draws = any(draws_in_inference(node) for node in plan.program.graph.walk())
    if draws:
        differences = _compare_nodes(plan, module, model, follows_the_judge=draws_in_inference)
        gap = max(differences[reading.name].gap for reading in plan.readings)
    else:
        batch = plan.train.batch(next(plan.train.in_order(_row_count(plan))))
        found = by_module(module, plan.train)(batch.inputs, batch.rows)
        gap = _largest_gap(found, by_reference(judge, plan.train)(batch.inputs, batch.rows))
    if gap <= tolerance:
        return

    # Some graphs magnify rounding, as the logarithm of a spectrum does. Then each node is right on the judge's own
    # inputs, and the gap is no wider than rounding makes it.
    node_tolerance = _NODE_TOLERANCE if tolerance == _TOLERANCE else tolerance
    differences = _compare_nodes(plan, module, model, follows_the_judge=lambda _: True)
    differing = [each for each in differences.values() if each.gap > node_tolerance]
    wrong = [each for each in differing if each.on_equal_inputs]
    if draws and not differing:
        return
    if not draws and not wrong and gap <= _MARGIN * _gap_from_rounding(plan, module, judge, nodes_agree=not differing):
        return
    if differing:
        place = f"The first to differ is {(wrong or differing)[0].node.label}."
    else:
        place = "They agree on each node by itself, but not on the whole model on a batch."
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


def _largest_gap(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> float:
    return max(_gap(to_numpy(ours[name]), to_numpy(theirs[name])) for name in theirs)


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


def _row_count(plan: Plan) -> int:
    return min(plan.spec.batch_size, _MOST_ROWS, len(plan.train.rows))


@torch.no_grad()
def _compare_nodes(
    plan: Plan, module: OnnxModule, model: OnnxFile, follows_the_judge: Callable[[Node], bool]
) -> dict[str, _Difference]:
    """Compare each value of the main graph, in order. After the chosen nodes, the module goes on with the judge's."""
    graph = plan.program.graph
    in_file = {name for node in model.proto.graph.node for name in node.output}
    in_file -= model.program.stored.keys()
    names = [name for node in graph.nodes for name in node.outputs if name in in_file and name in module.used_values]
    feeds, inputs = one_call(plan.train, module, plan.train.binding.fixed_rows or _row_count(plan))
    theirs = reference_runner_for(model, [*names, *plan.readings]).run(feeds)
    equal = {"", *inputs, *plan.program.stored}
    differences = {}

    def watch(node: Node, results: Sequence[Value]) -> Mapping[str, Value]:
        replaced: dict[str, Value] = {}
        for name, ours in zip(node.outputs, results, strict=False):
            if not isinstance(ours, Tensor | Known) or not isinstance(theirs.get(name), np.ndarray):
                continue
            # A node with a body may magnify the rounding of the nodes inside it.
            on_equal_inputs = equal.issuperset(node.inputs) and not node.subgraphs
            gap = 0.0 if draws_in_inference(node) else _gap(to_numpy(ours), theirs[name])
            differences[name] = _Difference(node, gap, on_equal_inputs)
            if follows_the_judge(node) and math.isfinite(gap):
                equal.add(name)
                if isinstance(ours, Tensor):
                    replaced[name] = from_numpy(theirs[name]).to(ours)
        return replaced

    module.eval()(inputs, watch=watch)
    return differences


@torch.no_grad()
def _gap_from_rounding(plan: Plan, module: OnnxModule, judge: ReferenceRunner, nodes_agree: bool) -> float:
    """The widest gap in the outputs that is known to come from rounding alone."""
    random = np.random.default_rng(0)
    count = _row_count(plan)
    rows_in_a_call = plan.train.binding.fixed_rows or count
    gaps = []
    for start in range(0, count, rows_in_a_call):
        later_rows = replace(plan.train, rows=plan.train.rows[start:])
        feeds, inputs = one_call(later_rows, module, rows_in_a_call)
        theirs = judge.run(feeds)
        nudged = {name: _nudged(values, random) for name, values in feeds.items()}
        gaps.append(_largest_gap(judge.run(nudged), theirs))
        if nodes_agree:
            # A watched pass runs just the nodes that were compared, with no fused kernel and no vmap.
            gaps.append(_largest_gap(module.eval()(inputs, watch=lambda *_: {}), theirs))
    return max(filter(math.isfinite, gaps), default=0.0)


def _nudged(values: Array, random: np.random.Generator) -> Array:
    """The values with their last bits changed. Whole numbers stay, since they may be codes or counts."""
    if values.dtype.kind != "f":
        return values
    nudged = values * (1 + _NUDGE * random.standard_normal(values.shape))
    return np.where(values == values.round(), values, nudged).astype(values.dtype)
