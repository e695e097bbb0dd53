"""What every way to take a run of steps provides, and the eager way."""

from typing import Protocol

import torch

from onnxfit.graph.stored import Array
from onnxfit.planning.inputs.padding import Padding
from onnxfit.random_streams import Stream, torch_seed
from onnxfit.training.step.batches import Batches
from onnxfit.training.step.step import Step


class StepRunner(Protocol):
    """Takes a run of consecutive training steps. All runners share the step's state, so a job may change over."""

    def run(self, batches: Batches, steps: Array, rates: Array) -> Array:
        """Take a step for each batch, and return a row of measures (losses, penalties and their counts) for each.

        `steps` are the steps' numbers, and `rates` are the learning rates as [steps, groups].
        """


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
