"""The part of an attempt that every replica goes through: prepare, restore, find the rate, and take the steps."""

import socket
from contextlib import closing
from pathlib import Path

from onnxfit.errors import TrainingFailed
from onnxfit.messages import Assignment, Channel, Report
from onnxfit.planning.groups import with_groups
from onnxfit.planning.plan import Plan
from onnxfit.records import Notice
from onnxfit.runtime.code_cache import CodeCache
from onnxfit.runtime.module import OnnxModule
from onnxfit.tasks.reporting import Reporter
from onnxfit.training import checkpoint, initialisation
from onnxfit.training.checkpoint import Outline
from onnxfit.training.cuda.memory import out_of_memory_as, weights_do_not_fit
from onnxfit.training.engine import Engine
from onnxfit.training.loop import Trainer
from onnxfit.training.rate_search import choose_rates
from onnxfit.training.replicas.additivity import try_sharing
from onnxfit.training.replicas.step import ReplicatedStep
from onnxfit.training.replicas.team import Team
from onnxfit.training.step import Step
from onnxfit.training.switch import Workshop
from onnxfit.training.trunk import without_trunk


def fit(
    plan: Plan,
    module: OnnxModule,
    team: Team,
    assignment: Assignment,
    earlier: Outline | None,
    channel: Channel,
    scratch: Path,
) -> tuple[bool, int | None]:
    """Whether it got to the end, and early stopping's best epoch. The optimizer's state lives only during this call."""
    # An attempt that was stopped before its first step may have been stopped half way through any of the preparations.
    earlier = earlier if earlier and earlier.has_trained else None
    powers = [team.least(each) for each in try_sharing(plan, module).powers] if team.size > 1 else []
    plan, module = _part_to_train(plan, module, team, earlier, channel, scratch)
    with out_of_memory_as(weights_do_not_fit()):
        step = ReplicatedStep(plan, module, team, powers) if team.size > 1 else Step(plan, module)
    origin = checkpoint.origin_of(plan.source)
    workshop = Workshop(CodeCache(assignment.cache_dir, assignment.cache_bytes), scratch, assignment.threads)
    places = list(zip(team.texts(socket.gethostname()), team.texts(str(step.device)), strict=True))
    with closing(Engine(plan, step, workshop)) as engine:
        trainer = Trainer(plan, engine)
        _get_ready(trainer, origin, assignment, assignment.checkpoint if earlier else None, channel)
        if team.leads:
            _lead(Reporter(trainer, channel, assignment, origin, scratch, places))
        else:
            _follow(trainer, channel)
    if not trainer.is_finished:
        return False, None
    if trainer.stopper:
        trainer.stopper.restore_best()
    return True, trainer.stopper.standing.best_epoch if trainer.stopper else None


def _get_ready(trainer: Trainer, origin: str, assignment: Assignment, own: Path | None, channel: Channel) -> None:
    """`own` is the checkpoint of an earlier attempt."""
    plan, engine, module = trainer.plan, trainer.engine, trainer.step.module

    def start_over() -> None:
        if plan.spec.resume_from:
            checkpoint.resume(trainer, origin, assignment.files[plan.spec.resume_from])
        else:
            initialisation.start_over(plan, module)

    if own:
        checkpoint.restore(trainer, own)
    else:
        if plan.spec.resume_from:
            start_over()
        else:
            initialisation.initialise(plan, module)
        engine.calibrate()
    if not trainer.is_finished:
        engine.prepare(channel.stop_requested)
        _tell_of_eager_followers(engine, channel)
        engine.rehearse()
        if any(group.rate is None for group in trainer.step.groups):
            choose_rates(plan, engine, start_over, trainer.step.team.jointly(channel.stop_requested))


def _tell_of_eager_followers(engine: Engine, channel: Channel) -> None:
    reasons = engine.step.team.texts(engine.why_eager or "")
    if not reasons[0] and (rank := next((rank for rank, reason in enumerate(reasons) if reason), None)):
        detail = f"The step of replica {rank} runs eagerly: {reasons[rank]}."
        channel.send(Report(warnings=[Notice(code="not_compiled", detail=detail)]))


def _part_to_train(
    plan: Plan, module: OnnxModule, team: Team, earlier: Outline | None, channel: Channel, scratch: Path
) -> tuple[Plan, OnnxModule]:
    """Whether a frozen trunk is cached also depends on the room on the disk, so a job keeps to its first choice."""
    if earlier and (earlier.is_finished or not earlier.cached_trunk):
        return plan, module
    rest = without_trunk(plan, module, scratch, channel.stop_requested)
    if team.least(rest[0].whole is not None):
        plan, module = rest
    if earlier and not plan.whole and not channel.stop_requested():
        detail = (
            "After an interruption there was no room for the frozen layers' results, so the job went on without them. "
            "It is slower, and its numbers may differ from an undisturbed run's by rounding."
        )
        channel.send(Report(warnings=[Notice(code="rounds_differently", detail=detail)]))
    return plan, module


def _lead(reporter: Reporter) -> None:
    trainer, channel = reporter.trainer, reporter.channel
    if trainer.step.team.size > 1:
        channel.send(Report(ranks=reporter.ranks()))
    if trainer.is_finished:
        return
    spec = with_groups(trainer.plan.spec, [group.with_its_rate() for group in trainer.step.groups])
    channel.send(Report(spec=spec))
    try:
        finished = trainer.train([reporter], channel.stop_requested)
    except Exception:
        reporter.report()
        raise
    choices = {"compile": "on" if trainer.engine.compiled else "off", "device": trainer.step.device.type}
    made = {field: choice for field, choice in choices.items() if getattr(spec, field) == "auto"}
    reporter.report(with_checkpoint=True, spec=spec.model_copy(update=made) if finished else None)


def _follow(trainer: Trainer, channel: Channel) -> None:
    try:
        trainer.train([], channel.stop_requested)
    except TrainingFailed as failure:
        if failure.code != "diverged":  # the leader tells of that, after the curves that led to it
            raise
