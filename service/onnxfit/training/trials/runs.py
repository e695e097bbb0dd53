"""A job's plan with its module, from which any number of runs can start."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from onnxfit.planning.examples import Examples
from onnxfit.planning.length import Length
from onnxfit.planning.plan import Plan
from onnxfit.planning.weights.groups import GroupPlan, plan_groups, with_groups
from onnxfit.runtime.module import OnnxModule
from onnxfit.system.liveness import Stopped
from onnxfit.training import initialisation
from onnxfit.training.cuda.memory import out_of_memory_as, weights_do_not_fit
from onnxfit.training.evaluation.scoring import Measurement
from onnxfit.training.execution.compile_policy import CompileContext
from onnxfit.training.execution.engine import Engine
from onnxfit.training.execution.tapes import Tapes
from onnxfit.training.listeners import Listener
from onnxfit.training.loop import Trainer
from onnxfit.training.objective.module import with_fixed_statistics
from onnxfit.training.replicas.step import ReplicatedStep
from onnxfit.training.step.step import Step
from onnxfit.training.team import Team


@dataclass(frozen=True)
class RunSetup:
    """Everything that a run of a job needs. Its methods derive the variants that trials and folds train."""

    plan: Plan
    module: OnnxModule
    team: Team
    powers: Sequence[int]  # as `ReplicatedStep` takes them
    should_stop: Callable[[], bool]
    tapes: Tapes | None = None  # if its steps are compiled for the CPU
    known_to_join: int | None = None  # as `evaluate_module` takes it

    def on_rows(self, train: Examples) -> Self:
        """Return the same job on other training rows."""
        length = Length.of(self.plan.spec, train.rows_per_epoch)
        return replace(self, plan=replace(self.plan, train=train, length=length))

    def lasting(self, epochs: int, max_steps: int | None) -> Self:
        """Return the same job with another length. A schedule that was left open follows that length."""
        plan = self.plan
        spec = plan.spec.model_copy(update={"epochs": epochs, "max_steps": max_steps})
        length = Length.of(spec, plan.train.rows_per_epoch)
        groups = plan_groups(spec, plan.weights, plan.trained, plan.program, length.warmup_steps)
        return replace(self, plan=replace(plan, spec=spec, length=length)).with_groups(groups)

    def with_groups(self, groups: list[GroupPlan]) -> Self:
        """Return the same job with these weight groups, in both its plan and its spec."""
        return replace(self, plan=replace(self.plan, spec=with_groups(self.plan.spec, groups), groups=groups))

    def with_batch_norm(self, batch_norm: str) -> Self:
        """Return the same job with this `batch_norm`. Its module shares the weights' tensors with this one's."""
        plan = replace(self.plan, spec=self.plan.spec.model_copy(update={"batch_norm": batch_norm}))
        if batch_norm != "fixed" or not plan.statistics:
            return replace(self, plan=plan)
        statistics = [name for names in plan.statistics.values() for name in names]
        plan = replace(plan, statistics={})
        return replace(self, plan=plan, module=with_fixed_statistics(plan, self.module, statistics))

    def engine(
        self, gpu_context: CompileContext | None = None, validate: Callable[[], Measurement] | None = None
    ) -> Engine:
        """Put the job's first weights back, and return an engine with a fresh optimizer. Close it after use."""
        plan, module = self.plan, self.module
        initialisation.start_over(plan, module)
        with out_of_memory_as(weights_do_not_fit()):
            if self.team.size > 1:
                step: Step = ReplicatedStep(plan, module, self.team, self.powers)
            else:
                step = Step(plan, module)
        return Engine(plan, step, self.tapes, gpu_context, self.should_stop, self.known_to_join, validate)

    def run(self, engine: Engine, show: Callable[[int, int], None], back_off: bool) -> None:
        """Train from the start to the end, with no validation. `show` is told the steps taken, and all steps."""
        spec = self.plan.spec.model_copy(update={"back_off": back_off})
        trainer = Trainer(replace(self.plan, spec=spec, validation=None), engine)
        engine.calibrate()
        engine.try_vmap()
        trainer.record_baseline()
        if not trainer.train([_ProgressListener(trainer, show)], self.should_stop):
            raise Stopped


class _ProgressListener(Listener):
    def __init__(self, trainer: Trainer, show: Callable[[int, int], None]) -> None:
        self._trainer, self._show = trainer, show

    def on_pause(self) -> None:
        self._show(self._trainer.steps_done, self._trainer.plan.length.steps)
