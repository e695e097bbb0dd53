"""Carries a trainer's curves, progress and checkpoints to the job's supervisor."""

import math
import time
from pathlib import Path
from typing import Literal

from onnxfit.messages import Channel, CurvePoints, Report
from onnxfit.records import Notice
from onnxfit.training import checkpoint
from onnxfit.training.listeners import EpochDone, Listener, StepsDone
from onnxfit.training.loop import Trainer

_REPORT_SECONDS = 0.2
_MOST_TIME_SAVING = 0.2  # a large model waits longer between checkpoints, rather than spend more than this on them


class Reporter(Listener):
    def __init__(
        self, trainer: Trainer, channel: Channel, checkpoint_seconds: float, origin: str, scratch: Path
    ) -> None:
        self.origin = origin
        self.trainer, self.channel, self.scratch = trainer, channel, scratch
        self.checkpoint_seconds = checkpoint_seconds
        self._curves: dict[tuple[str, str], CurvePoints] = {}
        self._progress = trainer.plan.progress()
        self._told: set[str] = set()
        self._saves = 0
        now = time.monotonic()
        self._next_report, self._next_checkpoint = now, now + checkpoint_seconds
        self._last_seen: tuple[float, int, int] | None = None  # the time, the steps and the rows

    def on_steps(self, event: StepsDone) -> None:
        if not (steps := event.steps.tolist()):
            return
        for name, values in event.values.items():
            self._add(name, "step", [event.epoch] * len(steps), steps, values.tolist())
        loss = float(event.values["train/loss"].mean())
        self._progress.loss = loss if math.isfinite(loss) else None

    def on_epoch(self, event: EpochDone) -> None:
        for name, value in event.values.items():
            self._add(name, "epoch", [event.epoch], [event.step], [value])

    def on_pause(self) -> None:
        now = time.monotonic()
        if now >= self._next_checkpoint:
            self.report(with_checkpoint=True)
            saving = time.monotonic() - now
            self._next_checkpoint = now + saving + max(self.checkpoint_seconds, saving / _MOST_TIME_SAVING)
        elif now >= self._next_report:
            self.report()

    def report(self, with_checkpoint: bool = False) -> None:
        trainer, progress, path = self.trainer, self._progress, None
        progress.epoch, progress.step, progress.compiled = trainer.epoch, trainer.steps_done, trainer.engine.compiled
        self._measure_speed()
        if with_checkpoint:
            self._saves += 1
            checkpoint.save(trainer, self.origin, path := self.scratch / f"checkpoint-{self._saves}.safetensors")
        curves, self._curves = list(self._curves.values()), {}
        self.channel.send(Report(progress.model_copy(), trainer.rows_trained, curves, path, warnings=self._warnings()))
        self._next_report = time.monotonic() + _REPORT_SECONDS

    def _add(
        self, name: str, per: Literal["epoch", "step"], epochs: list[int], steps: list[int], values: list[float]
    ) -> None:
        if (name, per) not in self._curves:
            self._curves[name, per] = CurvePoints(name, per, [], [], [])
        points = self._curves[name, per]
        points.epoch.extend(epochs)
        points.step.extend(steps)
        points.value.extend(values)

    def _measure_speed(self) -> None:
        seen = (time.monotonic(), self.trainer.steps_done, self.trainer.rows_trained)
        if self._last_seen and seen[1] > self._last_seen[1]:
            seconds, steps, rows = (now - then for now, then in zip(seen, self._last_seen, strict=True))
            self._progress.samples_per_second = rows / seconds
            self._progress.eta_seconds = (self._progress.steps - seen[1]) * seconds / steps
        self._last_seen = seen

    def _warnings(self) -> list[Notice]:
        why_eager, one_by_one = self.trainer.engine.why_eager, self.trainer.step.objective.network.one_by_one
        details = {
            "not_compiled": why_eager and f"The step runs eagerly: {why_eager}.",
            "not_batched": one_by_one and f"The model's batch size is fixed and {one_by_one}, so training is slow.",
        }
        new = [Notice(code=code, detail=text) for code, text in details.items() if text and code not in self._told]
        self._told.update(notice.code for notice in new)
        return new
