"""Runs steps: eagerly, or compiled once that is ready and worth it."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from onnxfit.graph.stored import Array
from onnxfit.planning.plan import Plan
from onnxfit.training.cuda.gpu import gpu_for
from onnxfit.training.cuda.runners import GpuRunners
from onnxfit.training.feeding import Batches, Feeder
from onnxfit.training.network import on_device
from onnxfit.training.runners import EagerRunner, Runner, runner_for
from onnxfit.training.step import Step
from onnxfit.training.switch import Switch, Workshop

Result = TypeVar("Result")


class Engine:
    def __init__(self, plan: Plan, step: Step, workshop: Workshop | None = None) -> None:
        """With no `workshop`, it never compiles."""
        self.plan, self.step = plan, step
        self.batch_size = plan.length.rows_per_step
        gpu = gpu_for(step.device)
        self._on_gpu = on_gpu = GpuRunners(plan, step, gpu) if gpu else None
        self.feeder = on_gpu.feeder if on_gpu else Feeder(plan)
        self._eager: Runner = on_gpu.eager if on_gpu else EagerRunner(step, plan.train.padding)
        self._switch: Switch | None = None
        if workshop and plan.spec.compile != "off":
            self._switch = Switch(plan, step, self._eager, workshop, on_gpu.runner_for if on_gpu else runner_for)

    @property
    def compiled(self) -> bool:
        return bool(self._switch and self._switch.compiled)

    @property
    def why_eager(self) -> str | None:
        """Set once compiling has been tried, and has failed."""
        return self._switch.why_eager if self._switch else None

    @property
    def why_uncaptured(self) -> str | None:
        """Set once a GPU's step is known not to run as a CUDA graph."""
        return self._on_gpu.why_uncaptured if self._on_gpu else None

    def with_room(self, work: Callable[[], Result]) -> Result:
        """For work that can be done twice. If a GPU has too little memory, that held only for speed is given up."""
        return self._on_gpu.spares.with_room(work) if self._on_gpu else work()

    def prepare(self, should_stop: Callable[[], bool]) -> None:
        """With `compile: on`, wait for the compiled step."""
        if self._switch and self.plan.spec.compile == "on":
            self._switch.wait_until_compiled(should_stop)

    def close(self) -> None:
        if self._switch:
            self._switch.close()
        self._switch = None
        if self._on_gpu:
            self._on_gpu.close()
        self._on_gpu = None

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
