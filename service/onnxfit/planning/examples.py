"""Rows of a dataset, with all that turns them into batches for the model and its losses."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np

from onnxfit.data.columns import ColumnDataset
from onnxfit.data.feeds import Binding, ColumnFeed, RowFeed
from onnxfit.data.lazy import Array, LazyColumn
from onnxfit.planning.inputs.padding import Padding
from onnxfit.random_streams import Stream, generator
from onnxfit.targets.terms import LossTerm

Values = TypeVar("Values")
_TARGETS_AT_ONCE = 2**22


@dataclass(frozen=True)
class Batch(Generic[Values]):
    """Some rows, as arrays or as tensors."""

    rows: int
    inputs: dict[str, Values]
    targets: list[Values | None]  # one for each loss
    weights: Values | None  # one for each row
    views: list[list[dict[str, Values]]]  # for each loss, all inputs of each further pass that it needs


@dataclass(frozen=True)
class OldRowReplay:
    """Old rows that are mixed into each epoch. They follow the new ones in the dataset."""

    first_row: int
    share: float  # of an epoch's rows


@dataclass(frozen=True)
class Examples:
    dataset: ColumnDataset
    rows: Array
    binding: Binding
    terms: list[LossTerm]
    weights: RowFeed | None = None
    padding: Padding | None = None  # if batches may be cut to their longest row
    replay: OldRowReplay | None = None  # if `rows` include old ones

    @property
    def new(self) -> "Examples":
        """Without the old rows."""
        return replace(self, rows=self.rows[self.rows < self.replay.first_row], replay=None) if self.replay else self

    @property
    def rows_per_epoch(self) -> int:
        return round(len(self.new.rows) / (1 - self.replay.share)) if self.replay else len(self.rows)

    def epoch_rows(self, seed: int, epoch: int) -> Array:
        """Each new row once and in order, with a fresh draw of old rows spread evenly among them."""
        if not self.replay:
            return self.rows
        new, old = self.new.rows, self.rows[self.rows >= self.replay.first_row]
        drawn = np.resize(generator(seed, Stream.OLD_ROWS, epoch).permutation(old), self.rows_per_epoch - len(new))
        return np.insert(new, np.linspace(0, len(new), len(drawn), endpoint=False).astype(int), drawn)

    def labels(self, term: LossTerm) -> Array:
        """The class of each row, for a loss that `labels_rows`."""
        return np.concatenate([term.labels(targets).reshape(-1) for targets in self.targets(term)])

    def targets(self, term: LossTerm) -> Iterator[Array]:
        """A loss's target for all rows, in pieces of bounded size."""
        assert term.target is not None
        step = max(1, _TARGETS_AT_ONCE // term.target.take(self.dataset, self.rows[:1]).size)
        for start in range(0, len(self.rows), step):
            yield term.target.take(self.dataset, self.rows[start : start + step])

    @cached_property
    def feeds(self) -> list[RowFeed]:
        """Where each array of a flat batch comes from: the inputs, the targets, the row weights, and the views."""
        targets = [term.target for term in self.terms if term.target]
        weights = [self.weights] if self.weights else []
        return [*self.binding.rows.values(), *targets, *weights, *self._view_feeds]

    @property
    def _view_feeds(self) -> list[RowFeed]:
        return [feed for term in self.terms for view in term.views for feed in view.values()]

    def take(self, rows: Array) -> list[Array]:
        """A flat list, as a compiled step takes it. `batch` says which array is which."""
        return [feed.take(self.dataset, rows) for feed in self.feeds]

    def batch(self, flat: Sequence[Any]) -> Batch[Any]:
        rest = iter(flat)
        inputs = {name: next(rest) for name in self.binding.rows}
        targets = [next(rest) if term.target else None for term in self.terms]
        weights = next(rest) if self.weights else None
        views = [[inputs | {name: next(rest) for name in view} for view in term.views] for term in self.terms]
        return Batch(len(flat[0]), inputs, targets, weights, views)

    def counting(self, flat: list[Array]) -> Array:
        """For each row, whether it has any weight in any loss."""
        batch = self.batch(flat)
        counts = np.zeros(batch.rows, bool)
        for term, target in zip(self.terms, batch.targets, strict=True):
            counts |= True if target is None else term.counts(target)
        return counts if batch.weights is None else counts & (batch.weights > 0)

    def unpadded(self, flat: list[Array]) -> list[Array]:
        return self.padding.cut(flat, self.padding.lengths(flat).max()) if self.padding else flat

    @property
    def is_lazy(self) -> bool:
        """Whether an input's rows are made on demand, and perhaps anew in each epoch."""
        return bool(self._lazy)

    @property
    def varies(self) -> bool:
        return any(column.varies for column in self._lazy)

    def in_epoch(self, seed: int, epoch: int) -> "Examples":
        """With this epoch's flips and crops."""
        return replace(self, dataset=self.dataset.varied(seed, epoch)) if self._lazy else self

    def expect(self, rows: Array) -> None:
        """Let columns that are slow to take start on these rows."""
        for column in self._lazy:
            column.expect(rows)

    @cached_property
    def _lazy(self) -> list[LazyColumn]:
        feeds = [feed for feed in (*self.binding.rows.values(), *self._view_feeds) if isinstance(feed, ColumnFeed)]
        fed = (self.dataset.columns[name] for feed in feeds for name in feed.columns)
        return [column for column in fed if isinstance(column, LazyColumn)]

    def in_order(self, size: int) -> Iterator[list[Array]]:
        for start in range(0, len(self.rows), size):
            batch = self.take(self.rows[start : start + size])
            self.expect(self.rows[start + size : start + 2 * size])
            yield batch

    def sample(self, most: int, seed: int) -> "Examples":
        if len(self.rows) <= most:
            return self
        return replace(self, rows=np.sort(generator(seed, Stream.MEASURED_ROWS).choice(self.rows, most, replace=False)))
