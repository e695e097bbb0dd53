"""When the device runs out of memory: what to give up, and what to tell the user."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from onnxfit.errors import TrainingFailed
from onnxfit.training.cuda.gpu import Gpu

Result = TypeVar("Result")

# The driver and the libraries allocate for themselves too, and torch reports their failures as plain errors.
_MESSAGES = ("error: out of memory", "[cuda]: out of memory", "_alloc_failed", "_allocation_failed")
_SMALLER_MODEL = (
    "Train fewer weights (`freeze`, `lora`), choose an optimizer with less state (`sgd`), or use a larger device."
)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether it is, or was caused by, a lack of memory on the device."""
    if error is None:
        return False
    if isinstance(error, torch.OutOfMemoryError):
        return True
    if isinstance(error, RuntimeError) and any(message in str(error).lower() for message in _MESSAGES):
        return True
    return is_out_of_memory(error.__cause__)


class SpareMemory:
    """Device memory that is held only for speed, by CUDA graphs and resident rows, and can be released."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.holders: list[Callable[[], bool]] = []  # each frees its memory for good, and says if it held any

    def with_retry(self, work: Callable[[], Result], can_repeat: Callable[[], bool] = lambda: True) -> Result:
        """Do the work. If it runs out of memory, release the spare memory and do it once more."""
        try:
            return work()
        except Exception as error:
            if not (is_out_of_memory(error) and can_repeat() and self.release()):
                raise
        self.gpu.release_unused()  # only now is the failure gone, with the tensors in its frames
        return work()

    def release(self) -> bool:
        """Free all of it. Returns whether any was held."""
        held = [release_memory() for release_memory in self.holders]  # a list, as `any` would stop at the first
        return any(held)


def weights_do_not_fit() -> TrainingFailed:
    """The error for a job that no smaller batch would save."""
    what = "The weights, their gradients and the optimizer's state do not fit in the device's memory, at any batch size"
    return TrainingFailed(f"{what}. {_SMALLER_MODEL}", "out_of_memory")


def batch_does_not_fit(batch_size: int, accumulation: int, rows: int) -> TrainingFailed:
    """The error for a batch that is too large, with a smaller one to try.

    `rows` are all that the job trains on, which may be fewer than a batch.
    """
    size, step_rows = min(batch_size, rows), min(batch_size * accumulation, rows)
    if size == 1:
        return TrainingFailed(f"The device ran out of memory on a single row. {_SMALLER_MODEL}", "out_of_memory")
    # About half the size, and if possible one that divides the rows of an update.
    smaller = next((each for each in range(size // 2, size // 4, -1) if step_rows % each == 0), size // 2)
    parts = -(-step_rows // smaller)
    kept = "keeps" if parts * smaller == step_rows or step_rows == rows else "stays near"
    return TrainingFailed(
        f"The device ran out of memory. Try a `batch_size` of {smaller} with an `accumulation` of {parts}, which "
        f"{kept} the {step_rows} rows of each update.",
        "out_of_memory",
    )


@contextmanager
def out_of_memory_as(failure: TrainingFailed) -> Iterator[None]:
    """Raise `failure` in place of any error that comes from a lack of device memory."""
    try:
        yield
    except Exception as error:
        if isinstance(error, TrainingFailed) or not is_out_of_memory(error):
            raise
        raise failure from error
