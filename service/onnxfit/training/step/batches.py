"""Feeds the dataset's rows to the training steps, in batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch

from onnxfit.data.feeds import ColumnFeed, RowFeed
from onnxfit.graph.stored import Array
from onnxfit.planning.examples import Examples
from onnxfit.planning.plan import Plan
from onnxfit.runtime.values import on_device

_GATHERED_BYTES = 2**22  # the most that is gathered at a time
_MOST_COPIED_BYTES = 2**27  # of columns that are converted once, to be read in every epoch


@dataclass(frozen=True)
class Batches:
    """The batches of a run of steps, as row indices into columns. Taking those rows gives a step's flat batch."""

    columns: Sequence[Array]
    places: Array  # [steps, rows]
    counted: Array | None  # for each step, whether any row has weight in any loss; None if all have
    lengths: Array | None  # for each step, the length that its padded rows may be cut to
    rows_of_all: int | None = field(default=None, kw_only=True)  # in each step, if these are one replica's share

    @classmethod
    def of(
        cls, columns: Sequence[Array], places: Array, counts: Array | None, lengths: Array | None, **more: Any
    ) -> Self:
        """Make the batches, given whether each row has any weight (None if all have) and each row's length."""
        counted = None
        if counts is not None:
            counted = np.asarray(counts[places].any(axis=1))
            if counted.all():
                counted = None
        longest = None if lengths is None else lengths[places].max(axis=1)
        return cls(columns, places, counted, longest, **more)

    def only(self, steps: Array) -> "Batches":
        """Return the batches of these steps, which must all have rows with weight."""
        lengths = None if self.lengths is None else self.lengths[steps]
        return replace(self, places=self.places[steps], counted=None, lengths=lengths)

    def each(self, device: torch.device) -> Iterator[list[Any]]:
        """Yield each step's flat batch, on the device."""
        for places in self.places:
            yield on_device([column.take(places, axis=0) for column in self.columns], device)


@dataclass(frozen=True)
class _ResidentColumns:
    """All rows of the dataset, in the form that a step takes."""

    arrays: list[Array]
    counts: Array | None  # by row; None if all count
    lengths: Array | None


class Feeder:
    """Provides the batches for each run of steps.

    Where it can, it reads the dataset in place, or converts it once. Otherwise it gathers the rows of each run.
    """

    def __init__(self, plan: Plan) -> None:
        self.examples = examples = plan.train
        self._samples = examples.take(examples.rows[:1])
        self._block = max(1, _GATHERED_BYTES // max(sum(each.nbytes for each in self._samples), 1))
        self._resident: _ResidentColumns | None = None
        self._rows_gathered = 0
        stored = [self._stored(feed) for feed in examples.feeds]
        copied = sum(sample.nbytes for sample, column in zip(self._samples, stored, strict=True) if column is None)
        is_worth_it = plan.length.epochs > 2 and not examples.is_lazy
        self._in_place: list[Array | None] | None = None  # None if the rows are always gathered
        if is_worth_it and copied * examples.dataset.rows <= _MOST_COPIED_BYTES:
            self._in_place = stored

    def most_steps(self, size: int) -> int | None:
        """Return how many steps a run may have with batches of this size, or None if there is no limit."""
        if self._resident:
            return None
        return max(1, self._block // size)

    def batches(self, examples: Examples, rows: Array, following: Array) -> Batches:
        """Return the batches for `rows`, which is [steps, rows].

        `examples` are the plan's, with this epoch's augmentation. The `following` rows come next, and may be
        prefetched.
        """
        # Converting all rows waits until a quarter of them have been used, so that a short job never pays for it.
        if self._in_place and not self._resident and self._rows_gathered >= len(examples.rows) // 4:
            self._resident = self._make_resident(self._in_place)
        if resident := self._resident:
            return Batches.of(resident.arrays, rows, resident.counts, resident.lengths)
        self._rows_gathered += rows.size
        arrays = examples.take(rows.reshape(-1))
        examples.expect(following)
        counts = examples.counting(arrays)
        lengths = examples.padding.lengths(arrays) if examples.padding else None
        return Batches.of(arrays, np.arange(rows.size).reshape(rows.shape), counts, lengths)

    def _stored(self, feed: RowFeed) -> Array | None:
        """Return the dataset's own column, if the step can take it with no conversion."""
        if type(feed) is not ColumnFeed or len(feed.columns) > 1:  # a subclass changes the values
            return None
        column = self.examples.dataset.columns[feed.columns[0]]
        if not (isinstance(column, np.ndarray) and column.dtype == feed.dtype and column.flags.c_contiguous):
            return None
        return np.reshape(column, (len(column), *feed.row_shape))

    def _make_resident(self, stored: list[Array | None]) -> _ResidentColumns:
        """Convert, for all training rows, the columns that are None in `stored`."""
        examples, total = self.examples, self.examples.dataset.rows
        arrays = [
            np.zeros((total, *sample.shape[1:]), sample.dtype) if column is None else column
            for sample, column in zip(self._samples, stored, strict=True)
        ]
        for start in range(0, len(examples.rows), self._block):
            rows = examples.rows[start : start + self._block]
            for array, feed, column in zip(arrays, examples.feeds, stored, strict=True):
                if column is None:
                    array[rows] = feed.take(examples.dataset, rows)
        counts = np.empty(total, bool)
        lengths = np.empty(total, np.int64) if examples.padding else None
        for start in range(0, total, self._block):
            block = [each[start : start + self._block] for each in arrays]
            counts[start : start + self._block] = examples.counting(block)
            if examples.padding and lengths is not None:
                lengths[start : start + self._block] = examples.padding.lengths(block)
        return _ResidentColumns(arrays, None if counts[examples.rows].all() else counts, lengths)
