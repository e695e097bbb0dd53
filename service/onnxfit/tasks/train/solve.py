"""Fits a job's weights with the L-BFGS solver: choose the `pull`, restore, and run epochs until it converges."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from onnxfit.planning.plan import Plan
from onnxfit.runtime.module import OnnxModule
from onnxfit.schemas.descriptions import Phase, Progress
from onnxfit.schemas.job_protocol import CurvePoints, Report
from onnxfit.spec import Lbfgs
from onnxfit.system.allocator import keeping_freed_memory
from onnxfit.system.liveness import Stopped
from onnxfit.tasks.train.context import Attempt
from onnxfit.tasks.train.reporting import PhaseReporter, ReportTimers, curve_points
from onnxfit.training.early_stopping import Snapshot
from onnxfit.training.listeners import EpochDone, StepsDone
from onnxfit.training.solving import checkpoint
from onnxfit.training.solving.rows import FeatureReader
from onnxfit.training.solving.solver import Solver
from onnxfit.training.torch_setup import solver_threads
from onnxfit.training.trunk import without_trunk


class SolverFitter:
    """A `Fitter` that runs L-BFGS. The job's own run and its folds are solved together."""

    def __init__(self, plan: Plan, module: OnnxModule, attempt: Attempt) -> None:
        self.best_epoch: int | None = None  # the solver never goes back to an earlier epoch
        self._plan, self._module, self._attempt = plan, module, attempt
        self._changing = {name: module.weights[name] for name in plan.changing}
        self._origin = attempt.origin_of(plan)
        self._solver: Solver | None = None
        self._folds: list[Snapshot] = []
        self._while_solving = ExitStack()

    def choose_settings(self) -> None:
        plan, module, attempt, assignment = self._plan, self._module, self._attempt, self._attempt.assignment
        if attempt.stop_requested():
            raise Stopped
        earlier = attempt.earlier
        if earlier:  # the number of threads changes how sums are rounded
            torch.set_num_threads(earlier.threads)
        else:
            torch.set_num_threads(solver_threads(plan, assignment.threads))
        self._while_solving.enter_context(keeping_freed_memory())
        if not earlier or earlier.cached_trunk:
            attempt.phases.begin(Phase.FROZEN_LAYERS)
            plan, module = without_trunk(plan, module, attempt.scratch, attempt.stop_requested)
        start = {}
        if plan.spec.resume_from:
            attempt.phases.begin(Phase.RESTORING)
            start = checkpoint.starting_weights(plan, self._origin, assignment.files[plan.spec.resume_from])
        attempt.phases.begin(Phase.FEATURES)
        self._solver = Solver(FeatureReader(plan, module, attempt.scratch, attempt.stop_requested), start)
        self._plan = _with_auto_resolved(self._solver, attempt.phases)

    def restore(self) -> None:
        assert self._solver is not None
        assignment, resume_from = self._attempt.assignment, self._plan.spec.resume_from
        self._attempt.phases.begin(Phase.RESTORING)
        if assignment.checkpoint:
            checkpoint.restore(self._solver, assignment.checkpoint)
        elif resume_from and checkpoint.is_same_job(self._plan, assignment.files[resume_from]):
            checkpoint.restore(self._solver, assignment.files[resume_from])

    def train(self) -> None:
        solver, attempt = self._solver, self._attempt
        assert solver is not None
        attempt.phases.begin(Phase.TRAINING)
        reporter = _SolverReporter(solver, self._plan, self._origin, attempt)
        attempt.channel.send(Report(reporter.progress(), spec=self._plan.spec))
        optimizer = self._plan.spec.optimizer
        assert isinstance(optimizer, Lbfgs)
        try:
            while not solver.is_finished:
                steps, epoch = solver.run_epoch(optimizer, reporter.on_pass)
                reporter.on_epoch(steps, epoch)
        except Stopped:
            reporter.save()
            raise
        attempt.phases.begin(Phase.SAVING)
        reporter.save()

        # The folds' weights are copied out now, so that the solver's features need not outlive training.
        for fold in range(len(self._plan.folds)):
            solver.load(fold)
            self._folds.append(Snapshot(self._changing))
            self._folds[fold].take()
        solver.load(None)

    def close(self) -> None:
        self._solver = None  # before the allocator hands memory back
        self._while_solving.close()

    def train_folds(self) -> Iterator[int]:
        for fold, weights in enumerate(self._folds):
            weights.restore()
            yield fold


def _with_auto_resolved(solver: Solver, phases: PhaseReporter) -> Plan:
    """Return the solver's plan with a value for each `auto`. Choosing the `pull` takes trial runs."""
    plan, optimizer = solver.plan, solver.plan.spec.optimizer
    assert isinstance(optimizer, Lbfgs)
    chosen: dict[str, float] = {}
    if optimizer.learning_rate == "auto":
        chosen["learning_rate"] = 1.0
    if optimizer.pull == "auto":
        phases.begin(Phase.TRYING_PULLS)
        chosen["pull"] = solver.best_pull(lambda trial: phases.show_trial(trial, 0, 1))
    update = {"optimizer": optimizer.model_copy(update=chosen), "compile": "off"}
    if plan.spec.device == "auto":
        update["device"] = solver.device.type
    return replace(plan, spec=plan.spec.model_copy(update=update))


class _SolverReporter:
    """Sends a solver's curves, progress and checkpoints to the job's supervisor. A pass counts as a step."""

    def __init__(self, solver: Solver, plan: Plan, origin: str, attempt: Attempt) -> None:
        self._solver, self._plan, self._origin, self._attempt = solver, plan, origin, attempt
        self._saved_at = solver.state.passes if attempt.assignment.checkpoint else 0
        self._started = time.monotonic()
        self._passes_at_start = solver.state.passes
        self._timers = ReportTimers(attempt.assignment)
        self._curves: list[CurvePoints] = []
        self._loss: float | None = None

    def on_epoch(self, steps: StepsDone, epoch: EpochDone) -> None:
        self._curves += curve_points([steps], [epoch])
        self._loss = epoch.values["train/loss"]
        if self._timers.checkpoint_is_due() and not self._solver.is_finished:
            self.save()
            self._timers.saved()

    def save(self) -> None:
        """Report, with a checkpoint if an epoch has ended since the last one."""
        passes = self._solver.state.passes
        path = None
        if passes != self._saved_at:
            self._saved_at = passes
            path = self._attempt.scratch / f"checkpoint-{passes}.safetensors"
            checkpoint.save(self._solver, self._plan, self._origin, path)
        self._report(saved=path)

    def progress(self, epoch_passes: int = 0) -> Progress:
        """Return the job's progress, with `epoch_passes` done in an epoch that has not ended."""
        state, length = self._solver.state, self._plan.length
        passes = state.passes + epoch_passes
        speed = (passes - self._passes_at_start) * length.rows_per_step / (time.monotonic() - self._started)
        epochs, steps = length.epochs, length.steps
        if self._solver.is_finished:  # it may have converged before the planned end
            epochs, steps = state.epochs, passes
        return Progress(
            epoch=state.epochs + bool(epoch_passes),
            epochs=epochs,
            step=passes,
            steps=steps,
            loss=self._loss,
            samples_per_second=speed or None,
        )

    def on_pass(self, epoch_passes: int) -> None:
        if self._timers.report_is_due():
            self._report(epoch_passes)

    def _report(self, epoch_passes: int = 0, saved: Path | None = None) -> None:
        rows_trained = self._solver.state.passes * self._plan.length.rows_per_step
        self._attempt.channel.send(Report(self.progress(epoch_passes), rows_trained, self._curves, saved))
        self._curves = []
        self._timers.reported()
