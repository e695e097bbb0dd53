"""What all parts share. A part turns coordinates into weights, for several runs at once, and 0 into the old ones."""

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
class Surroundings:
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
    sizes: CoordinateSizes

    @abstractmethod
    def weights(self, coordinates: Tensor) -> dict[str, Tensor]:
        """As the file stores them. The coordinates and each weight have a first axis for the runs."""


class LayerPart(Parametrisation):
    """A layer's scores are `features @ table + bias`. If the features are fixed, the solver computes just that."""

    def __init__(self, layer: Layer, around: Surroundings) -> None:
        self.layer, self.plan, self.start, self.is_last = layer, around.plan, around.start, around.is_last
        self.trains_matrix, self.trains_bias = (name in self.plan.trained for name in (layer.matrix, layer.bias))
        # Scaling the old scores would also move those of classes that no row speaks for.
        self.has_factor = self.is_last and self.trains_matrix and not any(self.plan.absent)

    @abstractmethod
    def features(self, given: Tensor) -> Array:
        """What is kept of each row, from the value that the layer takes."""

    @abstractmethod
    def standardise(self, features: Array) -> None:
        """Take the coordinates' units from these features, and set `sizes`."""

    def centre(self, features: Array) -> None:
        """Shift the features that are kept, in place."""

    def are_typical(self, features: Array) -> Array:
        """For each row of kept features, False if one of them is an outlier."""
        return np.ones(len(features), bool)

    def prepared(self, features: Array, is_reused: bool) -> Any:
        """Some rows' features, as `result` takes them."""
        return torch.from_numpy(features)

    @abstractmethod
    def tables(self, coordinates: Tensor) -> tuple[Tensor, Tensor]:
        """The runs' tables in the layout that `result` takes, and their biases as [runs, scores]."""

    @abstractmethod
    def result(self, features: Any, table: Tensor, bias: Tensor) -> Tensor:
        """What the layer gives, with each row's runs one after the other along the first axis."""

    @property
    @abstractmethod
    def work(self) -> int:
        """Roughly what a row costs in a pass, in nanoseconds."""


class Plain(Parametrisation):
    """A tensor of no layer that the solver knows."""

    def __init__(self, name: str, plan: Plan, start: Tensor) -> None:
        self._name, self._start, self.sizes = name, start, CoordinateSizes(start.numel())
        self._moves = start != 0 if name in plan.zeros_kept else torch.ones_like(start)

    def weights(self, coordinates: Tensor) -> dict[str, Tensor]:
        return {self._name: self._start + coordinates.view(-1, *self._start.shape) * self._moves}


class Packing:
    """Where a stored tensor's numbers lie in a table. Several may share a cell, and a cell may have none."""

    def __init__(self, cells: Tensor, shape: tuple[int, ...], signs: Tensor | None = None) -> None:
        """Numbers that share a cell add up to it. With `signs`, each is the whole cell or its negative instead."""
        self._cells, self._shape = cells.reshape(-1), shape
        self.counts = torch.bincount(self._cells, minlength=torch.Size(shape).numel()).view(shape)
        shares = 1 / self.counts.view(-1)[self._cells].double()
        self._into, self._out_of = (torch.ones_like(shares), shares) if signs is None else (signs * shares, signs)

    def packed(self, stored: Tensor) -> Tensor:
        table = stored.new_zeros(self.counts.numel())
        return table.index_add(0, self._cells, stored.reshape(-1) * self._into).view(self._shape)

    def unpacked(self, tables: Tensor, like: Tensor) -> Tensor:
        """The tables and the result have a first axis for the runs."""
        return (tables.flatten(1)[:, self._cells] * self._out_of).view(-1, *like.shape)


def mirroring(cells: Tensor, shape: tuple[int, ...], is_first_class: Tensor) -> Packing:
    """For one score that a file stores twice: as it is for the second class, and negated for the first."""
    return Packing(cells, shape, 1 - 2 * is_first_class.double())
