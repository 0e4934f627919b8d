"""ONNX's tree ensembles, old and new. Where the standard is vague, as onnxruntime."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np

from moose_py import ops
from moose_py.dsl.tensor import Tensor
from moose_py.errors import ModelError
from moose_py.frontends.forest import Branch, Codes, Forest, Leaf
from moose_py.frontends.onnx.classical import as_rows, class_names, transformed
from moose_py.frontends.onnx.table import ML, Context, Labels, handles
from moose_py.frontends.padding import PaddedForest

_MODES = ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER")
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")


def _numbers(attributes: dict[str, Any], name: str) -> list[float]:
    return list(np.ravel(attributes.get(f"{name}_as_tensor", attributes.get(name, ()))).tolist())


def _missing(attributes: dict[str, Any]) -> Sequence[int]:
    return attributes.get("nodes_missing_value_tracks_true") or [0] * len(attributes["nodes_featureids"])


def _old_forest(a: dict[str, Any], prefix: str, targets: int, one_column: bool = False) -> Forest:
    nodes: dict[Any, Branch | Leaf] = {}
    roots: dict[int, Any] = {}
    fields = [
        a[f"nodes_{name}"] for name in ("treeids", "nodeids", "featureids", "modes", "truenodeids", "falsenodeids")
    ]
    for tree, node, feature, mode, yes, no, value, missing in zip(
        *fields, _numbers(a, "nodes_values"), _missing(a), strict=True
    ):
        roots.setdefault(tree, (tree, node))
        branch = Branch(feature, mode.removeprefix("BRANCH_"), (value,), (tree, yes), (tree, no), bool(missing))
        nodes[tree, node] = {} if mode == "LEAF" else branch
    fields = [a[f"{prefix}_{name}"] for name in ("treeids", "nodeids", "ids")]
    for tree, node, target, weight in zip(*fields, _numbers(a, f"{prefix}_weights"), strict=True):
        if isinstance(leaf := nodes[tree, node], dict):
            target = 0 if one_column else target
            leaf[target] = leaf.get(target, 0) + weight
    return Forest.of(nodes, list(roots.values()), targets)


def _scores(context: Context, x: Any, forest: Forest, aggregate: str, base: Sequence[float] = ()) -> Tensor:
    if aggregate in ("MIN", "MAX") and forest.leaves.shape[1] > 1 and not forest.leaves.all():
        raise ModelError(f"{aggregate} over leaves that score only some of the targets is not supported.")
    if aggregate == "AVERAGE":
        forest, aggregate = replace(forest, leaves=forest.leaves / (max(forest.trees) + 1)), "SUM"
    if context.padding:
        forest = PaddedForest.around(forest, *context.padding, adds=aggregate == "SUM")
    reached = forest.reached(x if isinstance(x, Codes) else as_rows(context, x), context.weight, context.private)
    scores = forest.scores(reached, context.tensor(forest.leaves), aggregate)
    return scores + context.tensor(np.array(base, float)) if any(base) or (base and context.private) else scores


@handles("TreeEnsembleRegressor", domain=ML)
def regressor(context: Context, x: Any, **attributes: Any) -> Tensor:
    targets, transform = attributes["n_targets"], attributes.get("post_transform", "NONE")
    forest, aggregate = _old_forest(attributes, "target", targets), attributes.get("aggregate_function", "SUM")
    scores = _scores(context, x, forest, aggregate, _numbers(attributes, "base_values"))
    return transformed(scores, transform if targets > 1 or transform == "PROBIT" else "NONE")


@handles("TreeEnsembleClassifier", domain=ML)
def classifier(context: Context, x: Any, **attributes: Any) -> tuple[Labels, Tensor]:
    names = class_names(attributes.get("classlabels_int64s", ()), attributes.get("classlabels_strings", ()))
    transform, base = attributes.get("post_transform", "NONE"), _numbers(attributes, "base_values")
    if len(names) != 2 or len(set(attributes["class_ids"])) > 1:
        scores = _scores(context, x, _old_forest(attributes, "class", len(names)), "SUM", base)
        return Labels(ops.argmax(scores, 1), names), transformed(scores, transform)
    forest = _old_forest(attributes, "class", 1, one_column=True)
    score = _scores(context, x, forest, "SUM", base[:1])
    if transform == "NONE" and forest.leaves.min() >= 0:  # the leaves hold probabilities, and a tie is the first class
        trees = context.padding[0] if context.padding else max(forest.trees) + 1
        rounding = trees * 2.0 ** -(score.dtype.frac + 1) if score.dtype.is_fixedpoint else 0
        return Labels(score[:, 0] > 0.5 + max(rounding, 2.0**-20), names), ops.concatenate([1 - score, score], 1)
    if transform not in ("NONE", "LOGISTIC"):
        raise ModelError(f"The post-transform {transform} of one score is not supported.")
    second = transformed(score, transform)
    return Labels(score[:, 0] > 0, names), ops.concatenate([-score if transform == "NONE" else 1 - second, second], 1)


@handles("TreeEnsemble", domain=ML)
def ensemble(context: Context, x: Any, **attributes: Any) -> Tensor:
    a, members = attributes, iter(_numbers(attributes, "membership_values"))
    leaves = zip(a["leaf_targetids"], _numbers(a, "leaf_weights"), strict=True)
    nodes: dict[Any, Branch | Leaf] = {(1, number): {target: weight} for number, (target, weight) in enumerate(leaves)}
    children = [zip(a[f"nodes_{side}leafs"], a[f"nodes_{side}nodeids"], strict=True) for side in ("true", "false")]
    fields = zip(
        a["nodes_featureids"],
        a["nodes_modes"].tolist(),
        _numbers(a, "nodes_splits"),
        *children,
        _missing(a),
        strict=True,
    )
    for number, (feature, mode, split, yes, no, missing) in enumerate(fields):
        values = list(takewhile(lambda each: each == each, members)) if _MODES[mode] == "MEMBER" else [split]
        nodes[0, number] = Branch(feature, _MODES[mode], values, yes, no, bool(missing))
    forest = Forest.of(nodes, [(0, root) for root in a["tree_roots"]], a["n_targets"])
    scores, transform = (
        _scores(context, x, forest, _AGGREGATES[a.get("aggregate_function", 1)]),
        _TRANSFORMS[a.get("post_transform", 0)],
    )
    return transformed(scores, transform if a["n_targets"] > 1 or transform == "PROBIT" else "NONE")
