"""Divides the rows of a step among the replicas."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from onnxfit.graph.stored import Array


@dataclass(frozen=True)
class BatchPart:
    """A replica's rows of one batch."""

    start: int
    stop: int
    rows_of_all: int
    is_stand_in: bool = False  # it has no rows, so it runs the first replica's with no weight, to stay in step


@dataclass(frozen=True)
class ReplicaShare:
    """One replica's rows of a step.

    Each batch of the step is divided by itself, so that BatchNorm sees the batches that one process would.
    """

    rows_of_all: int
    batch_size: int
    unit: int  # rows that stay together, since the model takes so many at a time
    rank: int
    replicas: int

    @cached_property
    def parts(self) -> list[BatchPart]:
        """This replica's part of each batch, as indices into the step's rows."""
        parts = []
        for first in range(0, self.rows_of_all, self.batch_size):
            rows = min(self.batch_size, self.rows_of_all - first)
            units = -(-rows // self.unit)
            start, stop = (
                min(rows, -(-units * rank // self.replicas) * self.unit) for rank in (self.rank, self.rank + 1)
            )
            if start < stop:
                parts.append(BatchPart(first + start, first + stop, rows))
            else:
                parts.append(BatchPart(first, first + min(rows, self.unit), rows, is_stand_in=True))
        return parts

    @cached_property
    def places(self) -> Array:
        """The indices of all this replica's rows, among the step's."""
        return np.concatenate([np.arange(part.start, part.stop) for part in self.parts])

    @cached_property
    def rows_by_rank(self) -> Array:
        """How many rows each replica trains on. Stand-in rows do not count."""
        counts = []
        for rank in range(self.replicas):
            parts = replace(self, rank=rank).parts
            counts.append(sum(part.stop - part.start for part in parts if not part.is_stand_in))
        return np.array(counts)
