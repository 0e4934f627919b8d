"""XGBoost's own JSON, as the ONNX model that its converter would make. That one refuses named columns."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from moose_py.errors import ModelError

COLUMNS = "moose_py.columns"  # the key of the metadata that names a model's columns, as a JSON list

_IDENTITY = ("reg:squarederror", "reg:linear", "reg:squaredlogerror", "reg:pseudohubererror", "reg:absoluteerror")
_LINKS = {
    **dict.fromkeys((*_IDENTITY, "reg:quantileerror", "rank:pairwise", "rank:ndcg", "rank:map"), "Identity"),
    **dict.fromkeys(("count:poisson", "reg:gamma", "reg:tweedie"), "Exp"),
    **dict.fromkeys(("multi:softprob", "multi:softmax"), "Softmax"),
    **dict.fromkeys(("reg:logistic", "binary:logistic"), "Sigmoid"),
}


def is_json(start: bytes) -> bool:
    """No ONNX file starts with a brace."""
    return start.removeprefix(b"\xef\xbb\xbf").lstrip(b" \r\n").startswith(b"{")


def _trees(booster: dict[str, Any], count: int | None, prefix: str) -> dict[str, list[Any]]:
    branches, leaves = [], []
    for number, (tree, target) in enumerate(zip(booster["trees"][:count], booster["tree_info"], strict=False)):
        if any(tree.get("split_type", ())) or int(tree["tree_param"].get("size_leaf_vector", 0)) > 1:
            raise ModelError("XGBoost's categorical splits and vector leaves are not supported.")
        keys = ("left_children", "right_children", "split_indices", "split_conditions", "default_left")
        for node, (left, right, feature, value, missing) in enumerate(zip(*map(tree.get, keys), strict=True)):
            if left < 0:
                branches.append((number, node, 0, "LEAF", 0, 0, 0.0, 0))
                leaves.append((number, node, target, float(value)))
            else:
                branches.append((number, node, feature, "BRANCH_LT", left, right, float(value), int(missing)))
    fields = "treeids nodeids featureids modes truenodeids falsenodeids values missing_value_tracks_true"
    names = (
        *(f"nodes_{each}" for each in fields.split()),
        *(f"{prefix}_{each}" for each in ("treeids", "nodeids", "ids", "weights")),
    )
    return dict(zip(names, map(list, [*zip(*branches, strict=True), *zip(*leaves, strict=True)]), strict=True))


def _convert(learner: dict[str, Any]) -> onnx.ModelProto:
    objective, booster, settings = (
        learner["objective"]["name"],
        learner["gradient_booster"],
        learner["learner_model_param"],
    )
    if objective not in _LINKS or booster["name"] != "gbtree":
        raise ModelError(f"XGBoost's booster {booster['name']} with the objective {objective} is not supported.")
    link, targets = _LINKS[objective], max(int(settings["num_class"]), int(settings.get("num_target", 1)))
    base = np.broadcast_to(np.array(json.loads(settings["base_score"]), float), targets)
    base = np.log(base / (1 - base)) if link == "Sigmoid" else np.log(base) if link == "Exp" else base
    notes = learner.get("attributes", {})  # the scikit-learn classes stop at the best iteration, and Booster does not
    best = notes.get("best_iteration") if "scikit_learn" in notes else None
    count = None if best is None else booster["model"]["iteration_indptr"][int(best) + 1]

    def port(name: str, element: int, *width: int) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, element, [None, *width])

    common: dict[str, Any] = {"domain": "ai.onnx.ml", "base_values": base.tolist()}
    if link == "Softmax" or (objective == "binary:logistic" and targets == 1):
        classes, transform = list(range(max(targets, 2))), "SOFTMAX" if link == "Softmax" else "LOGISTIC"
        outputs = [port("label", TensorProto.INT64), port("probabilities", TensorProto.FLOAT, len(classes))]
        common |= {
            "classlabels_int64s": classes,
            "post_transform": transform,
            **_trees(booster["model"], count, "class"),
        }
        nodes = [helper.make_node("TreeEnsembleClassifier", ["input"], ["label", "probabilities"], **common)]
    else:
        outputs = [port("variable", TensorProto.FLOAT, targets)]
        common |= {"n_targets": targets, **_trees(booster["model"], count, "target")}
        nodes = [helper.make_node("TreeEnsembleRegressor", ["input"], ["margin"], **common)]
        if objective == "binary:logistic":  # several labels, each of which a row has or has not
            outputs = [port("label", TensorProto.INT64, targets), port("probabilities", TensorProto.FLOAT, targets)]
            nodes.append(helper.make_node("Binarizer", ["margin"], ["has"], domain="ai.onnx.ml"))
            nodes.append(helper.make_node("Cast", ["has"], ["label"], to=TensorProto.INT64))
        nodes.append(helper.make_node(link, ["margin"], [outputs[-1].name]))
    graph = helper.make_graph(
        nodes, "xgboost", [port("input", TensorProto.FLOAT, int(settings["num_feature"]))], outputs
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13), helper.make_opsetid("ai.onnx.ml", 1)])
    if learner.get("feature_names"):
        helper.set_model_props(model, {COLUMNS: json.dumps(learner["feature_names"])})
    return model


def xgboost_to_onnx(data: bytes) -> onnx.ModelProto:
    try:
        return _convert(json.loads(data)["learner"])
    except (ValueError, KeyError, TypeError, IndexError, AttributeError, RecursionError):
        raise ModelError("The model is neither ONNX nor JSON from XGBoost's `save_model('model.json')`.") from None
