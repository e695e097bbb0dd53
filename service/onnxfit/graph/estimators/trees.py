"""The structure of a tree ensemble: its leaves, what each one votes for, and which leaves a row reaches."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from onnxfit.graph.estimators.tree_attributes import TreeLinks, count_of_scores, leaf_finder, read_links, read_splits
from onnxfit.graph.ir import Node
from onnxfit.graph.onnxruntime import NodeRunner
from onnxfit.graph.stored import Array

_FEWEST_LEAVES = 4  # for `Ensemble.branches`. Most branches are smaller, and say little that their leaves do not.


class MalformedTrees(Exception):
    """The node's attributes do not describe trees. The text says what is wrong with them."""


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
            self._links = read_links(node)
            self._number_leaves(self._links)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise MalformedTrees("trees whose lists of nodes and leaves do not fit each other") from error

    @classmethod
    def of(cls, node: Node) -> "Ensemble":
        """Return the node's ensemble, which is built once and cached on it. Raises `MalformedTrees`."""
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
        """For each tree, the number of its first leaf."""
        return self.sizes.cumsum() - self.sizes

    @cached_property
    def tree_of_leaf(self) -> Array:
        return np.repeat(np.arange(self.trees), self.sizes)

    def leaves_reached(self, features: Array) -> Array:
        """Return, for each row and tree, the number within that tree of the leaf that the row reaches.

        onnxruntime walks the trees, so missing values, categories and ties go exactly where they do in production.
        """
        (leaves,) = self._finder.run([np.atleast_2d(features)])
        return leaves.astype(np.uint8 if self.sizes.max() <= 256 else np.int32)

    def thresholds(self) -> tuple[Array, Array]:
        """Return the feature and the threshold of each split that compares with a threshold."""
        features, thresholds, modes = read_splits(self._node)
        return features[modes >= 0], thresholds[modes >= 0].astype(np.float64)

    def plain_splits(self) -> PlainSplits | None:
        """Rewrite every split as `feature <= threshold`, so that the trees can be walked without onnxruntime.

        Returns None unless each split compares with a float32 threshold, and each node has one parent.
        """
        features, thresholds, modes = read_splits(self._node)
        children = self._links.children
        roots = self._links.roots
        branches = np.flatnonzero(children[:, 0] >= 0)
        parent_counts = np.bincount(np.concatenate([roots, children[branches].reshape(-1)]))
        if parent_counts.max() > 1 or thresholds.dtype != np.float32 or (modes[branches] < 0).any():
            return None
        modes, thresholds = modes[branches], thresholds[branches]
        if_true, if_false = children[branches].T
        missing_is_true = self._node.attributes.get("nodes_missing_value_tracks_true")
        if_missing = if_false
        if missing_is_true:
            if_missing = np.where(np.array(missing_is_true)[branches], if_true, if_false)
        # For `>=` and `>`, the two children swap. `<` and `>=` need the next smaller float as their threshold.
        at_most = modes < 2
        excludes_a_tie = (modes == 1) | (modes == 2)
        if not np.isfinite(thresholds[excludes_a_tie]).all():
            return None
        nodes = np.arange(len(children))
        plain = PlainSplits(
            roots=roots[self._order],
            features=np.zeros_like(nodes),
            thresholds=np.zeros(len(nodes), np.float32),
            next_nodes=nodes[:, None] + [0] * 3,
            leaves=np.zeros_like(nodes),
        )
        plain.features[branches] = features[branches]
        plain.thresholds[branches] = np.where(excludes_a_tie, np.nextafter(thresholds, -np.inf), thresholds)
        sides = [np.where(at_most, if_false, if_true), np.where(at_most, if_true, if_false), if_missing]
        plain.next_nodes[branches] = np.stack(sides, axis=1)
        plain.leaves[self._leaf_nodes] = self._numbers_in_tree
        return plain

    @property
    def _numbers_in_tree(self) -> Array:
        return np.arange(self.leaves) - self.first_leaves[self.tree_of_leaf]

    def _number_leaves(self, links: TreeLinks) -> None:
        """Sort the trees into bags and number their leaves. Sets `scores`, `bags`, `sizes`, `cells` and `branches`."""
        self.scores = count_of_scores(self._node, links.targets)
        if not 0 <= links.targets.min() <= links.targets.max() < self.scores:
            raise ValueError
        layout = _lay_out(links)
        voting_trees = layout.trees[links.voters]
        if voting_trees.min() < 0 or links.children[links.voters].max() >= 0:
            raise MalformedTrees("a value that belongs to no leaf")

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
        finder = leaf_finder(self._node, self._leaf_nodes, self.tree_of_leaf, self._numbers_in_tree, self.trees)
        return NodeRunner(finder)


class _Layout(NamedTuple):
    """Where each node lies in its tree."""

    trees: Array  # -1 if no root leads to it
    counts: Array  # of the leaves below it
    firsts: Array  # the first of those, within its tree


def _lay_out(links: TreeLinks) -> _Layout:
    """Find each node's tree and range of leaves, going through all trees together, a level at a time.

    With LightGBM's splits on categories, a node may have several parents. It counts under the first that is met.
    """
    trees = np.full(len(links.children), -1)
    trees[links.roots] = np.arange(len(links.roots))
    if len(np.unique(links.roots)) < len(links.roots):
        raise MalformedTrees("a node that several trees share")
    levels = []
    nodes = links.roots
    while len(branches := nodes[links.children[nodes, 0] >= 0]):
        parents, children = branches.repeat(2), links.children[branches].reshape(-1)
        first_met = np.sort(np.unique(children, return_index=True)[1])
        new = first_met[trees[children[first_met]] < 0]
        nodes = children[new]
        trees[nodes] = trees[parents[new]]
        if (trees[children] != trees[parents]).any():
            raise MalformedTrees("a node that several trees share")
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
