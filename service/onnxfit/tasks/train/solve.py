"""Fits a job's weights with the solver: choose the pull, restore, and take epochs until it converges."""

import time
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import torch

from onnxfit.planning.plan import Plan
from onnxfit.runtime.module import OnnxModule
from onnxfit.schemas.descriptions import Progress
from onnxfit.schemas.job_protocol import Assignment, Channel, CurvePoints, Report
from onnxfit.spec import Lbfgs
from onnxfit.system.liveness import Stopped
from onnxfit.tasks.train.context import Attempt
from onnxfit.tasks.train.reporting import RunReporter, curve_points
from onnxfit.training.checkpoint import origin_of
from onnxfit.training.early_stopping import Snapshot
from onnxfit.training.solving import checkpoint
from onnxfit.training.solving.rows import FeatureReader
from onnxfit.training.solving.solver import Solver
from onnxfit.training.torch_setup import keeping_freed_memory, solver_threads
from onnxfit.training.trunk import without_trunk


class SolverFitter:
    """A `Fitter` that runs L-BFGS. The job's own run and its folds are solved together."""

    def __init__(self, plan: Plan, module: OnnxModule, attempt: Attempt) -> None:
        self.best_epoch: int | None = None  # it never goes back to an earlier one
        self._plan, self._module, self._attempt = plan, module, attempt
        self._changing = {name: module.weights[name] for name in plan.changing}
        self._origin = origin_of(plan.source)
        self._solver: Solver | None = None
        self._folds: list[Snapshot] = []
        self._while_solving = ExitStack()

    def choose_settings(self) -> None:
        plan, module, attempt, assignment = self._plan, self._module, self._attempt, self._attempt.assignment
        if attempt.stop_requested():
            raise Stopped
        earlier = attempt.earlier
        torch.set_num_threads(earlier.threads if earlier else solver_threads(plan, assignment.threads))
        self._while_solving.enter_context(keeping_freed_memory())
        if not earlier or earlier.cached_trunk:
            plan, module = without_trunk(plan, module, attempt.scratch, attempt.stop_requested)
        start = {}
        if plan.spec.resume_from:
            start = checkpoint.starting_weights(plan, self._origin, assignment.files[plan.spec.resume_from])
        self._solver = Solver(FeatureReader(plan, module, attempt.scratch, attempt.stop_requested), start)
        self._plan = _with_every_choice(self._solver, assignment, attempt.channel)

    def restore(self) -> None:
        assert self._solver is not None
        assignment, resume_from = self._attempt.assignment, self._plan.spec.resume_from
        if assignment.checkpoint:
            checkpoint.restore(self._solver, assignment.checkpoint)
        elif resume_from and checkpoint.lies_on_the_way(self._plan, assignment.files[resume_from]):
            checkpoint.restore(self._solver, assignment.files[resume_from])

    def train(self) -> None:
        solver, attempt = self._solver, self._attempt
        assert solver is not None
        epochs = _Epochs(solver, self._plan, self._origin, attempt.assignment, attempt.channel, attempt.scratch)
        attempt.channel.send(Report(epochs.progress(), spec=self._plan.spec))
        try:
            while not solver.is_finished:
                epochs.take_one()
        except Stopped:
            epochs.save()
            raise
        epochs.save()

        # The folds' weights are copied out now, so that the solver's features need not outlive training.
        for place in range(len(self._plan.folds)):
            solver.load(place)
            self._folds.append(Snapshot(self._changing))
            self._folds[place].take()
        solver.load(None)

    def close(self) -> None:
        self._solver = None  # before the allocator hands memory back
        self._while_solving.close()

    def train_fold(self, place: int) -> None:
        self._folds[place].restore()


def _with_every_choice(solver: Solver, assignment: Assignment, channel: Channel) -> Plan:
    plan, optimizer = solver.plan, solver.plan.spec.optimizer
    assert isinstance(optimizer, Lbfgs)
    chosen: dict[str, float] = {}
    if optimizer.learning_rate == "auto":
        chosen["learning_rate"] = 1.0
    if optimizer.pull == "auto":
        with closing(RunReporter(channel, assignment.report_seconds)) as runs:
            chosen["pull"] = solver.best_pull(lambda trial: runs.show("trial", trial, 0, 1))
    made = {"optimizer": optimizer.model_copy(update=chosen), "compile": "off"}
    if plan.spec.device == "auto":
        made["device"] = solver.device.type
    return replace(plan, spec=plan.spec.model_copy(update=made))


class _Epochs:
    """Takes a solver's epochs, and carries their curves, progress and checkpoints to the job's supervisor."""

    def __init__(
        self, solver: Solver, plan: Plan, origin: str, assignment: Assignment, channel: Channel, scratch: Path
    ) -> None:
        self._solver, self._plan, self._origin = solver, plan, origin
        self._assignment, self._channel, self._scratch = assignment, channel, scratch
        self._saved_at = solver.state.passes if assignment.checkpoint else 0
        self._started, self._passes_at_start = time.monotonic(), solver.state.passes
        self._next_report, self._next_checkpoint = self._started, self._started + assignment.checkpoint_seconds
        self._curves: list[CurvePoints] = []
        self._loss: float | None = None

    def take_one(self) -> None:
        optimizer = self._plan.spec.optimizer
        assert isinstance(optimizer, Lbfgs)
        steps, epoch = self._solver.take_an_epoch(optimizer, self._on_pass)
        self._curves += curve_points([steps], [epoch])
        self._loss = epoch.values["train/loss"]
        if time.monotonic() >= self._next_checkpoint and not self._solver.is_finished:
            self.save()
            self._next_checkpoint = time.monotonic() + self._assignment.checkpoint_seconds

    def save(self) -> None:
        """Report, with a checkpoint if an epoch has ended since the last one."""
        passes, path = self._solver.state.passes, None
        if passes != self._saved_at:
            self._saved_at, path = passes, self._scratch / f"checkpoint-{passes}.safetensors"
            checkpoint.save(self._solver, self._plan, self._origin, path)
        self._report(saved=path)

    def progress(self, passes_under_way: int = 0) -> Progress:
        state, length = self._solver.state, self._plan.length
        passes, is_finished = state.passes + passes_under_way, self._solver.is_finished
        speed = (passes - self._passes_at_start) * length.rows_per_step / (time.monotonic() - self._started)
        return Progress(
            epoch=state.epochs + bool(passes_under_way),
            epochs=state.epochs if is_finished else length.epochs,
            step=passes,
            steps=passes if is_finished else length.steps,
            loss=self._loss,
            samples_per_second=speed or None,
        )

    def _on_pass(self, passes_under_way: int) -> None:
        if time.monotonic() >= self._next_report:
            self._report(passes_under_way)

    def _report(self, passes_under_way: int = 0, saved: Path | None = None) -> None:
        rows_trained = self._solver.state.passes * self._plan.length.rows_per_step
        self._channel.send(Report(self.progress(passes_under_way), rows_trained, self._curves, saved))
        self._curves, self._next_report = [], time.monotonic() + self._assignment.report_seconds
