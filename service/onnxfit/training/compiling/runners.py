"""Takes steps by calling the function that Inductor has compiled."""

from collections.abc import Callable

import torch
from torch import Tensor

from onnxfit.graph.stored import Array
from onnxfit.training.compiling.loading import StepFunction
from onnxfit.training.compiling.tracing import Trace
from onnxfit.training.optim.groups import NewRows
from onnxfit.training.step.batches import Batches
from onnxfit.training.step.runners import StepRunner, seed_random_operators
from onnxfit.training.step.step import Step

RunnerMaker = Callable[[Step, Trace, StepFunction], StepRunner]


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
