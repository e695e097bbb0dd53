"""Makes a plan from a spec."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from onnxfit.data.columns import Dataset
from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.files import open_model
from onnxfit.graph.ir import Node, Program
from onnxfit.graph.mirrored_rows import mend_mirrored_rows, tie_mirrored_rows
from onnxfit.graph.weights import SHARED, statistics_of
from onnxfit.planning import lora, weighting
from onnxfit.planning.copies import copied_weights, tie_copies
from onnxfit.planning.datasets import prepare
from onnxfit.planning.examples import Examples
from onnxfit.planning.groups import plan_groups, with_groups
from onnxfit.planning.head import starting_model
from onnxfit.planning.metrics import check_watched, choose_metrics
from onnxfit.planning.plan import MOST_TRAINING_ROWS_MEASURED, Length, Plan, Scoring
from onnxfit.planning.selection import select
from onnxfit.planning.splitting import split
from onnxfit.planning.survey import Survey
from onnxfit.planning.wiring import wire_up
from onnxfit.records import Notice
from onnxfit.spec import EvaluationSpec, JobSpec

_LONGEST_WARMUP = 100


def make_plan(spec: JobSpec, files: Mapping[str, Path], scratch: Path) -> Plan:
    """Raises `InvalidSpec` for whatever does not fit. Planning the resulting spec again gives the same plan."""
    uploaded = open_model(files[spec.model_id], scratch)
    data = prepare(spec, spec.dataset_id, uploaded, files, scratch)
    start = starting_model(data.spec, files[spec.model_id], uploaded, data.dataset, scratch)
    spec, source, model = start.spec, start.source, start.model
    survey = Survey(model)
    matrices = lora.pick_matrices(spec.lora, survey.weights, spec.freeze) if spec.lora else []
    matrices = [name for name in matrices if name not in start.head_weights]
    picked = select(survey.weights, spec.train or [], spec.freeze)
    selected = [name for name in picked if name not in (*matrices, *start.head_weights)]
    selected += start.head_to_train(survey.weights)
    if not selected and not matrices:
        raise InvalidSpec("`train` picks no weight that `freeze` leaves free, so nothing would be trained.")
    spec, train, validation, validation_warnings = _examples(spec, survey, data.dataset, files, scratch)
    reached, unreached_warnings = _within_reach([*selected, *matrices], survey, train)
    trained = [name for name in reached if name not in matrices]

    mend_mirrored_rows(model, trained)
    program = survey.part(term.reading for term in train.terms)
    program = tie_copies(program, copied_weights((survey.weights[name] for name in trained), train.binding.fixed_rows))
    program = tie_mirrored_rows(program, trained)
    statistics = {} if spec.batch_norm == "fixed" else _statistics(model.program, program, survey, trained)
    weights, adapters = survey.weights, list[lora.Adapter]()
    if spec.lora:
        matrices = [name for name in matrices if name in reached]
        program, weights, adapters = lora.adapt(program, weights, matrices, spec.lora, spec.seed)
        trained += [name for adapter in adapters for name in adapter.factors]
    if spec.precision != "fp32" and any(program.stored[name].dtype == np.float64 for name in trained):
        raise InvalidSpec(f"`precision` {spec.precision} needs a model in single or half precision, not double.")

    length = Length.of(spec, len(train.rows))
    warmup = min(length.steps // 20, length.steps_per_epoch, _LONGEST_WARMUP)
    groups = plan_groups(spec, weights, trained, program, warmup)
    measured = len(validation.rows) if validation else min(len(train.rows), MOST_TRAINING_ROWS_MEASURED)
    metrics, reported = choose_metrics(spec, train.terms, measured)
    spec = with_groups(spec, groups).model_copy(update={"metrics": metrics})
    plan = Plan(
        spec, source, model, program, weights, groups, adapters, statistics, train, validation, length, reported, []
    )
    check_watched(spec, reported, plan.measured)
    return replace(plan, warnings=[*data.warnings, *validation_warnings, *unreached_warnings, *_warnings(plan, files)])


def plan_evaluation(spec: EvaluationSpec, files: Mapping[str, Path], scratch: Path) -> Scoring:
    """As a job would measure the model before training, but it need not be trainable."""
    model = open_model(files[spec.model_id], scratch)
    data = prepare(JobSpec(**dict(spec)), spec.dataset_id, model, files, scratch)
    filled, examples, _, _ = _examples(data.spec, Survey(model), data.dataset, files, scratch)
    metrics, reported = choose_metrics(filled, examples.terms, len(examples.rows))
    warnings = [*data.warnings, *(warning for term in examples.terms for warning in term.warnings)]
    return Scoring(filled.model_copy(update={"metrics": metrics}), model, examples, reported, warnings)


def _examples(
    spec: JobSpec, survey: Survey, dataset: Dataset, files: Mapping[str, Path], scratch: Path
) -> tuple[JobSpec, Examples, Examples | None, tuple[Notice, ...]]:
    """The spec with its inputs and losses filled in, the training rows, the validation rows, and warnings on those."""
    graphs = {loss.model_id: open_model(files[loss.model_id], scratch) for loss in spec.losses if loss.model_id}
    spec, train = wire_up(spec, survey, dataset, graphs)
    validation, warnings = None, tuple[Notice, ...]()
    if spec.validation and spec.validation.fraction:
        train, validation = split(train, spec.validation, spec.seed)
    train = weighting.with_class_weights(train)
    spec = spec.model_copy(update={"losses": [term.spec for term in train.terms]})
    if validation:
        validation = replace(validation, terms=train.terms)
    elif spec.validation and spec.validation.dataset_id:
        try:
            other = prepare(
                spec.model_copy(update={"ignore": []}), spec.validation.dataset_id, survey.model, files, scratch
            )
            (_, validation), warnings = wire_up(other.spec, survey, other.dataset, graphs), other.warnings
            for term, own in zip(train.terms, validation.terms, strict=True):
                if own.spec.classes != term.spec.classes:
                    raise InvalidSpec(
                        f"its labels are {listed(own.spec.classes or ())}, unlike training's.", "unknown_class"
                    )
        except InvalidSpec as refusal:
            raise InvalidSpec(f"In the validation dataset: {refusal.detail}", refusal.code) from None
    weighting.check_some_row_counts(train, "training")
    if validation:
        weighting.check_some_row_counts(validation, "validation")
    return spec, train, validation, warnings


def _within_reach(selected: list[str], survey: Survey, examples: Examples) -> tuple[list[str], list[Notice]]:
    outputs = [term.reading for term in examples.terms]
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
        names = listed(each.output for each in outputs)
        raise InvalidSpec(f"The loss on {names} has no gradient for {unreached}.{blockers}", "no_gradient")
    detail = f"The loss has no gradient for these weights, so they stay as they are: {unreached}.{blockers}"
    return trained, [Notice(code="weights_unreached", detail=detail)]


def _statistics(whole: Program, needed: Program, survey: Survey, trained: list[str]) -> dict[Node, list[str]]:
    learning = {use.node for name in trained for use in survey.weights[name].uses if use.position in (1, 2)}
    layers = [node for node in needed.graph.walk() if node.op_type == "BatchNormalization" and node in learning]
    return {node: names for node in layers if (names := statistics_of(whole, node))}


def _warnings(plan: Plan, files: Mapping[str, Path]) -> list[Notice]:
    spec, examples = plan.spec, plan.train
    warnings = [*(warning for term in examples.terms for warning in term.warnings), *weighting.imbalance(examples)]
    size, whole_batch = examples.binding.fixed_rows or 1, any(term.row_shape is None for term in examples.terms)
    if (whole_batch or plan.statistics) and (spec.batch_size % size or len(examples.rows) % size):
        detail = (
            f"The model takes exactly {size} rows at a time, so a short group is filled up with repeated rows. They "
            f"count in its own loss and in batch statistics. Make `batch_size` and the rows multiples of {size}."
        )
        if spec.replicas > 1:
            detail += " Replicas repeat other rows than one process does, so their steps differ from its."
        warnings.append(Notice(code="rows_repeated", detail=detail))
    if (busy := -(-min(spec.batch_size, len(examples.rows)) // size)) < spec.replicas:
        detail = (
            f"A batch has rows for only {busy} of the {spec.replicas} replicas, which share it. Raise `batch_size`."
        )
        warnings.append(Notice(code="replicas_idle", detail=detail))
    shared = [name for name, weight in plan.weights.items() if weight.fixed_because == SHARED]
    if shared := [name for name in shared if name not in plan.trained]:
        detail = f"These weights stay as they are: {listed(shared)}. For each, {SHARED}."
        warnings.append(Notice(code="weights_shared", detail=detail))
    if not spec.validation or files.get(spec.validation.dataset_id or "") == files[spec.dataset_id]:
        detail = "The result is measured on rows that were trained on. Use `validation` to see how it does on others."
        warnings.append(Notice(code="not_validated", detail=detail))
    return warnings
