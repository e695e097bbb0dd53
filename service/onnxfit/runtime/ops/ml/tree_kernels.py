"""Runs tree ensembles on the kernels in C++, which take trees of up to 256 leaves, in single precision."""

import numpy as np
import torch
from torch import Tensor

from onnxfit.graph.estimators.trees import Ensemble
from onnxfit.graph.stored import Array
from onnxfit.runtime.kernels import native
from onnxfit.runtime.ops.ml.leaf_sums import ReachedLeaves

_NODE = np.dtype([("feature", "i4"), ("threshold", "f4"), ("next", "i4", 3), ("leaf", "i4")])  # as in trees.cpp


def has_kernels(ensemble: Ensemble) -> bool:
    """Whether the kernels can run this ensemble. This builds them, if that has not been done."""
    return ensemble.sizes.max() <= 256 and native.takes("trees", torch.zeros(1))


class TreeWalker:
    """Finds the leaves that onnxruntime would, several times as fast. Splits on categories are left to it."""

    def __init__(self, ensemble: Ensemble) -> None:
        self._ensemble, self._splits = ensemble, ensemble.plain_splits()
        if splits := self._splits:
            nodes = np.zeros(len(splits.features), _NODE)
            nodes["feature"], nodes["threshold"] = splits.features, splits.thresholds
            nodes["next"], nodes["leaf"] = splits.next_nodes, splits.leaves
            self._nodes = torch.from_numpy(nodes.view(np.int32))
            self._roots = torch.from_numpy(splits.roots.astype(np.int32))

    def leaves_reached(self, features: Array) -> Array:
        splits = self._splits
        rows, width = features.shape
        if not splits or features.dtype != np.float32:
            return self._ensemble.leaves_reached(features)
        if not 0 <= splits.features.min() <= splits.features.max() < width:  # the kernel does not check its indices
            return self._ensemble.leaves_reached(features)
        x = torch.from_numpy(features).contiguous()
        leaves = torch.empty(rows, len(self._roots), dtype=torch.uint8)
        native.call("walk_trees", self._nodes, self._roots, len(self._roots), x, rows, width, leaves)
        return leaves.numpy()


class NativeReachedLeaves(ReachedLeaves):
    """A `ReachedLeaves` whose sums and gradients are computed in C++."""

    def forward(self, values: Tensor) -> Tensor:
        sums = torch.empty(len(self._leaves), self._ensemble.bags, values.shape[1])
        self._call("sum_leaves", values.detach(), sums)
        return sums

    def backward(self, gradient: Tensor) -> Tensor:
        sums = torch.zeros(self._ensemble.leaves, gradient.shape[2])
        self._call("sum_by_leaf", gradient, sums)
        return sums

    def _call(self, name: str, given: Tensor, sums: Tensor) -> None:
        leaves = self._leaves.contiguous()
        given = given.float().contiguous()
        bags = self._ensemble.bags
        per_bag = self._ensemble.trees // bags
        native.call(name, leaves, len(leaves), self._first_leaves, bags, per_bag, given, given.shape[-1], sums)
