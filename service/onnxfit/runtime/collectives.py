"""Sums over the replicas of a job, for the operators that must see a whole batch. Each stays one node in a trace."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from onnxfit.runtime.kernels.custom_ops import define_custom_op

# The first failed collective. It is kept here because callers in between report an error as the model's or the
# compiler's.
lost_contact: RuntimeError | None = None


@contextmanager
def recording_lost_contact() -> Iterator[None]:
    """Wrap a collective call, and record its failure in `lost_contact`. After one failure, all later calls fail."""
    global lost_contact
    if lost_contact:
        raise lost_contact
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        lost_contact = error
        raise


def _sum_over_replicas(values: Tensor, after: Tensor | None) -> Tensor:
    total = values.clone(memory_format=torch.contiguous_format)
    with recording_lost_contact():
        dist.all_reduce(total)
    return total


SUM = define_custom_op("sum_over_replicas", _sum_over_replicas, lambda values, _: values.new_empty(values.shape))


class ReplicaSums:
    """The all-reduce sums of one training step.

    Each sum takes the previous one as an argument, so that no compiler can reorder or drop it. All replicas then keep
    to one order, even if some run compiled code and others do not.
    """

    def __init__(self) -> None:
        self._latest: Tensor | None = None

    def over_replicas(self, values: Tensor) -> Tensor:
        self._latest = total = SUM(values.detach(), self._latest)
        return total


@dataclass(frozen=True)
class SharedBatch:
    """A batch whose rows are spread over the replicas."""

    sums: ReplicaSums
    rows_of_all: int
    is_stand_in: bool  # this replica has none of the rows, and runs another's only to take part in the sums


current: SharedBatch | None = None


@contextmanager
def sharing_batch(batch: SharedBatch) -> Iterator[None]:
    """Make `batch` the `current` one, so that BatchNormalization takes its statistics over all replicas."""
    global current
    current = batch
    try:
        yield
    finally:
        current = None
