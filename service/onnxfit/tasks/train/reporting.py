"""Carries a trainer's curves, progress and checkpoints to the job's supervisor."""

import math
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from onnxfit.schemas.descriptions import Notice, Progress, Rank, RunProgress
from onnxfit.schemas.job_protocol import Assignment, Channel, CurvePoints, Report
from onnxfit.spec import JobSpec
from onnxfit.training import checkpoint
from onnxfit.training.listeners import EpochDone, Listener, StepsDone
from onnxfit.training.loop import Trainer

_MOST_TIME_SAVING = 0.2  # a large model waits longer between checkpoints, rather than spend more than this on them


class Reporter(Listener):
    def __init__(
        self,
        trainer: Trainer,
        channel: Channel,
        assignment: Assignment,
        origin: str,
        scratch: Path,
        places: list[tuple[str, str]],
    ) -> None:
        """`places` has each rank's host and device."""
        self.origin, self._places = origin, places
        self.trainer, self.channel, self.scratch = trainer, channel, scratch
        self.checkpoint_seconds, self.report_seconds = assignment.checkpoint_seconds, assignment.report_seconds
        self._steps: list[StepsDone] = []
        self._epochs: list[EpochDone] = []
        self._progress = trainer.plan.progress()
        self._told: set[str] = set()
        self._saved_at = self._position() if assignment.checkpoint and trainer.is_under_way else None  # as restored
        now = time.monotonic()
        self._next_report, self._next_checkpoint = now, now + self.checkpoint_seconds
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
        now = time.monotonic()
        # A retry keeps the curves up to its checkpoint's step, so that step's review must not come twice.
        if now >= self._next_checkpoint or self._saved_at == (self.trainer.steps_done, False):
            self.report(with_checkpoint=True)
            saving = time.monotonic() - now
            self._next_checkpoint = now + saving + max(self.checkpoint_seconds, saving / _MOST_TIME_SAVING)
        elif now >= self._next_report:
            self.report()

    def report(self, with_checkpoint: bool = False, spec: JobSpec | None = None) -> None:
        trainer, progress, path = self.trainer, self._progress, None
        self._measure_speed()
        if with_checkpoint and not self.is_saved:
            self._saved_at = self._position()
            checkpoint.save(trainer, self.origin, path := self.scratch / f"checkpoint-{trainer.steps_done}.safetensors")
        if self._steps:
            progress.loss = _finite(self._steps[-1].values["train/loss"].mean())
        if self._epochs and progress.loss is None:  # an attempt may begin with the end of an epoch, and take no step
            progress.loss = _finite(self._epochs[-1].values["train/loss"])
        curves = curve_points(self._steps, self._epochs)
        self._steps, self._epochs = [], []
        warnings, ranks = self._warnings(), self.ranks() if len(self._places) > 1 else None
        self.channel.send(Report(self.progress(), trainer.rows_trained, curves, path, spec, None, warnings, ranks))
        self._next_report = time.monotonic() + self.report_seconds

    def progress(self) -> Progress:
        trainer = self.trainer
        now = {"epoch": trainer.epoch, "step": trainer.steps_done, "compiled": trainer.engine.compiled}
        return self._progress.model_copy(update=now)

    def ranks(self) -> list[Rank]:
        standing = enumerate(zip(self._places, self.trainer.rows_by_rank.tolist(), strict=True))
        return [Rank(rank=rank, host=host, device=device, rows=rows) for rank, ((host, device), rows) in standing]

    def _position(self) -> tuple[int, bool]:
        """The steps taken, and whether the last one has been reviewed."""
        return self.trainer.steps_done, self.trainer.unreviewed is None

    def _measure_speed(self) -> None:
        seen = (time.monotonic(), self.trainer.steps_done, self.trainer.rows_trained)
        if self._last_seen and seen[1] > self._last_seen[1]:
            seconds, steps, rows = (now - then for now, then in zip(seen, self._last_seen, strict=True))
            self._progress.samples_per_second = rows / seconds
            self._progress.eta_seconds = (self._progress.steps - seen[1]) * seconds / steps
        self._last_seen = seen

    def _warnings(self) -> list[Notice]:
        why_eager, one_by_one = self.trainer.engine.why_eager, self.trainer.step.objective.network.one_by_one
        why_uncaptured, guard = self.trainer.engine.why_uncaptured, self.trainer.guard
        details = {
            "not_compiled": why_eager and f"The step runs eagerly: {why_eager}.",
            "not_captured": why_uncaptured and f"The step is not replayed as a CUDA graph: {why_uncaptured}.",
            "backed_off": guard and guard.account(),
            "not_batched": one_by_one and f"The model's batch size is fixed and {one_by_one}, so training is slow.",
        }
        new = [Notice(code=code, detail=text) for code, text in details.items() if text and code not in self._told]
        self._told.update(notice.code for notice in new)
        return new


class RunReporter:
    """Tells the supervisor how far the runs have got that are not the job's own: its trials and its folds."""

    def __init__(self, channel: Channel, report_seconds: float) -> None:
        self._channel, self._report_seconds = channel, report_seconds
        self._next_report: float | None = None

    def show(self, kind: str, number: int, step: int, steps: int) -> None:
        """`kind` is `trial` or `fold`."""
        if (now := time.monotonic()) >= (self._next_report or now):
            self._next_report = now + self._report_seconds
            self._channel.send(Report(run=RunProgress(**{kind: number}, run_step=step, run_steps=steps)))

    def close(self) -> None:
        if self._next_report is not None:
            self._channel.send(Report(run=RunProgress()))


def _finite(loss: float) -> float | None:
    return float(loss) if math.isfinite(loss) else None


def curve_points(steps: list[StepsDone], epochs: list[EpochDone]) -> list[CurvePoints]:
    return [*_step_curves(steps), *_epoch_curves(epochs)]


def _step_curves(events: list[StepsDone]) -> Iterator[CurvePoints]:
    if events:
        epochs = np.repeat([each.epoch for each in events], [len(each.steps) for each in events])
        steps = np.concatenate([each.steps for each in events])
        for name in events[0].values:
            yield CurvePoints(name, "step", epochs, steps, np.concatenate([each.values[name] for each in events]))


def _epoch_curves(events: list[EpochDone]) -> Iterator[CurvePoints]:
    """Not every epoch is validated."""
    for name in dict.fromkeys(name for each in events for name in each.values):
        points = [(each.epoch, each.step, each.values[name]) for each in events if name in each.values]
        yield CurvePoints(name, "epoch", *map(np.array, zip(*points, strict=True)))
