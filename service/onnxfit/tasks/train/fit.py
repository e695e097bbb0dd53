"""The part of an attempt that every replica goes through: prepare, choose what is `auto`, restore, and train."""

import socket
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from onnxfit.errors import TrainingFailed, listed
from onnxfit.planning.plan import Plan
from onnxfit.planning.weights.groups import with_groups
from onnxfit.runtime.kernels.code_cache import CodeCache
from onnxfit.runtime.module import OnnxModule
from onnxfit.schemas.descriptions import Notice
from onnxfit.schemas.job_protocol import Assignment, Channel, Report
from onnxfit.system.liveness import Stopped
from onnxfit.tasks.train.reporting import Reporter, RunReporter
from onnxfit.training import checkpoint
from onnxfit.training.checkpoint import CheckpointHeader
from onnxfit.training.execution.compile_policy import CompileContext
from onnxfit.training.execution.engine import Engine
from onnxfit.training.loop import Trainer
from onnxfit.training.replicas.additivity import try_sharing
from onnxfit.training.team import Team
from onnxfit.training.trials.runs import RunSetup
from onnxfit.training.trials.search import search
from onnxfit.training.trunk import without_trunk


@dataclass(frozen=True)
class Trained:
    """A job whose last step has been taken. Its module holds the weights to return."""

    setup: RunSetup  # with every choice made
    best_epoch: int | None


def fit(
    plan: Plan,
    module: OnnxModule,
    team: Team,
    assignment: Assignment,
    earlier: CheckpointHeader | None,
    channel: Channel,
    scratch: Path,
) -> Trained:
    """Train to the end, or raise `Stopped`. The optimizer's state lives only during this call."""
    # An attempt that was stopped before its first step may have been stopped half way through any of the preparations.
    earlier = earlier if earlier and earlier.has_trained else None
    powers = [team.least(each) for each in try_sharing(plan, module).powers] if team.size > 1 else []
    setup = RunSetup(
        *_part_to_train(plan, module, team, earlier, channel, scratch), team, powers, channel.stop_requested
    )
    if plan.needs_trials:
        # A job that is stopped in its trials goes on with no rate, as far as the checkpoint before its first step.
        with suppress(Stopped), closing(RunReporter(channel, assignment.report_seconds)) as runs:
            setup = search(setup, partial(runs.show, "trial"))

    origin = checkpoint.origin_of(plan.source)
    workshop = CompileContext(CodeCache(assignment.cache_dir, assignment.cache_bytes), scratch, assignment.threads)
    places = list(zip(team.texts(socket.gethostname()), team.texts(str(module.options.device)), strict=True))
    with closing(setup.engine(workshop)) as engine:
        trainer = Trainer(setup.plan, engine)
        _get_ready(trainer, origin, assignment, assignment.checkpoint if earlier else None, channel)
        if trainer.is_under_way and not earlier and team.jointly(channel.stop_requested)():
            raise Stopped  # the job that it goes on from has this checkpoint, and the preparations may be half done
        setup = setup.with_groups([group.with_its_rate() for group in engine.step.groups])
        if team.leads:
            _lead(Reporter(trainer, channel, assignment, origin, scratch, places))
        else:
            _follow(trainer, channel)
    if not trainer.is_finished:
        raise Stopped
    if trainer.stopper:
        trainer.stopper.restore_best()
    return Trained(setup, trainer.stopper.standing.best_epoch if trainer.stopper else None)


def _get_ready(trainer: Trainer, origin: str, assignment: Assignment, own: Path | None, channel: Channel) -> None:
    """`own` is the checkpoint of an earlier attempt."""
    engine, resume_from = trainer.engine, trainer.plan.spec.resume_from
    if own:
        checkpoint.restore(trainer, own)
    elif resume_from:
        checkpoint.resume(trainer, origin, assignment.files[resume_from], assignment.resumes_cut_short)
    if not trainer.is_under_way:
        engine.calibrate()
        with suppress(Stopped):  # it goes on as far as the checkpoint before its first step
            trainer.note_the_start()
    if not trainer.is_finished:
        _tell_of_unrepeatable_operators(engine, channel)
        engine.prepare(channel.stop_requested)
        _tell_of_eager_followers(engine, channel)
        engine.rehearse()


def _tell_of_unrepeatable_operators(engine: Engine, channel: Channel) -> None:
    if operators := engine.unrepeatable_operators():
        detail = (
            f"On a GPU, torch adds up in no fixed order for {listed(operators)}. Another run of this job, or one that "
            "was interrupted, may differ by rounding. With `device: cpu` it repeats exactly."
        )
        channel.send(Report(warnings=[Notice(code="not_repeatable", detail=detail)]))


def _tell_of_eager_followers(engine: Engine, channel: Channel) -> None:
    reasons = engine.step.team.texts(engine.why_eager or "")
    if not reasons[0] and (rank := next((rank for rank, reason in enumerate(reasons) if reason), None)):
        detail = f"The step of replica {rank} runs eagerly: {reasons[rank]}."
        channel.send(Report(warnings=[Notice(code="not_compiled", detail=detail)]))


def _part_to_train(
    plan: Plan, module: OnnxModule, team: Team, earlier: CheckpointHeader | None, channel: Channel, scratch: Path
) -> tuple[Plan, OnnxModule]:
    """Whether a frozen trunk is cached also depends on the room on the disk, so a job keeps to its first choice."""
    if earlier and (not earlier.cached_trunk or (earlier.is_finished and not plan.folds)):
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
    if trainer.is_finished and reporter.is_saved:
        return
    spec = with_groups(trainer.plan.spec, [group.with_its_rate() for group in trainer.step.groups])
    channel.send(Report(reporter.progress(), spec=spec))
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
