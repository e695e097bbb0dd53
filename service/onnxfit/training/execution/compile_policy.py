"""Takes a job from its eager step to a compiled one: at once, or when that promises to pay."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from onnxfit.errors import first_line
from onnxfit.graph.stored import Array
from onnxfit.planning.plan import Plan
from onnxfit.runtime.kernels.code_cache import CodeCache
from onnxfit.training.compiling import forecast
from onnxfit.training.compiling.compilation import Compilation
from onnxfit.training.compiling.forecast import Experience, StepProfile
from onnxfit.training.compiling.runners import Runner, RunnerMaker, runner_for
from onnxfit.training.compiling.tracing import NotCompilable, trace
from onnxfit.training.step.batches import Batches
from onnxfit.training.step.step import Step

_RISKED = 0.07  # the share of the time left that may go into a trace that comes to nothing
_WAITS_PER_RUN = 20  # on a single core, the compiler gets this many times the time that training gets
_RUNS_TO_JUDGE, _SLOWER = 3, 1.03
_MOST_PROFILES = 3
_MOST_BYTES_TO_UNDO = 2**27  # of state that is copied, so that a compiled step's first run may fail


@dataclass(frozen=True)
class CompileContext:
    cache: CodeCache
    scratch: Path
    threads: int  # that the job may use, for training and compiling together


class _Pace:
    """Seconds for a step, from the latest runs. The first run pays for warming up, so it does not count."""

    def __init__(self) -> None:
        self.runs = -1
        self._latest: deque[float] = deque(maxlen=9)

    @contextmanager
    def timing(self, steps: int) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.runs += 1
        if self.runs:
            self._latest.append((time.perf_counter() - start) / steps)

    @property
    def seconds(self) -> float:
        return statistics.median_low(self._latest)


class CompilePolicy:
    def __init__(
        self, plan: Plan, step: Step, eager: Runner, workshop: CompileContext, make_runner: RunnerMaker = runner_for
    ) -> None:
        self._make_runner = make_runner
        self.plan, self.step, self.eager, self.workshop = plan, step, eager, workshop
        self.compiled: Runner | None = None
        self.why_eager: str | None = None
        self._compilation: Compilation | None = None
        self._eager_pace, self._compiled_pace = _Pace(), _Pace()
        self._is_open = plan.spec.compile == "auto" and forecast.may_gain(plan, step.device)  # to a change of runner
        self._tracing_seconds = forecast.tracing_seconds(plan) if self._is_open else 0.0
        self._expected_seconds: float | None = None  # of a compiled step
        self._profiles = 0

    def wait_until_compiled(self, should_stop: Callable[[], bool]) -> None:
        if should_stop():
            return
        with self._giving_up_on_failure():
            compilation = self._trace()
            if not self._adopt(compilation):
                compilation.start()
                while not (should_stop() or (compilation.wait(0.1) and self._adopt(compilation))):
                    pass
        if should_stop():  # the signal may have ended the compiler too, which says nothing of the next attempt
            self.why_eager = None

    def run(self, batches: Batches, steps: Array, rates: Array) -> Array:
        if self.compiled and self._compiled_pace.runs < 0 and self._can_undo():
            return self._try_compiled(self.compiled, batches, steps, rates)
        if self.compiled:
            return self._run_compiled(self.compiled, batches, steps, rates)
        if not self._is_open:
            return self.eager.run(batches, steps, rates)
        if self._compilation and self._compilation.process:
            return self._run_beside_compiler(self._compilation, batches, steps, rates)
        if self._eager_pace.runs > 0:
            return self._run_and_decide(batches, steps, rates)
        with self._eager_pace.timing(len(steps)):
            measures = self.eager.run(batches, steps, rates)
        if self._eager_pace.runs > 0:
            self._follow_experience(int(steps[-1]) + 1)
        return measures

    def close(self) -> None:
        if compilation := self._compilation:
            compilation.stop()
            if self._compiled_pace.runs > 0:
                found = Experience(compilation.trace.key, compilation.trace.seconds, self._compiled_pace.seconds)
                found.keep(self.workshop.cache, self._form)

    @cached_property
    def _form(self) -> str:
        return forecast.form_of(self.plan, self.step.device)

    def _follow_experience(self, steps_done: int) -> None:
        """Where a job like this one has left its compiled step, only the trace has to be paid for."""
        cache = self.workshop.cache
        if (earlier := Experience.recall(cache, self._form)) is None:
            return
        self._expected_seconds = earlier.step_seconds
        if cache.has(earlier.key) and self._gain(steps_done) > earlier.tracing_seconds:
            with self._giving_up_on_failure():
                self._adopt(self._trace())

    def _run_and_decide(self, batches: Batches, steps: Array, rates: Array) -> Array:
        """The time left only shrinks, so what does not pay now never will, unless the first steps were too few."""
        done = int(steps[-1]) + 1
        tracing = 0 if self._compilation else self._tracing_seconds
        if self._seconds_left(done) * _RISKED < tracing or self._eager_pace.runs < 2:
            with self._eager_pace.timing(len(steps)):
                return self.eager.run(batches, steps, rates)
        if self._expected_seconds is None and self.step.device.type == "cuda":
            self._expected_seconds = forecast.seconds_on_gpu(self._eager_pace.seconds, batches, self.plan.train.padding)
        if self._expected_seconds is None:
            with StepProfile(batches, self.plan.train.padding) as profile:
                measures = self.eager.run(batches, steps, rates)
            self._profiles += 1
            if self._profiles < _MOST_PROFILES and profile.was_disturbed(self._eager_pace.seconds):
                return measures
            self._expected_seconds = profile.compiled_seconds(self._eager_pace.seconds)
        else:
            measures = self.eager.run(batches, steps, rates)
        self._is_open = False
        if self._gain(done) > 3 * tracing:
            with self._giving_up_on_failure():
                compilation = self._compilation or self._trace()
                self._is_open = self._adopt(compilation) or self._is_worth_compiling(compilation, done)
                if self._is_open and not self.compiled:
                    compilation.start()
        return measures

    def _is_worth_compiling(self, compilation: Compilation, steps_done: int) -> bool:
        seconds, left = forecast.compiling_seconds(compilation.trace), self._seconds_left(steps_done)
        threads = torch.get_num_threads()
        if threads < self.workshop.threads:  # a spare core costs the job nothing, so even a poor chance will do
            return left > seconds / 2
        trained_meanwhile = seconds * (threads - 1) / threads
        return self._gain(steps_done) * (1 - trained_meanwhile / left) > seconds / threads

    def _run_beside_compiler(self, compilation: Compilation, batches: Batches, steps: Array, rates: Array) -> Array:
        threads, start = torch.get_num_threads(), time.perf_counter()
        torch.set_num_threads(max(1, min(threads, self.workshop.threads - 1)))
        try:
            measures = self.eager.run(batches, steps, rates)
        finally:
            torch.set_num_threads(threads)
        patience = min(1, _WAITS_PER_RUN * (time.perf_counter() - start)) if self.workshop.threads == 1 else 0
        with self._giving_up_on_failure():
            if compilation.wait(patience):
                self._adopt(compilation)
        return measures

    def _can_undo(self) -> bool:
        if self.step.team.size > 1:  # the others would have gone on
            return False
        return self.step.device.type == "cpu" and sum(each.nbytes for each in self.step.state()) <= _MOST_BYTES_TO_UNDO

    def _try_compiled(self, compiled: Runner, batches: Batches, steps: Array, rates: Array) -> Array:
        """If the data is at fault, the eager step fails too, and names the node."""
        state = self.step.state()
        before = [each.clone() for each in state]
        with self._giving_up_on_failure():
            return self._run_compiled(compiled, batches, steps, rates)
        for tensor, values in zip(state, before, strict=True):
            tensor.copy_(values)
        self.compiled = None
        return self.eager.run(batches, steps, rates)

    def _run_compiled(self, compiled: Runner, batches: Batches, steps: Array, rates: Array) -> Array:
        with self._compiled_pace.timing(len(steps)):
            measures = compiled.run(batches, steps, rates)
        if self._is_open and self._compiled_pace.runs >= _RUNS_TO_JUDGE:
            self._is_open = False
            if self._compiled_pace.seconds > _SLOWER * self._eager_pace.seconds:
                self.compiled = None
        return measures

    def _seconds_left(self, steps_done: int) -> float:
        """Of eager steps that a compiled one could replace. A short last batch is always eager."""
        length = self.plan.length
        full = self.plan.train.rows_per_epoch // length.rows_per_step / length.steps_per_epoch
        return (length.steps - steps_done) * full * self._eager_pace.seconds

    def _gain(self, steps_done: int) -> float:
        assert self._expected_seconds is not None
        return self._seconds_left(steps_done) * (1 - self._expected_seconds / self._eager_pace.seconds)

    def _trace(self) -> Compilation:
        self._compilation = Compilation(trace(self.plan, self.step), self.workshop.cache, self.workshop.scratch)
        return self._compilation

    def _adopt(self, compilation: Compilation) -> bool:
        if compiled := compilation.load():
            self.compiled = self._make_runner(self.step, compilation.trace, compiled)
        return compiled is not None

    @contextmanager
    def _giving_up_on_failure(self) -> Iterator[None]:
        try:
            yield
        except NotCompilable as reason:
            self.why_eager, self._is_open = str(reason), False
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # such as a full disk, or a check in the compiler's own code
            self.why_eager, self._is_open = f"the compiled step failed: {first_line(error)}", False
