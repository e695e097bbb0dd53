"""Checks what a file's callers rely on, whatever its weights: probabilities, their sums, and matching labels.

An invariant counts only if the graph is built to keep it, and the model did keep it on real rows before training.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from onnxfit.errors import InvalidModel
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.gradient_flow import downstream
from onnxfit.graph.ir import ROUNDING, Program
from onnxfit.graph.outputs.decisions import Decision, decisions_behind, labels_of
from onnxfit.graph.outputs.ranges import range_of
from onnxfit.graph.outputs.readings import Reading, final_activation, is_sampled
from onnxfit.graph.reference_runner import ReferenceRunFailed
from onnxfit.graph.stored import Array, is_float, is_half
from onnxfit.planning.plan import Plan
from onnxfit.runtime.batches import feeds_for
from onnxfit.runtime.reference import reference_runner_for
from onnxfit.system import liveness
from onnxfit.targets.ml_classifiers import classes_by_score
from onnxfit.targets.probing import rows_to_try
from onnxfit.training.evaluation.label_check import class_indices

CallOutputs = dict[str, Any]  # the outputs of one call of the graph

_ROUNDING, _HALF_ROUNDING = 1e-4, 1e-2
_UNSURE = 0.01  # a probability this far from 0 and 1 shows that a sum of 1 is no accident of saturation
_KEEPING_CLASSES = ("Identity", "Cast", "ZipMap", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")


@dataclass(frozen=True)
class _Invariant:
    """A property of some outputs, with the means to test it on calls of the graph."""

    outputs: list[Reading | str]
    violation: Callable[[list[CallOutputs]], str | None]  # says how these calls break it
    is_evidence: Callable[[list[CallOutputs]], bool] = lambda _: True  # whether keeping it here is no accident


def broken_invariants(plan: Plan, retrained: OnnxFile) -> list[str]:
    """Return a sentence for each invariant of `plan.model` that `retrained` breaks.

    Outputs that need inputs which the job does not feed are left out.
    """
    invariants = list(_candidate_invariants(plan))
    if not invariants:
        return []
    wanted = [name for invariant in invariants for name in invariant.outputs]
    after = _run_on_sample(plan, retrained, wanted)
    if after is None:
        violations: list[str | None] = ["The retrained model no longer runs on rows that it ran on."] * len(invariants)
    else:
        violations = [invariant.violation(after) for invariant in invariants]
    if not any(violations):
        return []

    # Only now is the uploaded model run, to see whether it kept them.
    before = _run_on_sample(plan, plan.model, wanted)
    if before is None:
        return []
    broken = []
    for invariant, violation in zip(invariants, violations, strict=True):
        if violation and not invariant.violation(before) and invariant.is_evidence(before):
            broken.append(violation)
    return list(dict.fromkeys(broken))


def _candidate_invariants(plan: Plan) -> Iterator[_Invariant]:
    """Yield the invariants that the graph's structure suggests, for the outputs that training can change."""
    model, program, binding = plan.model, plan.model.program, plan.train.binding
    changed = downstream(program, [*plan.trained_in_file, *plan.changing])
    bound = {*binding.rows, *binding.constants}
    outputs = [name for name in program.graph.outputs if bound.issuperset(program.inputs_behind(name))]
    for name in outputs:
        if name not in changed or decisions_behind(program, name):
            continue
        scores = Reading(name, keeps_noise=True)
        labels = {label: each for label, each in labels_of(program, name).items() if label in outputs}
        is_exact = not _is_rounded(program, name)  # levels that sum to 1 do so by chance
        are_probabilities = is_exact and range_of(program, name).is_unit
        if are_probabilities:
            yield _Invariant([scores], partial(_leaves_its_range, scores))
        maker = program.producers.get(program.origin(name, _KEEPING_CLASSES))
        is_a_part = maker is not None and maker.op_type in ("Slice", "Gather", "Split")
        if (are_probabilities or labels) and is_exact and not is_a_part:
            for axis in (-1, 1):
                yield _Invariant([scores], partial(_misses_its_sum, scores, axis), partial(_is_unsure, scores))
        for label, decision in labels.items():
            is_a_vote = len(decision.node.attributes.get("vectors_per_class", ())) > 2  # of an SVM's pairs of classes
            if decision.axis is not None and not is_a_vote and not is_sampled(program, label):
                yield _Invariant([scores, label], _LabelCheck(model, scores, label, decision).violation)


def _is_rounded(program: Program, name: str) -> bool:
    """Whether a quantised model rounds this value after its last layer or activation."""
    while (node := program.producers.get(name)) and node.op_type in _KEEPING_CLASSES:
        if node.domain == ROUNDING:
            return True
        name = node.inputs[0]
    return False


def _run_on_sample(plan: Plan, model: OnnxFile, wanted: list[Reading | str]) -> list[CallOutputs] | None:
    """Run a file on a sample of the rows, and return each call's outputs, or None if it does not run.

    Each call has as few rows as the graph allows, since other outputs may take no more.
    """
    examples = plan.measured
    binding, size = examples.binding, examples.binding.fixed_rows or 1
    numbers = sum(each.size for each in examples.take(examples.rows[:1]))
    numbers += sum(int(np.prod(term.row_shape or ())) for term in examples.terms)
    rows = rows_to_try(model.program, examples.rows, numbers)
    calls = []
    try:
        runner = reference_runner_for(model, wanted)
        for group in np.resize(rows, (-(-len(rows) // size), size)):
            liveness.tick()
            calls.append(runner.run(feeds_for(examples.batch(examples.take(group)).inputs, binding, size)))
    except (InvalidModel, ReferenceRunFailed):
        return None
    return calls


def _tensors(scores: Reading, calls: list[CallOutputs]) -> tuple[list[Array], float]:
    """Return the calls' float tensors as doubles, and the rounding error that their own type allows."""
    arrays = [call[scores.name] for call in calls]
    arrays = [array for array in arrays if isinstance(array, np.ndarray) and is_float(array.dtype) and array.size]
    rounding = _HALF_ROUNDING if arrays and is_half(arrays[0].dtype) else _ROUNDING
    return [array.astype(np.float64) for array in arrays], rounding


def _leaves_its_range(scores: Reading, calls: list[CallOutputs]) -> str | None:
    """Describe the violation, if an output has values outside [0, 1]."""
    tensors, rounding = _tensors(scores, calls)
    values = np.concatenate([np.zeros(0), *(each.ravel() for each in tensors)])
    if (np.abs(values - 0.5) <= 0.5 + rounding).all():
        return None
    now = "NaN" if np.isnan(values).any() else f"numbers from {values.min():.3g} to {values.max():.3g}"
    return f"The output {scores.output!r} held probabilities, and now has {now}."


def _misses_its_sum(scores: Reading, axis: int, calls: list[CallOutputs]) -> str | None:
    """Describe the violation, if an output does not sum to 1 along this axis."""
    tensors, rounding = _tensors(scores, calls)
    sums = np.concatenate([np.zeros(0), *(each.sum(axis).ravel() for each in tensors if each.ndim > max(axis, 0))])
    if not sums.size:  # which no model before training passes either
        return f"The output {scores.output!r} has no probabilities."
    if (np.abs(sums - 1) <= rounding).all():
        return None
    now = "NaN" if np.isnan(sums).any() else f"between {sums.min():.4g} and {sums.max():.4g}"
    return f"The probabilities in the output {scores.output!r} summed to 1, and now sum to {now}."


def _is_unsure(scores: Reading, calls: list[CallOutputs]) -> bool:
    """Whether the values are probabilities of several sizes. Values that are 0 or 1, or all alike, sum to 1 by
    accident.
    """
    tensors, rounding = _tensors(scores, calls)
    values = np.concatenate([each.ravel() for each in tensors])
    middling = values[np.abs(values - 0.5) < 0.5 - _UNSURE]
    return bool(values.min() >= -rounding and middling.size and np.ptp(middling) > rounding)


@dataclass(frozen=True)
class _LabelCheck:
    """Checks that a label output names the class with the highest score."""

    model: OnnxFile
    scores: Reading
    label: str
    decision: Decision

    def violation(self, calls: list[CallOutputs]) -> str | None:
        tensors, rounding = _tensors(self.scores, calls)
        labels = np.concatenate([np.ravel(call[self.label]) for call in calls])
        by_class = self._by_class(tensors, len(labels))
        count = 0 if by_class is None else by_class.shape[1]
        given = class_indices(classes_by_score(self.model, self.scores.output, count) or range(count), labels)
        if by_class is None or given is None or given.max() >= count:  # nor could they be compared before training
            return f"The output {self.label!r} no longer holds labels of {self.scores.output!r}."
        best = by_class.max(axis=1)
        wrong = np.count_nonzero(best - by_class[np.arange(len(given)), given] > rounding * (1 + np.abs(best)))
        if not wrong:
            return None
        return (
            f"The output {self.label!r} named the class with the highest score in {self.scores.output!r}, and now "
            f"names another for {wrong} of {len(given)} rows."
        )

    def _by_class(self, tensors: list[Array], labels: int) -> Array | None:
        """Arrange the scores as a row for each label, or return None. A single score is the second class's of two."""
        if sum(each.size for each in tensors) == labels > 0:
            second = np.concatenate([each.ravel() for each in tensors])
            is_probability = final_activation(self.model.program, self.scores.output) is not None
            first = 1 - second if is_probability else -second
            return np.stack([first, second], axis=1)
        axis = self.decision.axis or 0
        if not tensors or not -tensors[0].ndim <= axis < tensors[0].ndim:
            return None
        rows = np.concatenate([np.moveaxis(each, axis, -1).reshape(-1, each.shape[axis]) for each in tensors])
        return rows if len(rows) == labels else None
