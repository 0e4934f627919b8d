"""The handlers of ONNX's tree ensembles, old and new. They follow onnxruntime where the standard is vague."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np

from moose_py import ops
from moose_py.dsl.tensor import Tensor
from moose_py.errors import ModelError
from moose_py.frontends.onnx.handlers.context import HandlerContext, Labels, handles
from moose_py.frontends.onnx.handlers.ml import as_rows, class_names, transformed
from moose_py.frontends.onnx.steps import ML
from moose_py.frontends.trees.forest import Branch, CodedRows, Forest, Leaf
from moose_py.frontends.trees.padding import PaddedForest

# TreeEnsemble gives these choices by number, and the older ops give them by name.
_MODES = ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER")
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")

# The producers that convert a library's forest. Where onnxruntime misreads theirs, the library's own answer is given.
_CONVERTERS = ("CatBoost", "OnnxMLTools", "skl2onnx")

_NODES = (
    "nodes_treeids nodes_nodeids nodes_featureids nodes_modes nodes_truenodeids nodes_falsenodeids nodes_values "
    "nodes_values_as_tensor nodes_missing_value_tracks_true base_values base_values_as_tensor post_transform"
)
_CLASS_LEAVES = "class_treeids class_nodeids class_ids class_weights class_weights_as_tensor"
_TARGET_LEAVES = _CLASS_LEAVES.replace("class", "target")
_HIT_RATES = "nodes_hitrates nodes_hitrates_as_tensor"  # which are hints for speed


def _numbers(attributes: dict[str, Any], name: str) -> list[float]:
    """Return an attribute's numbers, which may be given as a list or as a tensor."""
    if f"{name}_as_tensor" in attributes and attributes.get(name):
        raise ModelError(f"The node has both {name} and {name}_as_tensor.")
    return list(np.ravel(attributes.get(f"{name}_as_tensor", attributes.get(name, ()))).tolist())


def _missing_is_true(attributes: dict[str, Any]) -> Sequence[int]:
    """Return for each node whether NaN takes its true side."""
    return attributes.get("nodes_missing_value_tracks_true") or [0] * len(attributes["nodes_featureids"])


def _forest_by_tree(attributes: dict[str, Any], prefix: str, targets: int) -> Forest:
    """Read the forest of a TreeEnsembleClassifier or a TreeEnsembleRegressor, whose nodes are numbered by tree.

    `prefix` opens the names of the leaves' attributes, and is "class" or "target".
    """
    nodes: dict[Any, Branch | Leaf] = {}
    roots: dict[int, Any] = {}
    names = ("treeids", "nodeids", "featureids", "modes", "truenodeids", "falsenodeids")
    fields = [attributes[f"nodes_{name}"] for name in names]
    fields += [_numbers(attributes, "nodes_values"), _missing_is_true(attributes)]
    for tree, node, feature, mode, yes, no, value, missing in zip(*fields, strict=True):
        roots.setdefault(tree, (tree, node))  # the first node of a tree is its root
        branch = Branch(feature, mode.removeprefix("BRANCH_"), (value,), (tree, yes), (tree, no), bool(missing))
        nodes[tree, node] = {} if mode == "LEAF" else branch
    fields = [attributes[f"{prefix}_{name}"] for name in ("treeids", "nodeids", "ids")]
    for tree, node, target, weight in zip(*fields, _numbers(attributes, f"{prefix}_weights"), strict=True):
        if isinstance(leaf := nodes[tree, node], dict):
            leaf[target] = leaf.get(target, 0) + weight
    return Forest.of(nodes, list(roots.values()), targets)


def _may_leave_unscored(forest: Forest) -> bool:
    """Return whether some target has no tree whose every leaf scores it."""
    trees = np.array(forest.trees)
    lacks = np.zeros((trees.max() + 1, forest.scored.shape[1]), bool)  # by tree and target: whether a leaf omits it
    np.logical_or.at(lacks, trees, ~forest.scored)
    return bool(lacks.all(0).any())


def _scores(context: HandlerContext, x: Any, forest: Forest, aggregate: str, base: Sequence[float] = ()) -> Tensor:
    """Return a row of scores for each row of x: the aggregate of the leaves that it reaches, plus the base values."""
    if len(base) not in (0, forest.leaves.shape[1]):
        raise ModelError(f"There are {len(base)} base_values for {forest.leaves.shape[1]} scores.")
    if aggregate in ("MIN", "MAX") and forest.leaves.shape[1] > 1 and not forest.leaves.all():
        raise ModelError(f"{aggregate} over leaves that score only some of the targets is not supported.")
    if aggregate == "AVERAGE":
        forest, aggregate = replace(forest, leaves=forest.leaves / (max(forest.trees) + 1)), "SUM"
    if context.padding:
        forest = PaddedForest.around(forest, *context.padding, adds=aggregate == "SUM")
    else:
        context.publish("trees", f"{len(forest.leaves)} leaves on {len(forest.levels)} levels")
    reached = forest.reached(x if isinstance(x, CodedRows) else as_rows(context, x), context.weight, context.private)
    scores = forest.scores(reached, context.tensor(forest.leaves), aggregate)
    adds_base = any(base) or (base and context.private)  # a private graph must not show that they are all zero
    return scores + context.tensor(np.array(base, float)) if adds_base else scores


def _transformed_targets(scores: Tensor, transform: str) -> Tensor:
    """Apply a regressor's post-transform. As in onnxruntime, a single target gets none but PROBIT."""
    return transformed(scores, transform) if scores.shape[1] > 1 or transform == "PROBIT" else scores


@handles("TreeEnsembleRegressor", ML, f"{_NODES} {_TARGET_LEAVES} aggregate_function n_targets", _HIT_RATES)
def regressor(context: HandlerContext, x: Any, **attributes: Any) -> Tensor:
    """Return a row of scores for each row of x."""
    targets, transform = attributes["n_targets"], attributes.get("post_transform", "NONE")
    forest, aggregate = _forest_by_tree(attributes, "target", targets), attributes.get("aggregate_function", "SUM")
    if any(base := _numbers(attributes, "base_values")) and _may_leave_unscored(forest):
        raise ModelError("Runtimes disagree on whether base_values apply to a target that no reached leaf scores.")
    return _transformed_targets(_scores(context, x, forest, aggregate, base), transform)


def _classify_many(context: HandlerContext, x: Any, forest: Forest, base: Sequence[float]) -> tuple[Tensor, Tensor]:
    """Return the best class and the scores. Without base values, a class that no reached leaf scores cannot win."""
    is_positive = not context.private and (forest.leaves[forest.scored] > 0).all()  # so that a zero loses anyway
    if base or is_positive or not _may_leave_unscored(forest):
        scores = _scores(context, x, forest, "SUM", base)
        return ops.argmax(scores, 1), scores
    context.publish("form", "a row may reach no leaf that scores some class")
    count = forest.leaves.shape[1]
    # Further columns count the reached leaves that score each class. A class with none is put below all the others.
    both = _scores(context, x, replace(forest, leaves=np.hstack([forest.leaves, forest.scored])), "SUM")
    scores, scored = both[:, :count], both[:, count:] > 0.5
    return ops.argmax(ops.where(scored, scores, ops.min(scores, 1, keepdims=True) - 1), 1), scores


def _probability_threshold(context: HandlerContext, forest: Forest) -> float:
    """Return what a probability must exceed: just over 0.5, so that a tie loses even if its leaves are rounded up."""
    trees = context.padding[0] if context.padding else max(forest.trees) + 1
    rounding = trees * 2.0 ** -(context.dtype.frac + 1) if context.dtype.is_fixedpoint else 0
    return 0.5 + max(rounding, 2.0**-20)


def _classify_by_one_score(
    context: HandlerContext, x: Any, forest: Forest, base: Sequence[float], transform: str
) -> tuple[Tensor, Tensor]:
    """Return whether the second class wins, and the scores of both, from a forest that scores the second."""
    if transform not in ("NONE", "LOGISTIC"):
        raise ModelError(f"The post-transform {transform} of one score is not supported.")
    score = _scores(context, x, forest, "SUM", base)
    # onnxruntime takes leaves that are never negative for probabilities when it picks a label, whatever the transform.
    as_probability = forest.leaves.min() >= 0
    if transform == "NONE":
        # The first class scores 1 - score if that is a probability, and else -score. Only weights differ between the
        # two cases, so that the graph does not tell the signs of the leaves.
        cut, whole = (_probability_threshold(context, forest), 1.0) if as_probability else (0.0, 0.0)
        return score[:, 0] > context.tensor(cut), ops.concatenate([context.tensor(whole) - score, score], 1)
    second = transformed(score, transform)
    wins = score[:, 0] > context.tensor(0.5 if as_probability and context.producer not in _CONVERTERS else 0.0)
    return wins, ops.concatenate([1 - second, second], 1)


def _classify_by_two_scores(
    context: HandlerContext, x: Any, forest: Forest, base: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """Return whether the second class wins, and the scores of both, as onnxruntime has them.

    A class that no leaf scores gets no base value, and the last class that is scored decides the label alone.
    """
    scored = np.flatnonzero(forest.scored.any(0))
    if len(base) > 2 or (len(base) == 2 and 1 in scored):
        raise ModelError(
            f"Runtimes disagree on two classes with {len(base)} base_values: onnxruntime drops the leaves of the "
            "second class. Add the base values to the first tree's leaves instead."
        )
    if base and _may_leave_unscored(replace(forest, scored=forest.scored[:, scored])):
        raise ModelError("Runtimes disagree on whether base_values apply to a class that no reached leaf scores.")
    scores = _scores(context, x, forest, "SUM", [base[0], 0] if base and 0 in scored else ())
    as_probability = len(scored) == 1 and forest.leaves.min() >= 0
    context.publish("form", f"its leaves score the classes {scored.tolist()}")
    threshold = _probability_threshold(context, forest) if as_probability else 0.0
    return scores[:, int(scored[-1])] > context.tensor(threshold), scores


@handles("TreeEnsembleClassifier", ML, f"{_NODES} {_CLASS_LEAVES} classlabels_int64s classlabels_strings", _HIT_RATES)
def classifier(context: HandlerContext, x: Any, **attributes: Any) -> tuple[Labels, Tensor]:
    """Return the labels and the scores. Forests of two classes have several forms, which docs/onnx.md lists."""
    names = class_names(attributes.get("classlabels_int64s", ()), attributes.get("classlabels_strings", ()))
    transform, base = attributes.get("post_transform", "NONE"), _numbers(attributes, "base_values")
    scored, is_converted = set(attributes["class_ids"]), context.producer in _CONVERTERS
    # A forest of two classes often has a single score. That is the second class's, even where it is filed under 0.
    if len(names) == 2 and len(base) < 2 and (scored == {0} or (scored == {1} and is_converted)):
        forest = _forest_by_tree(attributes | {"class_ids": [0] * len(attributes["class_ids"])}, "class", 1)
        index, scores = _classify_by_one_score(context, x, forest, base, transform)
        return Labels(index, names), scores
    forest = _forest_by_tree(attributes, "class", len(names))
    if len(names) > 2 or (scored == {0, 1} and (not base or (len(base) == 2 and is_converted))):
        index, scores = _classify_many(context, x, forest, base)
    else:
        index, scores = _classify_by_two_scores(context, x, forest, base)
    return Labels(index, names), transformed(scores, transform)


@handles(
    "TreeEnsemble",
    ML,
    "aggregate_function leaf_targetids leaf_weights membership_values n_targets nodes_falseleafs nodes_falsenodeids "
    "nodes_featureids nodes_missing_value_tracks_true nodes_modes nodes_splits nodes_trueleafs nodes_truenodeids "
    "post_transform tree_roots",
    "nodes_hitrates",
)
def ensemble(context: HandlerContext, x: Any, **attributes: Any) -> Tensor:
    """Return the scores of a TreeEnsemble, the newer op, which numbers its branches and its leaves apart."""
    nodes: dict[Any, Branch | Leaf] = {}  # the key is (1, number) for a leaf, and (0, number) for a branch
    leaves = zip(attributes["leaf_targetids"], _numbers(attributes, "leaf_weights"), strict=True)
    for number, (target, weight) in enumerate(leaves):
        nodes[1, number] = {target: weight}
    fields = [attributes["nodes_featureids"], attributes["nodes_modes"].tolist(), _numbers(attributes, "nodes_splits")]
    for side in ("true", "false"):
        fields.append(zip(attributes[f"nodes_{side}leafs"], attributes[f"nodes_{side}nodeids"], strict=True))
    fields.append(_missing_is_true(attributes))
    members = iter(_numbers(attributes, "membership_values"))  # a NaN ends each branch's set
    for number, (feature, mode, split, yes, no, missing) in enumerate(zip(*fields, strict=True)):
        values = list(takewhile(lambda each: each == each, members)) if _MODES[mode] == "MEMBER" else [split]
        nodes[0, number] = Branch(feature, _MODES[mode], values, yes, no, bool(missing))
    targets, transform = attributes["n_targets"], attributes.get("post_transform", 0)
    if transform in (1, 2) and targets > 1:  # onnxruntime swaps what the standard gives them
        raise ModelError("Runtimes disagree on the post-transforms 1 and 2. Put a Softmax or a Sigmoid after the node.")
    forest = Forest.of(nodes, [(0, root) for root in attributes["tree_roots"]], targets)
    scores = _scores(context, x, forest, _AGGREGATES[attributes.get("aggregate_function", 1)])
    return _transformed_targets(scores, _TRANSFORMS[transform])
