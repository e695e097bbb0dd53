"""Sums over the replicas of a job, for the operators that must see a whole batch. Each stays one node in a trace."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from onnxfit.runtime.kernels.custom_ops import whole_kernel

# Kept, since callers in between wrap an error as the model's or the compiler's.
lost_contact: RuntimeError | None = None


@contextmanager
def exchanging() -> Iterator[None]:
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
    with exchanging():
        dist.all_reduce(total)
    return total


_SUM = whole_kernel("sum_over_replicas", _sum_over_replicas, lambda values, _: values.new_empty(values.shape))


class Sums:
    """Those of one step. Each takes the one before as an argument, so that no compiler can reorder or drop it.

    All replicas then keep to one order, even if some run compiled code and others do not.
    """

    def __init__(self) -> None:
        self._latest: Tensor | None = None

    def over_replicas(self, values: Tensor) -> Tensor:
        self._latest = total = _SUM(values.detach(), self._latest)
        return total


@dataclass(frozen=True)
class SharedBatch:
    sums: Sums
    rows_of_all: int
    is_stand_in: bool  # this replica has none of the rows, and runs another's only to take part in the sums


current: SharedBatch | None = None


@contextmanager
def sharing(batch: SharedBatch) -> Iterator[None]:
    global current
    current = batch
    try:
        yield
    finally:
        current = None
