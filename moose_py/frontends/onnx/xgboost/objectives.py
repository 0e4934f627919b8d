"""Turns the sum of XGBoost's trees, which it calls the margin, into the prediction that each objective makes."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from moose_py.frontends.onnx.steps import ML
from moose_py.frontends.onnx.xgboost.document import Section, refusal
from moose_py.frontends.onnx.xgboost.trees import LeafScore, TreeLists
from moose_runtime.values import Array

_EPSILON = np.float32(1e-6)  # XGBoost's kRtEps

_OBJECTIVES_BY_LINK = {
    "Identity": """reg:squarederror reg:linear reg:squaredlogerror reg:pseudohubererror reg:absoluteerror
        binary:logitraw rank:pairwise rank:ndcg rank:map""",
    "Exp": "count:poisson reg:gamma reg:tweedie survival:cox survival:aft",
    "Sigmoid": "reg:logistic binary:logistic",
    "Softmax": "multi:softprob multi:softmax",
    "Step": "binary:hinge",
    "Quantiles": "reg:quantileerror",
    "Expectiles": "reg:expectileerror",
}
_LINKS = {name: link for link, names in _OBJECTIVES_BY_LINK.items() for name in names.split()}

# These shape the loss, or repeat the number of outputs, and have no effect once the trees are grown.
_TRAINING_PARAMETERS = {
    "aft_loss_param": "aft_loss_distribution aft_loss_distribution_scale",
    "expectile_loss_param": "expectile_alpha",
    "lambda_rank_param": "fix_list_weight num_pairsample",
    "lambdarank_param": """lambdarank_bias_norm lambdarank_normalization lambdarank_num_pair_per_sample
        lambdarank_pair_method lambdarank_score_normalization lambdarank_unbiased ndcg_exp_gain""",
    "poisson_regression_param": "max_delta_step",
    "pseudo_huber_param": "huber_slope",
    "quantile_loss_param": "quantile_alpha",
    "reg_loss_param": "scale_pos_weight",
    "softmax_multiclass_param": "num_class",
    "tweedie_regression_param": "tweedie_variance_power",
}
_POSITION_BIASES = ("ti+", "tj-")  # which unbiased ranking estimates, to weigh its training pairs


def _port(name: str, element: int, *width: int) -> onnx.ValueInfoProto:
    """Declare an output that has any number of rows."""
    return helper.make_tensor_value_info(name, element, [None, *width])


def _constant(name: str, value: Any) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.asarray(value)))


def _quantiles(count: int, result: str) -> list[onnx.NodeProto]:
    """Return the nodes that sort each row's `count` margins, so that its quantiles do not cross."""
    return [
        _constant("count", np.array([count], np.int64)),
        helper.make_node("TopK", ["margin", "count"], [result, "order"], axis=1, largest=0),
    ]


def _expectiles(count: int, result: str) -> list[onnx.NodeProto]:
    """Return the nodes that sum up expectiles. The first margin is the lowest, and each other's softplus is a gap."""
    return [
        _constant("widths", np.array([1, count - 1], np.int64)),
        _constant("epsilon", _EPSILON),
        _constant("axis", np.int64(1)),
        helper.make_node("Split", ["margin", "widths"], ["lowest", "others"], axis=1),
        helper.make_node("Softplus", ["others"], ["positive"]),
        helper.make_node("Add", ["positive", "epsilon"], ["gaps"]),
        helper.make_node("Concat", ["lowest", "gaps"], ["steps"], axis=1),
        helper.make_node("CumSum", ["steps", "axis"], [result]),
    ]


def _log_odds(trees: TreeLists, base: Array) -> tuple[TreeLists, Array]:
    """Return trees and a base that give two classes a single score, which every reader of ONNX takes for log-odds."""
    scores = trees.scores
    if len(base) == 2:  # the softmax of two margins is the logistic function of their difference
        differences = defaultdict[tuple[int, int], float](float)
        for tree, node, output, weight in scores:
            differences[tree, node] += weight if output else -weight
        scores, base = [LeafScore(*leaf, 0, weight) for leaf, weight in differences.items()], base[1:] - base[:1]
    if all(each.weights >= 0 for each in scores):  # onnxruntime would take these for probabilities
        shift = scores[0].weights + 1  # moving this from the first tree's leaves to the base makes one leaf -1
        scores = [each._replace(weights=each.weights - shift) if each.treeids == 0 else each for each in scores]
        base = base + shift
    return TreeLists(trees.nodes, scores), base


def _classifier(trees: TreeLists, base: Array) -> tuple[list[onnx.NodeProto], list[onnx.ValueInfoProto]]:
    """Return the one node that gives labels and probabilities, and those outputs."""
    classes = list(range(max(len(base), 2)))
    if len(classes) == 2:
        trees, base = _log_odds(trees, base)
    node = helper.make_node(
        "TreeEnsembleClassifier",
        ["input"],
        ["label", "probabilities"],
        domain=ML,
        base_values=base.tolist(),
        classlabels_int64s=classes,
        post_transform="LOGISTIC" if len(classes) == 2 else "SOFTMAX",
        **trees.attributes("class"),
    )
    return [node], [_port("label", TensorProto.INT64), _port("probabilities", TensorProto.FLOAT, len(classes))]


@dataclass(frozen=True)
class Objective:
    """The objective that a model was trained for, and the link function that turns its margins into predictions."""

    name: str
    link: str  # an ONNX op, or one of the other keys of _OBJECTIVES_BY_LINK
    outputs: int

    @classmethod
    def read(cls, source: Section, version: tuple[int, ...], outputs: int) -> Objective:
        """Read the objective as the `version` of XGBoost that saved the model applies it."""
        if (name := source.text("name")) not in _LINKS:
            raise refusal(f"the objective {name[:40]!r} is not supported")
        source.ignore(*_POSITION_BIASES)
        for group, keys in _TRAINING_PARAMETERS.items():
            source.section(group, optional=True).ignore(*keys.split())
        link = _LINKS[name]
        if link == "Softmax" and outputs == 1:
            raise refusal(f"{name} needs two classes or more, and `num_class` gives one")
        if (link == "Quantiles" and version < (3, 4)) or (link in ("Quantiles", "Expectiles") and outputs == 1):
            link = "Identity"  # XGBoost sorts each row's quantiles from 3.4 on
        return cls(name, link, outputs)

    def base_margin(self, base_score: Array) -> Array:
        """Return the margin that the trees add to. The model states it as a prediction."""
        if len(base_score) not in (1, self.outputs):
            raise refusal(f"its `base_score` has {len(base_score)} values for {self.outputs} outputs")
        with np.errstate(all="ignore"):
            margin = np.broadcast_to(base_score, self.outputs).astype(np.float32)  # as XGBoost rounds each step
            if self.link == "Sigmoid" and ((margin >= 0) & (margin <= 1)).all():
                margin = -np.log(1 / np.clip(margin, _EPSILON, 1 - _EPSILON) - 1)
            elif self.link == "Sigmoid":
                raise refusal(f"its `base_score` must be a probability for {self.name}")
            elif self.link == "Exp":
                margin = np.log(margin)
            elif self.link == "Expectiles":
                gaps = np.maximum(np.diff(margin) - _EPSILON, _EPSILON)
                margin[1:] = gaps + np.log(-np.expm1(-gaps))  # the inverse of softplus
        if not np.isfinite(margin).all():
            raise refusal(f"its `base_score` gives an infinite or NaN margin for {self.name}")
        return margin

    def _link_nodes(self, result: str) -> list[onnx.NodeProto]:
        """Return the nodes that compute `result` from `margin`."""
        if self.link == "Quantiles":
            return _quantiles(self.outputs, result)
        if self.link == "Expectiles":
            return _expectiles(self.outputs, result)
        if self.link == "Step":
            return [helper.make_node("Binarizer", ["margin"], [result], domain=ML)]
        return [helper.make_node(self.link, ["margin"], [result])]

    def graph(self, trees: TreeLists, base: Array) -> tuple[list[onnx.NodeProto], list[onnx.ValueInfoProto]]:
        """Return the nodes that predict from `input`, and their outputs."""
        if self.link == "Softmax" or (self.name == "binary:logistic" and self.outputs == 1):
            return _classifier(trees, base)
        attributes: dict[str, Any] = {"domain": ML, "base_values": base.tolist(), "n_targets": self.outputs}
        attributes |= trees.attributes("target")
        nodes = [helper.make_node("TreeEnsembleRegressor", ["input"], ["margin"], **attributes)]
        results = [_port("variable", TensorProto.FLOAT, self.outputs)]
        if self.name == "binary:logistic":  # several labels, each of which a row has or has not
            nodes.append(helper.make_node("Binarizer", ["margin"], ["has"], domain=ML))
            nodes.append(helper.make_node("Cast", ["has"], ["label"], to=TensorProto.INT64))
            labels = _port("label", TensorProto.INT64, self.outputs)
            results = [labels, _port("probabilities", TensorProto.FLOAT, self.outputs)]
        return [*nodes, *self._link_nodes(results[-1].name)], results
