"""Adds up the values of the leaves that rows have reached, with a gradient for those values."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.graph.estimators.trees import Ensemble


class Reached:
    """The leaf that each row reaches in each tree, numbered within its tree."""

    def __init__(self, ensemble: Ensemble, leaves: Tensor, is_reused: bool = False) -> None:
        """Rows that are `reused` are also sorted by leaf, which makes each later gradient several times cheaper."""
        self._ensemble, self._leaves, self._is_reused = ensemble, leaves, is_reused
        self._firsts = torch.from_numpy(ensemble.first_leaves).to(leaves.device, torch.int32)

    def sums(self, values: Tensor) -> Tensor:
        """`values` has a line for each leaf, and the result is [rows, bags, line]."""
        return _LeafSum.apply(values, self)

    def forward(self, values: Tensor) -> Tensor:
        rows, bags = len(self._leaves), self._ensemble.bags
        sums = F.embedding_bag(self._places.view(rows * bags, -1), values.detach().contiguous(), mode="sum")
        return sums.view(rows, bags, values.shape[1])

    def backward(self, gradient: Tensor) -> Tensor:
        """`embedding_bag`'s own would sort the rows by leaf each time."""
        if self._is_reused:
            reaching, starts = self._by_leaf
            return F.embedding_bag(reaching, gradient.flatten(0, 1).contiguous(), starts, mode="sum")
        ensemble = self._ensemble
        rows, bags, line = gradient.shape
        shape, widest = (line, bags, ensemble.trees // bags), int(ensemble.sizes.max())
        by_tree = self._leaves.T.contiguous().long().view(bags, -1, rows)
        by_row = gradient.permute(2, 1, 0).contiguous()[:, :, None]
        sums = gradient.new_zeros(*shape, widest)
        sums.scatter_add_(3, by_tree.expand(*shape, rows), by_row.expand(*shape, rows))
        is_a_leaf = torch.arange(widest) < torch.from_numpy(ensemble.sizes)[:, None]
        return sums.view(line, -1).T[is_a_leaf.view(-1).to(sums.device)]

    @cached_property
    def _places(self) -> Tensor:
        """The leaves, numbered over all trees."""
        return self._leaves.int() + self._firsts

    @cached_property
    def _by_leaf(self) -> tuple[Tensor, Tensor]:
        """The bags of rows that reach each leaf, one leaf after the other, and where each leaf's begin."""
        ensemble = self._ensemble
        rows = torch.from_numpy(self._leaves.T.contiguous().numpy().argsort(axis=1, kind="stable"))
        bag_of_tree = torch.arange(ensemble.trees) // (ensemble.trees // ensemble.bags)
        counts = torch.bincount(self._places.view(-1), minlength=ensemble.leaves)
        return (rows * ensemble.bags + bag_of_tree[:, None]).view(-1).int(), (counts.cumsum(0) - counts).int()


class _LeafSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, reached: Reached) -> Tensor:
        ctx.reached = reached
        return reached.forward(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.reached.backward(gradient), None
