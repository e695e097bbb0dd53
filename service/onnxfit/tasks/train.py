"""One attempt at a job: check the module, train it, write the file, and check that."""

import math
from contextlib import closing
from pathlib import Path

import numpy as np
import torch

from onnxfit.errors import TrainingFailed, listed
from onnxfit.graph.files import OnnxFile, open_model, write_back
from onnxfit.graph.judge import JudgeFailed
from onnxfit.messages import Assignment, Channel, ModelFile, Report, Retrained
from onnxfit.planning.groups import with_groups
from onnxfit.planning.plan import Plan
from onnxfit.planning.planner import make_plan
from onnxfit.planning.survey import Survey
from onnxfit.records import Evaluation, Notice, Scores
from onnxfit.runtime.interpreter import NodeFailed
from onnxfit.runtime.judging import judge_for
from onnxfit.runtime.module import OnnxModule
from onnxfit.tasks.reporting import Reporter
from onnxfit.training import checkpoint, requirements
from onnxfit.training.allocator import keeping_freed_memory
from onnxfit.training.compiling.cache import StepCache
from onnxfit.training.compiling.native import KernelFailed
from onnxfit.training.cuda.memory import batch_does_not_fit, out_of_memory_as, weights_do_not_fit
from onnxfit.training.cuda.precision import require_precision, training_in
from onnxfit.training.engine import Engine
from onnxfit.training.evaluation import Measured, evaluate_file
from onnxfit.training.hardware import choose_device, fastest_kernels, make_repeatable, useful_threads
from onnxfit.training.initialisation import initialise
from onnxfit.training.loop import Trainer, divergence
from onnxfit.training.network import build_module, trained_values
from onnxfit.training.rate_search import choose_rates
from onnxfit.training.step import Step
from onnxfit.training.switch import Workshop
from onnxfit.training.trunk import without_trunk
from onnxfit.training.verification import verify, verify_loss_graphs


def run(assignment: Assignment, channel: Channel, scratch: Path) -> Retrained | None:
    """None if it stopped on request."""
    try:
        with fastest_kernels(assignment.cache_dir):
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
    require_precision(device, assignment.spec.precision)
    plan = make_plan(assignment.spec, assignment.files, scratch)
    with out_of_memory_as(weights_do_not_fit()):
        module = build_module(plan, device)
    with out_of_memory_as(batch_does_not_fit(plan.spec.batch_size, plan.spec.accumulation, len(plan.train.rows))):
        return _train_and_check(plan, module, assignment, channel, scratch)


def _train_and_check(
    plan: Plan, module: OnnxModule, assignment: Assignment, channel: Channel, scratch: Path
) -> Retrained | None:
    device = module.options.device
    torch.set_num_threads(useful_threads(plan, module, assignment.threads))
    verify_loss_graphs(plan)
    what = "the model with its new head" if plan.spec.head else "the uploaded model"
    before = _check_and_measure(plan, module, plan.model, what, channel)
    if before.far_off and plan.spec.init == "keep" and not plan.spec.head:
        detail = (
            f"Before training, the model does far worse on {listed(before.far_off)} than a constant guess would. Its "
            "inputs may need the scaling or the column order that it was trained with, or the target other units."
        )
        channel.send(Report(warnings=[Notice(code="inputs_may_need_scaling", detail=detail)]))
    with keeping_freed_memory(), training_in(device, plan.spec.precision):
        finished, best_epoch = _train(plan, module, assignment, channel, scratch)
    if not finished:
        return None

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
    evaluation = Evaluation(
        before=None if plan.spec.head else _scores(before),
        after=_scores(after),
        measured_on="validation" if plan.validation else "train",
        improved=not after.scores["loss"] >= before.scores["loss"],
        trained_weights=plan.trained_in_file,
        best_epoch=best_epoch,
        per_class=after.classifier.per_class() if after.classifier else None,
    )
    return Retrained(ModelFile(path, Survey(retrained).describe(), retrained.zipped), evaluation)


def _train(
    plan: Plan, module: OnnxModule, assignment: Assignment, channel: Channel, scratch: Path
) -> tuple[bool, int | None]:
    """Whether it got to the end, and early stopping's best epoch. The optimizer's state lives only during this call."""
    origin, should_stop = checkpoint.origin_of(plan.source), channel.stop_requested
    workshop = Workshop(StepCache(assignment.cache_dir, assignment.cache_bytes), scratch, assignment.threads)
    if assignment.checkpoint:
        checkpoint.round_as_before(assignment.checkpoint)
    plan, module = without_trunk(plan, module, scratch, should_stop)
    with out_of_memory_as(weights_do_not_fit()):
        step = Step(plan, module)
    with closing(Engine(plan, step, workshop)) as engine:
        trainer = Trainer(plan, engine)
        if assignment.checkpoint:
            checkpoint.restore(trainer, assignment.checkpoint)
        elif plan.spec.resume_from:
            checkpoint.resume(trainer, origin, assignment.files[plan.spec.resume_from])
        else:
            initialise(plan, module)
        if not assignment.checkpoint:
            engine.step.calibrate(engine.batch(plan.train.rows[: engine.batch_size]))
        engine.prepare(should_stop)
        if any(group.rate is None for group in engine.step.groups):
            choose_rates(plan, engine, should_stop)
        spec = with_groups(plan.spec, [group.with_its_rate() for group in engine.step.groups])
        channel.send(Report(spec=spec))
        reporter = Reporter(trainer, channel, assignment.checkpoint_seconds, origin, scratch)
        try:
            finished = trainer.train([reporter], should_stop)
        except Exception:
            reporter.report()
            raise
        reporter.report(with_checkpoint=True)
        if not finished:
            return False, None
        choices = {"compile": "on" if engine.compiled else "off", "device": module.options.device.type}
        made = {field: choice for field, choice in choices.items() if getattr(spec, field) == "auto"}
        channel.send(Report(spec=spec.model_copy(update=made)))
    if trainer.stopper:
        trainer.stopper.restore_best()
    return True, trainer.stopper.standing.best_epoch if trainer.stopper else None


def _check_and_measure(plan: Plan, module: OnnxModule, model: OnnxFile, what: str, channel: Channel) -> Measured:
    judge = judge_for(model, plan.readings)
    if judge.warning:
        channel.send(Report(warnings=[judge.warning]))
    verify(plan, module, model, judge, what)
    return evaluate_file(plan, module, judge, plan.measured)


def _scores(measured: Measured) -> Scores:
    return Scores.model_validate(
        {name: each if math.isfinite(each) else None for name, each in measured.scores.items()}
    )
