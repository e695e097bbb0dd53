"""Gets rows to the steps that train on them."""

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

_GATHERED_BYTES = 2**22  # at a time
_MOST_COPIED_BYTES = 2**27  # of columns that are converted once, to be read in every epoch


@dataclass(frozen=True)
class Batches:
    """The batches of a run of steps, as places in columns that are what the step takes."""

    columns: Sequence[Array]
    places: Array  # [steps, rows]
    counted: Array | None  # for each step, whether any row has weight in any loss; None if all have
    lengths: Array | None  # for each step, the length that its padded rows may be cut to
    rows_of_all: int | None = field(default=None, kw_only=True)  # in each step, if these are one replica's share

    @classmethod
    def of(
        cls, columns: Sequence[Array], places: Array, counts: Array | None, lengths: Array | None, **more: Any
    ) -> Self:
        """From whether each row counts (None if all do), and each row's length."""
        counted = None if counts is None else np.asarray(counts[places].any(axis=1))
        longest = None if lengths is None else lengths[places].max(axis=1)
        return cls(columns, places, None if counted is None or counted.all() else counted, longest, **more)

    def only(self, steps: Array) -> "Batches":
        lengths = None if self.lengths is None else self.lengths[steps]
        return replace(self, places=self.places[steps], counted=None, lengths=lengths)

    def each(self, device: torch.device) -> Iterator[list[Any]]:
        for places in self.places:
            yield on_device([column.take(places, axis=0) for column in self.columns], device)


@dataclass(frozen=True)
class _Columns:
    arrays: list[Array]
    counts: Array | None  # by row; None if all count
    lengths: Array | None


class Feeder:
    """Where it can, it reads the dataset in place, or converts it once. Otherwise it gathers the rows of each run."""

    def __init__(self, plan: Plan) -> None:
        self.examples = examples = plan.train
        self._samples = examples.take(examples.rows[:1])
        self._block = max(1, _GATHERED_BYTES // max(sum(each.nbytes for each in self._samples), 1))
        self._resident: _Columns | None = None
        self._rows_gathered = 0
        stored = [self._stored(feed) for feed in examples.feeds]
        copied = sum(sample.nbytes for sample, column in zip(self._samples, stored, strict=True) if column is None)
        worth_it = plan.length.epochs > 2 and not examples.is_lazy
        self._in_place = stored if worth_it and copied * examples.dataset.rows <= _MOST_COPIED_BYTES else None

    def most_steps(self, size: int) -> int | None:
        """In one run, with batches of this size."""
        return None if self._resident else max(1, self._block // size)

    def batches(self, examples: Examples, rows: Array, following: Array) -> Batches:
        """`examples` are the plan's, as this epoch varies them. `rows` is [steps, rows], and `following` come next."""
        # The pass over all rows waits until the job has shown that it can afford one.
        if self._in_place and not self._resident and self._rows_gathered >= len(examples.rows) // 4:
            self._resident = self._make_resident(self._in_place)
        if resident := self._resident:
            return Batches.of(resident.arrays, rows, resident.counts, resident.lengths)
        self._rows_gathered += rows.size
        arrays = examples.take(rows.reshape(-1))
        examples.expect(following)
        counts, lengths = examples.counting(arrays), examples.padding.lengths(arrays) if examples.padding else None
        return Batches.of(arrays, np.arange(rows.size).reshape(rows.shape), counts, lengths)

    def _stored(self, feed: RowFeed) -> Array | None:
        """The dataset's own column, if the step takes it as it is."""
        if not isinstance(feed, ColumnFeed) or len(feed.columns) > 1:
            return None
        column = self.examples.dataset.columns[feed.columns[0]]
        fits = isinstance(column, np.ndarray) and column.dtype == feed.dtype and column.flags.c_contiguous
        return np.reshape(column, (len(column), *feed.row_shape)) if fits else None  # type: ignore[arg-type]

    def _make_resident(self, stored: list[Array | None]) -> _Columns:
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
        counts, lengths = np.empty(total, bool), np.empty(total, np.int64) if examples.padding else None
        for start in range(0, total, self._block):
            block = [each[start : start + self._block] for each in arrays]
            counts[start : start + self._block] = examples.counting(block)
            if examples.padding and lengths is not None:
                lengths[start : start + self._block] = examples.padding.lengths(block)
        return _Columns(arrays, None if counts[examples.rows].all() else counts, lengths)
