"""Runs steps: eagerly, or compiled once that is ready and worth it."""

import time
from collections.abc import Callable, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnxfit.graph.stored import Array
from onnxfit.planning.plan import Plan
from onnxfit.training.compiler import Compilation, Compiled
from onnxfit.training.groups import NewRows
from onnxfit.training.network import on_device
from onnxfit.training.step import Step
from onnxfit.training.tracing import NotCompilable, trace

# What `auto` expects to pay, in seconds: a fixed part, and a part for each node of the model, or of its trace.
_TRACING, _COMPILING = (0.1, 0.01), (14.0, 0.04)
_UNROLLED = ("LSTM", "GRU", "RNN")  # a trace has every time step, where the eager step has one fused kernel


class Engine:
    def __init__(self, plan: Plan, step: Step, cache_dir: Path, scratch: Path) -> None:
        self.plan, self.step, self.cache_dir, self.scratch = plan, step, cache_dir, scratch
        self.batch_size = plan.length.rows_per_step
        self.why_eager: str | None = None  # set once compiling has been tried, and given up
        self._compiled: Compiled | None = None
        self._compilation: Compilation | None = None
        self._arguments: list[Tensor] = []
        self._tables: list[Tensor] = []
        self._eager_seconds = float("inf")  # for one step, at best
        self._eager_runs = 0
        recurrent = any(node.op_type in _UNROLLED for node in plan.program.graph.walk())
        self._eager_is_better = recurrent or bool(plan.train.padding)  # a compiled step computes all the padding
        self._nodes = plan.spec.accumulation * sum(1 for _ in plan.program.graph.walk())

    @property
    def compiled(self) -> bool:
        return self._compiled is not None

    def prepare(self, should_stop: Callable[[], bool]) -> None:
        """With `compile: on`, wait for the compiled step."""
        while self.plan.spec.compile == "on" and not (self._compiled or self.why_eager or should_stop()):
            self._advance(may_compile=True, patience=0.1)

    def close(self) -> None:
        if self._compilation:
            self._compilation.stop()
        self._compiled, self._arguments, self._tables = None, [], []

    def batch(self, rows: Array) -> list[Any]:
        """These rows as a step takes them, with the module set to training."""
        self.step.objective.network.train()
        return on_device(self.plan.train.take(rows), self.step.device)

    def run(self, arrays: list[Array], steps: Array, rates: Array) -> Array:
        """One step on each equal part of `arrays`. Returns the measures, as [steps, 2, width].

        A batch in which nothing counts is skipped, and its measures are zeros.
        """
        count, size = len(steps), len(arrays[0]) // len(steps)
        taken = np.asarray(self.plan.train.counting(arrays).reshape(count, size).any(axis=1))
        columns = [each.reshape(count, size, *each.shape[1:]) for each in on_device(arrays, self.step.device)]
        batches = list(compress(zip(*columns, strict=True), taken.tolist()))
        measures = np.zeros((count, 2 * self.step.curves.width))
        if not self.step.module.training:
            self.step.objective.network.train()
        if batches and self._compiled and size == self.batch_size:
            measures[taken] = self._run_compiled(self._compiled, batches, steps[taken], rates[taken])
        elif batches:
            if padding := self.plan.train.padding:
                lengths = padding.lengths(arrays).reshape(count, size).max(axis=1)[taken].tolist()
                batches = [tuple(padding.cut(*each)) for each in zip(batches, lengths, strict=True)]
            measures[taken] = self._run_eagerly(batches, steps[taken], rates[taken])
            if self.plan.spec.compile == "auto" and size == self.batch_size:
                self._consider_compiling(self.plan.length.steps - int(steps[-1]) - 1)
        return measures.reshape(count, 2, -1)

    def _run_compiled(self, compiled: Compiled, batches: list[tuple[Any, ...]], steps: Array, rates: Array) -> Array:
        lasting, draws, measures = self._arguments, self.step.module.draws_random_numbers, []
        for number, batch, factors in zip(steps.tolist(), batches, self.step.factors(rates).unbind(), strict=True):
            if draws:
                self._seed(number)
            results = compiled([*lasting, *batch, factors])
            measures.append(results[0])
            for at, table in enumerate(self._tables):
                NewRows(table, results[1 + 2 * at], results[2 + 2 * at]).write()
        self.step.count_updates(len(batches))
        return torch.stack(measures).cpu().numpy()

    def _run_eagerly(self, batches: list[tuple[Any, ...]], steps: Array, rates: Array) -> Array:
        start, measures = time.perf_counter(), []
        for number, batch, rate in zip(steps.tolist(), batches, rates.tolist(), strict=True):
            if self.step.module.draws_random_numbers:
                self._seed(number)
            measures.append(self.step.eager(batch, rate))
        found = torch.stack(measures).cpu().numpy()
        self._eager_seconds = min(self._eager_seconds, (time.perf_counter() - start) / len(batches))
        self._eager_runs += 1
        return found

    def _seed(self, step: int) -> None:
        """Draws follow from the seed and the step alone, so a resumed job repeats them."""
        device = self.step.device
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        generator.manual_seed(int(np.random.SeedSequence([self.plan.spec.seed, 3, step]).generate_state(1)[0]))

    def _consider_compiling(self, steps_left: int) -> None:
        if (
            self._compiled or self.why_eager or self._eager_is_better or self._eager_runs < 2
        ):  # the first run pays for warming up
            return
        left = self._eager_seconds * steps_left
        if self._compilation:
            compiling = _COMPILING[0] + _COMPILING[1] * len(self._compilation.trace.graph.graph.nodes)
            self._advance(may_compile=left > 2 * compiling, patience=0)
        elif left > 10 * (_TRACING[0] + _TRACING[1] * self._nodes):
            self._advance(may_compile=False, patience=0)

    def _advance(self, may_compile: bool, patience: float) -> None:
        """Take the next stride towards a compiled step: trace, look in the cache, start the compiler, look again."""
        try:
            if self._compilation is None:
                self._compilation = Compilation(trace(self.step, *self._example()), self.cache_dir, self.scratch)
                self._compiled = self._compilation.load()
                state, traced = self.step.state(), self._compilation.trace
                self._arguments, self._tables = [*traced.constants, *state], [state[at] for at in traced.tables]
            if self._compilation.process:
                self._compiled = self._compilation.wait(patience)
            elif may_compile and not self._compiled:
                self._compilation.start()
        except NotCompilable as reason:
            self.why_eager = str(reason)

    def _example(self) -> tuple[Sequence[Any], Tensor]:
        batch = self.batch(self.plan.train.rows[: self.batch_size])
        return batch, self.step.factors(np.ones((1, len(self.step.groups))))[0]
