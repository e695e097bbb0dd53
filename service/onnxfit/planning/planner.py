"""Makes a plan from a spec, in three stages: what is learned from what, on which rows, and how.

A stage's helpers give their choices back as values, and only this module writes them into the spec. The spec that
results is stored with the job, and each attempt plans it again. That is cheap, as every search has been settled, and
what was slow to prepare is among the job's files.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.configs import read_configs
from onnxfit.graph.files import OnnxFile, StoredModel, open_model
from onnxfit.graph.weights import SHARED
from onnxfit.graph.weights.neighbours import neighbour_lookups
from onnxfit.planning.classes import weighting
from onnxfit.planning.classes.absent import absence_warnings, absent_classes
from onnxfit.planning.classes.balance import with_the_models_balance
from onnxfit.planning.cost import Cost
from onnxfit.planning.examples import Examples
from onnxfit.planning.findings import Findings
from onnxfit.planning.forecasters import on_windows, refuse_single_steps, suggesting_a_window
from onnxfit.planning.head.build import StartingModel, starting_model
from onnxfit.planning.head.new_classes import NewClasses
from onnxfit.planning.head.other_outputs import spoiled_outputs
from onnxfit.planning.inputs.kinds.base import Preparation
from onnxfit.planning.inputs.prepare import prepare
from onnxfit.planning.length import (
    USUAL_EPOCHS,
    Length,
    batches_for,
    epochs_on_annotated_images,
    with_few_validations,
)
from onnxfit.planning.metrics import check_watched, choose_metrics
from onnxfit.planning.old_rows import JoinedFiles, replaying, with_old_rows
from onnxfit.planning.plan import EvaluationPlan, Plan
from onnxfit.planning.pretrained import (
    epochs_to_fine_tune,
    is_fine_tuned,
    suited_to_the_head,
    with_clipping,
    with_safe_rate,
)
from onnxfit.planning.validation import RowSplit, divide
from onnxfit.planning.validation.own_parts import OwnParts, names_in
from onnxfit.planning.weights.choose import Trainable, choose_trainable
from onnxfit.planning.weights.groups import has_auto_rate, plan_groups, with_groups
from onnxfit.planning.weights.ranges import targets_out_of_range
from onnxfit.planning.weights.solver_choice import with_poisson_losses
from onnxfit.planning.weights.trainability import Trainability
from onnxfit.planning.wiring import wire_up
from onnxfit.schemas.descriptions import Notice
from onnxfit.schemas.job_protocol import Survey
from onnxfit.spec import Adam, AdamW, EvaluationSpec, JobSpec, Lbfgs
from onnxfit.spec.base import Parts

_CLIP_NORM_OF_A_DETECTOR = 0.1


@dataclass(frozen=True)
class _Problem:
    """The first stage's result: the model, the data, and the losses that connect them."""

    spec: JobSpec  # with its columns, head and losses filled in
    start: StartingModel
    trainability: Trainability
    examples: Examples  # all rows, old ones included
    loss_graphs: Mapping[str, OnnxFile]
    warnings: tuple[Notice, ...]


@dataclass(frozen=True)
class _Rows:
    """The second stage's result: which rows train, and which are measured."""

    train: Examples
    validation: Examples | None
    preserved: Examples | None
    part: Parts | None  # of the dataset's own, which train
    epochs: int | None  # unless trials are to choose them
    split: RowSplit
    warnings: tuple[Notice, ...]


def make_plan(request: JobSpec, files: Mapping[str, Path], scratch: Path, survey: Survey | None = None) -> Plan:
    """Plan a job. Raises `InvalidSpec` for whatever does not fit. Planning the resulting spec gives the same plan.

    `survey` is the one that is stored with the model, and only saves time.
    """
    with with_old_rows(request, files, scratch) as joined:
        problem = _define_problem(request, joined.files, scratch, survey)
        trainable = choose_trainable(problem.spec, problem.start, problem.trainability, problem.examples)
        # With a rate of `auto`, onnxfit also chooses the validation and the safeguards that the spec leaves open.
        is_automatic = has_auto_rate(trainable.spec, trainable.weights, trainable.trained)
        rows = _choose_rows(problem, trainable, is_automatic, joined, scratch)
        plan = _plan_training(problem, trainable, is_automatic, rows)
        spoiled = spoiled_outputs(plan.spec, problem.start, plan.trained_in_file)
        return replace(plan, warnings=[*plan.warnings, *spoiled, *_warnings(plan, files)])


def plan_evaluation(request: EvaluationSpec, files: Mapping[str, Path], scratch: Path) -> EvaluationPlan:
    """Plan to measure a model as a job would before training. It need not be trainable."""
    problem = _define_problem(_as_a_job(request), files, scratch, None)
    own = OwnParts.of(problem.examples, files[request.dataset_id])
    part = request.part or own.first_of("test", "validation")
    examples = weighting.with_class_weights(own.only(part, "part"))
    weighting.check_some_row_counts(examples, "training")
    metrics, reported = choose_metrics(problem.spec, examples.terms, len(examples.rows))
    choices = {"part": part, "losses": [term.spec for term in examples.terms], "metrics": metrics}
    spec = problem.spec.model_copy(update=choices)
    warnings = [*problem.warnings, *(warning for term in examples.terms for warning in term.warnings)]
    return EvaluationPlan(spec, problem.start.model, examples, reported, warnings)


def _as_a_job(request: EvaluationSpec) -> JobSpec:
    return JobSpec(**{field: getattr(request, field) for field in request.model_fields_set})


def _define_problem(request: JobSpec, files: Mapping[str, Path], scratch: Path, survey: Survey | None) -> _Problem:
    """Prepare the data, give the model any new head, and wire its inputs and losses to columns."""
    source = StoredModel(files[request.model_id], configs=read_configs(files))
    uploaded = source.open()
    with suggesting_a_window(request, uploaded, files[request.dataset_id]):
        data = prepare(Preparation(request, request.dataset_id, uploaded, files, scratch))
    request = data.spec
    start = starting_model(request, source, uploaded, data, scratch)
    findings = Findings(start.model, request.dataset_id, files, scratch)
    trainability = Trainability(start.model, findings.survey(survey if start.source is source else None))
    graphs = {loss.model_id: open_model(files[loss.model_id]) for loss in request.losses if loss.model_id}
    with suggesting_a_window(request, uploaded, files[request.dataset_id]):
        wiring = on_windows(wire_up(request, start.losses, trainability, data, graphs, findings), request)
        refuse_single_steps(wiring, request, start.model)
    choices = {
        "preprocess": dict(data.preprocess),
        "head": start.head,
        "inputs": wiring.inputs,
        "state": wiring.state,
        "unroll": wiring.unroll,
        "target": wiring.main_loss.target,
        "classes": wiring.main_loss.classes,
        "losses": wiring.losses,
        **batches_for(request, wiring.examples, trainability.weights.values()),
    }
    warnings = (*data.warnings, *wiring.warnings)
    return _Problem(request.model_copy(update=choices), start, wiring.trainability, wiring.examples, graphs, warnings)


def _choose_rows(
    problem: _Problem, trainable: Trainable, is_automatic: bool, joined: JoinedFiles, scratch: Path
) -> _Rows:
    """Split the rows, mix in any old ones, and settle the class weights on the rows that train."""
    spec, examples = trainable.spec, problem.examples
    if isinstance(spec.optimizer, Lbfgs):
        examples = with_poisson_losses(problem.start.losses, trainable.program, examples)
    new, old = joined.apart(spec, examples)
    own = OwnParts.of(new, joined.stored[spec.dataset_id])
    spec = spec.model_copy(update={"part": own.to_train_on(spec.part)})
    new = own.only(spec.part, "part")
    cost = Cost.lazily(trainable.program, new, trainable.trained)
    split = divide(spec, own, is_automatic, lambda: cost().of_job(spec, len(new.rows)))
    if is_automatic and new.are_annotated and not (spec.epochs or spec.max_steps):
        spec = spec.model_copy(update={"epochs": epochs_on_annotated_images(spec, len(split.train), cost().of_step)})

    train = replace(new, rows=split.train)
    if is_automatic and spec.init == "keep" and not spec.head:
        train = with_the_models_balance(train, problem.start.model, cost)
    train, preserved = replaying(spec, train, old)
    train = weighting.with_class_weights(train)
    if preserved:
        preserved = replace(preserved, terms=train.terms)

    validation = None
    warnings: tuple[Notice, ...] = ()
    if split.held is not None:
        validation = replace(train.new, rows=split.held)
    elif spec.split and spec.split.dataset_id:
        other, warnings = _validation_dataset(spec.split.dataset_id, problem, train, joined.stored, scratch)
        part = spec.split.part or other.first_of("validation", "test")
        validation = other.only(part if other.names else None, "validation.part")
        split = replace(split, validation=spec.split.model_copy(update={"part": part}))
    if is_automatic and new.are_annotated and split.validation:
        split = replace(split, validation=with_few_validations(spec, split.validation))
    weighting.check_some_row_counts(train, "training")
    if validation:
        weighting.check_some_row_counts(validation, "validation")
    return _Rows(train, validation, preserved, spec.part, spec.epochs, split, warnings)


def _validation_dataset(
    dataset_id: str, problem: _Problem, train: Examples, files: Mapping[str, Path], scratch: Path
) -> tuple[OwnParts, tuple[Notice, ...]]:
    """The rows of `validation.dataset_id`, wired as training's are, and the warnings on them."""
    losses = [term.spec for term in train.terms]
    spec = problem.spec.model_copy(update={"losses": losses, "ignore": []})  # it need not have the ignored columns
    try:
        data = prepare(Preparation(spec, dataset_id, problem.start.model, files, scratch, training=train.dataset))
        findings = Findings(problem.start.model, dataset_id, files, scratch)
        wiring = wire_up(data.spec, losses, problem.trainability, data, problem.loss_graphs, findings)
        wiring = on_windows(wiring, data.spec)
        for loss, own in zip(losses, wiring.losses, strict=True):
            if own.classes != loss.classes:
                raise InvalidSpec(f"its labels are {listed(own.classes or ())}, unlike training's.", "unknown_class")
    except InvalidSpec as refusal:
        raise InvalidSpec(f"In the validation dataset: {refusal.detail}", refusal.code) from None
    return OwnParts.of(wiring.examples, files[dataset_id]), data.warnings


def _plan_training(problem: _Problem, trainable: Trainable, is_automatic: bool, rows: _Rows) -> Plan:
    """Settle how the job trains (its length, its parameter groups and its metrics), and assemble the plan."""
    start, train = problem.start, rows.train
    choices = {
        "losses": [term.spec for term in train.terms],
        "part": rows.part,
        "validation": rows.split.validation,
        "epochs": rows.epochs,
        "oversample": _oversamples(trainable.spec, train, is_automatic),
        "clip_norm": _clip_norm(trainable.spec, is_automatic),
    }
    spec = trainable.spec.model_copy(update=choices)
    goes_by_rule = is_automatic and is_fine_tuned(trainable, start)
    if goes_by_rule:
        spec = suited_to_the_head(with_clipping(spec, trainable), trainable.trained, start, train)
    goes_by_rule = goes_by_rule and not spec.resume_from  # which goes on as the earlier job did
    if goes_by_rule and not (spec.epochs or spec.max_steps):
        spec = spec.model_copy(update={"epochs": epochs_to_fine_tune(spec, train)})
    has_trials = is_automatic and not (goes_by_rule or spec.resume_from)
    absent = absent_classes(spec, train, start.new_head)
    # Statistics of some classes would misjudge the others. Clips are looped for the sake of moving ones, which is
    # done unasked only if trials show a gain, or the statistics start afresh.
    clips = train.binding.clips
    keeps_clips_apart = clips is not None and not clips.trains_together and not has_trials and spec.init == "keep"
    fixes_statistics = any(absent) or keeps_clips_apart
    spec = _with_defaults(spec, is_automatic, has_trials, trainable, fixes_statistics)
    length = Length.of(spec, train.rows_per_epoch)
    groups = plan_groups(spec, trainable.weights, trainable.trained, trainable.program, length.warmup_steps)
    if goes_by_rule:
        groups = [with_safe_rate(group, trainable, start, length) for group in groups]
    statistics = trainable.statistics
    if spec.batch_norm == "fixed":
        statistics = {}
    # Moving statistics count the padding, even where no output in inference depends on it. Fixed ones keep it too,
    # since trials may fix them after this, and a later attempt must train as the first one did.
    if trainable.statistics:
        train = replace(train, padding=None)
    unlearned = []
    if start.new_head and not start.new_head.kept:
        unlearned = start.head_weights
    plan = Plan(
        spec=with_groups(spec, groups),
        source=start.source,
        model=start.model,
        program=trainable.program,
        weights=trainable.weights,
        groups=groups,
        adapters=trainable.adapters,
        statistics=statistics,
        rounding=trainable.rounding,
        following=trainable.following,
        train=train,
        validation=rows.validation,
        length=length,
        reported={},
        warnings=[*problem.warnings, *rows.warnings, *trainable.warnings],
        folds=rows.split.folds,
        units=rows.split.units,
        preserved=rows.preserved,
        absent=absent,
        zeros_kept=trainable.zeros_kept,
        unlearned=unlearned,
        new_classes=NewClasses.among(absent, start.new_head, start.model, train),
    )
    # Which metrics fit depends on how many rows are measured, which only the plan tells.
    metrics, reported = choose_metrics(spec, train.terms, len(plan.measured.rows))
    check_watched(spec, reported, plan.measured)
    return replace(plan, spec=plan.spec.model_copy(update={"metrics": metrics}), reported=reported)


def _oversamples(spec: JobSpec, train: Examples, is_automatic: bool) -> bool | None:
    """Settle `oversample`, which stays null in a job that has neither boxes nor masks."""
    if train.are_annotated:
        return is_automatic if spec.oversample is None else spec.oversample
    if spec.oversample:
        raise InvalidSpec("`oversample` is for images with boxes or masks. For rare classes, give `class_weights`.")
    return None


def _clip_norm(spec: JobSpec, is_automatic: bool) -> float | None:
    """Clip a detector's gradients, which leap as its matching changes. One leap would slow Adam for many steps.

    Adam's steps do not depend on the gradients' scale, so a limit that clips nearly all of them costs nothing.
    """
    optimizers = [spec.optimizer, *(group.optimizer or spec.optimizer for group in spec.groups)]
    is_open = is_automatic and "clip_norm" not in spec.model_fields_set
    detects = any(loss.kind == "detection" for loss in spec.losses)
    if is_open and detects and all(isinstance(each, Adam | AdamW) for each in optimizers):
        return _CLIP_NORM_OF_A_DETECTOR
    return spec.clip_norm


def _with_defaults(
    spec: JobSpec, is_automatic: bool, has_trials: bool, trainable: Trainable, fixes_statistics: bool
) -> JobSpec:
    """Fill in the defaults that depend on whether the rate is `auto`.

    Trial runs choose what is still open after this.
    """
    filled: dict[str, object] = {"keep_zeros": trainable.keep_zeros}
    for field in ("keep_best", "back_off"):
        if getattr(spec, field) is None:
            filled[field] = is_automatic
    if spec.epochs is None and not (has_trials and spec.validation and not spec.max_steps):
        filled["epochs"] = USUAL_EPOCHS
    if spec.batch_norm == "auto" and fixes_statistics:
        filled["batch_norm"] = "fixed"
    elif spec.batch_norm == "auto" and not (has_trials and trainable.statistics and spec.init == "keep"):
        filled["batch_norm"] = "update"
    if spec.preserve and spec.preserve.outputs and any(loss.target_type == "none" for loss in spec.losses):
        raise InvalidSpec("`preserve.outputs` needs a loss on the model's predictions, not an `output` loss.")
    return spec.model_copy(update=filled)


def _warnings(plan: Plan, files: Mapping[str, Path]) -> list[Notice]:
    """Collect the warnings that follow from the finished plan."""
    spec, examples = plan.spec, plan.train
    warnings = [*(warning for term in examples.terms for warning in term.warnings), *weighting.imbalance(examples)]
    warnings += targets_out_of_range(plan.model.float_form, plan.following, examples)
    size = examples.binding.fixed_rows or 1
    whole_batch = any(term.row_shape is None for term in examples.terms)
    if (whole_batch or plan.statistics) and (spec.batch_size % size or len(examples.rows) % size):
        detail = (
            f"The model takes exactly {size} rows at a time, so a short group is filled up with repeated rows. They "
            f"count in its own loss and in batch statistics. Make `batch_size` and the rows multiples of {size}."
        )
        if spec.replicas > 1:
            detail += (
                " With replicas, different rows fill the short batch, so the result differs slightly from a single "
                "process's."
            )
        warnings.append(Notice(code="rows_repeated", detail=detail))
    busy = -(-min(spec.batch_size, len(examples.rows)) // size)  # a replica takes whole groups of `size` rows
    if busy < spec.replicas:
        detail = (
            f"A batch has rows for only {busy} of the {spec.replicas} replicas, which share it. Raise `batch_size`."
        )
        warnings.append(Notice(code="replicas_idle", detail=detail))
    trained = set(plan.trained)
    shared = [name for name, weight in plan.weights.items() if weight.fixed_because == SHARED]
    if shared := [name for name in shared if name not in trained]:
        detail = f"These weights stay as they are: {listed(shared)}. For each, {SHARED}."
        warnings.append(Notice(code="weights_shared", detail=detail))
    if neighbour_lookups(plan.program):
        detail = "A part of the model is nearest neighbours, which has no weights. Its stored rows stay as they are."
        warnings.append(Notice(code="weights_unreached", detail=detail))
    is_same_data = spec.split and files.get(spec.split.dataset_id or "") == files[spec.dataset_id]
    if not spec.split or (is_same_data and (not spec.part or spec.split.part in names_in(spec.part))):
        detail = "The result is measured on rows that were trained on. Use `validation` to see how it does on others."
        warnings.append(Notice(code="not_validated", detail=detail))
    return [*warnings, *absence_warnings(examples.terms, plan.absent, plan.new_classes is not None)]
