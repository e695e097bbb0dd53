"""Checks a classifier's accuracy, which is taken from its scores, against the labels that the model itself gives."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from onnxfit.errors import InvalidModel
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import Label
from onnxfit.graph.outputs.decisions import decision_behind
from onnxfit.graph.outputs.readings import is_sampled
from onnxfit.graph.reference_runner import ReferenceRunFailed
from onnxfit.graph.stored import Array
from onnxfit.planning.plan import EvaluationPlan
from onnxfit.runtime.batches import run_reference
from onnxfit.runtime.reference import reference_runner_for
from onnxfit.schemas.descriptions import Notice
from onnxfit.system import liveness
from onnxfit.targets.labels import IGNORED
from onnxfit.targets.ml_classifiers import classes_by_score
from onnxfit.training.evaluation.scoring import Measurement


def where_labels_differ(plan: EvaluationPlan, measured: Measurement) -> list[Notice]:
    """Warn of each classifier whose label output has another accuracy than its scores have."""
    warnings = []
    for index, term in enumerate(plan.examples.terms):
        scores = term.reading.output
        if not term.labels_rows:
            continue
        labels = _label_output(plan.model, scores)
        if not labels:
            continue
        try:
            by_labels = _accuracy(plan, index, labels)
        except (InvalidModel, ReferenceRunFailed):  # the scores stand without it
            continue
        by_scores = measured.metrics[term.name].score("accuracy")
        if by_labels is not None and not math.isclose(by_labels, by_scores):
            where = "behind it" if labels == scores else f"in {scores!r}"
            detail = (
                f"The model's output {labels!r} does not always name the class with the highest score {where}. "
                f"Its accuracy is {by_labels:.4g}. The metrics are those of the scores, with {by_scores:.4g}."
            )
            warnings.append(Notice(code="labels_differ", detail=detail))
    return warnings


def class_indices(classes: Iterable[Label], labels: Any) -> Array | None:
    """Map the values of a label output to class indices. Returns None if one of them is not a class."""
    index_of = {str(name): index for index, name in enumerate(classes)}
    given = np.ravel(labels)
    if given.dtype.kind not in "OU":
        given = given.astype(np.int64)
    indices = np.array([index_of.get(str(label), -1) for label in given.tolist()])
    if (indices < 0).any():
        return None
    return indices


def _label_output(model: OnnxFile, scores: str) -> str | None:
    """Find an output with labels that these scores, or what makes them, decide. Sampled labels do not count."""
    program = model.program
    behind = {name for node in program.graph.pruned([scores]).nodes for name in node.outputs}
    for output in program.graph.outputs:
        decision = decision_behind(program, output)
        if decision and decision.scores in behind and not is_sampled(program, output):
            return output
    return None


def _accuracy(plan: EvaluationPlan, index: int, output: str) -> float | None:
    """Measure the accuracy of a label output. Returns None unless it holds one of the classes for each row."""
    examples, term = plan.examples, plan.examples.terms[index]
    count = term.class_count or 2
    classes = classes_by_score(plan.model, term.reading.output, count) or range(count)
    runner = reference_runner_for(plan.model, [output])
    right = rows = 0
    for arrays in examples.in_order(plan.spec.batch_size):
        liveness.tick()
        batch = examples.batch(arrays)
        labels = run_reference(runner, examples.binding, batch.inputs, batch.rows)[output]
        given = class_indices(classes, labels)
        filler = -batch.rows % (examples.binding.fixed_rows or 1)
        if given is None or len(given) != batch.rows + filler:
            return None
        true = term.labels(np.asarray(batch.targets[index])).reshape(-1)
        right += int(np.count_nonzero(given[: batch.rows] == true))
        rows += int(np.count_nonzero(true != IGNORED))
    return right / rows if rows else None
