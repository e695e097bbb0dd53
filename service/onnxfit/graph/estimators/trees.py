"""The structure of a tree ensemble: its leaves, what each one votes for, and which leaves a row reaches."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from onnx import AttributeProto, helper, numpy_helper

from onnxfit.graph.ir import ML, Node
from onnxfit.graph.onnxruntime import NodeRunner
from onnxfit.graph.stored import Array

# The splits that compare by size, which the newer operator numbers in this order.
_BY_SIZE = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT")
_FEWEST_LEAVES = 4  # of a branch that is listed. Most branches are smaller, and say little that their leaves do not.


class Malformed(Exception):
    """The node's attributes do not describe trees. The text says what is wrong with them."""


@dataclass(frozen=True)
class _Links:
    """The nodes of all trees under one numbering, whichever operator holds them."""

    roots: Array
    children: Array  # [nodes, 2], with -1 for a leaf's
    voters: Array  # for each stored value, the leaf that it belongs to
    targets: Array  # and the score that it adds to


class PlainSplits(NamedTuple):
    """Trees in which each node asks whether a feature is at most a threshold. A leaf leads to itself."""

    roots: Array
    features: Array
    thresholds: Array
    next_nodes: Array  # [nodes, 3]: for no, for yes, and for a missing value
    leaves: Array  # a leaf's number within its tree


class Ensemble:
    """The trees of one node. Leaves are numbered from left to right, and tree after tree.

    Where each tree adds to one score only, as in boosting for several classes, the trees are sorted into a bag for
    each score. Otherwise there is one bag, and each leaf has a value for every score.
    """

    def __init__(self, node: Node) -> None:
        self._node = node
        try:
            self._links = _newer_links(node.attributes) if node.op_type == "TreeEnsemble" else _older_links(node)
            self._number_leaves(self._links)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise Malformed("trees whose lists of nodes and leaves do not fit each other") from error

    @classmethod
    def of(cls, node: Node) -> "Ensemble":
        """Raises `Malformed`."""
        if "ensemble" not in node.derived:
            node.derived["ensemble"] = cls(node)
        return node.derived["ensemble"]

    @property
    def trees(self) -> int:
        return len(self.sizes)

    @property
    def leaves(self) -> int:
        return int(self.sizes.sum())

    @property
    def width(self) -> int:
        """How many values a leaf has."""
        return self.scores // self.bags

    @cached_property
    def first_leaves(self) -> Array:
        return self.sizes.cumsum() - self.sizes

    @cached_property
    def tree_of_leaf(self) -> Array:
        return np.repeat(np.arange(self.trees), self.sizes)

    def leaves_reached(self, features: Array) -> Array:
        """For each row and tree, the leaf's number within that tree. onnxruntime walks the trees, so that missing
        values, categories and ties go exactly where they go for the file's callers."""
        (found,) = self._finder.run([np.atleast_2d(features)])
        return found.astype(np.uint8 if self.sizes.max() <= 256 else np.int32)

    def thresholds(self) -> tuple[Array, Array]:
        """The feature and the threshold of each split that compares by size."""
        features, thresholds, modes = self._splits()
        return features[modes >= 0], thresholds[modes >= 0].astype(np.float64)

    def plain_splits(self) -> PlainSplits | None:
        """None unless each split compares a float by size, and each node has one way to it."""
        features, thresholds, modes = self._splits()
        children, roots = self._links.children, self._links.roots
        branches = np.flatnonzero(children[:, 0] >= 0)
        ways = np.bincount(np.concatenate([roots, children[branches].reshape(-1)]))
        if ways.max() > 1 or thresholds.dtype != np.float32 or (modes[branches] < 0).any():
            return None
        modes, thresholds, (if_true, if_false) = modes[branches], thresholds[branches], children[branches].T
        given = self._node.attributes.get("nodes_missing_value_tracks_true")
        if_missing = np.where(np.array(given)[branches], if_true, if_false) if given else if_false
        at_most, excludes_a_tie = modes < 2, (modes == 1) | (modes == 2)
        if not np.isfinite(thresholds[excludes_a_tie]).all():
            return None
        nodes = np.arange(len(children))
        plain = PlainSplits(
            roots[self._order], 0 * nodes, np.zeros(len(nodes), np.float32), nodes[:, None] + [0] * 3, 0 * nodes
        )
        plain.features[branches] = features[branches]
        plain.thresholds[branches] = np.where(excludes_a_tie, np.nextafter(thresholds, -np.inf), thresholds)
        sides = [np.where(at_most, if_false, if_true), np.where(at_most, if_true, if_false), if_missing]
        plain.next_nodes[branches] = np.stack(sides, axis=1)
        plain.leaves[self._leaf_nodes] = self._numbers_in_tree
        return plain

    def _splits(self) -> tuple[Array, Array, Array]:
        """For each stored node: its feature, its threshold, and its mode's place in `_BY_SIZE`, or else -1."""
        given = self._node.attributes
        thresholds = next(
            given[key] for key in ("nodes_splits", "nodes_values_as_tensor", "nodes_values") if key in given
        )
        places = {mode: at for at, name in enumerate(_BY_SIZE) for mode in (name, at)}
        modes = np.array([places.get(mode, -1) for mode in given["nodes_modes"]])
        is_a_list = isinstance(thresholds, list)
        return np.array(given["nodes_featureids"]), np.array(thresholds, np.float32 if is_a_list else None), modes

    @property
    def _numbers_in_tree(self) -> Array:
        return np.arange(self.leaves) - self.first_leaves[self.tree_of_leaf]

    def _number_leaves(self, links: _Links) -> None:
        self.scores = _count_of_scores(self._node, links.targets)
        if not 0 <= links.targets.min() <= links.targets.max() < self.scores:
            raise ValueError
        layout = _lay_out(links)
        voting_trees = layout.trees[links.voters]
        if voting_trees.min() < 0 or links.children[links.voters].max() >= 0:
            raise Malformed("a value that belongs to no leaf")

        score_of_tree = np.zeros(len(links.roots), np.int64)
        score_of_tree[voting_trees] = links.targets
        has_one_score = (score_of_tree[voting_trees] == links.targets).all()
        are_even = np.ptp(np.bincount(score_of_tree, minlength=self.scores)) == 0
        self.bags = self.scores if has_one_score and are_even else 1
        self._order = order = np.argsort(score_of_tree * (self.bags > 1), kind="stable")
        self.sizes = layout.counts[links.roots[order]]
        firsts = self.first_leaves[np.argsort(order)][layout.trees] + layout.firsts

        is_leaf = links.children[:, 0] < 0
        leaf_nodes = np.flatnonzero(is_leaf & (layout.trees >= 0))
        self._leaf_nodes = leaf_nodes[np.argsort(firsts[leaf_nodes])]
        # For each stored value, its place in a table of leaves by `width`.
        self.cells = firsts[links.voters] * self.width + (links.targets if self.bags == 1 else 0)
        # For each branch below a root, its first leaf and the one after its last.
        is_listed = layout.counts >= _FEWEST_LEAVES
        is_listed[links.roots] = False
        self.branches = np.stack([firsts[is_listed], (firsts + layout.counts)[is_listed]], axis=1)

    @cached_property
    def _finder(self) -> NodeRunner:
        """The same trees, with a score for each tree, and each leaf's number as its value."""
        node, numbers = self._node, self._numbers_in_tree
        if node.op_type == "TreeEnsemble":
            places = self._leaf_nodes - len(node.attributes["nodes_featureids"])
            count = len(node.attributes["leaf_targetids"])
            targets, values = np.zeros(count, np.int64), np.zeros(count, node.attributes["nodes_splits"].dtype)
            targets[places], values[places] = self.tree_of_leaf, numbers
            votes = {"leaf_targetids": targets.tolist(), "leaf_weights": numpy_helper.from_array(values)}
        else:
            votes = {
                "target_treeids": np.array(node.attributes["nodes_treeids"])[self._leaf_nodes].tolist(),
                "target_nodeids": np.array(node.attributes["nodes_nodeids"])[self._leaf_nodes].tolist(),
                "target_ids": self.tree_of_leaf.tolist(),
                "target_weights": numbers.astype(float).tolist(),
            }
        protos = [each for each in node.attribute_protos if each.name.startswith(("nodes_", "tree_", "membership_"))]
        protos += [_attribute(name, value) for name, value in (votes | {"n_targets": self.trees}).items()]
        op_type = node.op_type.replace("Classifier", "Regressor")
        return NodeRunner(Node(op_type, ["features"], ["leaves"], node.opset, ML, attribute_protos=protos))


def _attribute(name: str, value: Any) -> AttributeProto:
    """As `helper.make_attribute`, which would look at the type of each entry of a list."""
    if not isinstance(value, list):
        return helper.make_attribute(name, value)
    if isinstance(value[0], float):
        return AttributeProto(name=name, type=AttributeProto.FLOATS, floats=value)
    return AttributeProto(name=name, type=AttributeProto.INTS, ints=value)


def _count_of_scores(node: Node, targets: Array) -> int:
    """A classifier of two classes may store a single score."""
    given = node.attributes
    if node.op_type != "TreeEnsembleClassifier":
        return given["n_targets"]
    classes = len(given.get("classlabels_strings") or given["classlabels_int64s"])
    return 1 if classes == 2 and not targets.any() else classes


def _older_links(node: Node) -> _Links:
    given, prefix = node.attributes, "class" if node.op_type == "TreeEnsembleClassifier" else "target"
    trees, is_leaf = np.array(given["nodes_treeids"]), np.array([mode == "LEAF" for mode in given["nodes_modes"]])
    keys = (trees << 32) + np.array(given["nodes_nodeids"])
    order = np.argsort(keys)

    def places(tree_ids: Array, node_ids: Array) -> Array:
        wanted = (tree_ids << 32) + node_ids
        found = order[np.searchsorted(keys[order], wanted)]
        if not np.array_equal(keys[found], wanted):
            raise KeyError
        return found

    children = np.full((len(trees), 2), -1)
    for side, name in enumerate(("nodes_truenodeids", "nodes_falsenodeids")):
        children[~is_leaf, side] = places(trees[~is_leaf], np.array(given[name])[~is_leaf])
    voters = places(np.array(given[f"{prefix}_treeids"]), np.array(given[f"{prefix}_nodeids"]))
    roots = np.sort(np.unique(trees, return_index=True)[1])
    return _Links(roots, children, voters, np.array(given[f"{prefix}_ids"]).reshape(len(voters)))


def _newer_links(given: dict[str, Any]) -> _Links:
    """`TreeEnsemble` numbers its branches and its leaves apart. Here the leaves follow the branches."""
    branches, targets = len(given["nodes_featureids"]), np.array(given["leaf_targetids"])
    children = np.full((branches + len(targets), 2), -1)
    for side, name in enumerate(("true", "false")):
        to_leaves = np.array(given[f"nodes_{name}leafs"]) != 0
        children[:branches, side] = np.array(given[f"nodes_{name}nodeids"]) + branches * to_leaves
    if children[:branches].min() < 0:
        raise ValueError
    return _Links(np.array(given["tree_roots"]), children, branches + np.arange(len(targets)), targets)


class _Layout(NamedTuple):
    """For each node."""

    trees: Array  # -1 if no root leads to it
    counts: Array  # of the leaves below it
    firsts: Array  # the first of those, within its tree


def _lay_out(links: _Links) -> _Layout:
    """Goes through all trees together, a level at a time.

    LightGBM's splits on categories lead to one node by several ways. It counts where it is first met.
    """
    trees = np.full(len(links.children), -1)
    trees[links.roots] = np.arange(len(links.roots))
    if len(np.unique(links.roots)) < len(links.roots):
        raise Malformed("a node that several trees share")
    levels, nodes = [], links.roots
    while len(branches := nodes[links.children[nodes, 0] >= 0]):
        parents, children = branches.repeat(2), links.children[branches].reshape(-1)
        first_met = np.sort(np.unique(children, return_index=True)[1])
        new = first_met[trees[children[first_met]] < 0]
        nodes = children[new]
        trees[nodes] = trees[parents[new]]
        if (trees[children] != trees[parents]).any():
            raise Malformed("a node that several trees share")
        levels.append((parents[new], nodes))

    counts = ((links.children[:, 0] < 0) & (trees >= 0)).astype(np.int64)
    for parents, nodes in reversed(levels):
        np.add.at(counts, parents, counts[nodes])
    firsts = np.zeros_like(counts)
    for parents, nodes in levels:
        firsts[nodes] = firsts[parents]
        is_second = np.flatnonzero(parents[1:] == parents[:-1]) + 1
        firsts[nodes[is_second]] += counts[nodes[is_second - 1]]
    return _Layout(trees, counts, firsts)
