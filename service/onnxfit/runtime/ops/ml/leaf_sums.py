"""Adds up the values of the leaves that rows have reached, with a gradient for those values."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.graph.estimators.trees import Ensemble


class ReachedLeaves:
    """The leaf that each row reaches in each tree, numbered within its tree.

    The trees come in bags of equal size, and each bag has a sum of its own.
    """

    def __init__(self, ensemble: Ensemble, leaves: Tensor, is_reused: bool = False) -> None:
        """With `is_reused`, the rows are also sorted by leaf, which makes each later gradient several times cheaper."""
        self._ensemble, self._leaves, self._is_reused = ensemble, leaves, is_reused
        self._first_leaves = torch.from_numpy(ensemble.first_leaves).to(leaves.device, torch.int32)

    def sums(self, values: Tensor) -> Tensor:
        """Add up the values of each row's leaves, with a gradient.

        `values` is [leaves, width], and the result [rows, bags, width].
        """
        return _LeafSum.apply(values, self)

    def forward(self, values: Tensor) -> Tensor:
        rows, bags = len(self._leaves), self._ensemble.bags
        sums = F.embedding_bag(self._global_leaves.view(rows * bags, -1), values.detach().contiguous(), mode="sum")
        return sums.view(rows, bags, values.shape[1])

    def backward(self, gradient: Tensor) -> Tensor:
        """Add each row's gradient to the leaves that it reached.

        `embedding_bag`'s own would sort the rows by leaf each time.
        """
        if self._is_reused:
            reaching, starts = self._by_leaf
            return F.embedding_bag(reaching, gradient.flatten(0, 1).contiguous(), starts, mode="sum")
        ensemble = self._ensemble
        rows, bags, width = gradient.shape
        shape = (width, bags, ensemble.trees // bags)
        widest = int(ensemble.sizes.max())
        by_tree = self._leaves.T.contiguous().long().view(bags, -1, rows)
        by_row = gradient.permute(2, 1, 0).contiguous()[:, :, None]
        sums = gradient.new_zeros(*shape, widest)
        sums.scatter_add_(3, by_tree.expand(*shape, rows), by_row.expand(*shape, rows))
        is_a_leaf = torch.arange(widest) < torch.from_numpy(ensemble.sizes)[:, None]
        return sums.view(width, -1).T[is_a_leaf.view(-1).to(sums.device)]

    @cached_property
    def _global_leaves(self) -> Tensor:
        """The leaves, numbered over all trees."""
        return self._leaves.int() + self._first_leaves

    @cached_property
    def _by_leaf(self) -> tuple[Tensor, Tensor]:
        """The flat indices of the (row, bag) pairs that reach each leaf, leaf by leaf, and each leaf's offset."""
        ensemble = self._ensemble
        rows = torch.from_numpy(self._leaves.T.contiguous().numpy().argsort(axis=1, kind="stable"))
        bag_of_tree = torch.arange(ensemble.trees) // (ensemble.trees // ensemble.bags)
        counts = torch.bincount(self._global_leaves.view(-1), minlength=ensemble.leaves)
        reaching = (rows * ensemble.bags + bag_of_tree[:, None]).view(-1).int()
        starts = (counts.cumsum(0) - counts).int()
        return reaching, starts


class _LeafSum(torch.autograd.Function):
    """Hands both passes to a `ReachedLeaves`, whose subclass may run them in C++."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, reached: ReachedLeaves) -> Tensor:
        ctx.reached = reached
        return reached.forward(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.reached.backward(gradient), None
