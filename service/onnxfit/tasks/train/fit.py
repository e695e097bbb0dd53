"""Fits a job's weights by gradient steps. Every replica runs all of this."""

import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial

from onnxfit.errors import TrainingFailed, listed
from onnxfit.planning.plan import Plan
from onnxfit.planning.weights.groups import with_groups
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.values import CPU
from onnxfit.schemas.descriptions import Phase
from onnxfit.schemas.job_protocol import Channel, Report
from onnxfit.spec import JobSpec
from onnxfit.system.allocator import keeping_freed_memory
from onnxfit.system.liveness import Stopped, stoppable
from onnxfit.tasks.train.context import Attempt
from onnxfit.tasks.train.reporting import PhaseReporter, Reporter
from onnxfit.training import checkpoint, resuming
from onnxfit.training.checkpoint import CheckpointHeader
from onnxfit.training.cuda.precision import training_in
from onnxfit.training.evaluation.scoring import Measurement, steps_known_to_join
from onnxfit.training.execution.compile_policy import CompileContext
from onnxfit.training.execution.engine import Engine
from onnxfit.training.execution.tapes import Tapes
from onnxfit.training.loop import Trainer
from onnxfit.training.quantised.merging import loss_from_merging
from onnxfit.training.quantised.validation import evaluate_as_a_file, is_validated_as_a_file
from onnxfit.training.replicas.additivity import probe_additivity
from onnxfit.training.torch_setup import gains_from_a_tape
from onnxfit.training.trials.runs import RunSetup
from onnxfit.training.trials.search import search
from onnxfit.training.trunk import without_trunk


class GradientFitter:
    """A `Fitter` that runs the training loop of `training/loop.py`."""

    def __init__(self, plan: Plan, module: OnnxModule, attempt: Attempt) -> None:
        self.best_epoch: int | None = None
        self._attempt, self._team = attempt, attempt.team
        # A checkpoint from before the first step may hold a half-done preparation, so such an attempt starts afresh.
        self._earlier: CheckpointHeader | None = None
        if attempt.earlier and attempt.earlier.has_trained:
            self._earlier = attempt.earlier
        self._setup = RunSetup(plan, module, attempt.team, [], attempt.stop_requested)
        self._whole_module = module  # the setup's may come to be only the part after a frozen trunk
        self._origin = attempt.origin_of(plan)
        self._trainer: Trainer | None = None
        self._while_training = ExitStack()

    def choose_settings(self) -> None:
        plan, module = self._setup.plan, self._setup.module
        phases = self._attempt.phases
        phases.begin(Phase.PREPARING)
        self._while_training.enter_context(self._training_mode())
        powers = []
        if self._team.size > 1:
            # Taking the minimum makes all replicas agree on how their losses add up.
            powers = [self._team.least(power) for power in probe_additivity(plan, module).powers]
        plan, module = self._without_frozen_trunk(plan, module)
        self._setup = self._with_tapes(replace(self._setup, plan=plan, module=module, powers=powers))
        if plan.needs_trials:
            phases.begin(Phase.TRYING_RATES)
            # A job that is stopped during its trials continues without a rate, to save a checkpoint at step 0.
            with suppress(Stopped):
                self._setup = search(self._setup, phases.show_trial)
            self._setup = self._with_tapes(self._setup)  # for the length that they chose, as a later attempt will

    def restore(self) -> None:
        attempt, assignment, plan = self._attempt, self._attempt.assignment, self._setup.plan
        attempt.phases.begin(Phase.PREPARING)
        compile_context = CompileContext(attempt.code_cache, attempt.scratch, assignment.threads)
        engine = self._while_training.enter_context(closing(self._setup.engine(compile_context, self._validation())))
        self._trainer = Trainer(plan, engine)
        if self._earlier and assignment.checkpoint:
            attempt.phases.begin(Phase.RESTORING)
            checkpoint.restore(self._trainer, assignment.checkpoint)
        elif plan.spec.resume_from:
            attempt.phases.begin(Phase.RESTORING)
            path = assignment.files[plan.spec.resume_from]
            resuming.resume(self._trainer, self._origin, path, assignment.resumes_cut_short)

    def train(self) -> None:
        trainer, team, attempt = self._trainer, self._team, self._attempt
        assert trainer is not None
        hosts = team.texts(socket.gethostname())
        devices = team.texts(str(trainer.step.device))
        places = list(zip(hosts, devices, strict=True))

        self._prepare(trainer)
        resumes_another_job = trainer.has_trained and not self._earlier
        if resumes_another_job and team.jointly(attempt.stop_requested)():
            raise Stopped  # save nothing: that job has this checkpoint, and the preparation may be half done
        self._setup = self._setup.with_groups([group.with_its_rate() for group in trainer.step.groups])

        attempt.phases.begin(Phase.TRAINING)
        if team.leads:
            reporter = Reporter(trainer, attempt.channel, attempt.assignment, self._origin, attempt.scratch, places)
            _lead(reporter, attempt.phases)
        else:
            _follow(trainer, attempt.channel)
        if not trainer.is_finished:
            raise Stopped
        if team.leads:
            self._warn_of_merging()
        if trainer.stopper:
            trainer.stopper.restore_best()
            self.best_epoch = trainer.stopper.state.best_epoch

    def close(self) -> None:
        self._trainer = None
        self._while_training.close()

    def train_folds(self) -> Iterator[int]:
        for fold in range(len(self._setup.plan.folds)):
            self._train_fold(fold)
            yield fold

    def _validation(self) -> Callable[[], Measurement] | None:
        """Return the means to validate a quantised model as a file. Any other is validated in torch."""
        plan = self._setup.plan
        whole = plan.whole or plan
        if whole.validation is None or not is_validated_as_a_file(plan):
            return None
        return partial(
            evaluate_as_a_file, self._whole_plan(), self._whole_module, whole.validation, self._attempt.scratch
        )

    def _whole_plan(self) -> Plan:
        """Return the plan for the whole model, with the choice of statistics that trials have made."""
        plan = self._setup.plan
        return replace(plan.whole, statistics=plan.statistics) if plan.whole else plan

    def _warn_of_merging(self) -> None:
        """Look at the last weights, since the best ones are the upload's if merging loses everything."""
        with stoppable(self._attempt.stop_requested):
            if warning := loss_from_merging(self._whole_plan(), self._whole_module, self._attempt.scratch):
                self._attempt.warn("lost_in_merging", warning)

    def _train_fold(self, fold: int) -> None:
        plan = self._setup.plan
        train_rows, _ = plan.fold(fold)
        setup = self._setup.on_rows(train_rows)
        with self._training_mode(), closing(setup.engine()) as engine:
            setup.run(engine, partial(self._attempt.phases.show_fold, fold + 1), bool(plan.spec.back_off))

    def _with_tapes(self, setup: RunSetup) -> RunSetup:
        """Decide whether the job's steps are compiled for the CPU. The module must hold the starting weights."""
        plan, module, spec = setup.plan, setup.module, setup.plan.spec
        is_wanted = module.options.device == CPU and spec.compile != "off"
        if not is_wanted or (spec.compile == "auto" and not gains_from_a_tape(plan, module)):
            return replace(setup, tapes=None, known_to_join=None)
        if setup.tapes:
            return setup
        known_to_join = steps_known_to_join(plan, module) if plan.validation or spec.back_off else None
        return replace(setup, tapes=Tapes(self._attempt.code_cache, self._attempt.scratch), known_to_join=known_to_join)

    @contextmanager
    def _training_mode(self) -> Iterator[None]:
        """Apply the job's `precision`, and tune the allocator for steps. The result check runs outside this."""
        with keeping_freed_memory(), training_in(self._setup.module.options.device, self._setup.plan.spec.precision):
            yield

    def _without_frozen_trunk(self, plan: Plan, module: OnnxModule) -> tuple[Plan, OnnxModule]:
        """Cache the frozen layers' results where that pays, and return what is left to train.

        The choice also depends on free disk space, so a later attempt repeats the first one's.
        """
        attempt, earlier = self._attempt, self._earlier
        if earlier and (not earlier.cached_trunk or (earlier.is_finished and not plan.folds)):
            return plan, module
        attempt.phases.begin(Phase.FROZEN_LAYERS)
        rest_plan, rest_module = without_trunk(plan, module, attempt.scratch, attempt.stop_requested)
        if self._team.least(rest_plan.whole is not None):  # all replicas, or none
            return rest_plan, rest_module
        if earlier and not attempt.stop_requested():
            attempt.warn(
                "rounds_differently",
                "After an interruption there was no room for the frozen layers' results, so the job went on without "
                "them. It is slower, and its numbers may differ from an undisturbed run's by rounding.",
            )
        return plan, module

    def _prepare(self, trainer: Trainer) -> None:
        """Measure the starting weights, and get the compiled step ready."""
        engine = trainer.engine
        if not trainer.has_trained:
            engine.calibrate()
            self._attempt.phases.begin(Phase.SCORING_START)
            with suppress(Stopped):  # a stopped job continues, to save a checkpoint at step 0
                trainer.record_baseline()
        if trainer.is_finished:
            return
        if operators := engine.unrepeatable_operators():
            self._attempt.warn(
                "not_repeatable",
                f"On a GPU, torch sums in no fixed order for {listed(operators)}. Another run of this job, or one "
                "that was interrupted, may differ by rounding. With `device: cpu` it repeats exactly.",
            )
        self._attempt.phases.begin(Phase.COMPILING)
        engine.prepare(self._attempt.stop_requested)
        self._warn_of_eager_followers(engine)
        self._attempt.phases.begin(Phase.PREPARING)
        engine.try_vmap()

    def _warn_of_eager_followers(self, engine: Engine) -> None:
        """Warn on behalf of the first other replica that could not compile, since only the leader reports."""
        reasons = self._team.texts(engine.why_eager or "")
        eager = [rank for rank, reason in enumerate(reasons) if reason]
        if eager and eager[0] != 0:
            self._attempt.warn("not_compiled", f"The step of replica {eager[0]} runs eagerly: {reasons[eager[0]]}.")


def _lead(reporter: Reporter, phases: PhaseReporter) -> None:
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
    phases.begin(Phase.SAVING)
    if finished:
        reporter.report(with_checkpoint=True, spec=_with_final_choices(spec, trainer))
    else:
        reporter.report(with_checkpoint=True)


def _with_final_choices(spec: JobSpec, trainer: Trainer) -> JobSpec:
    """Replace `auto` in `compile` and `device` with what the job ended up using."""
    used = {"compile": "on" if trainer.engine.compiled else "off", "device": trainer.step.device.type}
    return spec.model_copy(update={field: choice for field, choice in used.items() if getattr(spec, field) == "auto"})


def _follow(trainer: Trainer, channel: Channel) -> None:
    """Run the loop as one of the other replicas."""
    try:
        trainer.train([], channel.stop_requested)
    except TrainingFailed as failure:
        if failure.code != "diverged":  # the leader reports that, after the curves that led to it
            raise
