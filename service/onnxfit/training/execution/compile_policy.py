"""Decides when a job on a GPU changes to its compiled step: at once, or when that promises to save time."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from pathlib import Path

import torch

from onnxfit.cpp.code_cache import CodeCache
from onnxfit.errors import first_line
from onnxfit.graph.stored import Array
from onnxfit.planning.plan import Plan
from onnxfit.training.compiling import forecast
from onnxfit.training.compiling.compilation import Compilation
from onnxfit.training.compiling.forecast import PastTimings
from onnxfit.training.compiling.runners import RunnerMaker
from onnxfit.training.compiling.tracing import trace
from onnxfit.training.step.batches import Batches
from onnxfit.training.step.runners import StepRunner
from onnxfit.training.step.step import NotCompilable, Step

_RISKED_SHARE = 0.07  # of the time left, that may go into a trace that comes to nothing
_LEAST_GAIN = 3  # for a trace to be tried, as a multiple of the time that tracing takes
_WAITS_PER_RUN = 20  # on a single core, the compiler gets this many times the time that training gets
_RUNS_TO_COMPARE = 3  # of the compiled step, before its speed is compared with the eager one's
_MOST_SLOWDOWN = 1.03  # a compiled step that takes longer than this, against the eager one, is dropped


class CompileState(Enum):
    """How far a job has come towards a compiled step."""

    REQUESTED = auto()  # `compile: on`, until the job has waited for the compiler
    WARMING_UP = auto()  # `compile: auto` starts here, and stays until one eager run has been timed
    DECIDING = auto()  # eager runs are timed, to forecast the gain
    COMPILING = auto()  # eager runs go on beside the compiler's process
    COMPARING = auto()  # compiled runs are timed against the eager ones
    COMPILED = auto()  # for the rest of the job
    EAGER = auto()  # for the rest of the job


# Where each state may lead. Any of them also leads to EAGER: if compiling fails, would not pay, or turns out slower.
_TRANSITIONS = {
    CompileState.REQUESTED: {CompileState.COMPILED},
    CompileState.WARMING_UP: {CompileState.DECIDING},
    CompileState.DECIDING: {CompileState.COMPILING, CompileState.COMPARING},  # the latter if the cache has the step
    CompileState.COMPILING: {CompileState.COMPARING},
    CompileState.COMPARING: {CompileState.COMPILED},
    CompileState.COMPILED: set(),
    CompileState.EAGER: set(),
}


@dataclass(frozen=True)
class CompileContext:
    """What a job needs in order to compile its step."""

    cache: CodeCache
    scratch: Path
    threads: int  # that the job may use, for training and compiling together


class _StepTimer:
    """Measures the seconds for a step, over the latest runs. The first run pays for warming up, and does not count."""

    def __init__(self) -> None:
        self.has_run = False
        self.timed_runs = 0
        self._latest: deque[float] = deque(maxlen=9)

    @contextmanager
    def timing(self, steps: int) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self.has_run:
            self.timed_runs += 1
            self._latest.append((time.perf_counter() - start) / steps)
        self.has_run = True

    @property
    def seconds(self) -> float:
        return statistics.median_low(self._latest)


class CompilePolicy:
    """A `StepRunner` that takes each run of steps eagerly or compiled, as its `state` says."""

    def __init__(
        self, plan: Plan, step: Step, eager: StepRunner, context: CompileContext, make_runner: RunnerMaker
    ) -> None:
        self.plan, self.step, self.eager, self.context = plan, step, eager, context
        self._make_runner = make_runner
        self.state = _first_state(plan)
        self.why_eager: str | None = None  # set if compiling has failed
        self._compilation: Compilation | None = None
        self._compiled: StepRunner | None = None
        self._eager_timer, self._compiled_timer = _StepTimer(), _StepTimer()
        self._tracing_seconds = forecast.tracing_seconds(plan) if self.state is CompileState.WARMING_UP else 0.0
        self._expected_seconds: float | None = None  # of a compiled step

    @property
    def is_compiled(self) -> bool:
        return self.state in (CompileState.COMPARING, CompileState.COMPILED)

    def run(self, batches: Batches, steps: Array, rates: Array) -> Array:
        if (batches.rows_of_all or batches.places.shape[1]) < self.plan.length.rows_per_step:
            return self.eager.run(batches, steps, rates)  # a short last batch
        match self.state:
            case CompileState.COMPILED | CompileState.COMPARING:
                return self._run_compiled(batches, steps, rates)
            case CompileState.EAGER | CompileState.REQUESTED:
                return self.eager.run(batches, steps, rates)
            case CompileState.WARMING_UP:
                return self._warm_up(batches, steps, rates)
            case CompileState.DECIDING:
                return self._run_and_decide(batches, steps, rates)
            case CompileState.COMPILING:
                return self._run_beside_compiler(batches, steps, rates)

    def close(self) -> None:
        """Stop the compiler, and leave the compiled step's timings for later jobs."""
        compilation = self._compilation
        if compilation is None:
            return
        compilation.stop()
        if self._compiled_timer.timed_runs:
            timings = PastTimings(compilation.trace.key, compilation.trace.seconds, self._compiled_timer.seconds)
            timings.save(self.context.cache, self._job_key)

    def enter(self, state: CompileState) -> None:
        """Change the state. Nothing else does."""
        assert state is CompileState.EAGER or state in _TRANSITIONS[self.state], f"{self.state} cannot lead to {state}"
        self.state = state
        if state is CompileState.EAGER:
            self._compiled = None

    # REQUESTED

    def prepare(self, should_stop: Callable[[], bool]) -> None:
        """With `compile: on`, load the compiled step from the cache, or else compile it and wait for that."""
        if self.state is not CompileState.REQUESTED or should_stop():
            return
        with self._eager_on_failure():
            compilation = self._trace()
            if not self._load(compilation, CompileState.COMPILED):
                compilation.start()
            while not (self.is_compiled or should_stop()):
                if compilation.wait(0.1):
                    self._load(compilation, CompileState.COMPILED)
        if should_stop():  # the signal may have ended the compiler too, which says nothing of the next attempt
            self.why_eager = None

    # WARMING_UP

    def _warm_up(self, batches: Batches, steps: Array, rates: Array) -> Array:
        with self._eager_timer.timing(len(steps)):
            measures = self.eager.run(batches, steps, rates)
        if self._eager_timer.timed_runs:
            self.enter(CompileState.DECIDING)
            self._follow_earlier_job(int(steps[-1]) + 1)
        return measures

    # DECIDING

    def _follow_earlier_job(self, steps_done: int) -> None:
        """Take the compiled step that a job like this one has left, if that gains more than the trace costs."""
        cache = self.context.cache
        earlier = PastTimings.load(cache, self._job_key)
        if earlier is None:
            return
        self._expected_seconds = earlier.step_seconds
        if cache.has(earlier.key) and self._gain(steps_done) > earlier.tracing_seconds:
            with self._eager_on_failure():
                self._load(self._trace(), CompileState.COMPARING)

    def _run_and_decide(self, batches: Batches, steps: Array, rates: Array) -> Array:
        """Run eagerly, and decide once the timings allow it.

        The time left only shrinks, so a job that is too short to risk a trace stays so, unless its first timings were
        too low. It therefore stays in this state, and goes on timing.
        """
        steps_done, padding = int(steps[-1]) + 1, self.plan.train.padding
        tracing_seconds = 0 if self._compilation else self._tracing_seconds
        is_too_short = self._seconds_left(steps_done) * _RISKED_SHARE < tracing_seconds
        if is_too_short or self._eager_timer.timed_runs < 2:
            with self._eager_timer.timing(len(steps)):
                return self.eager.run(batches, steps, rates)

        if self._expected_seconds is None:
            self._expected_seconds = forecast.compiled_seconds(self._eager_timer.seconds, batches, padding)
        measures = self.eager.run(batches, steps, rates)
        if self._gain(steps_done) > _LEAST_GAIN * tracing_seconds:
            self._load_or_start_compiler(steps_done)
        else:
            self.enter(CompileState.EAGER)
        return measures

    def _load_or_start_compiler(self, steps_done: int) -> None:
        with self._eager_on_failure():
            compilation = self._compilation or self._trace()
            if self._load(compilation, CompileState.COMPARING):
                return
            if self._is_worth_compiling(compilation, steps_done):
                compilation.start()
                self.enter(CompileState.COMPILING)
            else:
                self.enter(CompileState.EAGER)

    def _is_worth_compiling(self, compilation: Compilation, steps_done: int) -> bool:
        compiling_seconds = forecast.compiling_seconds(compilation.trace)
        seconds_left = self._seconds_left(steps_done)
        threads = torch.get_num_threads()
        if threads < self.context.threads:  # a spare core costs the job nothing, so even a poor chance will do
            return seconds_left > compiling_seconds / 2
        # The compiler takes one of the job's threads, and the steps that are taken meanwhile gain nothing.
        trained_meanwhile = compiling_seconds * (threads - 1) / threads
        return self._gain(steps_done) * (1 - trained_meanwhile / seconds_left) > compiling_seconds / threads

    def _seconds_left(self, steps_done: int) -> float:
        """The time of the eager steps that a compiled one could still replace. A short last batch is always eager."""
        length = self.plan.length
        full_share = self.plan.train.rows_per_epoch // length.rows_per_step / length.steps_per_epoch
        return (length.steps - steps_done) * full_share * self._eager_timer.seconds

    def _gain(self, steps_done: int) -> float:
        """The seconds that the rest of the job would save, if it ran compiled from now on."""
        assert self._expected_seconds is not None
        return self._seconds_left(steps_done) * (1 - self._expected_seconds / self._eager_timer.seconds)

    # COMPILING

    def _run_beside_compiler(self, batches: Batches, steps: Array, rates: Array) -> Array:
        """Run eagerly with a thread left free for the compiler, and take its step if that is ready."""
        assert self._compilation is not None
        threads = torch.get_num_threads()
        start = time.perf_counter()
        torch.set_num_threads(max(1, min(threads, self.context.threads - 1)))
        try:
            measures = self.eager.run(batches, steps, rates)
        finally:
            torch.set_num_threads(threads)
        wait_seconds = 0.0
        if self.context.threads == 1:
            wait_seconds = min(1, _WAITS_PER_RUN * (time.perf_counter() - start))
        with self._eager_on_failure():
            if self._compilation.wait(wait_seconds):
                self._load(self._compilation, CompileState.COMPARING)
        return measures

    # COMPARING and COMPILED

    def _run_compiled(self, batches: Batches, steps: Array, rates: Array) -> Array:
        assert self._compiled is not None
        with self._compiled_timer.timing(len(steps)):
            measures = self._compiled.run(batches, steps, rates)
        if self.state is CompileState.COMPARING and self._compiled_timer.timed_runs >= _RUNS_TO_COMPARE:
            is_slower = self._compiled_timer.seconds > _MOST_SLOWDOWN * self._eager_timer.seconds
            self.enter(CompileState.EAGER if is_slower else CompileState.COMPILED)
        return measures

    # Several states

    @cached_property
    def _job_key(self) -> str:
        return forecast.job_key(self.plan)

    def _trace(self) -> Compilation:
        self._compilation = Compilation(trace(self.plan, self.step), self.context.cache, self.context.scratch)
        return self._compilation

    def _load(self, compilation: Compilation, then: CompileState) -> bool:
        """If the step has been compiled, make its runner and enter the state `then`. Returns whether it has."""
        compiled = compilation.load()
        if compiled is None:
            return False
        self._compiled = self._make_runner(self.step, compilation.trace, compiled)
        self.enter(then)
        return True

    @contextmanager
    def _eager_on_failure(self) -> Iterator[None]:
        """Turn any failure but a lack of memory into the state EAGER, and note its reason."""
        try:
            yield
        except NotCompilable as reason:
            self.why_eager = str(reason)
            self.enter(CompileState.EAGER)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # such as a full disk, or a check in the compiler's own code
            self.why_eager = f"the compiled step failed: {first_line(error)}"
            self.enter(CompileState.EAGER)


def _first_state(plan: Plan) -> CompileState:
    if plan.spec.compile == "on":
        return CompileState.REQUESTED
    if plan.spec.compile == "auto" and forecast.may_gain(plan):
        return CompileState.WARMING_UP
    return CompileState.EAGER
