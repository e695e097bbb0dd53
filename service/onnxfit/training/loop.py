"""The training loop."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxfit.errors import TrainingFailed
from onnxfit.graph.stored import Array
from onnxfit.planning.examples import Examples
from onnxfit.planning.plan import Plan
from onnxfit.random_streams import Stream, generator
from onnxfit.spec import EarlyStopping
from onnxfit.system.liveness import Stopped
from onnxfit.training.compiling.runners import seed_draws
from onnxfit.training.divergence import DivergenceGuard
from onnxfit.training.early_stopping import EarlyStopper, Snapshot
from onnxfit.training.execution.engine import Engine
from onnxfit.training.listeners import EpochDone, Listener, StepsDone
from onnxfit.training.objective.tally import RunningMeans

# Steps are taken in runs, so that gathering rows and telling listeners cost little even beside a very fast step.
_RUN_SECONDS, _RUN_STEPS = 0.05, 2**13
_RUN_SECONDS_OF_REPLICAS = 0.5  # between two runs they wait for each other three times
_GROWTH = 4  # the first runs are short, so that `compile: auto` can decide early
_NEVER_STOPPING = EarlyStopping(patience=2**53)


class Trainer:
    def __init__(self, plan: Plan, engine: Engine) -> None:
        self.plan, self.engine, self.step = plan, engine, engine.step
        self.steps_done = 0
        self.is_under_way = False  # whether it has taken a step, or has taken over the state after one
        self.unreviewed: Array | None = None  # the latest step's rates, until all that follows that step is done
        self.rows_by_rank = np.zeros(self.step.team.size, np.int64)
        self.tally = RunningMeans(self.step.curves.width)  # of the epoch under way
        changing = {name: self.step.module.weights[name] for name in plan.changing}
        stopping = plan.spec.early_stopping or (_NEVER_STOPPING if plan.spec.keep_best else None)
        stopping = stopping if plan.validation else None
        self.best = Snapshot(changing if stopping or plan.spec.back_off else {})
        self.stopper = EarlyStopper(stopping, self.best) if stopping else None
        self.guard = (
            DivergenceGuard(plan, engine, self.best, takes_snapshots=not stopping) if plan.spec.back_off else None
        )
        self._run_length = 1
        self._run_seconds = _RUN_SECONDS if self.step.team.size == 1 else _RUN_SECONDS_OF_REPLICAS

    @property
    def rows_trained(self) -> int:
        return int(self.rows_by_rank.sum())

    @property
    def epoch(self) -> int:
        """That of the latest step."""
        return -(-self.steps_done // self.plan.length.steps_per_epoch)

    @property
    def is_finished(self) -> bool:
        is_at_the_end = self.steps_done >= self.plan.length.steps or bool(self.stopper and self.stopper.has_given_up)
        return is_at_the_end and self.unreviewed is None

    def note_the_start(self) -> None:
        """Let the weights as they are compete with those of every later epoch."""
        self.best.take()
        if self.stopper and self.plan.validation:
            seed_draws(self.step, self.steps_done)
            self.stopper.observe(self.epoch, self.engine.scores(self.plan.validation))
        if self.guard:
            self.guard.note_the_start()

    def train(self, listeners: Sequence[Listener], should_stop: Callable[[], bool]) -> bool:
        """Go on from `steps_done`. False if it was stopped before the end."""
        per_epoch, steps = self.plan.length.steps_per_epoch, self.plan.length.steps
        should_stop = self.step.team.jointly(should_stop)
        try:
            if self.unreviewed is not None:
                self._review(listeners, diverged=False)
            while not self.is_finished:
                epoch = self.steps_done // per_epoch + 1
                order, end = self._order(epoch), min(epoch * per_epoch, steps)
                examples = self.plan.train.in_epoch(self.plan.spec.seed, epoch)
                while self.steps_done < end:
                    if should_stop():
                        return False
                    pause = min(end, self.guard.next_check(self.steps_done)) if self.guard else end
                    event, self.unreviewed, diverged = self._take_steps(examples, epoch, order, pause)
                    for listener in listeners:
                        listener.on_steps(event)
                    self._review(listeners, diverged)
        except Stopped:
            return False
        return True

    def _review(self, listeners: Sequence[Listener], diverged: bool) -> None:
        """What follows a run of steps: the guard's check and the epoch's end. If it is stopped, it stays due."""
        assert self.unreviewed is not None
        length = self.plan.length
        if self.guard:
            diverged = not self.guard.recover(self.steps_done, diverged)
        if diverged or self.steps_done % length.steps_per_epoch == 0 or self.steps_done == length.steps:
            summary = self._end_epoch(self.epoch, self.unreviewed, validate=not diverged)
            for listener in listeners:
                listener.on_epoch(summary)
        if diverged:
            raise divergence(f"The loss stopped being finite at step {self.steps_done}, in epoch {self.epoch}")
        self.unreviewed = None
        for listener in listeners:
            listener.on_pause()

    def _order(self, epoch: int) -> Array:
        spec = self.plan.spec
        rows = self.plan.train.epoch_rows(spec.seed, epoch)
        return generator(spec.seed, Stream.EPOCH_ORDER, epoch).permutation(rows) if spec.shuffle else rows

    def _take_steps(self, examples: Examples, epoch: int, order: Array, end: int) -> tuple[StepsDone, Array, bool]:
        """One run. Also returns the rates of its last step, and whether that step's loss is no longer finite."""
        started, size = time.perf_counter(), self.engine.batch_size
        left = order[self.steps_done % self.plan.length.steps_per_epoch * size :]
        count = max(1, min(self._run_length, end - self.steps_done, len(left) // size))  # a short batch runs alone
        rows = left[: count * size].reshape(count, -1)
        steps = np.arange(self.steps_done, self.steps_done + count)
        rates = np.array([group.rate * group.scheduler.factors(epoch, steps) for group in self.step.groups]).T
        if self.guard:
            rates = rates * self.guard.state.factor
        batches = self.engine.feeder.batches(examples, rows, left[rows.size : 2 * rows.size])
        measures = self.engine.run(batches, steps, rates)
        if diverged := not np.isfinite(measures).all():
            count = int(np.isfinite(measures).all(axis=(1, 2)).argmin()) + 1
        self.tally.add(measures[: count - 1 if diverged and self.guard else count])  # a guard undoes that step
        self.steps_done += count
        self.is_under_way = True
        self.rows_by_rank += count * self.step.rows_by_rank(rows.shape[1])
        if count == self._run_length or time.perf_counter() - started > self._run_seconds:
            fitting = int(count * self._run_seconds / (time.perf_counter() - started))
            most = min(_RUN_STEPS, _GROWTH * count, self.engine.feeder.most_steps(size) or _RUN_STEPS)
            self._run_length = max(1, min(fitting, most))
        self._run_length = self.step.team.least(self._run_length)
        taken = slice(count) if batches.counted is None else np.flatnonzero(batches.counted[:count])
        values = self.step.curves.named(measures[taken, 0]) | self._rate_curves(rates[taken].T)
        return StepsDone(epoch, steps[taken] + 1, values), rates[count - 1], diverged

    def _rate_curves(self, by_group: Array) -> dict[str, Any]:
        places = [group.place for group in self.plan.groups]
        own = {
            f"learning_rate/{place}": rates for place, rates in zip(places, by_group, strict=True) if place is not None
        }
        return {"learning_rate": by_group[0], **own}

    def _end_epoch(self, epoch: int, rates: Array, validate: bool) -> EpochDone:
        plan = self.plan
        values = self.step.curves.named(self.tally.means()) | self._rate_curves(rates)
        every = plan.spec.split.every_epochs if plan.spec.split else 1
        if validate and plan.validation and (epoch % every == 0 or self.steps_done == plan.length.steps):
            seed_draws(self.step, self.steps_done)  # some models draw in inference too
            scores = self.engine.scores(plan.validation)
            values |= {f"validation/{name}": np.array(score) for name, score in scores.items()}
            if self.stopper:
                self.stopper.observe(epoch, scores)
        self.tally = RunningMeans(self.step.curves.width)  # only now, as the validation may be stopped
        if (watched := values.get("validation/loss" if plan.validation else "train/loss")) is not None:
            for group in self.step.groups:
                group.scheduler.observe(float(watched))
        return EpochDone(epoch, self.steps_done, {name: float(value) for name, value in values.items()})


def divergence(what: str) -> TrainingFailed:
    return TrainingFailed(f"{what}. Lower `optimizer.learning_rate`, or scale the inputs and the target.", "diverged")
