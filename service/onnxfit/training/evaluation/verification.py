"""Checks that the torch module computes what the file does in onnxruntime, on a real batch."""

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
from onnxfit.graph.quantised.rounding import rounds_activations
from onnxfit.graph.quantised.tensors import StoredQuantised
from onnxfit.graph.reference_runner import ReferenceRunner
from onnxfit.graph.roles import is_quantised
from onnxfit.graph.stored import Array, is_half
from onnxfit.planning.inputs.padding import on_real_tokens
from onnxfit.planning.plan import Plan
from onnxfit.planning.sizes import one_call
from onnxfit.runtime.batches import as_values, run_reference
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.reference import reference_runner_for
from onnxfit.runtime.registry import is_random_in_inference
from onnxfit.runtime.rounding import scale_of
from onnxfit.runtime.values import Known, Value, from_numpy, to_numpy
from onnxfit.training.evaluation.levels import ONLY_THE_WHOLE_DIFFERS, first_beyond_a_level
from onnxfit.training.evaluation.scoring import by_module

MOST_ROWS_COMPARED = 16
_TOLERANCE, _COARSE_TOLERANCE = 1e-3, 2e-2  # of the output's scale
_NODE_TOLERANCE = 1e-4  # of the scale of one node's result
_NOISE = 1e-6
_PERTURBATION = 3e-7  # a few units in the last place of a float32
_NUMBERS_AT_ONCE = 2**13  # their doubles stay in the cache, and a decoder's logits would take gigabytes
_MARGIN = 5  # between two samples of the same rounding error


@dataclass(frozen=True)
class _Difference:
    """How far the module's result of a node is from onnxruntime's."""

    node: Node
    gap: float
    on_equal_inputs: bool


def verify(plan: Plan, module: OnnxModule, model: OnnxFile, runner: ReferenceRunner, what: str) -> None:
    """Fail the job unless the module computes what `model` does. `runner` runs that file, and `what` names it."""
    if model.with_training_mode is not None:  # two runs can be compared only if neither drops values at random
        model = model.for_inference()
        runner = reference_runner_for(model, plan.readings)
    tolerance = _tolerance(plan)
    is_random = any(is_random_in_inference(node) for node in plan.program.graph.walk())
    if is_random:
        differences = _compare_nodes(plan, module, model, adopts_reference=is_random_in_inference)
        gap = max(differences[reading.name].gap for reading in plan.readings)
    else:
        gap = _gap_on_a_batch(plan, module, runner)
    if gap <= tolerance:
        return
    if rounds_activations(plan.program):
        if place := first_beyond_a_level(plan, module, model, tolerance):
            raise _mismatch(what, gap, place)
        return

    # Some graphs magnify rounding, as the logarithm of a spectrum does. Then each node is right on onnxruntime's
    # inputs, and the gap is no wider than rounding makes it.
    node_tolerance = _NODE_TOLERANCE if tolerance == _TOLERANCE else tolerance
    differences = _compare_nodes(plan, module, model, adopts_reference=lambda _: True)
    differing = [difference for difference in differences.values() if difference.gap > node_tolerance]
    wrong = [difference for difference in differing if difference.on_equal_inputs]
    if is_random and not differing:
        return
    if not is_random and not wrong:
        rounding_gap = _gap_from_rounding(plan, module, runner, nodes_agree=not differing)
        if gap <= _MARGIN * rounding_gap:
            return
    if not differing:
        raise _mismatch(what, gap, ONLY_THE_WHOLE_DIFFERS)
    raise _mismatch(what, gap, f"The first to differ is {(wrong or differing)[0].node.label}.")


def _mismatch(what: str, gap: float, place: str) -> TrainingFailed:
    return TrainingFailed(
        f"onnxfit and onnxruntime disagree on {what}, by {gap:.2g} of the output's scale. {place} No model is "
        "returned, since it could not be trusted.",
        "onnxruntime_mismatch",
    )


@torch.no_grad()
def verify_loss_graphs(plan: Plan) -> None:
    """Fail the job unless each custom loss gives what onnxruntime gave for its example."""
    for graph in filter(None, (term.graph for term in plan.train.terms)):
        inputs = as_values({name: graph.example[name] for name in graph.program.graph.inputs})
        ((name, loss),) = OnnxModule(graph.program)(inputs).items()
        tolerance = _COARSE_TOLERANCE if is_half(graph.output_dtype) else _TOLERANCE
        if _gap(to_numpy(loss), graph.example[name]) > tolerance:
            raise TrainingFailed(
                "onnxfit and onnxruntime disagree on the graph of the custom loss.", "onnxruntime_mismatch"
            )


def _gap_on_a_batch(plan: Plan, module: OnnxModule, runner: ReferenceRunner) -> float:
    """Compare the two on the first rows, which the module computes as it does in a step."""
    examples, mask = plan.train, plan.train.binding.mask
    batch = examples.batch(examples.unpadded(next(examples.in_order(_row_count(plan)))))
    ours = {name: to_numpy(each) for name, each in by_module(module, examples)(batch.inputs, batch.rows).items()}
    theirs = run_reference(runner, examples.binding, batch.inputs, batch.rows)
    if mask and module.token_layers:  # it has not computed the padding
        is_real = mask.is_real(batch.inputs[mask.name])
        ours, theirs = (
            {term.name: on_real_tokens(outputs[term.reading.name], term, is_real) for term in examples.terms}
            for outputs in (ours, theirs)
        )
    return _largest_gap(ours, {name: np.asarray(values) for name, values in theirs.items()})


def _tolerance(plan: Plan) -> float:
    """Return the gap that is allowed, which is wider in half precision, and where only onnxruntime rounds."""
    form = plan.model.float_form
    tensors = [each for each in form.program.stored.values() if isinstance(each, StoredQuantised)]
    scales = [*(each.scale.values for each in tensors), *(each.scale.values for each in form.ranges)]
    types = [*(stored.dtype for stored in plan.program.stored.values()), *(each.dtype for each in scales)]
    rounds_its_state = any(node.op_type == "DynamicQuantizeLSTM" for node in plan.model.as_written.graph.walk())
    if any(map(is_half, types)) or rounds_its_state or any(map(is_quantised, plan.program.graph.walk())):
        return _COARSE_TOLERANCE
    return _TOLERANCE


def _largest_gap(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> float:
    return max(_gap(to_numpy(ours[name]), to_numpy(theirs[name])) for name in theirs)


def _gap(ours: Array, theirs: Array) -> float:
    """Return the largest difference, as a share of the values' scale. It is infinite if they cannot be compared."""
    if ours.shape != theirs.shape:
        return np.inf
    if theirs.dtype.kind in "OU":
        return 0.0 if np.array_equal(ours, theirs) else np.inf
    difference = share = 0.0
    scale = max(scale_of(theirs), _NOISE)
    ours, theirs = ours.reshape(-1), theirs.reshape(-1)
    for start in range(0, theirs.size, _NUMBERS_AT_ONCE):
        found, expected = (each[start : start + _NUMBERS_AT_ONCE].astype(np.float64) for each in (ours, theirs))
        finite = np.isfinite(expected)
        if not finite.all():
            if not np.array_equal(found[~finite], expected[~finite], equal_nan=True):
                return np.inf
            found, expected = found[finite], expected[finite]
        if not np.isfinite(found).all():
            return np.inf
        differences = np.abs(found - expected)
        difference = max(difference, differences.max(initial=0))
        share = max(share, (differences / np.maximum(np.abs(expected), scale)).max(initial=0))
    if difference <= _NOISE:
        return 0.0
    return float(share)


def _row_count(plan: Plan) -> int:
    return min(plan.spec.batch_size, MOST_ROWS_COMPARED, len(plan.train.rows))


@torch.no_grad()
def _compare_nodes(
    plan: Plan, module: OnnxModule, model: OnnxFile, adopts_reference: Callable[[Node], bool]
) -> dict[str, _Difference]:
    """Compare each value of the main graph, in order.

    After each node for which `adopts_reference` is true, the module continues with onnxruntime's value.
    """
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
            gap = 0.0 if is_random_in_inference(node) else _gap(to_numpy(ours), theirs[name])
            differences[name] = _Difference(node, gap, on_equal_inputs)
            if adopts_reference(node) and math.isfinite(gap):
                equal.add(name)
                if isinstance(ours, Tensor):
                    replaced[name] = from_numpy(theirs[name]).to(ours)
        return replaced

    module.eval()(inputs, watch=watch)
    return differences


@torch.no_grad()
def _gap_from_rounding(plan: Plan, module: OnnxModule, runner: ReferenceRunner, nodes_agree: bool) -> float:
    """Measure the widest gap in the outputs that is known to come from rounding alone."""
    random = np.random.default_rng(0)
    count = _row_count(plan)
    rows_in_a_call = plan.train.binding.fixed_rows or count
    gaps = []
    for start in range(0, count, rows_in_a_call):
        later_rows = replace(plan.train, rows=plan.train.rows[start:])
        feeds, inputs = one_call(later_rows, module, rows_in_a_call)
        theirs = runner.run(feeds)
        perturbed = {name: _perturbed(values, random) for name, values in feeds.items()}
        gaps.append(_largest_gap(runner.run(perturbed), theirs))
        if nodes_agree:
            # A watched pass runs just the nodes that were compared, with no fused kernel and no vmap.
            gaps.append(_largest_gap(module.eval()(inputs, watch=lambda *_: {}), theirs))
    return max(filter(math.isfinite, gaps), default=0.0)


def _perturbed(values: Array, random: np.random.Generator) -> Array:
    """Change the last bits of the values. Whole numbers stay, since they may be codes or counts."""
    if values.dtype.kind != "f":
        return values
    perturbed = values * (1 + _PERTURBATION * random.standard_normal(values.shape))
    return np.where(values == values.round(), values, perturbed).astype(values.dtype)
