"""Runs steps: eagerly, or compiled once that is ready and worth it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from onnxfit.graph.stored import Array
from onnxfit.planning.examples import Examples
from onnxfit.planning.plan import Plan
from onnxfit.runtime.values import on_device
from onnxfit.system import liveness
from onnxfit.training.compiling.runners import CallingRunner, RunnerMaker
from onnxfit.training.cuda.feeding import DeviceFeeder
from onnxfit.training.cuda.gpu import gpu_for
from onnxfit.training.cuda.runners import GpuRunners
from onnxfit.training.cuda.unrepeatable import unrepeatable_operators
from onnxfit.training.evaluation.scoring import Measurement, ScoreSummary, evaluate_module
from onnxfit.training.execution.compile_policy import CompileContext, CompilePolicy
from onnxfit.training.execution.tapes import TapeRunner, Tapes
from onnxfit.training.replicas.additivity import refuse_groups_in_turn
from onnxfit.training.replicas.feeding import SharedFeeder
from onnxfit.training.replicas.step import ReplicatedStep
from onnxfit.training.step.batches import Batches, Feeder
from onnxfit.training.step.runners import EagerRunner, StepRunner, seed_random_operators
from onnxfit.training.step.step import Step


class Engine:
    """Runs one job's steps, and scores its weights.

    It chooses the feeder and the runners for the device. A compiled step is a tape on the CPU, and Inductor's on a GPU.
    """

    def __init__(
        self,
        plan: Plan,
        step: Step,
        tapes: Tapes | None = None,
        gpu_context: CompileContext | None = None,
        should_stop: Callable[[], bool] = lambda: False,
        known_to_join: int | None = None,
        validate: Callable[[], Measurement] | None = None,
    ) -> None:
        """It compiles only if it is given what its device needs. Scoring raises `Stopped` once it `should_stop`.

        `validate` scores the validation rows, if the module is not to.
        """
        self.plan, self.step, self._should_stop = plan, step, should_stop
        self._known_to_join, self._validate = known_to_join, validate
        self.batch_size = plan.length.rows_per_step
        self._on_gpu: GpuRunners | None = None
        self.feeder: Feeder | DeviceFeeder
        self._eager: StepRunner
        make_runner: RunnerMaker = CallingRunner
        # The GPU's runners take a step again if it runs out of memory, which a replica cannot do alone.
        if step.team.size == 1 and (gpu := gpu_for(step.device)):
            self._on_gpu = GpuRunners(plan, step, gpu)
            self.feeder = self._on_gpu.feeder
            self._eager = self._on_gpu.eager
            make_runner = self._on_gpu.runner_for
        else:
            self.feeder = _feeder(plan, step)
            self._eager = EagerRunner(step, plan.train.padding)

        self._compiling: CompilePolicy | TapeRunner | None = None
        if not self._is_on_gpu and tapes:
            self._compiling = TapeRunner(plan, step, self._eager, tapes)
        elif self._is_on_gpu and gpu_context and plan.spec.compile != "off":
            self._compiling = CompilePolicy(plan, step, self._eager, gpu_context, make_runner)

    @property
    def _is_on_gpu(self) -> bool:
        return bool(self._on_gpu) or self.step.device.type == "cuda"

    @property
    def compiled(self) -> bool:
        return bool(self._compiling and self._compiling.is_compiled)

    @property
    def why_eager(self) -> str | None:
        """Why the step is not compiled, once compiling has been tried and has failed."""
        return self._compiling.why_eager if self._compiling else None

    @property
    def why_uncaptured(self) -> str | None:
        """Why a GPU's step does not run as a CUDA graph, once that is known."""
        if self.step.team.size > 1 and self.step.device.type == "cuda":
            return "a replica's step waits for the others"
        return self._on_gpu.why_uncaptured if self._on_gpu else None

    def unrepeatable_operators(self) -> list[str]:
        """The model's operators that round differently from run to run on this device."""
        return unrepeatable_operators(self.plan, self.step.objective) if self._is_on_gpu else []

    def validation_scores(self) -> dict[str, float]:
        """Compute the loss and the job's metrics on the validation rows, for the weights as they are."""
        plan = self.plan
        assert plan.validation is not None
        measure = self._validate or partial(self._evaluate, plan, plan.validation)
        return self._measure(["loss", *plan.reported], lambda: measure().scores)

    def summary(self, examples: Examples) -> ScoreSummary:
        """Score the weights as they are, without the cost of the job's metrics."""
        plan = replace(self.plan, reported={})

        def measure() -> dict[str, float]:
            return self._evaluate(plan, examples).summary()._asdict()

        seed_random_operators(self.step, 0)  # some models draw in inference too
        return ScoreSummary(**self._measure(ScoreSummary._fields, measure))

    def objective(self, examples: Examples) -> float:
        """Compute what the steps minimise, without the penalties on weights, as a mean over these rows."""
        objective = self.step.objective

        @torch.no_grad()
        def measure() -> dict[str, float]:
            objective.network.eval()
            total = 0.0
            for arrays in examples.in_order(self.plan.spec.batch_size):
                liveness.tick()
                batch = on_device(examples.unpadded(arrays), self.step.device)
                total += len(arrays[0]) * float(objective.weighted(objective.values(batch)))
            return {"objective": total / len(examples.rows)}

        return self._measure(["objective"], measure)["objective"]

    def _evaluate(self, plan: Plan, examples: Examples) -> Measurement:
        return evaluate_module(plan, self.step.module, examples, self._known_to_join)

    def _measure(self, names: Sequence[str], measure: Callable[[], dict[str, float]]) -> dict[str, float]:
        """Run `measure` so that it can be stopped. Of several replicas, the first one runs it for all.

        If a GPU runs out of memory, the memory that is held only for speed is freed, and it runs again.
        """
        with liveness.stoppable(self._should_stop):
            if self._on_gpu:
                return self._on_gpu.spare_memory.with_retry(measure)
            return self.step.team.by_the_leader(names, measure)

    def prepare(self, should_stop: Callable[[], bool]) -> None:
        """Get the compiled step ready, if the job is to start with one."""
        if self._compiling:
            self._compiling.prepare(should_stop)

    def calibrate(self) -> None:
        """Find fp16's first loss scale."""
        seed_random_operators(self.step, 0)
        self.step.calibrate(self.step.batch(self.plan.train.rows[: self.batch_size]))

    def try_vmap(self) -> None:
        """Find out whether a fixed-batch model's groups of rows can run under `vmap`, on copies of the statistics.

        A pass that fails at it has drawn random numbers and changed statistics. Were it a real step, the result would
        depend on the step at which an attempt began.
        """
        plan, module = self.plan, self.step.module
        if plan.train.binding.fixed_rows and (module.draws_random_numbers or plan.statistics):
            copies = {name: module.weights[name].clone() for names in plan.statistics.values() for name in names}
            objective, batch = self.step.objective, self.step.batch(plan.train.rows[: plan.spec.batch_size])
            objective.values(batch, {**module.weights, **copies})
            if self.step.team.size > 1:
                refuse_groups_in_turn(plan, objective)

    def close(self) -> None:
        if self._compiling:
            self._compiling.close()
        self._compiling = None
        if self._on_gpu:
            self._on_gpu.close()
        self._on_gpu = None

    def run(self, batches: Batches, steps: Array, rates: Array) -> Array:
        """Take a run of steps, and return their measures as [steps, 2, width].

        A batch in which no row counts is skipped, and its measures are zeros.
        """
        liveness.tick()
        if not self.step.module.training:
            self.step.objective.network.train()
        runner: StepRunner = self._compiling or self._eager
        taken = batches.counted
        if taken is None:  # all of them
            return runner.run(batches, steps, rates).reshape(len(steps), 2, -1)
        measures = np.zeros((len(steps), 2 * self.step.curves.width))
        if taken.any():
            measures[taken] = runner.run(batches.only(taken), steps[taken], rates[taken])
        return measures.reshape(len(steps), 2, -1)


def _feeder(plan: Plan, step: Step) -> Feeder:
    if isinstance(step, ReplicatedStep):
        return SharedFeeder(plan, step.team, step.share_of)
    return Feeder(plan)
