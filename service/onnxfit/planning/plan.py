"""A job's plan: its spec with every choice made that needs no training, and what the trainer needs to follow it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from onnxfit.data.columns import Array, open_dataset
from onnxfit.data.splits import hold_out
from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.files import OnnxFile, open_model
from onnxfit.graph.interface import CLASSES_KEY, INPUTS_KEY, recorded
from onnxfit.graph.ir import Node, Program
from onnxfit.graph.scores import Reading, nodes_for
from onnxfit.graph.weights import SHARED, Weight, statistics_of
from onnxfit.planning.copies import copied_weights, tie_copies
from onnxfit.planning.examples import Examples
from onnxfit.planning.fitting import fit
from onnxfit.planning.selection import select
from onnxfit.planning.survey import Survey
from onnxfit.records import Notice, Progress
from onnxfit.spec import JobSpec, Schedule

_DEFAULT_RATE = 1e-3


@dataclass(frozen=True)
class Plan:
    spec: JobSpec
    model: OnnxFile
    program: Program  # the part of the model that the losses read; its outputs are the `readings`
    weights: dict[str, Weight]  # all of the model's
    trained: list[str]
    statistics: dict[Node, list[str]]  # the BatchNormalization nodes whose mean and variance follow the data
    train: Examples
    validation: Examples | None
    warnings: list[Notice]

    @property
    def readings(self) -> list[Reading]:
        return [term.reading for term in self.train.terms]

    @property
    def changing(self) -> list[str]:
        """Every stored tensor that the job changes."""
        return list(dict.fromkeys([*self.trained, *(name for names in self.statistics.values() for name in names)]))

    @property
    def steps_per_epoch(self) -> int:
        return -(-len(self.train.rows) // self.spec.batch_size)

    @property
    def steps(self) -> int:
        return min(self.spec.epochs * self.steps_per_epoch, self.spec.max_steps or 2**62)

    def progress(self) -> Progress:
        """Before the first step."""
        return Progress(epochs=-(-self.steps // self.steps_per_epoch), steps=self.steps)

    def metadata(self) -> dict[str, str]:
        """What the retrained file records, for inference and for the next retraining."""
        classes = {term.reading.output: term.spec.classes for term in self.train.terms if term.spec.classes}
        entries: dict[str, Mapping[str, object]] = {INPUTS_KEY: self.train.binding.columns(), CLASSES_KEY: classes}
        return {
            key: json.dumps({**recorded(self.model, key), **entry}, ensure_ascii=False)
            for key, entry in entries.items()
            if entry
        }


def make_plan(spec: JobSpec, files: Mapping[str, Path], scratch: Path) -> Plan:
    """Raises `InvalidSpec` for whatever does not fit. Planning the resulting spec again gives the same plan."""
    model = open_model(files[spec.model_id], scratch)
    survey = Survey(model)
    selected = select(survey.weights, spec.train, spec.freeze)
    spec, examples = fit(spec, survey, open_dataset(files[spec.dataset_id]))
    trained, warnings = _within_reach(selected, survey, examples)
    train, validation = _split(spec, examples, survey, files)
    readings = list(dict.fromkeys(term.reading for term in examples.terms))
    added = [node for reading in readings for node in nodes_for(model.program, reading) or ()]
    program = model.program.extended(added).pruned(reading.name for reading in readings)
    copied = copied_weights((survey.weights[name] for name in trained), examples.binding.fixed_rows)
    program = tie_copies(program, copied)
    statistics = {} if spec.batch_norm == "fixed" else _statistics(model.program, program, survey, trained)
    spec = _with_defaults(spec, examples)
    plan = Plan(spec, model, program, survey.weights, trained, statistics, train, validation, warnings)
    return replace(plan, warnings=[*warnings, *_warnings(plan)])


def _within_reach(selected: list[str], survey: Survey, examples: Examples) -> tuple[list[str], list[Notice]]:
    outputs = [term.reading.output for term in examples.terms]
    reached = survey.reached(outputs)
    trained = [name for name in selected if name in reached]
    if len(trained) == len(selected):
        return trained, []
    unreached = listed((name for name in selected if name not in reached), 50)
    blockers = "".join(f" {each.detail}" for each in survey.blockers(outputs)[:3])
    if cut_off := sorted(survey.cut_off(outputs).intersection(selected)):
        raise InvalidSpec(
            f"No gradient can reach the weights {listed(cut_off, 50)}.{blockers} To train only the others, "
            "`freeze` these.",
            "unsupported_operator",
        )
    if not trained:
        raise InvalidSpec(f"The loss on {listed(outputs)} has no gradient for {unreached}.{blockers}", "no_gradient")
    detail = f"The loss has no gradient for these weights, so they stay as they are: {unreached}.{blockers}"
    return trained, [Notice(code="weights_unreached", detail=detail)]


def _split(
    spec: JobSpec, examples: Examples, survey: Survey, files: Mapping[str, Path]
) -> tuple[Examples, Examples | None]:
    if spec.validation is None:
        return examples, None
    if spec.validation.dataset_id is not None:
        try:
            dataset = open_dataset(files[spec.validation.dataset_id])
            return examples, fit(spec.model_copy(update={"ignore": []}), survey, dataset)[1]
        except InvalidSpec as refusal:
            raise InvalidSpec(f"In the validation dataset: {refusal.detail}", refusal.code) from None
    assert spec.validation.fraction is not None
    kept, held = hold_out(len(examples.rows), spec.validation.fraction, spec.seed, _class_of_each_row(examples))
    return replace(examples, rows=examples.rows[kept]), replace(examples, rows=examples.rows[held])


def _class_of_each_row(examples: Examples) -> Array | None:
    for term in examples.terms:
        if term.target is None or term.row_shape is None:
            continue
        if term.class_axis is not None and len(term.row_shape) == 1:
            labels = term.target.take(examples.dataset, examples.rows)
            return labels.argmax(axis=1) if term.soft_labels else labels
        if term.spec.kind == "binary_cross_entropy" and not term.row_shape:
            return (term.target.take(examples.dataset, examples.rows) >= 0.5).astype(int)
    return None


def _statistics(whole: Program, needed: Program, survey: Survey, trained: list[str]) -> dict[Node, list[str]]:
    learning = {use.node for name in trained for use in survey.weights[name].uses if use.position in (1, 2)}
    layers = [node for node in needed.graph.walk() if node.op_type == "BatchNormalization" and node in learning]
    return {node: names for node in layers if (names := statistics_of(whole, node))}


def _warnings(plan: Plan) -> list[Notice]:
    examples = plan.train
    warnings = [warning for term in examples.terms for warning in term.warnings]
    size, whole_batch = examples.binding.fixed_rows or 1, any(term.row_shape is None for term in examples.terms)
    if (whole_batch or plan.statistics) and (plan.spec.batch_size % size or len(examples.rows) % size):
        detail = (
            f"The model takes exactly {size} rows at a time, so a short group is filled up with repeated rows. "
            f"They count in its own loss and in batch statistics. Make `batch_size` and the rows multiples of {size}."
        )
        warnings.append(Notice(code="rows_repeated", detail=detail))
    if shared := [
        name for name, weight in plan.weights.items() if weight.fixed_because == SHARED and name not in plan.trained
    ]:
        detail = (
            f"These weights stay as they are, since {SHARED}: {listed(shared)}. Export with different values in each."
        )
        warnings.append(Notice(code="weights_shared", detail=detail))
    if plan.validation is None:
        detail = "The result is measured on rows that were trained on. Set `validation` to see how it does on others."
        warnings.append(Notice(code="not_validated", detail=detail))
    return warnings


def _with_defaults(spec: JobSpec, examples: Examples) -> JobSpec:
    classifies = any(term.spec.kind in ("cross_entropy", "binary_cross_entropy") for term in examples.terms)
    if spec.metrics and not classifies:
        raise InvalidSpec("`metrics`: accuracy needs a cross-entropy loss.")
    rate = spec.optimizer.learning_rate
    return spec.model_copy(
        update={
            "optimizer": spec.optimizer.model_copy(update={"learning_rate": _DEFAULT_RATE if rate == "auto" else rate}),
            "schedule": spec.schedule or Schedule(),
            "metrics": spec.metrics if spec.metrics is not None else ["accuracy"] if classifies else [],
        }
    )
