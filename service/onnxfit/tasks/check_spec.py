"""Checks a job when it is submitted, and refuses one that is sure to fail."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch

from onnxfit.errors import InvalidSpec, first_line
from onnxfit.graph.quantised.obstacles import obstacles_in
from onnxfit.planning.inputs.kept import files_to_keep
from onnxfit.planning.mismatch import check_data_belongs, explain_refusal
from onnxfit.planning.mismatch.splits import stranded_splits
from onnxfit.planning.plan import Plan
from onnxfit.planning.planner import make_plan
from onnxfit.planning.validation import without_folds
from onnxfit.runtime.interpreter import NodeFailed
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.values import CPU, on_device
from onnxfit.schemas.job_protocol import CheckedJob, Survey
from onnxfit.schemas.tasks import CheckSpec
from onnxfit.spec import JobSpec
from onnxfit.system.cores import usable_threads
from onnxfit.training import resuming
from onnxfit.training.disk import require_room
from onnxfit.training.execution.engine import Engine
from onnxfit.training.loop import Trainer
from onnxfit.training.objective.module import build_module
from onnxfit.training.objective.objective import Objective
from onnxfit.training.replicas.additivity import probe_additivity
from onnxfit.training.solving.checkpoint import starting_weights
from onnxfit.training.step.step import Step

_BYTES_WORTH_THREADS = 2**26  # of the model's file
_MOST_THREADS = 4  # a few rows gain little from more, and jobs may be training beside the check


@CheckSpec.implementation
def check_spec(task: CheckSpec) -> CheckedJob:
    """Plan a job and try it on a few rows. Returns its resolved spec and its warnings."""
    files, scratch = task.files, task.scratch
    is_worth_threads = files[task.spec.model_id].stat().st_size >= _BYTES_WORTH_THREADS
    torch.set_num_threads(min(usable_threads(), _MOST_THREADS) if is_worth_threads else 1)
    plan = _make_plan(task.spec, files, scratch, task.survey)
    if task.shares_disk:
        require_room(plan, scratch)
    spec = plan.spec
    warnings = [*plan.warnings, *check_data_belongs(plan, files), *stranded_splits(plan)]
    module = build_module(plan, CPU)
    _try_first_rows(plan, module)
    if spec.resume_from:
        _try_resuming(plan, module, files[spec.resume_from], task.resumes_cut_short)
    if spec.replicas > 1:
        warnings += probe_additivity(plan, module).warnings
    return CheckedJob(spec=spec, warnings=warnings, progress=plan.progress(), prepared=files_to_keep(scratch))


def _try_first_rows(plan: Plan, module: OnnxModule) -> None:
    """Compute the loss on two rows. Some forms of an operator show that they are unsupported only when they run."""
    objective = Objective(plan, module)
    rows = min(2, plan.spec.batch_size)
    batch = on_device(plan.train.unpadded(next(plan.train.quickest(rows).in_order(rows))), CPU)
    try:
        losses = objective.values(batch)
    except NodeFailed as failure:
        raise InvalidSpec(f"The model cannot be trained. At {failure}.", "unsupported_operator") from failure
    except (AttributeError, RuntimeError) as error:  # the reference evaluator runs some graphs whose types are wrong
        detail = f"The loss cannot be computed from what the model gives on this data: {first_line(error)}"
        raise InvalidSpec(detail, "model_fails") from error
    if plan.spec.init == "keep" and any(loss.isnan() for loss in losses):
        if obstacles := obstacles_in(plan.model.float_form, plan.program.graph.walk()):
            raise InvalidSpec(" ".join(["The loss is NaN.", *(each.detail for each in obstacles)]), "quantised")
        raise InvalidSpec(
            "The loss is NaN on the first rows of this data, before any training. Check the model's weights, its "
            "inputs and the job's `precision`.",
            "model_fails",
        )


def _try_resuming(plan: Plan, module: OnnxModule, path: Path, was_cut_short: bool) -> None:
    """Load the checkpoint of the job in `resume_from`, which raises `InvalidSpec` if it does not fit."""
    origin = plan.source.sha256()
    if plan.is_solved:
        starting_weights(plan, origin, path)
    else:
        trainer = Trainer(plan, Engine(plan, Step(plan, module)))
        resuming.resume(trainer, origin, path, was_cut_short)


def _make_plan(spec: JobSpec, files: Mapping[str, Path], scratch: Path, survey: Survey | None) -> Plan:
    """Plan the job. With `resume_from`, it inherits those of the earlier job's choices that still hold."""
    asks_for_folds = bool(spec.split and spec.split.folds)
    if spec.resume_from:
        spec = resuming.inherit(spec, files[spec.resume_from])
    plan_for = partial(make_plan, files=files, scratch=scratch, survey=survey)
    try:
        plan = plan_for(spec)
    except InvalidSpec as refusal:
        raise explain_refusal(refusal, spec, files, plan_for) from None
    if (narrower := resuming.as_it_was_trained(plan, files.get(spec.resume_from or ""))) is not None:
        plan = plan_for(spec := spec.model_copy(update={"train": narrower}))
    has_gradient_folds = spec.resume_from and plan.folds and not plan.is_solved
    if spec.resume_from and has_gradient_folds and not resuming.can_cross_validate(plan, files[spec.resume_from]):
        if asks_for_folds:
            raise InvalidSpec(
                "`validation.folds` needs the job in `resume_from` to have had folds, the same rows and the same rate, "
                "since each fold starts from the uploaded weights. Give a `fraction`, or a validation dataset."
            )
        assert plan.spec.split
        return plan_for(spec.model_copy(update={"validation": without_folds(plan.spec.split)}))
    return plan
