"""The ways to take a run of steps. They share the step's state, so a job may change from one to another."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from onnxfit.graph.stored import Array
from onnxfit.planning.inputs.padding import Padding
from onnxfit.random_streams import Stream, torch_seed
from onnxfit.training.compiling.loading import CompiledStep, StepFunction
from onnxfit.training.compiling.replay import Replay
from onnxfit.training.compiling.tracing import Trace
from onnxfit.training.optim.groups import NewRows
from onnxfit.training.step.batches import Batches
from onnxfit.training.step.step import Step


class Runner(Protocol):
    def run(self, batches: Batches, steps: Array, rates: Array) -> Array:
        """`steps` are the steps' numbers, and `rates` is [steps, groups]. Returns a row of measures for each."""


RunnerMaker = Callable[[Step, Trace, CompiledStep], Runner]


class EagerRunner:
    def __init__(self, step: Step, padding: Padding | None) -> None:
        self.step, self.padding = step, padding

    def run(self, batches: Batches, steps: Array, rates: Array) -> Array:
        measures = []
        for at, (batch, rate) in enumerate(zip(batches.each(self.step.device), rates.tolist(), strict=True)):
            seed_draws(self.step, steps[at])
            if self.padding and batches.lengths is not None:
                batch = self.padding.cut(batch, batches.lengths[at])
            measures.append(self.step.eager(batch, rate, batches.rows_of_all))
        return torch.stack(measures).cpu().numpy()


class CallingRunner:
    """One call of the compiled function for each step."""

    def __init__(self, step: Step, trace: Trace, function: StepFunction) -> None:
        state = step.state()
        self.step, self.function = step, function
        self.lasting, self.tables = [*trace.constants, *state], [state[at] for at in trace.tables]

    def run(self, batches: Batches, steps: Array, rates: Array) -> Array:
        measures, factors = [], self.step.factors(rates)
        for at, batch in enumerate(batches.each(self.step.device)):
            seed_draws(self.step, steps[at])
            measures.append(self.take_step(batch, factors[at].clone()))  # compiled kernels count on aligned arguments
        self.step.count_updates(len(steps))
        return torch.stack(measures).cpu().numpy()

    def take_step(self, batch: list[Tensor], factors: Tensor) -> Tensor:
        measures, *new_rows = self.function([*self.lasting, *batch, factors])
        for table, indices, rows in zip(self.tables, new_rows[::2], new_rows[1::2], strict=True):
            NewRows(table, indices, rows).write()
        return measures


class ReplayRunner:
    """One call of compiled code for all the steps."""

    def __init__(self, step: Step, replay: Replay) -> None:
        self.step, self.replay = step, replay

    def run(self, batches: Batches, steps: Array, rates: Array) -> Array:
        measures = self.replay.run(batches.columns, batches.places, self.step.factors(rates))
        self.step.count_updates(len(steps))
        return measures


def runner_for(step: Step, trace: Trace, compiled: CompiledStep) -> Runner:
    if compiled.cpu_code and (replay := Replay.record(compiled.cpu_code, trace, step.state())):
        return ReplayRunner(step, replay)
    return CallingRunner(step, trace, compiled.function)


def seed_draws(step: Step, number: int) -> None:
    """Draws follow from the seed, the step and the rank alone, so a resumed job repeats them."""
    if step.module.draws_random_numbers:
        device = step.device
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        rank = [step.team.rank] if step.team.rank else []  # the first replica draws as a single process does
        generator.manual_seed(torch_seed(step.spec.seed, Stream.MODEL_DRAWS, int(number), *rank))
