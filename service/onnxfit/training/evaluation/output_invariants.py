"""What a file's callers rely on, whatever its weights: probabilities, their sums, and labels that follow the scores.

A promise needs both a graph that is built to keep it, and a model that did keep it on real rows before training.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from onnxfit.errors import InvalidModel
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.gradient_flow import downstream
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
from onnxfit.training.evaluation.label_check import positions

Call = dict[str, Any]  # the outputs of one call of the graph

_ROUNDING, _HALF_ROUNDING = 1e-4, 1e-2
_UNSURE = 0.01  # a probability this far from 0 and 1 shows that a sum of 1 is no accident of saturation
_KEEPING_CLASSES = ("Identity", "Cast", "ZipMap", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")


@dataclass(frozen=True)
class _Promise:
    outputs: list[Reading | str]
    breach: Callable[[list[Call]], str | None]  # says how these calls break it
    shows: Callable[[list[Call]], bool] = lambda _: True  # whether calls that keep it do so by more than chance


def broken_promises(plan: Plan, retrained: OnnxFile) -> list[str]:
    """A sentence for each promise of `plan.model` that `retrained` breaks. Outputs with unbound inputs are left out."""
    promises = list(_possible_promises(plan))
    if not promises:
        return []
    wanted = [name for promise in promises for name in promise.outputs]
    after = _calls(plan, retrained, wanted)
    failure = "The retrained model no longer runs on rows that it ran on."
    breaches = [(each, failure if after is None else each.breach(after)) for each in promises]
    if not any(breach for _, breach in breaches) or (before := _calls(plan, plan.model, wanted)) is None:
        return []
    kept = (breach for each, breach in breaches if breach and not each.breach(before) and each.shows(before))
    return list(dict.fromkeys(kept))


def _possible_promises(plan: Plan) -> Iterator[_Promise]:
    """Those that the graph allows for, of outputs that training can change."""
    model, program, binding = plan.model, plan.model.program, plan.train.binding
    changed = downstream(program, [*plan.trained_in_file, *plan.changing])
    bound = {*binding.rows, *binding.constants}
    outputs = [name for name in program.graph.outputs if bound.issuperset(program.graph.pruned([name]).inputs)]
    for name in outputs:
        if name not in changed or decisions_behind(program, name):
            continue
        scores = Reading(name, keeps_noise=True)
        labels = {label: each for label, each in labels_of(program, name).items() if label in outputs}
        are_probabilities = range_of(program, name).is_unit
        if are_probabilities:
            yield _Promise([scores], partial(_leaves_its_range, scores))
        maker = program.producers.get(program.origin(name, _KEEPING_CLASSES))
        is_a_part = maker is not None and maker.op_type in ("Slice", "Gather", "Split")
        if (are_probabilities or labels) and not is_a_part:
            for axis in (-1, 1):
                yield _Promise([scores], partial(_misses_its_sum, scores, axis), partial(_is_unsure, scores))
        for label, decision in labels.items():
            is_a_vote = len(decision.node.attributes.get("vectors_per_class", ())) > 2  # of an SVM's pairs of classes
            if decision.axis is not None and not is_a_vote and not is_sampled(program, label):
                yield _Promise([scores, label], _LabelCheck(model, scores, label, decision).breach)


def _calls(plan: Plan, model: OnnxFile, wanted: list[Reading | str]) -> list[Call] | None:
    """None if it does not run. Each call has as few rows as the graph allows, since other outputs may take no more."""
    examples = plan.measured
    binding, size = examples.binding, examples.binding.fixed_rows or 1
    numbers = sum(each.size for each in examples.take(examples.rows[:1]))
    numbers += sum(int(np.prod(term.row_shape or ())) for term in examples.terms)
    rows, calls = rows_to_try(model.program, examples.rows, numbers), []
    try:
        judge = reference_runner_for(model, wanted)
        for group in np.resize(rows, (-(-len(rows) // size), size)):
            liveness.tick()
            calls.append(judge.run(feeds_for(examples.batch(examples.take(group)).inputs, binding, size)))
    except (InvalidModel, ReferenceRunFailed):
        return None
    return calls


def _tensors(scores: Reading, calls: list[Call]) -> tuple[list[Array], float]:
    """The calls' float tensors, and how much rounding their type allows for."""
    found = [call[scores.name] for call in calls]
    found = [each for each in found if isinstance(each, np.ndarray) and is_float(each.dtype) and each.size]
    rounding = _HALF_ROUNDING if found and is_half(found[0].dtype) else _ROUNDING
    return [each.astype(np.float64) for each in found], rounding


def _leaves_its_range(scores: Reading, calls: list[Call]) -> str | None:
    tensors, rounding = _tensors(scores, calls)
    values = np.concatenate([np.zeros(0), *(each.ravel() for each in tensors)])
    if (np.abs(values - 0.5) <= 0.5 + rounding).all():
        return None
    now = "NaN" if np.isnan(values).any() else f"numbers from {values.min():.3g} to {values.max():.3g}"
    return f"The output {scores.output!r} held probabilities, and now has {now}."


def _misses_its_sum(scores: Reading, axis: int, calls: list[Call]) -> str | None:
    tensors, rounding = _tensors(scores, calls)
    sums = np.concatenate([np.zeros(0), *(each.sum(axis).ravel() for each in tensors if each.ndim > max(axis, 0))])
    if not sums.size:  # which no model before training passes either
        return f"The output {scores.output!r} has no probabilities."
    if (np.abs(sums - 1) <= rounding).all():
        return None
    now = "NaN" if np.isnan(sums).any() else f"between {sums.min():.4g} and {sums.max():.4g}"
    return f"The probabilities in the output {scores.output!r} summed to 1, and now sum to {now}."


def _is_unsure(scores: Reading, calls: list[Call]) -> bool:
    """Whether they are probabilities, of several sizes. Those of 0 and 1, or all alike, sum to 1 by accident too."""
    tensors, rounding = _tensors(scores, calls)
    values = np.concatenate([each.ravel() for each in tensors])
    middling = values[np.abs(values - 0.5) < 0.5 - _UNSURE]
    return bool(values.min() >= -rounding and middling.size and np.ptp(middling) > rounding)


@dataclass(frozen=True)
class _LabelCheck:
    model: OnnxFile
    scores: Reading
    label: str
    decision: Decision

    def breach(self, calls: list[Call]) -> str | None:
        tensors, rounding = _tensors(self.scores, calls)
        labels = np.concatenate([np.ravel(call[self.label]) for call in calls])
        by_class = self._by_class(tensors, len(labels))
        count = 0 if by_class is None else by_class.shape[1]
        given = positions(classes_by_score(self.model, self.scores.output, count) or range(count), labels)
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
        """A row of scores for each label. A single score is that of the second of two classes."""
        if sum(each.size for each in tensors) == labels > 0:
            second = np.concatenate([each.ravel() for each in tensors])
            is_probability = final_activation(self.model.program, self.scores.output) is not None
            return np.stack([1 - second if is_probability else -second, second], axis=1)
        axis = self.decision.axis or 0
        if not tensors or not -tensors[0].ndim <= axis < tensors[0].ndim:
            return None
        found = np.concatenate([np.moveaxis(each, axis, -1).reshape(-1, each.shape[axis]) for each in tensors])
        return found if len(found) == labels else None
