"""Where each input of a model gets its values from."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from onnxfit.data.columns import ColumnDataset
from onnxfit.data.lazy import Array


class RowFeed(Protocol):
    def take(self, dataset: ColumnDataset, rows: Array) -> Array:
        """A fresh array, with one entry for each of `rows`."""


@dataclass(frozen=True)
class ColumnFeed:
    """One column, or several side by side."""

    columns: tuple[str, ...]
    dtype: np.dtype[Any]
    row_shape: tuple[int, ...]

    def take(self, dataset: ColumnDataset, rows: Array) -> Array:
        parts = [self._cast(dataset.columns[name].take(rows, axis=0)) for name in self.columns]
        joined = parts[0] if len(parts) == 1 else np.hstack([part.reshape(len(rows), -1) for part in parts])
        return joined.reshape(len(rows), *self.row_shape)

    def _cast(self, values: Array) -> Array:
        return (values.astype(str) if self.dtype.kind == "O" else values).astype(self.dtype, copy=False)


@dataclass(frozen=True)
class ProbabilityFeed(ColumnFeed):
    """Columns in which `scale` stands for 1. With a `class_axis`, each probability `p` becomes `[1 - p, p]`."""

    scale: float
    class_axis: int | None  # within a row

    def take(self, dataset: ColumnDataset, rows: Array) -> Array:
        found = super().take(dataset, rows) / self.scale
        return found if self.class_axis is None else np.stack([1 - found, found], self.class_axis + 1)


@dataclass(frozen=True)
class LabelFeed:
    """A column of labels, as each one's position in `classes`. Labels that are not among them stay as they are."""

    column: str
    classes: tuple[Any, ...]
    dtype: np.dtype[Any]
    row_shape: tuple[int, ...]

    def take(self, dataset: ColumnDataset, rows: Array) -> Array:
        labels, classes = dataset.columns[self.column].take(rows, axis=0), np.array(self.classes)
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

    def is_real(self, values: Any) -> Any:
        """Where the real tokens are, given the mask's values as an array or a tensor."""
        return values == 0 if self.marks_padding else values != 0

    def real_tokens(self, dataset: ColumnDataset, rows: Array) -> Array:
        return self.is_real(self.feed.take(dataset, rows))


@dataclass(frozen=True)
class PositionFeed:
    """A decoder's `position_ids`: each token's place among the real ones."""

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
    """At each position, the token that follows. `ignored` where there is none, or where either one is padding."""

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
    """The same value for every batch, repeated along the axes that `shape` leaves as None."""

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

    def only(self, names: list[str]) -> "Binding":
        rows = {name: feed for name, feed in self.rows.items() if name in names}
        constants = {name: feed for name, feed in self.constants.items() if name in names}
        return replace(self, rows=rows, constants=constants)

    def columns(self) -> dict[str, list[str]]:
        return {name: list(feed.columns) for name, feed in self.rows.items() if isinstance(feed, ColumnFeed)}
