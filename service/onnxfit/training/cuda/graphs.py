"""Replays a step as a CUDA graph, one for each shape of batch."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from onnxfit.errors import first_line
from onnxfit.graph.stored import Array
from onnxfit.planning.plan import Plan
from onnxfit.training.cuda.gpu import GraphRecorder, Work
from onnxfit.training.cuda.memory import SpareMemory, is_out_of_memory
from onnxfit.training.cuda.steps import DeviceStep
from onnxfit.training.step.batches import Batches
from onnxfit.training.step.runners import seed_random_operators
from onnxfit.training.step.step import Step

# The first step on a shape copies constants to the device and sets libraries up, so it says nothing about the rest.
_FEWEST_WARM_UPS, _MOST_WARM_UPS = 2, 3
_NO_ROOM = "the device has too little memory for it"


@dataclass(frozen=True)
class _CapturedStep:
    """A step as a CUDA graph, with the very tensors that the graph reads and writes."""

    arguments: list[Tensor]  # the batch, then the factors
    measures: Tensor
    replay: Work


class GraphRunner:
    """A `StepRunner` that captures the step as a CUDA graph, and replays it.

    The first steps on each shape warm up: they run uncaptured, and are real steps. If capture fails, all steps run so.
    """

    def __init__(
        self, plan: Plan, step: Step, device_step: DeviceStep, spare_memory: SpareMemory, cuts_padding: bool
    ) -> None:
        """`cuts_padding` is whether the step takes padded text at any length."""
        self.step, self.device_step, self.spare_memory = step, device_step, spare_memory
        self.full_size = plan.length.rows_per_step
        self.padding = plan.train.padding if cuts_padding else None
        self.why_uncaptured: str | None = None
        self._recorder: GraphRecorder | None = spare_memory.gpu.recorder()
        self._captured: dict[int | None, _CapturedStep] = {}  # by the length of padded text, or None
        self._warm_ups: Counter[int | None] = Counter()
        spare_memory.holders.append(self._release_memory)
        if step.why_not_recordable:
            self._stop_capturing(step.why_not_recordable)

    def run(self, batches: Batches, steps: Array, rates: Array) -> Array:
        factors = self.device_step.factors(rates).unbind()
        measures = torch.empty((len(steps), 2 * self.step.curves.width), dtype=torch.float64, device=self.step.device)
        results = measures.unbind()
        is_full = batches.places.shape[1] == self.full_size
        for at, batch in enumerate(batches.each(self.step.device)):
            length = None
            if self.padding and batches.lengths is not None:
                length = min(rounded_length(int(batches.lengths[at])), batch[self.padding.mask_place].shape[1])
                batch = self.padding.cut(batch, length)
            if is_full and length in self._captured:
                self._replay(self._captured[length], [*batch, factors[at]], steps[at], results[at])
            else:
                self._step_uncaptured(batch, factors[at], steps[at], results[at], length, is_full)
        self.device_step.count(len(steps))
        return measures.cpu().numpy()

    def drop_graphs(self) -> None:
        """Free the graphs. The runner captures new ones if it is used again."""
        if self._recorder:
            self.close()
            self._warm_ups.clear()
            self._recorder = self.spare_memory.gpu.recorder()

    def close(self) -> None:
        if self._captured:
            self.spare_memory.gpu.wait()  # for the replays under way
        self._captured.clear()
        self._recorder = None

    def _replay(self, captured: _CapturedStep, arguments: list[Tensor], number: int, result: Tensor) -> None:
        for buffer, argument in zip(captured.arguments, arguments, strict=True):
            buffer.copy_(argument)
        seed_random_operators(self.step, number)  # a replay starts from the generator's present seed and offset
        captured.replay()
        result.copy_(captured.measures)

    def _step_uncaptured(
        self, batch: list[Any], factors: Tensor, number: int, result: Tensor, length: int | None, is_full: bool
    ) -> None:
        """Take one step without a graph. A full batch counts as a warm-up, after enough of which it is captured."""
        if self._recorder and not all(isinstance(each, Tensor) for each in batch):
            self._stop_capturing("the model takes text, or a type that torch lacks")
        # Laid out and aligned alike in every step, since that decides which kernels run.
        arguments = self.spare_memory.with_retry(lambda: [*map(_own_copy, batch), factors.clone()])

        def attempt() -> str | None:
            if self._recorder and is_full and self._warm_ups[length]:
                # The runtime keeps the constants of its latest shapes only, and other lengths or a validation may have
                # come between. To copy them again is no wait that the graph would have.
                self.device_step.place_constants(arguments[:-1])
            seed_random_operators(self.step, number)
            work = partial(self._work, arguments, result)
            if self._recorder and is_full:
                return self._recorder.warm_up(work)
            work()
            return None

        obstacle = self.spare_memory.with_retry(attempt, self.device_step.undo)
        if self._recorder and is_full:
            self._warm_ups[length] += 1
            if not obstacle and self._warm_ups[length] >= _FEWEST_WARM_UPS:
                self._capture(self._recorder, arguments, result, length)
            elif obstacle and self._warm_ups[length] >= _MOST_WARM_UPS:
                self._stop_capturing(obstacle)

    def _work(self, arguments: list[Any], measures: Tensor) -> None:
        measures.copy_(self.device_step.take(arguments[:-1], arguments[-1]))

    def _capture(self, recorder: GraphRecorder, arguments: list[Tensor], like: Tensor, length: int | None) -> None:
        """Capture the step for this length. That runs nothing, so a failure leaves the weights as they are."""
        try:
            measures = torch.empty_like(like)
            replay = recorder.capture(partial(self._work, arguments, measures))
        except Exception as error:
            self._stop_capturing(_NO_ROOM if is_out_of_memory(error) else f"capture failed: {first_line(error)}")
        else:
            self._captured[length] = _CapturedStep(arguments, measures, replay)

    def _release_memory(self) -> bool:
        held = self._recorder is not None and bool(self._warm_ups)
        if self._recorder:
            self._stop_capturing(_NO_ROOM)
        return held

    def _stop_capturing(self, reason: str) -> None:
        self.why_uncaptured = reason
        self.close()


def rounded_length(length: int) -> int:
    """Round up to one of 8, 16, 24, 32, 48, 64, 96, 128 and so on, so that few graphs serve all batches."""
    unit = max(8, 2 ** (length.bit_length() - 2))
    return int(-(-length // unit) * unit)


def _own_copy(column: Any) -> Any:
    return column.clone(memory_format=torch.contiguous_format) if isinstance(column, Tensor) else column
