"""What all parts share. A part turns coordinates into weights for several runs at once; 0 gives the old weights."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from onnxfit.graph.estimators.layers import Layer
from onnxfit.graph.stored import Array
from onnxfit.planning.plan import Plan


@dataclass(frozen=True)
class LayerContext:
    """What a layer's part needs to know of the job."""

    plan: Plan
    start: Mapping[str, Tensor]  # the weights, in double precision
    is_last: bool  # whether no other trained layer follows


class CoordinateSizes(NamedTuple):
    """How many coordinates of each kind a part has, in this order."""

    pulled: int
    factors: int = 0  # one may scale all of the old scores, and is only loosely held
    free: int = 0  # the bias of a last layer
    loose: int = 0  # these are expected to move by about 1, whatever the pull


class Parametrisation(ABC):
    """Turns a slice of the solver's coordinates into some of the model's weights."""

    sizes: CoordinateSizes

    @abstractmethod
    def weights(self, coordinates: Tensor) -> dict[str, Tensor]:
        """Return the weights as the file stores them. Like the coordinates, they have a first axis for the runs."""


class LayerPart(Parametrisation):
    """The parametrisation of a layer whose scores are `features @ table + bias`.

    If the features are fixed, the solver computes just that product.
    """

    def __init__(self, layer: Layer, context: LayerContext) -> None:
        self.layer, self.plan, self.start, self.is_last = layer, context.plan, context.start, context.is_last
        self.trains_matrix, self.trains_bias = (name in self.plan.trained for name in (layer.matrix, layer.bias))
        # Scaling the old scores would also move those of classes that the data lacks.
        self.has_factor = self.is_last and self.trains_matrix and not any(self.plan.absent)

    @abstractmethod
    def features(self, given: Tensor) -> Array:
        """Compute the features to keep for each row, from the layer's input."""

    @abstractmethod
    def standardise(self, features: Array) -> None:
        """Take the coordinates' units from these features, and set `sizes`."""

    def centre(self, features: Array) -> None:
        """Shift the features that are kept, in place."""

    def are_typical(self, features: Array) -> Array:
        """Return a mask of the rows that have no outlier among their features."""
        return np.ones(len(features), bool)

    def prepared(self, features: Array, is_reused: bool) -> Any:
        """Convert some rows' features to the form that `result` takes."""
        return torch.from_numpy(features)

    @abstractmethod
    def tables(self, coordinates: Tensor) -> tuple[Tensor, Tensor]:
        """Return the runs' tables in the layout that `result` takes, and their biases as [runs, scores]."""

    @abstractmethod
    def result(self, features: Any, table: Tensor, bias: Tensor) -> Tensor:
        """Compute the layer's output, with each row's runs one after the other along the first axis."""

    @property
    @abstractmethod
    def work(self) -> int:
        """Roughly what a row costs in a pass, in nanoseconds."""


class PlainTensor(Parametrisation):
    """A tensor that belongs to no layer that the solver knows. Its coordinates are added to it as they are."""

    def __init__(self, name: str, plan: Plan, start: Tensor) -> None:
        self._name, self._start = name, start
        self.sizes = CoordinateSizes(start.numel())
        self._moves = start != 0 if name in plan.zeros_kept else torch.ones_like(start)

    def weights(self, coordinates: Tensor) -> dict[str, Tensor]:
        return {self._name: self._start + coordinates.view(-1, *self._start.shape) * self._moves}


class Packing:
    """Maps a stored tensor's elements to a table's cells. Several may share a cell, and a cell may have none."""

    def __init__(self, cells: Tensor, shape: tuple[int, ...], signs: Tensor | None = None) -> None:
        """Numbers that share a cell add up to it. With `signs`, each is the whole cell or its negative instead."""
        self._cells, self._shape = cells.reshape(-1), shape
        self.counts = torch.bincount(self._cells, minlength=torch.Size(shape).numel()).view(shape)
        shares = 1 / self.counts.view(-1)[self._cells].double()
        if signs is None:
            self._into, self._out_of = torch.ones_like(shares), shares
        else:
            self._into, self._out_of = signs * shares, signs

    def packed(self, stored: Tensor) -> Tensor:
        """Turn a stored tensor into a table."""
        table = stored.new_zeros(self.counts.numel())
        return table.index_add(0, self._cells, stored.reshape(-1) * self._into).view(self._shape)

    def unpacked(self, tables: Tensor, like: Tensor) -> Tensor:
        """Turn tables back into stored tensors of the shape of `like`. Both have a first axis for the runs."""
        return (tables.flatten(1)[:, self._cells] * self._out_of).view(-1, *like.shape)


def mirroring(cells: Tensor, shape: tuple[int, ...], is_first_class: Tensor) -> Packing:
    """Pack a score that a file stores twice: as it is for the second class, and negated for the first."""
    return Packing(cells, shape, 1 - 2 * is_first_class.double())
