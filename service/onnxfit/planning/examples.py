"""Rows of a dataset, with all that turns them into batches for the model and its losses.

A batch has two forms. A *flat batch* is a plain list of arrays, each with the rows as its first axis: the model's
inputs, then the targets, the row weights, and the inputs of any further views. Code that only slices, moves or compiles
a batch works on that list, and need not know what is in it. A `Batch` has the same arrays by their meaning.
`Examples.take` makes the first form, and `Examples.batch` turns it into the second.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np

from onnxfit.data.audio.decoded import DecodedAudio, source_of
from onnxfit.data.binding import columns_of
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.feeds import Binding, ColumnFeed, RowFeed
from onnxfit.data.lazy import Array, LazyColumn, is_annotation
from onnxfit.planning.inputs.padding import Padding
from onnxfit.random_streams import Stream, generator
from onnxfit.runtime.packing.tokens import real_lengths
from onnxfit.targets.terms import LossTerm

Values = TypeVar("Values")
_TARGETS_AT_ONCE = 2**22
_MASKS_AT_ONCE = 2**12
_ROWS_TO_CHOOSE_FROM = 16


@dataclass(frozen=True)
class Batch(Generic[Values]):
    """The arrays or tensors of a flat batch, sorted into inputs, targets, row weights and views."""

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
    """Some rows of a dataset, and how to make batches of them.

    It holds row numbers, and reads values only in `take`. So a subset is as cheap as `replace(examples, rows=...)`,
    which is how the training rows, the validation rows and each fold share one dataset.
    """

    dataset: ColumnDataset
    rows: Array  # row numbers in the dataset
    binding: Binding  # what feeds each of the model's inputs
    terms: list[LossTerm]  # the losses, each with its output and its target
    weights: RowFeed | None = None  # each row's weight in the losses
    padding: Padding | None = None  # if batches may be cut to their longest row
    replay: OldRowReplay | None = None  # if `rows` include old ones

    @property
    def new(self) -> "Examples":
        """These examples without the replayed old rows."""
        if not self.replay:
            return self
        return replace(self, rows=self.rows[self.rows < self.replay.first_row], replay=None)

    @property
    def rows_per_epoch(self) -> int:
        """How many rows an epoch has, its draw of old rows included."""
        if not self.replay:
            return len(self.rows)
        return round(len(self.new.rows) / (1 - self.replay.share))

    @property
    def are_clips(self) -> bool:
        """Whether the model is fed audio files."""
        fed = (self.dataset.columns[name] for names in self.binding.columns().values() for name in names)
        return any(isinstance(source_of(column).column, DecodedAudio) for column in fed)

    @property
    def are_annotated(self) -> bool:
        """Whether a loss's target is the boxes or the masks of images."""
        targets = (name for term in self.terms for name in columns_of(term.spec.target))
        return any(is_annotation(self.dataset.columns[name]) for name in targets)

    def epoch_rows(self, seed: int, epoch: int) -> Array:
        """List an epoch's rows: each new row once and in order, with a fresh draw of old rows spread among them."""
        if not self.replay:
            return self.rows
        new = self.new.rows
        old = self.rows[self.rows >= self.replay.first_row]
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

    def with_padding(self, padding: Padding | None) -> "Examples":
        """Let batches be cut as `padding` says of the model's inputs. Each view's inputs are cut along with them."""
        if padding is None:
            return self
        places = self.batch([[place] for place in range(len(self.feeds))])
        by_token, masks = list(padding.by_token), []
        for view in (view for views in places.views for view in views):
            by_token += [view[name][0] for name, (place,) in places.inputs.items() if place in padding.by_token]
            masks += view[padding.mask.name]
        return replace(self, padding=replace(padding, by_token=tuple(by_token), masks_of_views=tuple(masks)))

    def take(self, rows: Array) -> list[Array]:
        """Read these rows of the dataset as a flat batch, with one array for each of the `feeds`."""
        return [feed.take(self.dataset, rows) for feed in self.feeds]

    def batch(self, flat: Sequence[Any]) -> Batch[Any]:
        """Sort a flat batch, of arrays or of tensors, into inputs, targets, row weights and views."""
        rest = iter(flat)
        inputs = {name: next(rest) for name in self.binding.rows}
        targets = [next(rest) if term.target else None for term in self.terms]
        weights = next(rest) if self.weights else None
        views = [[inputs | {name: next(rest) for name in view} for view in term.views] for term in self.terms]
        return Batch(len(flat[0]), inputs, targets, weights, views)

    def counting(self, flat: list[Array]) -> Array:
        """Tell for each row of a flat batch whether it has any weight in any loss."""
        batch = self.batch(flat)
        counts = np.zeros(batch.rows, bool)
        for term, target in zip(self.terms, batch.targets, strict=True):
            if target is None:
                counts[:] = True
            else:
                counts |= term.counts(target)
        if batch.weights is not None:
            return counts & (batch.weights > 0)
        return counts

    def quickest(self, count: int) -> "Examples":
        """Keep so many of the first rows: the shortest, if their padding can be cut. They stay in order."""
        rows = self.rows[: max(count, _ROWS_TO_CHOOSE_FROM)]
        if not self.padding:
            return replace(self, rows=rows[:count])
        lengths = self.padding.lengths(self.take(rows))
        return replace(self, rows=rows[np.sort(np.argsort(lengths, kind="stable")[:count])])

    def unpadded(self, flat: list[Array]) -> list[Array]:
        """Cut a flat batch to its longest row, if the model does not need the padding."""
        if not self.padding:
            return flat
        return self.padding.cut(flat, self.padding.lengths(flat).max())

    def lengths(self) -> Array:
        """For each row, the length up to its last real token. There must be `padding`."""
        assert self.padding
        blocks = np.split(self.rows, range(_MASKS_AT_ONCE, len(self.rows), _MASKS_AT_ONCE))
        return np.concatenate([real_lengths(self.padding.mask.real_tokens(self.dataset, block)) for block in blocks])

    @property
    def is_lazy(self) -> bool:
        """Whether an input's rows are made on demand, and perhaps anew in each epoch."""
        return bool(self._lazy)

    @property
    def varies(self) -> bool:
        """Whether an input is augmented, and so differs from epoch to epoch."""
        return any(column.varies for column in self._lazy)

    def in_epoch(self, seed: int, epoch: int) -> "Examples":
        """Give these examples with one epoch's augmentation, such as flips and crops."""
        if not self._lazy:
            return self
        return replace(self, dataset=self.dataset.varied(seed, epoch))

    def expect(self, rows: Array) -> None:
        """Announce the rows that are taken next, so that slow columns can prefetch them."""
        targets = [self.dataset.columns[name] for term in self.terms for name in columns_of(term.spec.target)]
        for column in [*self._lazy, *targets]:
            if isinstance(column, LazyColumn):
                column.expect(rows)

    @cached_property
    def _lazy(self) -> list[LazyColumn]:
        feeds = [feed for feed in (*self.binding.rows.values(), *self._view_feeds) if isinstance(feed, ColumnFeed)]
        fed = (self.dataset.columns[name] for feed in feeds for name in feed.columns)
        return [column for column in fed if isinstance(column, LazyColumn)]

    def in_order(self, size: int) -> Iterator[list[Array]]:
        """Yield all rows in order, as flat batches of up to `size` rows."""
        for start in range(0, len(self.rows), size):
            batch = self.take(self.rows[start : start + size])
            self.expect(self.rows[start + size : start + 2 * size])
            yield batch

    def sample(self, most: int, seed: int) -> "Examples":
        """Draw a random subset of at most `most` rows."""
        if len(self.rows) <= most:
            return self
        return replace(self, rows=np.sort(generator(seed, Stream.MEASURED_ROWS).choice(self.rows, most, replace=False)))
