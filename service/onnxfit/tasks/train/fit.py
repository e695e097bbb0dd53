"""Fits a job's weights by gradient steps. Every replica goes through all of this."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial

from onnxfit.errors import TrainingFailed, listed
from onnxfit.planning.plan import Plan
from onnxfit.planning.weights.groups import with_groups
from onnxfit.runtime.module import OnnxModule
from onnxfit.schemas.job_protocol import Channel, Report
from onnxfit.system.liveness import Stopped
from onnxfit.tasks.train.context import Attempt
from onnxfit.tasks.train.reporting import Reporter, RunReporter
from onnxfit.training import checkpoint
from onnxfit.training.cuda.precision import training_in
from onnxfit.training.execution.compile_policy import CompileContext
from onnxfit.training.execution.engine import Engine
from onnxfit.training.loop import Trainer
from onnxfit.training.replicas.additivity import try_sharing
from onnxfit.training.torch_setup import keeping_freed_memory
from onnxfit.training.trials.runs import RunSetup
from onnxfit.training.trials.search import search
from onnxfit.training.trunk import without_trunk


class GradientFitter:
    """A `Fitter` that runs the training loop of `training/loop.py`."""

    def __init__(self, plan: Plan, module: OnnxModule, attempt: Attempt) -> None:
        self.best_epoch: int | None = None
        self._attempt, self._team = attempt, attempt.team
        # An attempt that was stopped before its first step may have been stopped half way through any preparation.
        self._earlier = attempt.earlier if attempt.earlier and attempt.earlier.has_trained else None
        self._setup = RunSetup(plan, module, attempt.team, [], attempt.stop_requested)
        self._origin = checkpoint.origin_of(plan.source)
        self._trainer: Trainer | None = None
        self._while_training = ExitStack()

    def choose_settings(self) -> None:
        plan, module = self._setup.plan, self._setup.module
        self._while_training.enter_context(self._training_mode())
        powers = []
        if self._team.size > 1:
            powers = [self._team.least(each) for each in try_sharing(plan, module).powers]
        plan, module = self._without_frozen_trunk(plan, module)
        self._setup = replace(self._setup, plan=plan, module=module, powers=powers)
        if plan.needs_trials:
            # A job that is stopped in its trials goes on with no rate, as far as the checkpoint before its first step.
            with suppress(Stopped), closing(self._run_reporter()) as runs:
                self._setup = search(self._setup, partial(runs.show, "trial"))

    def restore(self) -> None:
        attempt, assignment, plan = self._attempt, self._attempt.assignment, self._setup.plan
        compiling = CompileContext(attempt.code_cache, attempt.scratch, assignment.threads)
        engine = self._while_training.enter_context(closing(self._setup.engine(compiling)))
        self._trainer = Trainer(plan, engine)
        if self._earlier and assignment.checkpoint:
            checkpoint.restore(self._trainer, assignment.checkpoint)
        elif plan.spec.resume_from:
            path = assignment.files[plan.spec.resume_from]
            checkpoint.resume(self._trainer, self._origin, path, assignment.resumes_cut_short)

    def train(self) -> None:
        trainer, team, attempt = self._trainer, self._team, self._attempt
        assert trainer is not None
        places = list(zip(team.texts(socket.gethostname()), team.texts(str(trainer.step.device)), strict=True))
        self._get_ready(trainer)
        if trainer.is_under_way and not self._earlier and team.jointly(attempt.stop_requested)():
            raise Stopped  # the job that it goes on from has this checkpoint, and the preparations may be half done
        self._setup = self._setup.with_groups([group.with_its_rate() for group in trainer.step.groups])

        if team.leads:
            _lead(Reporter(trainer, attempt.channel, attempt.assignment, self._origin, attempt.scratch, places))
        else:
            _follow(trainer, attempt.channel)
        if not trainer.is_finished:
            raise Stopped
        if trainer.stopper:
            trainer.stopper.restore_best()
            self.best_epoch = trainer.stopper.standing.best_epoch

    def close(self) -> None:
        self._trainer = None
        self._while_training.close()

    def train_fold(self, place: int) -> None:
        plan = self._setup.plan
        kept, _ = plan.fold(place)
        fold = self._setup.on_rows(kept)
        with self._training_mode(), closing(self._run_reporter()) as runs, closing(fold.engine()) as engine:
            fold.run(engine, partial(runs.show, "fold", place + 1), bool(plan.spec.back_off))

    @contextmanager
    def _training_mode(self) -> Iterator[None]:
        """The job's `precision`, and an allocator that suits steps. The checks of the result run outside this."""
        with keeping_freed_memory(), training_in(self._setup.module.options.device, self._setup.plan.spec.precision):
            yield

    def _run_reporter(self) -> RunReporter:
        return RunReporter(self._attempt.channel, self._attempt.assignment.report_seconds)

    def _without_frozen_trunk(self, plan: Plan, module: OnnxModule) -> tuple[Plan, OnnxModule]:
        """What is left to train once the frozen layers' results are cached, where that pays.

        That also depends on the room on the disk, so a later attempt keeps to the first one's choice.
        """
        attempt, earlier = self._attempt, self._earlier
        if earlier and (not earlier.cached_trunk or (earlier.is_finished and not plan.folds)):
            return plan, module
        rest, its_module = without_trunk(plan, module, attempt.scratch, attempt.stop_requested)
        if self._team.least(rest.whole is not None):  # all replicas, or none
            return rest, its_module
        if earlier and not attempt.stop_requested():
            attempt.warn(
                "rounds_differently",
                "After an interruption there was no room for the frozen layers' results, so the job went on without "
                "them. It is slower, and its numbers may differ from an undisturbed run's by rounding.",
            )
        return plan, module

    def _get_ready(self, trainer: Trainer) -> None:
        """Measure the starting weights, and with `compile: on`, wait for the compiler."""
        engine = trainer.engine
        if not trainer.is_under_way:
            engine.calibrate()
            with suppress(Stopped):  # it goes on as far as the checkpoint before its first step
                trainer.note_the_start()
        if trainer.is_finished:
            return
        if operators := engine.unrepeatable_operators():
            self._attempt.warn(
                "not_repeatable",
                f"On a GPU, torch adds up in no fixed order for {listed(operators)}. Another run of this job, or one "
                "that was interrupted, may differ by rounding. With `device: cpu` it repeats exactly.",
            )
        engine.prepare(self._attempt.stop_requested)
        self._warn_of_eager_followers(engine)
        engine.rehearse()

    def _warn_of_eager_followers(self, engine: Engine) -> None:
        """Only the first replica reports, so it tells of the first other one that could not compile."""
        reasons = self._team.texts(engine.why_eager or "")
        eager = [rank for rank, reason in enumerate(reasons) if reason]
        if eager and eager[0] != 0:
            self._attempt.warn("not_compiled", f"The step of replica {eager[0]} runs eagerly: {reasons[eager[0]]}.")


def _lead(reporter: Reporter) -> None:
    """Run the loop as the replica that reports curves, progress and checkpoints."""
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
        reporter.report()  # the curves that led to the failure
        raise
    choices = {"compile": "on" if trainer.engine.compiled else "off", "device": trainer.step.device.type}
    made = {field: choice for field, choice in choices.items() if getattr(spec, field) == "auto"}
    reporter.report(with_checkpoint=True, spec=spec.model_copy(update=made) if finished else None)


def _follow(trainer: Trainer, channel: Channel) -> None:
    """Run the loop as one of the other replicas."""
    try:
        trainer.train([], channel.stop_requested)
    except TrainingFailed as failure:
        if failure.code != "diverged":  # the leader tells of that, after the curves that led to it
            raise
