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


class StepRunner(Protocol):
    """Takes a run of consecutive training steps."""

    def run(self, batches: Batches, steps: Array, rates: Array) -> Array:
        """Take a step for each batch, and return a row of measures (losses, penalties and their counts) for each.

        `steps` are the steps' numbers, and `rates` are the learning rates as [steps, groups].
        """


RunnerMaker = Callable[[Step, Trace, CompiledStep], StepRunner]


class EagerRunner:
    """Takes each step with torch's autograd, without compiling. It cuts off the padding that a batch does not need."""

    def __init__(self, step: Step, padding: Padding | None) -> None:
        self.step, self.padding = step, padding

    def run(self, batches: Batches, steps: Array, rates: Array) -> Array:
        measures = []
        for at, (batch, rate) in enumerate(zip(batches.each(self.step.device), rates.tolist(), strict=True)):
            seed_random_operators(self.step, steps[at])
            if self.padding and batches.lengths is not None:
                batch = self.padding.cut(batch, batches.lengths[at])
            measures.append(self.step.eager(batch, rate, batches.rows_of_all))
        return torch.stack(measures).cpu().numpy()


class CallingRunner:
    """Calls the compiled function once for each step."""

    def __init__(self, step: Step, trace: Trace, function: StepFunction) -> None:
        state = step.state()
        self.step, self.function = step, function
        self.persistent = [*trace.constants, *state]
        self.tables = [state[at] for at in trace.tables]

    def run(self, batches: Batches, steps: Array, rates: Array) -> Array:
        measures = []
        factors = self.step.factors(rates)
        for at, batch in enumerate(batches.each(self.step.device)):
            seed_random_operators(self.step, steps[at])
            measures.append(self.take_step(batch, factors[at].clone()))  # compiled kernels count on aligned arguments
        self.step.count_updates(len(steps))
        return torch.stack(measures).cpu().numpy()

    def take_step(self, batch: list[Tensor], factors: Tensor) -> Tensor:
        """Take one step, write the new rows of its sparse tables, and return its measures."""
        measures, *new_rows = self.function([*self.persistent, *batch, factors])
        for table, indices, rows in zip(self.tables, new_rows[::2], new_rows[1::2], strict=True):
            NewRows(table, indices, rows).write()
        return measures


class ReplayRunner:
    """Takes a whole run of steps in one call of compiled code."""

    def __init__(self, step: Step, replay: Replay) -> None:
        self.step, self.replay = step, replay

    def run(self, batches: Batches, steps: Array, rates: Array) -> Array:
        measures = self.replay.run(batches.columns, batches.places, self.step.factors(rates))
        self.step.count_updates(len(steps))
        return measures


def runner_for(step: Step, trace: Trace, compiled: CompiledStep) -> StepRunner:
    """The fastest runner that this compiled step allows."""
    if compiled.cpu_code and (replay := Replay.record(compiled.cpu_code, trace, step.state())):
        return ReplayRunner(step, replay)
    return CallingRunner(step, trace, compiled.function)


def seed_random_operators(step: Step, number: int) -> None:
    """Seed the model's random operators for the step `number`.

    Their numbers follow from the job's seed, the step and the rank alone, so a resumed job repeats them.
    """
    if not step.module.draws_random_numbers:
        return
    generator = torch.default_generator
    if step.device.type == "cuda":
        generator = torch.cuda.default_generators[step.device.index]
    rank = [step.team.rank] if step.team.rank else []  # the first replica draws as a single process does
    generator.manual_seed(torch_seed(step.spec.seed, Stream.MODEL_DRAWS, int(number), *rank))
