"""Which rows of a step are whose."""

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
    is_stand_in: bool = False  # it has none, and these are the first replica's


@dataclass(frozen=True)
class Share:
    """Each batch of the step is cut by itself, so that BatchNorm sees the batches that one process would."""

    rows_of_all: int
    batch_size: int
    unit: int  # rows that stay together, since the model takes so many at a time
    rank: int
    replicas: int

    @cached_property
    def parts(self) -> list[BatchPart]:
        """As places among the step's rows."""
        parts = []
        for first in range(0, self.rows_of_all, self.batch_size):
            rows = min(self.batch_size, self.rows_of_all - first)
            units = -(-rows // self.unit)
            start, stop = (
                min(rows, -(-units * rank // self.replicas) * self.unit) for rank in (self.rank, self.rank + 1)
            )
            own = BatchPart(first + start, first + stop, rows)
            parts.append(
                own if start < stop else BatchPart(first, first + min(rows, self.unit), rows, is_stand_in=True)
            )
        return parts

    @cached_property
    def places(self) -> Array:
        return np.concatenate([np.arange(part.start, part.stop) for part in self.parts])

    @cached_property
    def rows_by_rank(self) -> Array:
        shares = (replace(self, rank=rank) for rank in range(self.replicas))
        return np.array([sum(part.stop - part.start for part in each.parts if not part.is_stand_in) for each in shares])
