"""Runs steps: eagerly, or compiled once that is ready and worth it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from onnxfit.graph.stored import Array
from onnxfit.planning.plan import Plan
from onnxfit.training.feeding import Batches, Feeder
from onnxfit.training.network import on_device
from onnxfit.training.runners import EagerRunner, Runner
from onnxfit.training.step import Step
from onnxfit.training.switch import Switch, Workshop


class Engine:
    def __init__(self, plan: Plan, step: Step, workshop: Workshop | None = None) -> None:
        """With no `workshop`, it never compiles."""
        self.plan, self.step, self.feeder = plan, step, Feeder(plan)
        self.batch_size = plan.length.rows_per_step
        self._eager = EagerRunner(step, plan.train.padding)
        self._switch = Switch(plan, step, self._eager, workshop) if workshop and plan.spec.compile != "off" else None

    @property
    def compiled(self) -> bool:
        return bool(self._switch and self._switch.compiled)

    @property
    def why_eager(self) -> str | None:
        """Set once compiling has been tried, and has failed."""
        return self._switch.why_eager if self._switch else None

    def prepare(self, should_stop: Callable[[], bool]) -> None:
        """With `compile: on`, wait for the compiled step."""
        if self._switch and self.plan.spec.compile == "on":
            self._switch.wait_until_compiled(should_stop)

    def close(self) -> None:
        if self._switch:
            self._switch.close()
        self._switch = None

    def batch(self, rows: Array) -> list[Any]:
        """These rows as a step takes them, with the module set to training."""
        self.step.objective.network.train()
        return on_device(self.plan.train.take(rows), self.step.device)

    def run(self, batches: Batches, steps: Array, rates: Array) -> Array:
        """Returns the measures, as [steps, 2, width]. A batch in which nothing counts is skipped, and has zeros."""
        if not self.step.module.training:
            self.step.objective.network.train()
        runner: Runner = self._switch if self._switch and batches.places.shape[1] == self.batch_size else self._eager
        if (taken := batches.counted) is None:
            return runner.run(batches, steps, rates).reshape(len(steps), 2, -1)
        measures = np.zeros((len(steps), 2 * self.step.curves.width))
        if taken.any():
            measures[taken] = runner.run(batches.only(taken), steps[taken], rates[taken])
        return measures.reshape(len(steps), 2, -1)
