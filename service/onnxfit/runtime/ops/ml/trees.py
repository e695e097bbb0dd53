"""The tree ensembles of ai.onnx.ml. Their leaf values have a gradient, and their features none."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from onnxfit.graph.estimators.trees import Ensemble, MalformedTrees
from onnxfit.graph.ir import ML, TREES, Node
from onnxfit.runtime.ops.ml.leaf_sums import ReachedLeaves
from onnxfit.runtime.ops.ml.models import regressor_scores
from onnxfit.runtime.registry import Kernel, Operator, register
from onnxfit.runtime.values import Unsupported, is_concrete, to_device, to_numpy

# `TreeEnsemble` numbers what the older operators name.
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")


def tree_weight(node: Node) -> float:
    """Return the factor on the sum over the trees: 1, unless the ensemble averages them."""
    if _setting(node, "aggregate_function", _AGGREGATES, "SUM") == "AVERAGE":
        return 1 / Ensemble.of(node).trees
    return 1


def transform_of(node: Node) -> str:
    return _setting(node, "post_transform", _TRANSFORMS, "NONE")


def tree_scores(node: Node, sums: Tensor, has_negative_values: bool) -> Tensor:
    """Compute the node's scores from the sums of its leaves and base values."""
    transform = transform_of(node)
    if sums.shape[1] > 1 or node.op_type != "TreeEnsembleClassifier":
        return regressor_scores(sums, transform)
    if transform == "LOGISTIC":
        return torch.cat([-sums, sums], 1).sigmoid()
    # With one column for two classes, onnxruntime takes it for a probability unless some leaf is negative.
    first_class = -sums if has_negative_values else 1 - sums
    return torch.cat([first_class, sums], 1)


def _setting(node: Node, name: str, names: tuple[str, ...], default: str) -> str:
    """Read an attribute as a name, whether the node gives the name or its index in `names`."""
    given = node.attributes.get(name, default)
    return dict(enumerate(names)).get(given, given)


def _run(node: Node, x: Tensor, values: Tensor, base: Tensor | None = None) -> Tensor | tuple[None, Tensor]:
    ensemble = Ensemble.of(node)
    if not is_concrete(x):
        raise Unsupported("a tree ensemble in a traced step")
    if base is not None and base.numel() not in (0, ensemble.scores):
        raise Unsupported(f"{base.numel()} base values for {ensemble.scores} scores")
    leaves = torch.from_numpy(ensemble.leaves_reached(to_numpy(x))).to(values.device)
    cells = torch.from_numpy(ensemble.cells).to(values.device)
    by_leaf = values.new_zeros(ensemble.leaves * ensemble.width).index_add(0, cells, values.reshape(-1))
    sums = ReachedLeaves(ensemble, leaves).sums(by_leaf.view(ensemble.leaves, -1)).flatten(1) * tree_weight(node)
    if base is not None and base.numel():
        sums = sums + base.reshape(-1)
    scores = tree_scores(node, sums, bool((values < 0).any()))
    if node.op_type == "TreeEnsemble":
        return scores.to(x.dtype)
    if node.op_type == "TreeEnsembleClassifier":
        return None, scores.float()
    return scores.float()


def _run_classifier(node: Node, *inputs: Tensor) -> Any:
    """Run a classifier whose label nothing reads.

    The label has rules of its own, so a node that needs it is left to onnxruntime.
    """
    if node.outputs[0]:
        raise Unsupported("a tree ensemble whose label is used")
    return _run(node, *inputs)


def _fit(node: Node) -> Kernel:
    try:
        ensemble = Ensemble.of(node)
    except MalformedTrees as fault:
        raise Unsupported(str(fault)) from None
    if (aggregate := _setting(node, "aggregate_function", _AGGREGATES, "SUM")) not in ("SUM", "AVERAGE"):
        raise Unsupported(f"the aggregate_function {aggregate}")
    is_classifier = node.op_type == "TreeEnsembleClassifier"
    if is_classifier and ensemble.scores == 1 and transform_of(node) == "PROBIT":
        raise Unsupported("PROBIT on one score for two classes")
    run = _run_classifier if is_classifier else _run
    return Kernel(partial(run, node), [to_device] * len(node.inputs))


for _name in TREES:
    register(Operator(ML, _name, 5 if _name == "TreeEnsemble" else 1, _fit))
