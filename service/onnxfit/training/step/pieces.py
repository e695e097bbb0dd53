"""The rows of a step that go through the model together, and the losses that they give."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from torch import Tensor

from onnxfit.runtime.collectives import SharedBatch, sharing_batch
from onnxfit.runtime.sparse import SparseTable


class Piece(NamedTuple):
    """One batch of a step, or this replica's part of one."""

    flat_batch: Sequence[Any]
    start: int  # its first row's place among all the step's rows
    shared: SharedBatch | None = None  # if other replicas have the rest of the batch

    @property
    def rows(self) -> int:
        return len(self.flat_batch[0])

    @property
    def places(self) -> slice:
        """Where its rows lie among all the step's."""
        return slice(self.start, self.start + self.rows)

    @property
    def is_stand_in(self) -> bool:
        """Whether its rows are another replica's, and count for nothing here."""
        return self.shared is not None and self.shared.is_stand_in

    def running(self) -> AbstractContextManager[None]:
        """The context of its passes through the model, in which BatchNorm sees the whole batch."""
        return sharing_batch(self.shared) if self.shared else nullcontext()


class PieceLosses(NamedTuple):
    """A piece's share of each loss of the step, ready for the backward pass."""

    piece: Piece
    losses: list[Tensor]
    tables: dict[str, SparseTable]  # with the rows that its pass looked up


def in_batches(flat_batch: Sequence[Any], size: int) -> list[Piece]:
    """Split the rows of a step into batches of up to `size` rows."""
    rows = len(flat_batch[0])
    if rows <= size:
        return [Piece(flat_batch, 0)]
    return [Piece([column[start : start + size] for column in flat_batch], start) for start in range(0, rows, size)]
