"""Makes a plan from a spec."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.files import OnnxFile, open_model
from onnxfit.graph.weights import SHARED
from onnxfit.graph.weights.neighbours import neighbour_lookups
from onnxfit.planning.classes import weighting
from onnxfit.planning.classes.absent import absence_warnings, absent_classes
from onnxfit.planning.classes.balance import with_the_models_balance
from onnxfit.planning.cost import Cost
from onnxfit.planning.examples import Examples
from onnxfit.planning.head.build import starting_model
from onnxfit.planning.head.new_classes import NewClasses
from onnxfit.planning.inputs.prepare import prepare
from onnxfit.planning.length import USUAL_EPOCHS, Length
from onnxfit.planning.metrics import check_watched, choose_metrics
from onnxfit.planning.old_rows import Joined, replaying, with_old_rows
from onnxfit.planning.plan import EvaluationPlan, Plan
from onnxfit.planning.validation import divide
from onnxfit.planning.weights.choose import Trainable, choose_trainable
from onnxfit.planning.weights.groups import has_auto_rate, plan_groups, with_groups
from onnxfit.planning.weights.solver_choice import with_poisson_losses
from onnxfit.planning.weights.trainability import Trainability
from onnxfit.planning.wiring import wire_up
from onnxfit.schemas.descriptions import Notice
from onnxfit.spec import EvaluationSpec, JobSpec, Lbfgs


def make_plan(spec: JobSpec, files: Mapping[str, Path], scratch: Path) -> Plan:
    """Raises `InvalidSpec` for whatever does not fit. Planning the resulting spec again gives the same plan."""
    with with_old_rows(spec, files, scratch) as joined:
        return _plan(spec, joined, scratch)


def _plan(spec: JobSpec, joined: Joined, scratch: Path) -> Plan:
    files = joined.files
    uploaded = open_model(files[spec.model_id], scratch)
    data = prepare(spec, spec.dataset_id, uploaded, files, scratch)
    start = starting_model(data.spec, files[spec.model_id], uploaded, data.dataset, scratch)
    survey = Trainability(start.model)
    graphs = _loss_graphs(spec, files, scratch)
    spec, examples = wire_up(start.spec, survey, data.dataset, graphs)
    trainable = choose_trainable(spec, start, survey, examples)
    spec = trainable.spec
    is_automatic = has_auto_rate(spec, trainable.weights, trainable.trained)
    if isinstance(spec.optimizer, Lbfgs):
        examples = with_poisson_losses(start.spec, trainable.program, examples)

    new, old = joined.apart(spec, examples)
    cost = Cost.lazily(trainable.program, new, trainable.trained)
    division = divide(spec, new, is_automatic, lambda: cost().of_job(spec, len(new.rows)))
    train = replace(new, rows=division.train)
    if is_automatic and spec.init == "keep" and not spec.head:
        train = with_the_models_balance(train, start.model, cost)
    train, preserved = replaying(spec, train, old)
    train = weighting.with_class_weights(train)
    spec = spec.model_copy(update={"losses": [term.spec for term in train.terms], "validation": division.validation})
    validation, validation_warnings = _validation_dataset(spec, survey, train, graphs, files, scratch)
    if division.held is not None:
        validation = replace(train.new, rows=division.held)
    weighting.check_some_row_counts(train, "training")
    if validation:
        weighting.check_some_row_counts(validation, "validation")

    absent = absent_classes(spec, train, start.new_head)
    spec = _with_defaults(spec, is_automatic, trainable, any(absent))
    length = Length.of(spec, train.rows_per_epoch)
    groups = plan_groups(spec, trainable.weights, trainable.trained, trainable.program, length.warmup_steps)
    plan = Plan(
        spec=with_groups(spec, groups),
        source=start.source,
        model=start.model,
        program=trainable.program,
        weights=trainable.weights,
        groups=groups,
        adapters=trainable.adapters,
        statistics={} if spec.batch_norm == "fixed" else trainable.statistics,
        train=train,
        validation=validation,
        length=length,
        reported={},
        warnings=[*data.warnings, *validation_warnings, *trainable.warnings],
        folds=division.folds,
        units=division.units,
        preserved=preserved and replace(preserved, terms=train.terms),
        absent=absent,
        zeros_kept=trainable.zeros_kept,
        unlearned=start.head_weights if start.new_head and not start.new_head.kept else [],
        new_classes=NewClasses.among(absent, start.new_head, start.model, train),
    )
    metrics, reported = choose_metrics(spec, train.terms, len(plan.measured.rows))
    check_watched(spec, reported, plan.measured)
    warnings = [*plan.warnings, *_warnings(plan, files)]
    return replace(plan, spec=plan.spec.model_copy(update={"metrics": metrics}), reported=reported, warnings=warnings)


def plan_evaluation(spec: EvaluationSpec, files: Mapping[str, Path], scratch: Path) -> EvaluationPlan:
    """As a job would measure the model before training, but it need not be trainable."""
    model = open_model(files[spec.model_id], scratch)
    data = prepare(JobSpec(**dict(spec)), spec.dataset_id, model, files, scratch)
    filled, examples = wire_up(data.spec, Trainability(model), data.dataset, _loss_graphs(spec, files, scratch))
    examples = weighting.with_class_weights(examples)
    weighting.check_some_row_counts(examples, "training")
    metrics, reported = choose_metrics(filled, examples.terms, len(examples.rows))
    filled = filled.model_copy(update={"losses": [term.spec for term in examples.terms], "metrics": metrics})
    warnings = [*data.warnings, *(warning for term in examples.terms for warning in term.warnings)]
    return EvaluationPlan(filled, model, examples, reported, warnings)


def _loss_graphs(spec: EvaluationSpec, files: Mapping[str, Path], scratch: Path) -> dict[str, OnnxFile]:
    return {loss.model_id: open_model(files[loss.model_id], scratch) for loss in spec.losses if loss.model_id}


def _validation_dataset(
    spec: JobSpec,
    survey: Trainability,
    train: Examples,
    graphs: Mapping[str, OnnxFile],
    files: Mapping[str, Path],
    scratch: Path,
) -> tuple[Examples | None, tuple[Notice, ...]]:
    """The rows of `validation.dataset_id`, wired as training's are, and the warnings on them."""
    if not spec.split or not spec.split.dataset_id:
        return None, ()
    try:
        other = prepare(spec.model_copy(update={"ignore": []}), spec.split.dataset_id, survey.model, files, scratch)
        _, validation = wire_up(other.spec, survey, other.dataset, graphs)
        for term, own in zip(train.terms, validation.terms, strict=True):
            if own.spec.classes != term.spec.classes:
                detail = f"its labels are {listed(own.spec.classes or ())}, unlike training's."
                raise InvalidSpec(detail, "unknown_class")
    except InvalidSpec as refusal:
        raise InvalidSpec(f"In the validation dataset: {refusal.detail}", refusal.code) from None
    return validation, other.warnings


def _with_defaults(spec: JobSpec, is_automatic: bool, trainable: Trainable, keeps_classes: bool) -> JobSpec:
    """Fill in what follows from who answers for the result. Trial runs choose what is still open after this."""
    has_trials = is_automatic and not spec.resume_from
    filled: dict[str, object] = {"keep_zeros": trainable.keep_zeros}
    for field in ("keep_best", "back_off"):
        if getattr(spec, field) is None:
            filled[field] = is_automatic
    if spec.epochs is None and not (has_trials and spec.validation and not spec.max_steps):
        filled["epochs"] = USUAL_EPOCHS
    if spec.batch_norm == "auto" and keeps_classes:  # statistics of some classes would misjudge the others
        filled["batch_norm"] = "fixed"
    elif spec.batch_norm == "auto" and not (has_trials and trainable.statistics and spec.init == "keep"):
        filled["batch_norm"] = "update"
    if spec.preserve and spec.preserve.outputs and any(loss.target_type == "none" for loss in spec.losses):
        raise InvalidSpec("`preserve.outputs` needs a loss on the model's predictions, not an `output` loss.")
    return spec.model_copy(update=filled)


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
    if neighbour_lookups(plan.program):
        detail = "A part of the model is nearest neighbours, which has no weights. Its stored rows stay as they are."
        warnings.append(Notice(code="weights_unreached", detail=detail))
    if not spec.split or files.get(spec.split.dataset_id or "") == files[spec.dataset_id]:
        detail = "The result is measured on rows that were trained on. Use `validation` to see how it does on others."
        warnings.append(Notice(code="not_validated", detail=detail))
    return [*warnings, *absence_warnings(examples.terms, plan.absent, plan.new_classes is not None)]
