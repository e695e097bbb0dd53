"""A job's feeder and runners on a GPU, and the memory that they share."""

from torch import Tensor

from onnxfit.planning.plan import Plan
from onnxfit.runtime.values import CPU, on_device
from onnxfit.training.compiling.loading import StepFunction
from onnxfit.training.compiling.runners import CallingRunner
from onnxfit.training.compiling.tracing import Trace
from onnxfit.training.cuda.feeding import DeviceFeeder
from onnxfit.training.cuda.gpu import Gpu
from onnxfit.training.cuda.graphs import GraphRunner
from onnxfit.training.cuda.memory import SpareMemory, weights_do_not_fit
from onnxfit.training.cuda.steps import AutogradStep, TritonStep
from onnxfit.training.step.batches import Feeder
from onnxfit.training.step.runners import StepRunner
from onnxfit.training.step.step import Step


class GpuRunners:
    """Makes and owns what a job on a GPU needs: its feeder, its eager runner, and later its compiled one."""

    def __init__(self, plan: Plan, step: Step, gpu: Gpu) -> None:
        if gpu.free_bytes() < sum(step.module.weights[name].nbytes for name in step.dense):  # for the gradients
            raise weights_do_not_fit()
        self.plan = plan
        self.spare_memory = SpareMemory(gpu)
        sample = on_device(plan.train.take(plan.train.rows[:1]), CPU)
        self.feeder: DeviceFeeder | Feeder
        if all(isinstance(column, Tensor) for column in sample):
            self.feeder = DeviceFeeder(plan, self.spare_memory)
        else:  # text stays on the host
            self.feeder = Feeder(plan)
        self.eager = GraphRunner(plan, step, AutogradStep(plan, step), self.spare_memory, cuts_padding=True)
        self._latest = self.eager

    @property
    def why_uncaptured(self) -> str | None:
        return self._latest.why_uncaptured

    def runner_for(self, step: Step, trace: Trace, function: StepFunction) -> StepRunner:
        """Make the runner for the compiled step, and free memory for it."""
        device_step = TritonStep(step, CallingRunner(step, trace, function).take_step)
        self.eager.drop_graphs()  # they hold memory, and would not survive a failed capture of this step
        if not self._has_room_for_another_step():  # a compiled step that runs out of memory cannot be taken again
            self.spare_memory.release()
        self._latest = GraphRunner(self.plan, step, device_step, self.spare_memory, cuts_padding=False)
        return self._latest

    def close(self) -> None:
        self.eager.close()
        self._latest.close()
        self.spare_memory.release()

    def _has_room_for_another_step(self) -> bool:
        self.spare_memory.gpu.release_unused()
        return self.spare_memory.gpu.free_bytes() > self.spare_memory.gpu.peak_bytes()
