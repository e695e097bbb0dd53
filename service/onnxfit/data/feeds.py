"""Feeds, which turn rows of a dataset into the values of a model's input or of a loss's target."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from onnxfit.data.clips import Clips
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.lazy import Array
from onnxfit.data.streams import Steps, Stream


class RowFeed(Protocol):
    """Anything that gives a value for each row of a dataset."""

    def take(self, dataset: ColumnDataset, rows: Array) -> Array:
        """Return a new array, with one entry for each of `rows`."""


@dataclass(frozen=True)
class ColumnFeed:
    """Feeds one column, or several side by side, cast to `dtype` and reshaped to `row_shape`."""

    columns: tuple[str, ...]
    dtype: np.dtype[Any]
    row_shape: tuple[int, ...]

    def take(self, dataset: ColumnDataset, rows: Array) -> Array:
        parts = [self._cast(dataset.columns[name].take(rows, axis=0)) for name in self.columns]
        joined = parts[0]
        if len(parts) > 1:
            joined = np.hstack([part.reshape(len(rows), -1) for part in parts])
        return joined.reshape(len(rows), *self.row_shape)

    def _cast(self, values: Array) -> Array:
        if self.dtype.kind == "O":  # a string input, which may be fed whole numbers
            values = values.astype(str)
        return values.astype(self.dtype, copy=False)


@dataclass(frozen=True)
class ProbabilityFeed(ColumnFeed):
    """Feeds columns divided by `scale`. With a `class_axis`, each probability `p` becomes `[1 - p, p]`."""

    scale: float
    class_axis: int | None  # within a row

    def take(self, dataset: ColumnDataset, rows: Array) -> Array:
        probabilities = super().take(dataset, rows) / self.scale
        if self.class_axis is None:
            return probabilities
        return np.stack([1 - probabilities, probabilities], self.class_axis + 1)


@dataclass(frozen=True)
class LabelFeed:
    """Feeds labels as their positions in `classes`. Numbers that are not among the classes stay as they are."""

    column: str
    classes: tuple[Any, ...]
    dtype: np.dtype[Any]
    row_shape: tuple[int, ...]

    def take(self, dataset: ColumnDataset, rows: Array) -> Array:
        labels = dataset.columns[self.column].take(rows, axis=0)
        classes = np.array(self.classes)
        order = np.argsort(classes)
        positions = order[np.searchsorted(classes, labels, sorter=order).clip(max=len(classes) - 1)]
        if labels.dtype.kind != "U":
            positions = np.where(classes[positions] == labels, positions, labels)
        return positions.astype(self.dtype).reshape(len(rows), *self.row_shape)


@dataclass(frozen=True)
class TokenMask:
    """The input or column that tells a row's real tokens from its padding."""

    name: str
    feed: ColumnFeed
    marks_padding: bool  # whether it is set on the padding, and not on the real tokens
    is_guessed: bool = False  # neither its name nor the data shows that it is about padding at all

    def is_real(self, values: Any) -> Any:
        """Where the real tokens are, given the mask's values as an array or a tensor."""
        return values == 0 if self.marks_padding else values != 0

    def real_tokens(self, dataset: ColumnDataset, rows: Array) -> Array:
        return self.is_real(self.feed.take(dataset, rows))


@dataclass(frozen=True)
class PositionFeed:
    """Feeds a decoder's `position_ids`: each token's position among the real tokens of its row."""

    tokens: RowFeed
    mask: TokenMask | None
    dtype: np.dtype[Any]

    def take(self, dataset: ColumnDataset, rows: Array) -> Array:
        if self.mask:
            is_real = self.mask.real_tokens(dataset, rows)
        else:
            is_real = np.ones(self.tokens.take(dataset, rows).shape[:2], bool)
        return np.maximum(is_real.cumsum(axis=-1) - 1, 0).astype(self.dtype)


@dataclass(frozen=True)
class NextTokenFeed:
    """Feeds the token that follows each position, or `ignored` where there is none or either token is padding."""

    tokens: RowFeed
    mask: TokenMask | None
    ignored: int

    def take(self, dataset: ColumnDataset, rows: Array) -> Array:
        tokens = self.tokens.take(dataset, rows)
        labels = np.full_like(tokens, self.ignored)
        labels[:, :-1] = tokens[:, 1:]
        if self.mask:
            padding = ~self.mask.real_tokens(dataset, rows)
            labels[:, :-1][padding[:, :-1] | padding[:, 1:]] = self.ignored
        return labels


@dataclass(frozen=True)
class ConstantFeed:
    """Feeds the same value to every batch, repeated along the axes that `shape` leaves as None."""

    value: Array
    shape: tuple[int | None, ...]

    def for_rows(self, count: int) -> Array:
        return np.broadcast_to(self.value, [count if size is None else size for size in self.shape]).copy()


@dataclass(frozen=True)
class Binding:
    """Feeds for a model's inputs, by input name."""

    rows: Mapping[str, RowFeed]
    constants: Mapping[str, ConstantFeed]
    # Rows lie along axis 0 of most inputs. These have them elsewhere, or (None) take a single row with no such axis.
    row_axes: Mapping[str, int | None]
    fixed_rows: int | None  # how many rows the graph takes at a time, if it cannot take any number
    mask: TokenMask | None = None  # among the inputs that were bound, even if `only` has left it out since
    stream: Stream | None = None  # if a row takes several calls, with a state carried from each to the next
    clips: Clips | None = None  # if the rows are clips of different lengths, which `rows` then has too

    @property
    def calls_for_a_row(self) -> int:
        """How often the graph has to be called for the longest row."""
        return self.stream.count if isinstance(self.stream, Steps) else 1

    def only(self, names: list[str]) -> "Binding":
        """The binding of just these inputs."""
        rows = {name: feed for name, feed in self.rows.items() if name in names}
        constants = {name: feed for name, feed in self.constants.items() if name in names}
        return replace(self, rows=rows, constants=constants)

    def columns(self) -> dict[str, list[str]]:
        """The columns that feed each input."""
        return {name: list(feed.columns) for name, feed in self.rows.items() if isinstance(feed, ColumnFeed)}
