"""The part of an attempt that solves for the weights: choose the pull, restore, and take epochs until it converges."""

import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from onnxfit.planning.plan import Plan
from onnxfit.runtime.module import OnnxModule
from onnxfit.schemas.descriptions import Progress
from onnxfit.schemas.job_protocol import Assignment, Channel, CurvePoints, Report
from onnxfit.spec import Lbfgs
from onnxfit.system.liveness import Stopped
from onnxfit.tasks.train.reporting import RunReporter, curve_points
from onnxfit.training.checkpoint import CheckpointHeader, origin_of
from onnxfit.training.solving import checkpoint
from onnxfit.training.solving.rows import FeatureReader
from onnxfit.training.solving.solver import Solver
from onnxfit.training.trunk import without_trunk


def solve(
    plan: Plan,
    module: OnnxModule,
    assignment: Assignment,
    earlier: CheckpointHeader | None,
    channel: Channel,
    scratch: Path,
) -> Solver:
    """Returns the finished solver, or raises `Stopped`."""
    if not earlier or earlier.cached_trunk:
        plan, module = without_trunk(plan, module, scratch, channel.stop_requested)
    origin, resume_from = origin_of(plan.source), plan.spec.resume_from
    start = checkpoint.starting_weights(plan, origin, assignment.files[resume_from]) if resume_from else {}
    solver = Solver(FeatureReader(plan, module, scratch, channel.stop_requested), start)
    plan = _with_every_choice(solver, assignment, channel)
    if assignment.checkpoint:
        checkpoint.restore(solver, assignment.checkpoint)
    elif resume_from and checkpoint.lies_on_the_way(plan, assignment.files[resume_from]):
        checkpoint.restore(solver, assignment.files[resume_from])

    epochs = _Epochs(solver, plan, origin, assignment, channel, scratch)
    channel.send(Report(epochs.progress(), spec=plan.spec))
    try:
        while not solver.is_finished:
            epochs.take_one()
    except Stopped:
        epochs.save()
        raise
    epochs.save()
    return solver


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
