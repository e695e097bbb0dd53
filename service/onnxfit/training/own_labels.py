"""Checks a classifier's accuracy, which is taken from its scores, against the labels that the model itself gives."""

import math

import numpy as np

from onnxfit import pulse
from onnxfit.errors import InvalidModel
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import outputs_of
from onnxfit.graph.judge import JudgeFailed
from onnxfit.planning.labels import IGNORED
from onnxfit.planning.ml_classifiers import classes_by_score
from onnxfit.planning.plan import Scoring
from onnxfit.records import Notice
from onnxfit.runtime.batches import judge_rows
from onnxfit.runtime.judging import judge_for
from onnxfit.training.evaluation import Measured


def where_labels_differ(plan: Scoring, measured: Measured) -> list[Notice]:
    warnings = []
    for at, term in enumerate(plan.examples.terms):
        scores = term.reading.output
        if not term.labels_rows or not (labels := _label_output(plan.model, scores)):
            continue
        try:
            by_labels = _accuracy(plan, at, labels)
        except (InvalidModel, JudgeFailed):  # the scores stand without it
            continue
        by_scores = measured.gatherers[term.name].score("accuracy")
        if by_labels is not None and not math.isclose(by_labels, by_scores):
            detail = (
                f"The model's output {labels!r} does not always name the class with the highest score in {scores!r}. "
                f"Its accuracy is {by_labels:.4g}. The metrics are those of the scores, with {by_scores:.4g}."
            )
            warnings.append(Notice(code="labels_differ", detail=detail))
    return warnings


def _label_output(model: OnnxFile, scores: str) -> str | None:
    """An output of whole numbers or text that the same classifier makes, or an ArgMax of what makes the scores."""
    graph = model.program.graph
    behind = {name for node in graph.pruned([scores]).nodes for name in node.outputs}
    for output in outputs_of(model):
        if output.dtype.startswith(("str", "int")) and any(
            (node.op_type == "ArgMax" and node.inputs[0] in behind)
            or (node.op_type.endswith("Classifier") and behind.intersection(node.outputs))
            for node in graph.pruned([output.name]).nodes
        ):
            return output.name
    return None


def _accuracy(plan: Scoring, at: int, output: str) -> float | None:
    """None unless `output` holds one of the classes for each row."""
    examples, term = plan.examples, plan.examples.terms[at]
    classes = classes_by_score(plan.model, term.reading.output) or range(term.class_count or 2)
    places = {str(name): place for place, name in enumerate(classes)}
    judge, right, rows = judge_for(plan.model, [output]), 0, 0
    for arrays in examples.in_order(plan.spec.batch_size):
        pulse.tick()
        batch = examples.batch(arrays)
        found = np.ravel(judge_rows(judge, examples.binding, batch.inputs, batch.rows)[output])
        given = np.array([places.get(str(label), -1) for label in found])
        filler = -batch.rows % (examples.binding.fixed_rows or 1)
        if len(given) != batch.rows + filler or given.min() < 0:
            return None
        true = term.labels(np.asarray(batch.targets[at])).reshape(-1)
        right += int(np.count_nonzero(given[: batch.rows] == true))
        rows += int(np.count_nonzero(true != IGNORED))
    return right / rows if rows else None
