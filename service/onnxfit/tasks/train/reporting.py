"""Sends a job's phases, curves, progress and checkpoints to its supervisor."""

import math
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from onnxfit.schemas.descriptions import Activity, Notice, Phase, Progress, Rank
from onnxfit.schemas.job_protocol import Assignment, Channel, CurvePoints, Report
from onnxfit.spec import JobSpec
from onnxfit.training import checkpoint
from onnxfit.training.listeners import EpochDone, Listener, StepsDone
from onnxfit.training.loop import Trainer

_MOST_TIME_SAVING = 0.2  # a large model waits longer between checkpoints, rather than spend more than this on them
# These score rows now and then, which says nothing of how far they are.
_PHASES_OF_STEPS = (Phase.TRYING_RATES, Phase.TRYING_PULLS, Phase.TRAINING, Phase.FOLDS)


class ReportTimers:
    """Says when a job's next report and its next checkpoint are due."""

    def __init__(self, assignment: Assignment) -> None:
        self._report_seconds = assignment.report_seconds
        self._checkpoint_seconds = assignment.checkpoint_seconds
        now = time.monotonic()
        self._next_report = now
        self._next_checkpoint = now + self._checkpoint_seconds

    def report_is_due(self) -> bool:
        return time.monotonic() >= self._next_report

    def checkpoint_is_due(self) -> bool:
        return time.monotonic() >= self._next_checkpoint

    def reported(self) -> None:
        self._next_report = time.monotonic() + self._report_seconds

    def saved(self, least_wait: float = 0) -> None:
        self._next_checkpoint = time.monotonic() + max(self._checkpoint_seconds, least_wait)


class Reporter(Listener):
    """Listens to a `Trainer`, and sends reports and saves checkpoints when they are due."""

    def __init__(
        self,
        trainer: Trainer,
        channel: Channel,
        assignment: Assignment,
        origin: str,
        scratch: Path,
        places: list[tuple[str, str]],
    ) -> None:
        """`origin` is the uploaded model's hash, and `places` has each rank's host and device."""
        self.trainer, self.channel = trainer, channel
        self._origin, self._scratch, self._places = origin, scratch, places
        self._timers = ReportTimers(assignment)
        self._steps: list[StepsDone] = []  # these events have not been reported yet
        self._epochs: list[EpochDone] = []
        self._progress = trainer.plan.progress()
        self._warned_of: set[str] = set()
        self._saved_at: tuple[int, bool] | None = None
        if assignment.checkpoint and trainer.has_trained:  # it was just restored from that checkpoint
            self._saved_at = self._position()
        self._last_seen: tuple[float, int, int] | None = None  # the time, the steps and the rows

    @property
    def is_saved(self) -> bool:
        """Whether this job has a checkpoint of the trainer as it is."""
        return self._saved_at == self._position()

    def on_steps(self, event: StepsDone) -> None:
        if len(event.steps):
            self._steps.append(event)

    def on_epoch(self, event: EpochDone) -> None:
        self._epochs.append(event)

    def on_pause(self) -> None:
        if self.trainer.is_finished:  # the last report follows, with the checkpoint and the final spec in one
            return
        # The checkpoint may be from this very step, before its check and validation. It is replaced at once: a retry
        # keeps the curves up to the checkpoint's step, and would report that validation twice.
        if self._timers.checkpoint_is_due() or self._saved_at == (self.trainer.steps_done, False):
            started = time.monotonic()
            self.report(with_checkpoint=True)
            self._timers.saved(least_wait=(time.monotonic() - started) / _MOST_TIME_SAVING)
        elif self._timers.report_is_due():
            self.report()

    def report(self, with_checkpoint: bool = False, spec: JobSpec | None = None) -> None:
        """Send the progress, with the curves and warnings that are new since the last report."""
        trainer = self.trainer
        self._measure_speed()
        path = None
        if with_checkpoint and not self.is_saved:
            self._saved_at = self._position()
            path = self._scratch / f"checkpoint-{trainer.steps_done}.safetensors"
            checkpoint.save(trainer, self._origin, path)
        self._update_loss()
        curves = curve_points(self._steps, self._epochs)
        self._steps, self._epochs = [], []
        warnings = self._new_warnings()
        ranks = self.ranks() if len(self._places) > 1 else None
        self.channel.send(Report(self.progress(), trainer.rows_trained, curves, path, spec, None, warnings, ranks))
        self._timers.reported()

    def progress(self) -> Progress:
        trainer = self.trainer
        now = {"epoch": trainer.epoch, "step": trainer.steps_done, "compiled": trainer.engine.compiled}
        return self._progress.model_copy(update=now)

    def ranks(self) -> list[Rank]:
        by_rank = enumerate(zip(self._places, self.trainer.rows_by_rank.tolist(), strict=True))
        return [Rank(rank=rank, host=host, device=device, rows=rows) for rank, ((host, device), rows) in by_rank]

    def _position(self) -> tuple[int, bool]:
        """Return the steps taken, and whether the check and validation after the last one are done."""
        return self.trainer.steps_done, self.trainer.pending_rates is None

    def _update_loss(self) -> None:
        if self._steps:
            self._progress.loss = _finite(self._steps[-1].values["train/loss"].mean())
        if self._epochs and self._progress.loss is None:  # an attempt may begin at an epoch's end, and take no step
            self._progress.loss = _finite(self._epochs[-1].values["train/loss"])

    def _measure_speed(self) -> None:
        seen = (time.monotonic(), self.trainer.steps_done, self.trainer.rows_trained)
        if self._last_seen and seen[1] > self._last_seen[1]:
            seconds, steps, rows = (now - then for now, then in zip(seen, self._last_seen, strict=True))
            self._progress.samples_per_second = rows / seconds
            self._progress.eta_seconds = (self._progress.steps - seen[1]) * seconds / steps
        self._last_seen = seen

    def _new_warnings(self) -> list[Notice]:
        """Return each warning about the way that steps run, the first time that it applies."""
        engine, guard = self.trainer.engine, self.trainer.guard
        details = {}
        if engine.why_eager:
            details["not_compiled"] = f"The step runs eagerly: {engine.why_eager}."
        if engine.why_uncaptured:
            details["not_captured"] = f"The step is not replayed as a CUDA graph: {engine.why_uncaptured}."
        if guard and (warning := guard.warning()):
            details["backed_off"] = warning
        if cause := self.trainer.step.objective.network.one_by_one:
            details["not_batched"] = f"The model's batch size is fixed and {cause}, so training is slow."
        new = [Notice(code=code, detail=detail) for code, detail in details.items() if code not in self._warned_of]
        self._warned_of.update(details)
        return new


class PhaseReporter:
    """Says what an attempt is doing. A phase lasts until the next one begins.

    Naming a phase is cheap, as the supervisor stores only those that turn out to be long.
    """

    def __init__(self, channel: Channel, report_seconds: float) -> None:
        self._channel, self._report_seconds = channel, report_seconds
        self._phase: Phase | None = None
        self._began_at = self._next_report = time.monotonic()

    def begin(self, phase: Phase) -> None:
        if phase == self._phase:
            return
        now = time.monotonic()
        last_seconds = now - self._began_at if self._phase else None
        self._phase, self._began_at, self._next_report = phase, now, now
        self._channel.send(Report(activity=Activity(phase=phase), last_phase_seconds=last_seconds))

    def show_rows(self, done: int, total: int) -> None:
        """Report how far the phase's pass over rows has got, if a report is due."""
        if self._phase not in _PHASES_OF_STEPS:
            self._show(phase_rows_done=done, phase_rows=total)

    def show_trial(self, number: int, step: int, steps: int) -> None:
        """Report a trial's position, if a report is due."""
        self._show(trial=number, run_step=step, run_steps=steps)

    def show_fold(self, number: int, step: int, steps: int) -> None:
        """Report a fold's position, if a report is due."""
        self._show(fold=number, run_step=step, run_steps=steps)

    def _show(self, **position: int) -> None:
        if (now := time.monotonic()) >= self._next_report:
            self._next_report = now + self._report_seconds
            self._channel.send(Report(activity=Activity(phase=self._phase, **position)))


def _finite(loss: float) -> float | None:
    return float(loss) if math.isfinite(loss) else None


def curve_points(steps: list[StepsDone], epochs: list[EpochDone]) -> list[CurvePoints]:
    """Turn the trainer's events into one array of points for each curve."""
    return [*_step_curves(steps), *_epoch_curves(epochs)]


def _step_curves(events: list[StepsDone]) -> Iterator[CurvePoints]:
    if events:
        epochs = np.repeat([event.epoch for event in events], [len(event.steps) for event in events])
        steps = np.concatenate([event.steps for event in events])
        for name in events[0].values:
            yield CurvePoints(name, "step", epochs, steps, np.concatenate([event.values[name] for event in events]))


def _epoch_curves(events: list[EpochDone]) -> Iterator[CurvePoints]:
    """Yield each curve over the epochs that have a value for it, since not every epoch is validated."""
    for name in dict.fromkeys(name for event in events for name in event.values):
        points = [(event.epoch, event.step, event.values[name]) for event in events if name in event.values]
        yield CurvePoints(name, "epoch", *map(np.array, zip(*points, strict=True)))
