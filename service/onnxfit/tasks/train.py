"""One attempt at a job: check the module, train it, write the file, and check that."""

import math
from pathlib import Path

import numpy as np
import torch

from onnxfit.errors import ReplicaLost, TrainingFailed, first_line, listed
from onnxfit.graph.files import OnnxFile, open_model, write_back
from onnxfit.graph.judge import JudgeFailed
from onnxfit.messages import Assignment, Channel, ModelFile, Report, Retrained
from onnxfit.planning.plan import Plan
from onnxfit.planning.planner import make_plan
from onnxfit.planning.survey import Survey
from onnxfit.records import Notice, Outcome
from onnxfit.runtime import collectives
from onnxfit.runtime.code_cache import CodeCache
from onnxfit.runtime.interpreter import NodeFailed
from onnxfit.runtime.judging import judge_for
from onnxfit.runtime.module import OnnxModule
from onnxfit.tasks.fitting import fit
from onnxfit.training import requirements
from onnxfit.training.allocator import keeping_freed_memory
from onnxfit.training.checkpoint import Outline
from onnxfit.training.compiling.native import KernelFailed
from onnxfit.training.cuda.memory import batch_does_not_fit, out_of_memory_as, weights_do_not_fit
from onnxfit.training.cuda.precision import require_precision, training_in
from onnxfit.training.evaluation import Measured, evaluate_file
from onnxfit.training.hardware import choose_device, fastest_kernels, make_repeatable, useful_threads
from onnxfit.training.loop import divergence
from onnxfit.training.network import build_module, trained_values
from onnxfit.training.replicas.team import Team
from onnxfit.training.verification import verify, verify_loss_graphs


def run(assignment: Assignment, channel: Channel, scratch: Path) -> Retrained | None:
    """None if it stopped on request. Each replica of a job runs this, and only the first has a result."""
    try:
        return _blaming_the_model(assignment, channel, scratch)
    except Exception as error:
        if cause := collectives.lost_contact:
            raise ReplicaLost(f"A replica lost contact with the others: {first_line(cause)}") from error
        raise


def _blaming_the_model(assignment: Assignment, channel: Channel, scratch: Path) -> Retrained | None:
    try:
        with fastest_kernels(CodeCache(assignment.cache_dir, assignment.cache_bytes), scratch):
            return _retrain(assignment, channel, scratch)
    except NodeFailed as failure:
        raise TrainingFailed(f"The model failed on this data, at {failure}.", "model_fails") from failure
    except KernelFailed as failure:
        raise TrainingFailed(f"The model failed on this data: {failure}.", "model_fails") from failure
    except JudgeFailed as failure:
        raise TrainingFailed(f"The model failed on this data in onnxruntime: {failure}", "model_fails") from failure


def _retrain(assignment: Assignment, channel: Channel, scratch: Path) -> Retrained | None:
    make_repeatable()
    torch.set_num_threads(1)
    with out_of_memory_as(weights_do_not_fit()):  # other processes may have filled the device
        device = choose_device(assignment.spec.device, assignment.device)
    channel.send(Report(device=str(device)))
    team = Team.of(assignment.spec.replicas)
    require_precision(device, assignment.spec.precision)
    plan = make_plan(assignment.spec, assignment.files, scratch)
    with out_of_memory_as(weights_do_not_fit()):
        module = build_module(plan, device)
    with out_of_memory_as(batch_does_not_fit(plan.spec.batch_size, plan.spec.accumulation, len(plan.train.rows))):
        return _train_and_check(plan, module, team, assignment, channel, scratch)


def _train_and_check(
    plan: Plan, module: OnnxModule, team: Team, assignment: Assignment, channel: Channel, scratch: Path
) -> Retrained | None:
    torch.set_num_threads(useful_threads(plan, module, assignment.threads))
    if earlier := Outline.of(assignment.checkpoint) if assignment.checkpoint else None:
        earlier.round_alike()
    before = _measure_at_first(plan, module, channel) if team.leads else None
    with keeping_freed_memory(), training_in(module.options.device, plan.spec.precision):
        finished, best_epoch = fit(plan, module, team, assignment, earlier, channel, scratch)
    return _write_and_check(plan, module, before, best_epoch, channel, scratch) if finished and before else None


def _measure_at_first(plan: Plan, module: OnnxModule, channel: Channel) -> Measured:
    verify_loss_graphs(plan)
    what = "the model with its new head" if plan.spec.head else "the uploaded model"
    before = _check_and_measure(plan, module, plan.model, what, channel)
    if (far_off := before.far_off()) and plan.spec.init == "keep" and not plan.spec.head:
        detail = (
            f"Before training, the model does far worse on {listed(far_off)} than a constant guess would. Its "
            "inputs may need the scaling or the column order that it was trained with, or the target other units."
        )
        channel.send(Report(warnings=[Notice(code="inputs_may_need_scaling", detail=detail)]))
    return before


def _write_and_check(
    plan: Plan, module: OnnxModule, before: Measured, best_epoch: int | None, channel: Channel, scratch: Path
) -> Retrained:
    weights = trained_values(plan, module)
    if broken := [name for name, values in weights.items() if not np.isfinite(values).all()]:
        raise divergence(f"The weights {listed(broken)} grew past what the file's type can hold")
    path = write_back(plan.source, weights, plan.metadata(), scratch)
    retrained = open_model(path, scratch)
    after = _check_and_measure(plan, module, retrained, "the retrained model", channel)
    if not math.isfinite(after.scores["loss"]):
        raise divergence("The retrained model's loss is not finite")
    if not plan.spec.head and after.scores["loss"] > before.scores["loss"]:
        detail = f"The loss rose from {before.scores['loss']:.4g} to {after.scores['loss']:.4g}. Try a lower rate."
        channel.send(Report(warnings=[Notice(code="got_worse", detail=detail)]))
    requirements.check(plan.spec.require, before.scores, after.scores)
    outcome = Outcome(
        before=None if plan.spec.head else before.finite_scores(),
        after=after.finite_scores(),
        measured_on="validation" if plan.validation else "train",
        improved=not after.scores["loss"] >= before.scores["loss"],
        trained_weights=plan.trained_in_file,
        best_epoch=best_epoch,
        **dict(after.breakdown()),
    )
    return Retrained(ModelFile(path, Survey(retrained).describe(), retrained.zipped), outcome)


def _check_and_measure(plan: Plan, module: OnnxModule, model: OnnxFile, what: str, channel: Channel) -> Measured:
    judge = judge_for(model, plan.readings)
    if judge.warning:
        channel.send(Report(warnings=[judge.warning]))
    verify(plan, module, model, judge, what)
    return evaluate_file(plan, module, judge, plan.measured)
