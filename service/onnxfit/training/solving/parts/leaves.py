"""The leaf values of a tree ensemble. Its splits stay, so its features are the leaves that each row reaches."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from onnxfit.graph.estimators.layers import Layer
from onnxfit.graph.estimators.trees import Ensemble
from onnxfit.graph.stored import Array
from onnxfit.runtime.ops.ml.leaf_sums import ReachedLeaves
from onnxfit.runtime.ops.ml.tree_kernels import NativeReachedLeaves, TreeWalker, has_kernels
from onnxfit.runtime.ops.ml.trees import tree_scores, tree_weight
from onnxfit.runtime.values import to_numpy
from onnxfit.training.solving.parts.base import CoordinateSizes, LayerContext, LayerPart, Packing, mirroring

_ROWS_FOR_THE_MEAN = 2048
_WORTH_KERNELS = 2**22  # rows times trees. Building them takes seconds, once on each machine.


class LeavesPart(LayerPart):
    """The leaves of trees whose values add up to a score, as in gradient boosting.

    A leaf moves by a coordinate of its own, and by one for each branch above it. So a leaf that few rows reach, or
    none, follows its neighbours.
    """

    def __init__(self, layer: Layer, context: LayerContext) -> None:
        super().__init__(layer, context)
        self.ensemble = ensemble = Ensemble.of(layer.node)
        values, cells = self.start[layer.matrix], torch.from_numpy(ensemble.cells)
        self._values = Packing(cells, (ensemble.leaves, ensemble.width))
        self._is_mirrored = _is_mirrored(layer, self._values.packed(values))
        if self._is_mirrored:
            self._values = mirroring(cells // 2, (ensemble.leaves, 1), cells % 2 == 0)
        # Tables are [width, leaves] here, since sums along the leaves are quickest along the last axis.
        self._old_table = self._values.packed(values).T.contiguous().float()
        self._moves = ((self._values.counts.T > 0) & self.trains_matrix).float()
        self._has_negative_values, self._share = bool((values < 0).any()), tree_weight(layer.node)
        base = self.start.get(layer.bias, values.new_zeros(0))
        self._base = base if len(base) else values.new_zeros(ensemble.bags * len(self._old_table))
        self.trains_bias = self.trains_bias and len(base) > 0
        self._firsts, self._ends = torch.from_numpy(ensemble.branches.T.copy())
        is_large = len(self.plan.train.rows) * ensemble.trees >= _WORTH_KERNELS
        self._walker = TreeWalker(ensemble) if is_large and has_kernels(ensemble) else None
        self._pulled = (ensemble.leaves + len(self._firsts)) * len(self._old_table)

    def features(self, given: Tensor) -> Array:
        return (self._walker or self.ensemble).leaves_reached(to_numpy(given))

    def standardise(self, features: Array) -> None:
        sample = self.prepared(np.array(features[:: -(-len(features) // _ROWS_FOR_THE_MEAN)]), is_reused=False)
        self._mean_sum = sample.sums(self._old_table.T).flatten(1).mean(0)
        self.sizes = CoordinateSizes(self._pulled, self.has_factor, len(self._base))

    def prepared(self, features: Array, is_reused: bool) -> ReachedLeaves:
        reached = NativeReachedLeaves if self._walker else ReachedLeaves
        return reached(self.ensemble, torch.from_numpy(features), is_reused)

    def tables(self, coordinates: Tensor) -> tuple[Tensor, Tensor]:
        table, base = self._moved(coordinates.float())
        return table.permute(2, 0, 1), base

    def result(self, features: ReachedLeaves, table: Tensor, bias: Tensor) -> Tensor:
        by_run = features.sums(table.flatten(1)).unflatten(2, table.shape[1:]).transpose(1, 2).flatten(2)
        scores = torch.add(bias, by_run, alpha=self._share).flatten(0, 1)
        if self._is_mirrored:
            scores = torch.cat([-scores, scores], 1)
        return tree_scores(self.layer.node, scores, self._has_negative_values)

    def weights(self, coordinates: Tensor) -> dict[str, Tensor]:
        table, base = self._moved(coordinates.float())
        weights = {self.layer.matrix: self._values.unpacked(table.mT.double(), self.start[self.layer.matrix])}
        if self.trains_bias:
            weights[self.layer.bias] = base
        return weights

    @property
    def work(self) -> int:
        return self.ensemble.trees * (3 + len(self._old_table))

    def _moved(self, coordinates: Tensor) -> tuple[Tensor, Tensor]:
        """Return the table of leaf values at these coordinates, and the base values."""
        pulled, factor, shift, _ = coordinates.split(list(self.sizes), dim=1)
        change, base = self._by_leaf(pulled), self._base.expand(len(coordinates), -1)
        if self.has_factor:
            change = change.addcmul(factor[:, :, None], self._old_table)
            shift = shift - factor * self._mean_sum
        if self.trains_bias:
            base = base + shift * self._share
        else:  # each score's first tree takes the shift
            change = change + (shift.view(len(shift), self.ensemble.bags, -1).mT @ self._in_first_trees)
        return self._old_table.addcmul(change, self._moves), base

    def _by_leaf(self, pulled: Tensor) -> Tensor:
        """Sum each leaf's own coordinate and those of the branches above it.

        A branch covers a span of leaves, so a running sum of steps at the spans' ends does that for all at once.
        """
        leaves, shape = self.ensemble.leaves, (len(pulled), len(self._old_table))
        own, by_branch = pulled.unflatten(1, (shape[1], -1)).split([leaves, len(self._firsts)], dim=2)
        steps = own.new_zeros(*shape, leaves + 1).scatter_add_(2, self._firsts.expand(*shape, -1), by_branch)
        steps.scatter_add_(2, self._ends.expand(*shape, -1), -by_branch)
        return own + steps.cumsum(2)[:, :, :-1]

    @cached_property
    def _in_first_trees(self) -> Tensor:
        """For each bag, 1 for the leaves of its first tree."""
        ensemble = self.ensemble
        first_trees = np.arange(0, ensemble.trees, ensemble.trees // ensemble.bags)
        return torch.from_numpy(ensemble.tree_of_leaf == first_trees[:, None]).float()


def _is_mirrored(layer: Layer, table: Tensor) -> bool:
    """Whether the leaves hold one score for two classes, and its negative, as CatBoost writes them."""
    is_a_pair = layer.node.op_type == "TreeEnsembleClassifier" and table.shape[1] == 2 and not layer.bias
    return is_a_pair and not table.sum(1).any()
