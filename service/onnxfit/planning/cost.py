"""Estimates how long steps take, in seconds on one ordinary core.

Choices that follow from it go by sizes and never by timing, so they are the same on every run and every machine.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Self

from onnxfit.data.clips import LENGTHS, LengthFeed
from onnxfit.graph.ir import Program
from onnxfit.planning.examples import Examples
from onnxfit.planning.length import Length
from onnxfit.planning.sizes import ValueSizes
from onnxfit.runtime.interpreter import NodeFailed, RunOptions
from onnxfit.runtime.module import OnnxModule
from onnxfit.spec import JobSpec

# Seconds for each step, for each node that runs, for each weight that is updated, and for each multiplication.
_STEP, _NODE, _WEIGHT, _MULTIPLICATION = 2.5e-4, 4e-5, 2e-9, 5e-11
_PASSES_IN_A_STEP = 3  # forward, and backward for both the inputs and the weights
_TOKENS_TRIED = 64


@dataclass(frozen=True)
class Cost:
    """The estimated seconds of a training step: a fixed part, and a part for each row."""

    per_step: float
    per_row: float

    @classmethod
    def of(cls, program: Program, examples: Examples, trained: Iterable[str], module: OnnxModule) -> Self:
        """Estimate the cost from the sizes of the values in a pass over a few rows."""
        width = examples.padding.mask.feed.row_shape[0] if examples.padding else 1
        tokens = min(width, _TOKENS_TRIED)  # the work on a longer row is about in proportion
        sizes = ValueSizes(program, examples, module, tokens)
        weights = sum(math.prod(program.stored[name].shape) for name in trained)
        texts = 1 + sum(len(term.views) for term in examples.terms)
        multiplications = _PASSES_IN_A_STEP * texts * sum(map(sizes.work, program.graph.nodes)) * width / tokens
        if isinstance(clips := examples.binding.rows.get(LENGTHS), LengthFeed):  # the sizes are those of the longest
            multiplications *= float(clips.lengths[examples.rows].mean() / clips.lengths.max())
        return cls(_STEP + _NODE * sizes.calls + _WEIGHT * weights, _MULTIPLICATION * multiplications)

    @classmethod
    def lazily(cls, program: Program, examples: Examples, trained: Iterable[str]) -> Callable[[], "Cost"]:
        """Give a function that makes the estimate on its first call.

        The estimate needs a module, which the planner builds only if a choice depends on the cost.
        """

        def estimate() -> Cost:
            try:
                module = OnnxModule(program, options=RunOptions(widen_halves=True, onnxruntime_helps=True))
                return cls.of(program, examples, trained, module)
            except NodeFailed:  # the job is about to be refused, with the reason
                return cls(math.inf, math.inf)

        return cache(estimate)

    def of_step(self, rows: int) -> float:
        return self.per_step + self.per_row * rows

    def of_job(self, spec: JobSpec, rows: int) -> float:
        """Estimate the seconds of a whole run with `rows` in each epoch."""
        length = Length.of(spec, rows)
        return length.steps * self.of_step(length.rows_per_step)
