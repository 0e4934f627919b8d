"""Reads XGBoost's trees as the attributes of an ONNX tree ensemble."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from moose_py.frontends.onnx.xgboost.document import Section, refusal
from moose_py.frontends.trees.forest import MOST_ENTRIES
from moose_runtime.values import Array

MOST_DEPTH = 1000

_STATISTICS = ("loss_changes", "sum_hessian", "leaf_child_counts", "base_weights")
_CATEGORY_SETS = ("categories", "categories_nodes", "categories_segments", "categories_sizes")


class _TreeNode(NamedTuple):
    """A branch or a leaf. Its fields are ONNX's attributes, without the prefix `nodes_`."""

    treeids: int
    nodeids: int
    featureids: int = 0
    modes: str = "LEAF"
    truenodeids: int = 0
    falsenodeids: int = 0
    values: float = 0.0
    missing_value_tracks_true: int = 0


class LeafScore(NamedTuple):
    """One leaf's score for one output. Its fields are ONNX's attributes, without the prefix `class_` or `target_`."""

    treeids: int
    nodeids: int
    ids: int
    weights: float


@dataclass
class TreeLists:
    """The nodes and the scores of all trees together."""

    nodes: list[_TreeNode] = field(default_factory=list)
    scores: list[LeafScore] = field(default_factory=list)

    def attributes(self, prefix: str) -> dict[str, Any]:
        """Return the attributes of a classifier, whose prefix is "class", or a regressor, whose prefix is "target"."""
        names = [*(f"nodes_{name}" for name in _TreeNode._fields), *(f"{prefix}_{name}" for name in LeafScore._fields)]
        columns = [*zip(*self.nodes, strict=True), *zip(*self.scores, strict=True)]
        return dict(zip(names, map(list, columns), strict=True))


class _TreeReader:
    """Reads one tree, which XGBoost stores as arrays with an entry for each node.

    A leaf is a node whose `left` is -1, and has `width` scores.
    """

    def __init__(self, source: Section) -> None:
        self.source, parameters = source, source.section("tree_param")
        parameters.ignore("num_deleted", "num_feature")
        source.ignore("parents", *_STATISTICS, *_CATEGORY_SETS)  # the sets serve only splits that are refused
        self.number = source.integer("id")
        count, self.width = parameters.integer("num_nodes"), max(1, parameters.integer("size_leaf_vector", default=1))
        self.left, self.right, self.features, self.missing_goes_left = (
            source.integers(key, count) for key in ("left_children", "right_children", "split_indices", "default_left")
        )
        self.thresholds = source.numbers("split_conditions", count)
        self.split_types = source.integers("split_type", count) if "split_type" in source else [0] * count
        self.leaves, self.leaf_rows = self._leaf_table(count)

    def _leaf_table(self, count: int) -> tuple[Array, Sequence[int]]:
        """Return rows of scores, and for each node the row that it has if it is a leaf."""
        if self.width == 1:  # a single score is stored in place of the threshold
            return self.thresholds[:, None], range(count)
        if "leaf_weights" not in self.source:  # before XGBoost 3.2
            return self.source.numbers("base_weights", count * self.width).reshape(count, self.width), range(count)
        # Only leaves have a row here, and its number is stored in place of the right child.
        return self.source.numbers("leaf_weights", self.left.count(-1) * self.width).reshape(-1, self.width), self.right

    def reachable(self) -> list[int]:
        """Return the nodes under the root. Those that pruning has cut off stay in the file."""
        found, level = set[int](), [0]
        for _ in range(MOST_DEPTH + 1):
            for node in level:
                if node in found or not 0 <= node < len(self.left):
                    raise self.source.fault("left_children", "and `right_children` do not form a tree")
                found.add(node)
            level = [child for node in level if self.left[node] != -1 for child in (self.left[node], self.right[node])]
            if not level:
                return sorted(found)
        raise refusal(f"tree {self.number} is more than {MOST_DEPTH} levels deep, which is the limit")

    def scores(self, node: int, weight: float) -> list[float]:
        """Return a leaf's scores, times the weight of its tree."""
        if not 0 <= (row := self.leaf_rows[node]) < len(self.leaves):
            raise self.source.fault("right_children", f"gives leaf {node} no row of `leaf_weights`")
        scores = [score * weight for score in self.leaves[row].tolist()]
        if not all(abs(score) < 2.0**128 for score in scores):  # the end of float32, in which ONNX stores them
            raise refusal(f"leaf {node} of tree {self.number} is infinite or NaN, as when training diverges")
        return scores

    def branch(self, node: int, features: int, names: Sequence[str], types: Sequence[str]) -> _TreeNode:
        """Return a branch, checked against the number, the names and the types of the model's features."""
        if not 0 <= (feature := self.features[node]) < features:
            raise self.source.fault("split_indices", f"names feature {feature}, and the model has {features}")
        if self.split_types[node] or (types and types[feature] == "c"):
            column = f"the column {names[feature]!r}" if names else f"feature {feature}"
            raise refusal(
                f"it splits on the categories of {column}, which is not supported. Train on one-hot or numbered columns"
            )
        if np.isnan(threshold := float(self.thresholds[node])):
            raise self.source.fault("split_conditions", f"gives node {node} no threshold")
        left, right, missing_goes_left = self.left[node], self.right[node], int(self.missing_goes_left[node] != 0)
        return _TreeNode(self.number, node, feature, "BRANCH_LT", left, right, threshold, missing_goes_left)


def _model_and_weights(booster: Section) -> tuple[Section, Section | None]:
    """Return the section with the trees, and the one with their weights if they were trained with dropout."""
    name = booster.text("name")
    if name == "dart":  # as dropout is called before XGBoost 3.3
        inner = booster.section("gbtree")
        inner.ignore("name")
        return inner.section("model"), booster
    if name != "gbtree":
        raise refusal(f"the booster {name[:40]!r} is not supported. Only `gbtree` and `dart` are")
    model = booster.section("model")
    # XGBoost 3.4 keeps the weights in the model, and 3.3 keeps them in the booster.
    return model, next((each for each in (model, booster) if "weight_drop" in each), None)


def _trees_used(model: Section, count: int, outputs: int, iterations: int | None) -> int:
    """Return how many of the `count` trees belong to the first `iterations`, or to all."""
    parameters = model.section("gbtree_model_param")
    parameters.ignore("size_leaf_vector")  # each tree has its own
    if parameters.integer("num_trees") != count:
        raise parameters.fault("num_trees", f"does not agree with the {count} trees that the model holds")
    per_iteration = outputs * max(1, parameters.integer("num_parallel_tree", default=1))
    starts = model.integers("iteration_indptr") if "iteration_indptr" in model else range(0, count + 1, per_iteration)
    if iterations is None:
        return count
    if iterations >= len(starts) or not 0 <= starts[iterations] <= count:
        raise refusal(f"its `best_iteration` is {iterations - 1}, and it holds no such iteration")
    return starts[iterations]


def read_trees(
    booster: Section, iterations: int | None, features: int, outputs: int, names: Sequence[str], types: Sequence[str]
) -> TreeLists:
    """Read the trees of the first `iterations`, or of all, with each tree's weight multiplied into its leaves."""
    model, dropout = _model_and_weights(booster)
    model.ignore("cats")  # the names of categories, whose splits are refused
    sources = [_TreeReader(source) for source in model.sections("trees")]
    first_outputs = model.integers("tree_info", len(sources))  # for each tree, the first output that it scores
    weights = dropout.numbers("weight_drop", len(sources)).tolist() if dropout else [1.0] * len(sources)
    used, trees = _trees_used(model, len(sources), outputs, iterations), TreeLists()
    if (leaves := sum(tree.left.count(-1) for tree in sources[:used])) * outputs > MOST_ENTRIES:
        raise refusal(f"it has {leaves} leaves and {outputs} outputs, and the limit of their product is {MOST_ENTRIES}")
    for number, (tree, first, weight) in enumerate(zip(sources[:used], first_outputs, weights, strict=False)):
        if tree.number != number:
            raise tree.source.fault("id", f"is {tree.number}, so the trees are out of order")
        if not 0 <= first <= outputs - tree.width:
            raise model.fault("tree_info", f"gives tree {number} an output that the model does not have")
        for node in tree.reachable():
            if tree.left[node] != -1:
                trees.nodes.append(tree.branch(node, features, names, types))
                continue
            trees.nodes.append(_TreeNode(number, node))
            trees.scores += [LeafScore(number, node, *pair) for pair in enumerate(tree.scores(node, weight), first)]
    if not used:  # ONNX has no ensemble without a tree
        return TreeLists([_TreeNode(0, 0)], [LeafScore(0, 0, output, 0.0) for output in range(outputs)])
    return trees
