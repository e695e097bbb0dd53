"""The rows as the solver reads them: the first layers' features and the targets, computed once.

Those of many windows are computed anew for each chunk instead, since they would be many times the size of their table.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from onnxfit.data.feeds import RowFeed
from onnxfit.data.lazy import Column, LazyColumn
from onnxfit.data.windows.columns import windows_in
from onnxfit.errors import TrainingFailed
from onnxfit.graph.stored import Array
from onnxfit.planning.examples import Examples
from onnxfit.planning.plan import Plan
from onnxfit.runtime.batches import BatchedModule
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.values import CPU, from_numpy, on_device
from onnxfit.system import liveness
from onnxfit.system.liveness import Stopped
from onnxfit.training.disk import mapped_array
from onnxfit.training.evaluation.joined_batches import steps_to_join
from onnxfit.training.solving.parts import LayerPart

_MOST_NUMBERS_REUSED = 2**23
_MOST_BYTES_IN_MEMORY = 2**26  # of one array. A larger one is a mapped file, which the system can drop and read again.


class Recomputed(LazyColumn):
    """A column that is computed for the rows asked of it. `compute` takes their places, and returns a new array."""

    def __init__(self, compute: Callable[[Array], Array], rows: int) -> None:
        self.compute, first = compute, compute(np.arange(1))
        self.dtype, self.shape = first.dtype, (rows, *first.shape[1:])

    def take(self, rows: Array, axis: int = 0) -> Array:
        return self.compute(rows)


class RowChunk(NamedTuple):
    """Consecutive rows, as the tensors that one forward pass takes."""

    span: slice
    features: list[Any]  # as each first layer takes them
    targets: list[Tensor | None]
    weights: Tensor | None
    is_reused: bool
    side_inputs: dict[str, Any]  # of the tail, which keeps them here


@dataclass(frozen=True)
class FeatureRows:
    """Rows with their features for each of the first layers, their targets and their weights."""

    examples: Examples
    parts: Sequence[LayerPart]
    features: list[Column]
    targets: list[Column | None]
    weights: Array | None
    _kept: dict[tuple[int, int], RowChunk] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.examples.rows)

    def only(self, places: Array) -> Self:
        """Return a copy of the rows at these indices, in memory."""
        return replace(
            self,
            examples=replace(self.examples, rows=self.examples.rows[places]),
            features=[each[places] for each in self.features],
            targets=[None if each is None else each[places] for each in self.targets],
            weights=None if self.weights is None else self.weights[places],
        )

    def to_take_units_from(self) -> list[Array]:
        """Return each layer's features, or an even sample of those that are not kept."""
        return [
            each[:: -(-len(each) * each.row_bytes // _MOST_BYTES_IN_MEMORY)]
            if isinstance(each, Recomputed)
            else each[:]
            for each in self.features
        ]

    def centre(self) -> None:
        """Have each layer shift its features: in place, or whenever they are computed."""
        for place, (part, features) in enumerate(zip(self.parts, self.features, strict=True)):
            if isinstance(features, Recomputed):
                self.features[place] = Recomputed(partial(_centred, part, features), len(features))
            else:
                part.centre(features[:])

    def typical(self) -> Self:
        """Leave out the rows that have an outlier, unless most have one."""
        kept = np.ones(len(self), bool)
        for part, features in zip(self.parts, self.features, strict=True):
            kept &= part.are_typical(features[:])
        if kept.all() or kept.mean() < 0.5:
            return self
        return self.only(np.flatnonzero(kept))

    def chunks(self, size: int) -> Iterator[RowChunk]:
        """Split the rows into chunks. A small dataset reuses them in each pass, with whatever they have cached."""
        spans = [slice(start, min(start + size, len(self))) for start in range(0, len(self), size)]
        if self._numbers > _MOST_NUMBERS_REUSED:
            return (self._chunk(span, is_reused=False) for span in spans)
        for span in spans:
            if (span.start, span.stop) not in self._kept:
                self._kept[span.start, span.stop] = self._chunk(span, is_reused=True)
        return (self._kept[span.start, span.stop] for span in spans)

    @cached_property
    def _numbers(self) -> int:
        """The number of elements in the features or in the inputs, whichever has more."""
        inputs = len(self) * sum(each.size for each in self.examples.take(self.examples.rows[:1]))
        return max(inputs, sum(each.size for each in self.features))

    def _chunk(self, span: slice, is_reused: bool) -> RowChunk:
        features = [part.prepared(each[span], is_reused) for part, each in zip(self.parts, self.features, strict=True)]
        targets = [None if each is None else from_numpy(each[span]) for each in self.targets]
        weights = None if self.weights is None else from_numpy(self.weights[span])
        return RowChunk(span, features, targets, weights, is_reused, {})


@dataclass(frozen=True)
class FeatureReader:
    """Runs the model up to its layers, on the job's device."""

    plan: Plan
    module: OnnxModule
    scratch: Path
    should_stop: Callable[[], bool]

    def read(self, examples: Examples, parts: Sequence[LayerPart]) -> FeatureRows:
        """Compute these layers' features for all of `examples`. Raises `Stopped` if it is asked to stop."""
        graph = self.plan.program.graph.pruned(dict.fromkeys(part.layer.features for part in parts))
        compute = partial(self._computed, BatchedModule(self.module.part(graph), examples.binding), examples, parts)
        if windows_in(examples.dataset):
            first = compute(examples.take(examples.rows[:1]))
            if len(examples.rows) * sum(each.nbytes for each in first if each is not None) > _MOST_BYTES_IN_MEMORY:
                return self._on_demand(compute, examples, parts)
        stored: list[Array | None] = []
        start = 0
        for arrays in examples.in_order(self.rows_at_once(examples)):
            if self.should_stop():
                raise Stopped
            liveness.tick()
            liveness.count_rows(start, len(examples.rows))
            columns, rows = compute(arrays), len(arrays[0])
            if not stored:  # the first batch shows the shapes and the types
                stored = [None if column is None else self._room_for(column, len(examples.rows)) for column in columns]
            for whole, column in zip(stored, columns, strict=True):
                if whole is not None and column is not None:
                    whole[start : start + rows] = column
            start += rows
        features: list[Column] = [column for column in stored[: len(parts)] if column is not None]
        return FeatureRows(examples, parts, features, list(stored[len(parts) : -1]), stored[-1])

    @torch.no_grad()
    def _computed(
        self, trunk: BatchedModule, examples: Examples, parts: Sequence[LayerPart], arrays: list[Array]
    ) -> list[Array | None]:
        """Return a flat batch's features for each layer, its targets and its weights."""
        batch = examples.batch(arrays)
        features = []
        if parts:
            inputs = examples.batch(on_device(examples.unpadded(arrays), self.module.options.device)).inputs
            given = trunk(inputs, batch.rows)
            features = [part.features(_as_vectors(given[part.layer.features]))[: batch.rows] for part in parts]
        return [*features, *batch.targets, batch.weights]

    def _on_demand(
        self, compute: Callable[[list[Array]], list[Any]], examples: Examples, parts: Sequence[LayerPart]
    ) -> FeatureRows:
        """Return rows that keep no features, and no targets of a regression."""
        dataset, rows, at_once = examples.dataset, examples.rows, self.rows_at_once(examples)

        def features(layer: int, places: Array) -> Array:
            batches = replace(examples, rows=rows[places]).in_order(at_once)
            return np.concatenate([compute(arrays)[layer] for arrays in batches])

        targets: list[Column | None] = []
        for term in examples.terms:
            if term.target is None:
                targets.append(None)
            elif term.is_regression:
                targets.append(Recomputed(partial(_taken, term.target, examples), len(rows)))
            else:
                targets.append(np.concatenate(list(examples.targets(term))))
        weights = examples.weights.take(dataset, rows) if examples.weights else None
        by_layer: list[Column] = [Recomputed(partial(features, layer), len(rows)) for layer in range(len(parts))]
        return FeatureRows(examples, parts, by_layer, targets, weights)

    def rows_at_once(self, examples: Examples) -> int:
        """Return how many rows a pass through the whole model may take."""
        return self.plan.spec.batch_size * steps_to_join(self.plan, self.module, examples)

    def _room_for(self, first: Array, rows: int) -> Array:
        """Allocate an array of this many rows like those of `first`: in memory if it is small, and else in a file."""
        shape = (rows, *first.shape[1:])
        if first[0].nbytes * rows <= _MOST_BYTES_IN_MEMORY:
            return np.empty(shape, first.dtype)
        if (mapped := mapped_array(shape, first.dtype, self.scratch)) is None:
            needed = f"{first[0].nbytes * rows / 2**20:,.0f} MiB"
            raise TrainingFailed(f"The disk has no room for the rows' features, which take {needed}.", "disk_full")
        return mapped


def _taken(feed: RowFeed, examples: Examples, places: Array) -> Array:
    return feed.take(examples.dataset, examples.rows[places])


def _centred(part: LayerPart, features: Recomputed, places: Array) -> Array:
    values = features.take(places)
    part.centre(values)
    return values


def _as_vectors(value: Tensor) -> Tensor:
    """Flatten a value to [vectors, features].

    An inner layer may have several vectors for a row, such as one for each token. The caller then keeps only as many as
    there are rows.
    """
    return value.reshape(-1, value.shape[-1]).to(CPU)
