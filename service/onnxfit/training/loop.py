"""The training loop: epochs of steps, with a divergence check, validation and early stopping between them."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnxfit.errors import TrainingFailed
from onnxfit.graph.stored import Array
from onnxfit.planning.examples import Examples
from onnxfit.planning.plan import Plan
from onnxfit.random_streams import Stream, generator
from onnxfit.spec import EarlyStopping
from onnxfit.system.liveness import Stopped
from onnxfit.training.divergence import DivergenceGuard
from onnxfit.training.early_stopping import EarlyStopper, Snapshot
from onnxfit.training.execution.engine import Engine
from onnxfit.training.listeners import EpochDone, Listener, StepsDone
from onnxfit.training.objective.tally import RunningMeans
from onnxfit.training.quantised.ranges import fit_ranges
from onnxfit.training.rare_objects import Oversampler
from onnxfit.training.step.runners import seed_random_operators

# Steps are taken in runs, so that gathering rows and calling listeners cost little even beside a very fast step.
_RUN_SECONDS = 0.05
_RUN_SECONDS_OF_REPLICAS = 0.5  # between two runs they wait for each other three times
_RUN_STEPS = 2**13
_GROWTH = 4  # the first runs are short, since the speed is not yet known
_NEVER_STOPPING = EarlyStopping(patience=2**53)  # tracks the best epoch, for `keep_best` alone
# A model's loss rises with its confidence, while its finds, rankings and texts still improve. Until it finds
# anything, only the loss tells.
_OF_FINDS, _LOSS_BESIDE_FINDS = ("map", "entity_f1", "ndcg_at_10", "spearman", "cer"), 0.01


class _StepRun(NamedTuple):
    """The result of one run of steps."""

    event: StepsDone
    last_rates: Array  # by weight group
    diverged: bool  # whether the last step's loss is not finite


class Trainer:
    """Runs a job's epochs, and holds its position in them. The `Engine` runs the steps themselves."""

    def __init__(self, plan: Plan, engine: Engine) -> None:
        self.plan, self.engine, self.step = plan, engine, engine.step
        self.steps_done = 0
        self.has_trained = False  # whether it has taken a step, or has restored the state after one
        self.pending_rates: Array | None = None  # the latest step's rates, until `_after_steps` has finished with it
        self.rows_by_rank = np.zeros(self.step.team.size, np.int64)
        self.epoch_means = RunningMeans(self.step.curves.width)

        # Early stopping and the divergence guard share one copy of the best weights.
        stopping = _early_stopping(plan)
        changing = {name: self.step.module.weights[name] for name in plan.changing}
        self.best = Snapshot(changing if stopping or plan.spec.back_off else {})
        self.stopper: EarlyStopper | None = None
        if stopping:
            is_of_finds = stopping.metric in _OF_FINDS and not plan.spec.early_stopping
            share_of_loss = _LOSS_BESIDE_FINDS if is_of_finds else 0.0
            self.stopper = EarlyStopper(stopping, self.best, share_of_loss)
        self.guard: DivergenceGuard | None = None
        if plan.spec.back_off:
            self.guard = DivergenceGuard(plan, engine, self.best, takes_snapshots=not stopping)

        self._oversampler = Oversampler(plan.train, plan.spec.seed)
        self._run_length = 1
        self._run_seconds = _RUN_SECONDS if self.step.team.size == 1 else _RUN_SECONDS_OF_REPLICAS

    @property
    def rows_trained(self) -> int:
        return int(self.rows_by_rank.sum())

    @property
    def epoch(self) -> int:
        """The epoch of the latest step, counted from 1. It is 0 before the first step."""
        return -(-self.steps_done // self.plan.length.steps_per_epoch)

    @property
    def is_finished(self) -> bool:
        if self.pending_rates is not None:
            return False
        if self.stopper and self.stopper.is_out_of_patience:
            return True
        return self.steps_done >= self.plan.length.steps

    def record_baseline(self) -> None:
        """Score and copy the starting weights, so that they compete with those of every later epoch."""
        self.best.take()
        if self.stopper and self.plan.validation:
            seed_random_operators(self.step, self.steps_done)
            self.stopper.observe(self.epoch, self.engine.validation_scores())
        if self.guard:
            self.guard.record_baseline()

    def train(self, listeners: Sequence[Listener], should_stop: Callable[[], bool]) -> bool:
        """Train from `steps_done` to the end. Returns False if it was asked to stop first."""
        length = self.plan.length
        should_stop = self.step.team.jointly(should_stop)
        try:
            if self.pending_rates is not None:  # an earlier attempt was stopped during a check or a validation
                self._after_steps(listeners, diverged=False)

            while not self.is_finished:
                epoch = self.steps_done // length.steps_per_epoch + 1
                epoch_end = min(epoch * length.steps_per_epoch, length.steps)
                order = self._row_order(epoch)
                examples = self.plan.train.in_epoch(self.plan.spec.seed, epoch)

                while self.steps_done < epoch_end:
                    if should_stop():
                        return False
                    run = self._take_steps(examples, epoch, order, self._next_pause(epoch_end))
                    self.pending_rates = run.last_rates
                    for listener in listeners:
                        listener.on_steps(run.event)
                    self._after_steps(listeners, run.diverged)
        except Stopped:
            return False
        return True

    def _take_steps(self, examples: Examples, epoch: int, order: Array, end: int) -> _StepRun:
        """Take one run of steps, up to step `end` at the most. `order` has all the rows of the epoch."""
        started = time.perf_counter()

        # Choose the rows and the learning rates of each step.
        size = self.engine.batch_size
        remaining = order[self.steps_done % self.plan.length.steps_per_epoch * size :]
        count = min(self._run_length, end - self.steps_done, len(remaining) // size)
        count = max(1, count)  # a short last batch is a run of its own
        rows = remaining[: count * size].reshape(count, -1)
        steps = np.arange(self.steps_done, self.steps_done + count)
        rates = self._rates(epoch, steps)

        # Forward, backward and update, for each step.
        following = remaining[rows.size : 2 * rows.size]  # these may be prefetched
        batches = self.engine.feeder.batches(examples, rows, following)
        measures = self.engine.run(batches, steps, rates)

        # Count the steps, up to the first one whose loss is not finite.
        diverged = not np.isfinite(measures).all()
        if diverged:
            count = int(np.isfinite(measures).all(axis=(1, 2)).argmin()) + 1
        if diverged and self.guard:  # it will undo that step
            self.epoch_means.add(measures[: count - 1])
        else:
            self.epoch_means.add(measures[:count])
        self.steps_done += count
        self.has_trained = True
        self.rows_by_rank += count * self.step.rows_by_rank(rows.shape[1])
        self._adapt_run_length(count, time.perf_counter() - started)

        # A step in which no row has any weight is skipped, and gets no point on the curves.
        taken = slice(count) if batches.counted is None else np.flatnonzero(batches.counted[:count])
        values = self.step.curves.named(measures[taken, 0]) | self._rate_curves(rates[taken].T)
        return _StepRun(StepsDone(epoch, steps[taken] + 1, values), rates[count - 1], diverged)

    def _after_steps(self, listeners: Sequence[Listener], diverged: bool) -> None:
        """Check for divergence, end the epoch if it is over, and let the listeners save a checkpoint.

        If this is stopped, `pending_rates` stays set, so that the next attempt begins here.
        """
        assert self.pending_rates is not None
        length = self.plan.length
        if not diverged and self._is_about_to_be_scored():
            fit_ranges(self.plan, self.step.module)
        if self.guard:
            diverged = not self.guard.recover(self.steps_done, diverged)
        if diverged or self.steps_done % length.steps_per_epoch == 0 or self.steps_done == length.steps:
            event = self._end_epoch(self.epoch, self.pending_rates, validate=not diverged)
            for listener in listeners:
                listener.on_epoch(event)
        if diverged:
            raise divergence(f"The loss stopped being finite at step {self.steps_done}, in epoch {self.epoch}")
        self.pending_rates = None
        for listener in listeners:
            listener.on_pause()

    def _end_epoch(self, epoch: int, rates: Array, validate: bool) -> EpochDone:
        """Validate if that is due, and pass the epoch's scores to early stopping and the schedulers."""
        plan = self.plan
        values = self.step.curves.named(self.epoch_means.means()) | self._rate_curves(rates)
        if validate and plan.validation and self._is_time_to_validate():
            seed_random_operators(self.step, self.steps_done)  # some models use random operators in inference too
            scores = self.engine.validation_scores()
            values |= {f"validation/{name}": np.array(score) for name, score in scores.items()}
            if self.stopper:
                self.stopper.observe(epoch, scores)
        self.epoch_means = RunningMeans(self.step.curves.width)  # only now, as the validation may be stopped

        monitored = "validation/loss" if plan.validation else "train/loss"
        if monitored in values:
            for group in self.step.groups:
                group.scheduler.observe(float(values[monitored]))
        return EpochDone(epoch, self.steps_done, {name: float(value) for name, value in values.items()})

    def _is_time_to_validate(self) -> bool:
        plan = self.plan
        every = plan.spec.split.every_epochs if plan.spec.split else 1
        return self.steps_done % (every * plan.length.steps_per_epoch) == 0 or self.steps_done == plan.length.steps

    def _is_about_to_be_scored(self) -> bool:
        """Whether the job ends, validates or is checked by the guard after this step."""
        is_checked = self.guard is not None and self.guard.checks_at(self.steps_done)
        is_validated = self.plan.validation is not None and self._is_time_to_validate()
        return is_checked or is_validated or self.steps_done == self.plan.length.steps

    def _row_order(self, epoch: int) -> Array:
        """Return the epoch's rows in training order. That depends only on the seed and the epoch."""
        spec = self.plan.spec
        rows = self.plan.train.epoch_rows(spec.seed, epoch)
        if spec.oversample:
            rows = self._oversampler.oversample(rows, epoch)
        if not spec.shuffle:
            return rows
        return generator(spec.seed, Stream.EPOCH_ORDER, epoch).permutation(rows)

    def _next_pause(self, epoch_end: int) -> int:
        """Return the step that the next run must not pass: the epoch's end, or the guard's next check."""
        if not self.guard:
            return epoch_end
        return min(epoch_end, self.guard.next_check(self.steps_done))

    def _rates(self, epoch: int, steps: Array) -> Array:
        """Return the learning rates, as [steps, weight groups]."""
        rates = np.array([group.rate * group.scheduler.factors(epoch, steps) for group in self.step.groups]).T
        if self.guard:
            rates = rates * self.guard.state.factor
        return rates

    def _adapt_run_length(self, count: int, seconds: float) -> None:
        """Size the next run to take about `_run_seconds`, given that `count` steps took `seconds`."""
        # A run that was cut short by a pause says little about the speed, unless it was too slow even so.
        if count == self._run_length or seconds > self._run_seconds:
            fitting = int(count * self._run_seconds / seconds)
            most_fed = self.engine.feeder.most_steps(self.engine.batch_size) or _RUN_STEPS
            self._run_length = max(1, min(fitting, _RUN_STEPS, _GROWTH * count, most_fed))
        self._run_length = self.step.team.least(self._run_length)  # replicas must pause at the same step

    def _rate_curves(self, by_group: Array) -> dict[str, Any]:
        """Name the rates as curves: the first group's, and one for each group that the spec lists."""
        curves = {"learning_rate": by_group[0]}
        for group, rates in zip(self.plan.groups, by_group, strict=True):
            if group.place is not None:
                curves[f"learning_rate/{group.place}"] = rates
        return curves


def _early_stopping(plan: Plan) -> EarlyStopping | None:
    """Return the rule by which the best epoch is tracked, or None if the job tracks none."""
    if not plan.validation:
        return None
    if plan.spec.early_stopping:
        return plan.spec.early_stopping
    if not plan.spec.keep_best:
        return None
    of_finds = [metric for metric in _OF_FINDS if metric in plan.reported]
    if of_finds and len(plan.train.terms) == 1:
        return _NEVER_STOPPING.model_copy(update={"metric": of_finds[0]})
    # Without Dice in it, a segmenter's loss may be lowest while the model finds nothing.
    if "dice" in plan.reported and all(term.segments and term.spec.kind != "dice" for term in plan.train.terms):
        return _NEVER_STOPPING.model_copy(update={"metric": "dice"})
    return _NEVER_STOPPING


def divergence(what: str) -> TrainingFailed:
    """Make the error for a job that has diverged, from a sentence that says how."""
    return TrainingFailed(f"{what}. Lower `optimizer.learning_rate`, or scale the inputs and the target.", "diverged")
