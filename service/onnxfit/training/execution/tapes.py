"""The compiled step on the CPU: a tape (see `runtime/tape/`) for each shape of batch, recorded when it first occurs."""

from collections.abc import Callable, Hashable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnxfit.cpp import toolchain
from onnxfit.cpp.code_cache import CodeCache
from onnxfit.cpp.tape import player_library
from onnxfit.errors import first_line
from onnxfit.graph.stored import Array
from onnxfit.planning.plan import Plan
from onnxfit.runtime.tape.instructions import Stage
from onnxfit.runtime.tape.player import BoundTape, KernelFailed, Player, Ports, Tape, stages_of
from onnxfit.runtime.values import CPU
from onnxfit.system.allocator import returning_freed_memory
from onnxfit.training.step.batches import Batches
from onnxfit.training.step.runners import StepRunner, seed_random_operators
from onnxfit.training.step.step import NotCompilable, Step

_STEPS_WORTH_A_WARNING = 1000  # with `compile: auto`. A shorter job loses too little by running eagerly.


class Tapes:
    """One job's tapes. Its trials and folds play the same ones as it does, each on its own optimizer's state."""

    def __init__(self, cache: CodeCache, scratch: Path) -> None:
        self._cache, self._scratch = cache, scratch
        self._tapes: dict[Hashable, Tape | str] = {}

    def get(self, key: Hashable, record: Callable[[], list[Stage]]) -> Tape | str:
        """Return the tape with this key, recording it at the first call. A text says why there can be none."""
        if isinstance(self._player, str):
            return self._player
        if key not in self._tapes:
            try:
                self._tapes[key] = Tape(self._player, record())
            except NotCompilable as reason:
                self._tapes[key] = str(reason)
        return self._tapes[key]

    @property
    def can_play(self) -> bool:
        """Whether this machine has the library that plays tapes. This may build it."""
        return isinstance(self._player, Player)

    @cached_property
    def _player(self) -> Player | str:
        try:
            return Player(toolchain.load_library(player_library(self._cache, self._scratch), self._scratch))
        except (toolchain.BuildFailed, OSError) as error:
            return first_line(error)


class StepArguments:
    """All tensors that differ between two steps of a job, or between its trials, for one shape of batch."""

    def __init__(self, step: Step, flat_batch: list[Any], rows_of_all: int | None = None) -> None:
        step.require_compilable(flat_batch)
        self._step, self._rows_of_all = step, rows_of_all
        self.batch = [column.clone(memory_format=torch.contiguous_format) for column in flat_batch]
        self.factors = step.factors(np.ones((1, len(step.groups))))[0].clone()
        self.measures = torch.zeros(2 * step.curves.width, dtype=torch.float64)
        self._state = step.state()
        self.tensors: list[Tensor] = [*self._state, *self.batch, self.factors, self.measures]
        self.tensors += step.anchor.weights.values()

    def record(self) -> list[Stage]:
        """Record the step, which is not taken by that. Raises `NotCompilable`."""
        try:
            with returning_freed_memory():
                return stages_of(self._take_step, self.tensors)
        except Exception as error:  # if the data is at fault, the eager step fails too, and says so
            if isinstance(error, MemoryError) or "allocate memory" in str(error):  # it says nothing of the step
                raise
            raise NotCompilable.because_of(error) from error

    def _take_step(self) -> None:
        measures, new_rows = self._step.whole(self._state, self.batch, self.factors, self._rows_of_all)
        self.measures.copy_(measures)
        for rows in new_rows:
            rows.write()


class TapeRunner:
    """A `StepRunner` that plays tapes. Batches of a shape that cannot be recorded go to the eager runner."""

    def __init__(self, plan: Plan, step: Step, eager: StepRunner, tapes: Tapes) -> None:
        self._plan, self._step, self._eager, self._tapes = plan, step, eager, tapes
        self._bound: dict[Hashable, BoundTape | None] = {}
        self._failure: str | None = None  # for a full batch

    @property
    def is_compiled(self) -> bool:
        return self._failure is None

    @property
    def why_eager(self) -> str | None:
        """The reason to warn of, if any. The user can do something about a compiler, but little about the graph."""
        is_minor = self._plan.spec.compile == "auto" and self._plan.length.steps < _STEPS_WORTH_A_WARNING
        if is_minor and self._tapes.can_play:
            return None
        return self._failure

    def prepare(self, should_stop: Callable[[], bool]) -> None:
        """Record a full batch, to know from the start whether the job is compiled."""
        size, examples = self._plan.length.rows_per_step, self._plan.train
        columns = examples.take(self._step.own_rows(np.resize(examples.rows, size)))
        length = int(examples.padding.lengths(columns).max()) if examples.padding else None
        self._tape_for(Batches(columns, np.arange(len(columns[0]))[None], None, None, rows_of_all=size), length)

    def close(self) -> None:
        self._bound.clear()

    def run(self, batches: Batches, steps: Array, rates: Array) -> Array:
        if batches.lengths is None:
            return self._run_alike(batches, steps, rates, None)
        starts = np.flatnonzero(np.diff(batches.lengths)) + 1
        measures = [
            self._run_alike(batches.only(part), steps[part], rates[part], int(batches.lengths[part[0]]))
            for part in np.split(np.arange(len(steps)), starts)
        ]
        return np.concatenate(measures)

    def _run_alike(self, batches: Batches, steps: Array, rates: Array, length: int | None) -> Array:
        """Take steps whose batches have one shape: the same rows, cut to the same `length`."""
        step, tape = self._step, self._tape_for(batches, length)
        if tape is None:
            return self._eager.run(batches, steps, rates)

        def seed(place: int) -> None:
            seed_random_operators(step, steps[place])

        before_step = seed if step.module.draws_random_numbers else None
        try:
            measures = tape.play(batches.columns, batches.places, step.factors(rates).numpy(), before_step)
        except KernelFailed:
            # The job has failed. Eager steps are taken only for their error, which names the node.
            if step.team.size == 1:  # a replica cannot repeat a step alone
                self._eager.run(batches, steps, rates)
            raise
        step.count_updates(len(steps))
        return measures

    def _tape_for(self, batches: Batches, length: int | None) -> BoundTape | None:
        rows = batches.places.shape[1]
        rows_of_all = batches.rows_of_all or rows
        # A job's runs also differ in their rates, lengths and rows, but a tape takes those as arguments or not at all.
        key = rows, rows_of_all, length, bool(self._plan.statistics)
        if key not in self._bound:
            self._bound[key] = None
            try:
                self._bound[key] = self._bind(key, self._first_batch(batches, length), rows_of_all)
            except NotCompilable as reason:
                if rows_of_all == self._plan.length.rows_per_step:
                    self._failure = str(reason)
        return self._bound[key]

    def _first_batch(self, batches: Batches, length: int | None) -> list[Any]:
        batch, padding = next(batches.each(CPU)), self._plan.train.padding
        return padding.cut(batch, length) if padding and length else batch

    def _bind(self, key: Hashable, flat_batch: list[Any], rows_of_all: int) -> BoundTape:
        self._step.objective.network.train()
        arguments = StepArguments(self._step, flat_batch, rows_of_all)
        tape = self._tapes.get(key, arguments.record)
        if isinstance(tape, str):
            raise NotCompilable(tape)
        return BoundTape(tape, arguments.tensors, Ports(arguments.batch, arguments.factors, arguments.measures))
