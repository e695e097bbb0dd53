"""Reads a tree ensemble's attributes as arrays, in the same form for all three tree operators of `ai.onnx.ml`.

Attributes that are missing or do not fit each other raise KeyError, IndexError, TypeError or ValueError.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import AttributeProto, helper, numpy_helper

from onnxfit.graph.ir import ML, Node
from onnxfit.graph.stored import Array

# The modes that compare with a threshold. `TreeEnsemble` numbers them in this order, and the older operators name them.
_THRESHOLD_MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT")


@dataclass(frozen=True)
class TreeLinks:
    """The nodes of all trees under one numbering, whichever operator holds them."""

    roots: Array
    children: Array  # [nodes, 2], with -1 for a leaf's
    voters: Array  # for each stored value, the leaf that it belongs to
    targets: Array  # and the score that it adds to


def read_links(node: Node) -> TreeLinks:
    """Read how the nodes of the trees are connected, and which leaf each stored value belongs to."""
    if node.op_type == "TreeEnsemble":
        return _newer_links(node.attributes)
    return _older_links(node)


def read_splits(node: Node) -> tuple[Array, Array, Array]:
    """Return the feature, the threshold and the mode of each stored node.

    A mode is 0 for `<=`, 1 for `<`, 2 for `>=`, 3 for `>`, and -1 for any other node.
    """
    given = node.attributes
    thresholds = next(given[key] for key in ("nodes_splits", "nodes_values_as_tensor", "nodes_values") if key in given)
    codes = {mode: code for code, name in enumerate(_THRESHOLD_MODES) for mode in (name, code)}
    modes = np.array([codes.get(mode, -1) for mode in given["nodes_modes"]])
    dtype = np.float32 if isinstance(thresholds, list) else None
    return np.array(given["nodes_featureids"]), np.array(thresholds, dtype), modes


def count_of_scores(node: Node, targets: Array) -> int:
    """Return how many scores the trees add to. A classifier of two classes may store a single score."""
    given = node.attributes
    if node.op_type != "TreeEnsembleClassifier":
        return given["n_targets"]
    classes = len(given.get("classlabels_strings") or given["classlabels_int64s"])
    return 1 if classes == 2 and not targets.any() else classes


def leaf_finder(node: Node, leaf_nodes: Array, tree_of_leaf: Array, numbers: Array, trees: int) -> Node:
    """Build a regressor with the same splits, which outputs for each tree the number of the leaf that a row reaches.

    For each leaf, the arrays have its index in `TreeLinks`, its tree, and its number within that tree.
    """
    given = node.attributes
    if node.op_type == "TreeEnsemble":
        places = leaf_nodes - len(given["nodes_featureids"])
        count = len(given["leaf_targetids"])
        targets = np.zeros(count, np.int64)
        targets[places] = tree_of_leaf
        values = np.zeros(count, given["nodes_splits"].dtype)
        values[places] = numbers
        votes = {"leaf_targetids": targets.tolist(), "leaf_weights": numpy_helper.from_array(values)}
    else:
        votes = {
            "target_treeids": np.array(given["nodes_treeids"])[leaf_nodes].tolist(),
            "target_nodeids": np.array(given["nodes_nodeids"])[leaf_nodes].tolist(),
            "target_ids": tree_of_leaf.tolist(),
            "target_weights": numbers.astype(float).tolist(),
        }
    protos = [proto for proto in node.attribute_protos if proto.name.startswith(("nodes_", "tree_", "membership_"))]
    protos += [_attribute(name, value) for name, value in (votes | {"n_targets": trees}).items()]
    op_type = node.op_type.replace("Classifier", "Regressor")
    return Node(op_type, ["features"], ["leaves"], node.opset, ML, attribute_protos=protos)


def _older_links(node: Node) -> TreeLinks:
    """Read `TreeEnsembleRegressor` or `TreeEnsembleClassifier`, which identify a node by a tree id and a node id."""
    given = node.attributes
    prefix = "class" if node.op_type == "TreeEnsembleClassifier" else "target"
    trees = np.array(given["nodes_treeids"])
    is_leaf = np.array([mode == "LEAF" for mode in given["nodes_modes"]])
    keys = (trees << 32) + np.array(given["nodes_nodeids"])
    order = np.argsort(keys)

    def places(tree_ids: Array, node_ids: Array) -> Array:
        wanted = (tree_ids << 32) + node_ids
        indices = order[np.searchsorted(keys[order], wanted)]
        if not np.array_equal(keys[indices], wanted):
            raise KeyError
        return indices

    children = np.full((len(trees), 2), -1)
    for side, name in enumerate(("nodes_truenodeids", "nodes_falsenodeids")):
        children[~is_leaf, side] = places(trees[~is_leaf], np.array(given[name])[~is_leaf])
    voters = places(np.array(given[f"{prefix}_treeids"]), np.array(given[f"{prefix}_nodeids"]))
    roots = np.sort(np.unique(trees, return_index=True)[1])
    return TreeLinks(roots, children, voters, np.array(given[f"{prefix}_ids"]).reshape(len(voters)))


def _newer_links(given: dict[str, Any]) -> TreeLinks:
    """Read `TreeEnsemble`, which numbers branches and leaves separately. Here the leaves follow the branches."""
    branches = len(given["nodes_featureids"])
    targets = np.array(given["leaf_targetids"])
    children = np.full((branches + len(targets), 2), -1)
    for side, name in enumerate(("true", "false")):
        to_leaves = np.array(given[f"nodes_{name}leafs"]) != 0
        children[:branches, side] = np.array(given[f"nodes_{name}nodeids"]) + branches * to_leaves
    if children[:branches].min() < 0:
        raise ValueError
    return TreeLinks(np.array(given["tree_roots"]), children, branches + np.arange(len(targets)), targets)


def _attribute(name: str, value: Any) -> AttributeProto:
    """Build an attribute.

    This is faster than `helper.make_attribute`, which checks the type of each entry of a list.
    """
    if not isinstance(value, list):
        return helper.make_attribute(name, value)
    if isinstance(value[0], float):
        return AttributeProto(name=name, type=AttributeProto.FLOATS, floats=value)
    return AttributeProto(name=name, type=AttributeProto.INTS, ints=value)
