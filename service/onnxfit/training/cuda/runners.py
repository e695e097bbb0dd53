"""A job's feeder and runners on a GPU, and the memory that they share."""

from torch import Tensor

from onnxfit.planning.plan import Plan
from onnxfit.runtime.values import CPU, on_device
from onnxfit.training.compiling.loading import CompiledStep
from onnxfit.training.compiling.runners import CallingRunner, Runner
from onnxfit.training.compiling.tracing import Trace
from onnxfit.training.cuda.feeding import DeviceFeeder
from onnxfit.training.cuda.gpu import Gpu
from onnxfit.training.cuda.graphs import GraphRunner
from onnxfit.training.cuda.memory import Spares, weights_do_not_fit
from onnxfit.training.cuda.steps import AutogradStep, TritonStep
from onnxfit.training.step.batches import Feeder
from onnxfit.training.step.step import Step


class GpuRunners:
    def __init__(self, plan: Plan, step: Step, gpu: Gpu) -> None:
        if gpu.free_bytes() < sum(step.module.weights[name].nbytes for name in step.dense):  # for the gradients
            raise weights_do_not_fit()
        self.plan, self.spares = plan, Spares(gpu)
        sample = on_device(plan.train.take(plan.train.rows[:1]), CPU)
        self.feeder = DeviceFeeder(plan, self.spares) if all(isinstance(x, Tensor) for x in sample) else Feeder(plan)
        self.eager = GraphRunner(plan, step, AutogradStep(plan, step), self.spares, cuts=True)
        self._latest = self.eager

    @property
    def why_uncaptured(self) -> str | None:
        return self._latest.why_uncaptured

    def runner_for(self, step: Step, trace: Trace, compiled: CompiledStep) -> Runner:
        device_step = TritonStep(step, CallingRunner(step, trace, compiled.function).take_step)
        self.eager.drop_graphs()  # they hold memory, and would not survive a failed capture of this step
        if not self._has_room_for_another_step():  # a compiled step that runs out of memory cannot be taken again
            self.spares.give_up()
        self._latest = GraphRunner(self.plan, step, device_step, self.spares, cuts=False)
        return self._latest

    def close(self) -> None:
        self.eager.close()
        self._latest.close()
        self.spares.give_up()

    def _has_room_for_another_step(self) -> bool:
        self.spares.gpu.release_unused()
        return self.spares.gpu.free_bytes() > self.spares.gpu.peak_bytes()
