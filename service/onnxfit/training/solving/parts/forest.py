"""A forest of classification trees, whose leaves hold probabilities and must go on doing so."""

import numpy as np
import torch
from torch import Tensor

from onnxfit.graph.estimators.layers import Layer
from onnxfit.graph.estimators.trees import Ensemble
from onnxfit.graph.stored import Array
from onnxfit.runtime.ops.ml.trees import transform_of, tree_weight
from onnxfit.training.solving.parts.base import CoordinateSizes, LayerContext, Packing
from onnxfit.training.solving.parts.leaves import LeavesPart

_ROUNDING = 1e-4
_SMOOTHING = 0.02  # the share of a leaf's probability that is first spread over all classes, so that none is at 0


class ForestPart(LeavesPart):
    """Trees whose leaves store class probabilities times the tree's weight, where those weights add up to 1.

    The logarithms of both are what moves. So any row's output is a mean of probabilities, and a tree whose splits have
    lost their use can give way to the others. `TreeEnsemble` has one value for each leaf, so there a tree is written
    once for each class. Coordinates of 0 give the old probabilities to within `_SMOOTHING`, and not exactly.
    """

    def __init__(self, layer: Layer, context: LayerContext, tree_shares: Tensor) -> None:
        super().__init__(layer, context)
        classes = self.ensemble.scores
        self._tree_of_leaf = torch.from_numpy(self.ensemble.tree_of_leaf[: self.ensemble.leaves // self.ensemble.bags])
        self._old_tree_shares = tree_shares.float()
        shares = self._old_table.view(classes, -1) * self._share / self._old_tree_shares[self._tree_of_leaf]
        smoothed = (1 - _SMOOTHING) * shares.clamp(max=1) + _SMOOTHING / max(classes, 2)
        self._old_logits = smoothed.logit() if classes == 1 else smoothed.log()
        self._never = self._moves.view(classes, -1).log()  # for a class that a leaf stores no value for
        # A class that no row has keeps its share of each leaf, and the others divide the rest.
        self._kept = torch.zeros_like(shares)
        for term, absent in zip(self.plan.train.terms, self.plan.absent, strict=True):
            if self.is_last and term.class_count == classes > len(absent):
                self._kept[list(absent)], self._never[list(absent)] = shares[list(absent)], -torch.inf
        self._rest = (1 - self._kept.sum(0)).clamp(min=0)
        self.trains_bias = False

    def standardise(self, features: Array) -> None:
        self.sizes = CoordinateSizes(self._pulled, self.has_factor, self.ensemble.scores, len(self._old_tree_shares))

    def _moved(self, coordinates: Tensor) -> tuple[Tensor, Tensor]:
        pulled, factor, shift, by_tree = coordinates.split(list(self.sizes), dim=1)
        change = self._by_leaf(pulled).reshape(-1, *self._old_logits.shape)
        logits = self._old_logits + self._never + change + shift[:, :, None]
        if self.has_factor:
            logits = logits.addcmul(factor[:, :, None], self._old_logits)
        probabilities = logits.sigmoid() if logits.shape[1] == 1 else logits.softmax(1)
        shares = self._kept.addcmul(probabilities, self._rest)
        tree_shares = (self._old_tree_shares.log() + by_tree * (not any(self.plan.absent))).softmax(1) / self._share
        table = shares * tree_shares.gather(1, self._tree_of_leaf.expand(len(tree_shares), -1))[:, None]
        return table.view(-1, *self._old_table.shape), self._base.expand(len(table), -1)


def tree_weights(layer: Layer, context: LayerContext) -> Tensor | None:
    """Return each tree's weight if the trees' sum is a weighted mean of probabilities, and else None.

    A loss may read a copy of the node, with no transform, so it is the file's own node that tells.
    """
    node, ensemble = context.plan.weights[layer.matrix].uses[0].node, Ensemble.of(layer.node)
    values, base = context.start[layer.matrix], context.start.get(layer.bias, torch.zeros(0))
    sizes = torch.from_numpy(ensemble.sizes).view(ensemble.bags, -1)
    if transform_of(node) != "NONE" or (values < 0).any() or base.any() or (sizes != sizes[0]).any():
        return None
    table = Packing(torch.from_numpy(ensemble.cells), (ensemble.leaves, ensemble.width)).packed(values)
    totals = table.T.reshape(ensemble.scores, -1).sum(0) * tree_weight(node)
    least, most = (torch.segment_reduce(totals, kind, lengths=sizes[0]) for kind in ("min", "max"))
    spare = float(1 - most.sum())
    if ensemble.scores > 1:
        sums_to_one = abs(spare) <= _ROUNDING and (most - least).sum() <= _ROUNDING
        return most if sums_to_one and most.all() else None
    if spare < -_ROUNDING or not (node.op_type == "TreeEnsembleClassifier" or _predicts_probabilities(context)):
        return None
    if most.max() * len(most) <= 1 + _ROUNDING:  # equal weights fit all the leaves
        return torch.full_like(most, 1 / len(most))
    return most + max(spare, 1e-9) / len(most)


def _predicts_probabilities(context: LayerContext) -> bool:
    """Whether all the job's numeric targets are 0 or 1."""
    train = context.plan.train
    on_numbers = (term for term in train.terms if term.target and not term.classifies)
    return all(np.isin(each, (0, 1)).all() for term in on_numbers for each in train.targets(term))
