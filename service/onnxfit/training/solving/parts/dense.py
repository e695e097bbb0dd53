"""A dense layer, moved in standardised features."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.data.lazy import blocks
from onnxfit.graph.estimators.mirrored_rows import is_mirrored
from onnxfit.graph.stored import Array
from onnxfit.runtime.ops.ml.models import classifier_scores, regressor_scores
from onnxfit.runtime.values import to_numpy
from onnxfit.training.solving.parts.base import CoordinateSizes, LayerPart, Packing, mirroring

# A feature's unit is a quarter of its range. For a bell curve that is about its deviation, and it keeps a rare
# category or a long tail from being given a large weight on little evidence.
_UNITS_IN_A_RANGE = 4
_OUTLYING = 2  # times the range of the middle 96% of the rows. A value further out than that sets no unit.
_ROWS_FOR_THE_MIDDLE = 4096


class DensePart(LayerPart):
    """A dense layer. A change of its table pivots about the features' mean, leaving the mean score to the bias."""

    def features(self, given: Tensor) -> Array:
        return to_numpy(given if given.dtype == torch.float64 else given.float())

    def standardise(self, features: Array) -> None:
        low, high = _ranges(features)
        sample = features[:: -(-len(features) // _ROWS_FOR_THE_MIDDLE)]
        first, last = np.quantile(sample, [0.02, 0.98], axis=0, method="nearest")
        reach = np.where(last > first, _OUTLYING * (last - first), np.inf)
        low, high = np.maximum(low, first - reach), np.minimum(high, last + reach)
        mean = np.asarray(sample.clip(low, high).mean(axis=0), features.dtype)
        self.mean, self.ranges = torch.from_numpy(mean).double(), torch.from_numpy(high - low)
        self._bounds = low - mean - (high - low), high - mean + (high - low)
        self.old_table, self.old_bias = self._read()
        # With no bias to take up the mean, a feature's whole size counts.
        spreads = self._spreads() if self.trains_bias else torch.from_numpy(np.maximum(high, -low))
        self._units = torch.where(spreads > 0, 1 / spreads, 0)[:, None] * self._moves()
        # Most of an SVM's table is empty, since a vector bears only on the pairs of its own class.
        moving = self._units.reshape(-1).nonzero()[:, 0]
        self._moving: Tensor | None = None  # None if every cell has a coordinate
        self._cells = self._units.numel()
        if 0 < len(moving) < self._units.numel() / 2:
            self._moving, self._cells = moving, len(moving)
        biases = self.old_bias.numel() * self.trains_bias
        free = biases * self.is_last
        self.sizes = CoordinateSizes(self._cells + biases - free, self.has_factor, free)

    def centre(self, features: Array) -> None:
        """Subtract the mean in place, since a large one would use up the digits of single precision."""
        torch.from_numpy(features).sub_(self.mean.to(torch.from_numpy(features).dtype))

    def are_typical(self, features: Array) -> Array:
        return np.asarray(((self._bounds[0] <= features) & (features <= self._bounds[1])).all(axis=1))

    def tables(self, coordinates: Tensor) -> tuple[Tensor, Tensor]:
        table, bias = self._moved(coordinates)
        return table.mT, bias + self.mean @ table

    def result(self, features: Tensor, table: Tensor, bias: Tensor) -> Tensor:
        return self._finished(self.scores(features, table, bias))

    @staticmethod
    def scores(features: Tensor, table: Tensor, bias: Tensor) -> Tensor:
        return F.linear(features, table.flatten(0, 1), bias.flatten()).view(-1, bias.shape[1])

    def weights(self, coordinates: Tensor) -> dict[str, Tensor]:
        return self._written(*self._moved(coordinates))

    @property
    def work(self) -> int:
        return len(self.old_table) * (1 + self.old_table.shape[1] // 8)

    def _moved(self, coordinates: Tensor) -> tuple[Tensor, Tensor]:
        """Return the table at these coordinates, and the bias for features that are not centred."""
        pulled, factor, free, _ = coordinates.double().split(list(self.sizes), dim=1)
        cells, change = self._cells, pulled[:, : self._cells]
        if self._moving is not None:
            change = change.new_zeros(len(change), self._units.numel()).index_copy(1, self._moving, change)
        change = change.view(-1, *self.old_table.shape) * self._units
        if self.has_factor:
            change = change + factor[:, :, None] * self.old_table
        bias = self.old_bias.expand(len(coordinates), -1)
        if self.trains_bias:
            bias_change = free if self.is_last else pulled[:, cells:]
            bias = bias + bias_change - self.mean @ change
        return self.old_table + change, bias

    # Subclasses override the methods below.

    def _spreads(self) -> Tensor:
        """Return each feature's unit."""
        return self.ranges / _UNITS_IN_A_RANGE

    def _moves(self) -> Tensor:
        """Return a mask of the table's cells that may change."""
        moves = (self._matrix.counts > 0) & self.trains_matrix
        if self.layer.matrix in self.plan.zeros_kept:
            moves = moves & (self.old_table != 0)
        return moves

    def _read(self) -> tuple[Tensor, Tensor]:
        """Read the old table and bias from the stored weights."""
        layer, features = self.layer, len(self.mean)
        matrix = self.start[layer.matrix]
        places, scores = torch.arange(matrix.numel()), matrix.numel() // features
        self._is_mirrored = is_mirrored(self.plan.program, layer.node)
        if self._is_mirrored:
            self._matrix = mirroring(places % features, (features, 1), places < features)
            self._bias = mirroring(torch.tensor([0, 0]), (1,), torch.tensor([True, False]))
        else:
            cells = places.view(features, scores)
            self._matrix = Packing(cells.T if layer.by_output else cells, (features, scores))
            self._bias = Packing(torch.arange(scores), (scores,))
        table, stored_bias = self._matrix.packed(matrix), self.start.get(layer.bias)
        if stored_bias is None or stored_bias.numel() != scores:  # onnxruntime ignores intercepts of another number
            self.trains_bias = False
            return table, table.new_zeros(table.shape[1])
        return table, self._bias.packed(stored_bias)

    def _written(self, table: Tensor, bias: Tensor) -> dict[str, Tensor]:
        """Turn the runs' tables and biases back into stored weights."""
        layer, weights = self.layer, {}
        if self.trains_matrix:
            weights[layer.matrix] = self._matrix.unpacked(table, self.start[layer.matrix])
        if self.trains_bias:
            weights[layer.bias] = self._bias.unpacked(bias, self.start[layer.bias])
        return weights

    def _finished(self, scores: Tensor) -> Tensor:
        """Apply what the layer's last node does to the scores."""
        node = self.layer.node
        transform = node.attributes.get("post_transform", "NONE")
        if node.op_type == "LinearClassifier":
            if self._is_mirrored:
                scores = torch.cat([-scores, scores], 1)
            return classifier_scores(scores, transform)
        if node.op_type == "LinearRegressor":
            return regressor_scores(scores, transform)
        if self.start[self.layer.matrix].ndim > 1:
            return scores
        return scores[:, 0]  # a product with a vector has no axis for the scores


def _ranges(features: Array) -> tuple[Array, Array]:
    """Each feature's lowest and highest value."""
    parts = [torch.from_numpy(block) for _, block in blocks(features)]
    low, high = torch.stack([each.amin(0) for each in parts]), torch.stack([each.amax(0) for each in parts])
    return to_numpy(low.amin(0).double()), to_numpy(high.amax(0).double())
