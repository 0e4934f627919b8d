"""Converts the files of XGBoost's `save_model` to ONNX. XGBoost's usual converter refuses named columns."""

from __future__ import annotations

import json

import onnx
from onnx import TensorProto, helper

from moose_py.frontends.onnx.steps import COLUMNS, ML
from moose_py.frontends.onnx.xgboost.document import Section, is_json, parse_document, refusal
from moose_py.frontends.onnx.xgboost.objectives import Objective
from moose_py.frontends.onnx.xgboost.trees import read_trees

__all__ = ["is_json", "xgboost_to_onnx"]


MOST_FEATURES = 1 << 24
MOST_OUTPUTS = 1 << 16


def _iterations(learner: Section) -> int | None:
    """Return how many boosting iterations take part in a prediction, or None if all do.

    XGBoost's scikit-learn classes stop at the best iteration, and a Booster does not. This also refuses the settings of
    those classes that would change a prediction.
    """
    attributes = learner.section("attributes", optional=True)
    attributes.ignore(*attributes.keys())  # `set_attr` stores any note here, and XGBoost's core reads none
    if "scikit_learn" not in attributes:
        return None
    estimator = parse_document(attributes.text("scikit_learn").encode(errors="replace"))
    # Before XGBoost 2, these classes also stored the settings with which they prepare rows and name classes.
    missing, classes = estimator.get("missing"), estimator.get("classes_")
    if missing is not None and missing == missing:  # it is stated, and is not NaN
        raise refusal(f"it was trained with missing={missing!r:.40}, and only NaN stands for a missing value here")
    if isinstance(classes, list) and classes != list(range(len(classes))):
        raise refusal("its estimator renames the classes. Save `get_booster()`, which numbers them from 0")
    return attributes.integer("best_iteration") + 1 if "best_iteration" in attributes else None


def xgboost_to_onnx(data: bytes) -> onnx.ModelProto:
    """Convert a model in JSON or UBJSON. A key that is neither read nor known to have no effect is a ModelError."""
    document = Section(parse_document(data))
    if "learner" not in document:
        found = ", ".join(f"`{key[:40]}`" for key in document.keys()[:5]) or "none"
        raise refusal(f"it has no key `learner`, so XGBoost's `save_model` did not write it. Its keys: {found}")
    learner = document.section("learner")
    parameters = learner.section("learner_model_param")
    parameters.ignore("boost_from_average")  # its outcome is in base_score
    features = parameters.integer("num_feature", most=MOST_FEATURES)
    outputs = max(1, *(parameters.integer(key, default=0, most=MOST_OUTPUTS) for key in ("num_class", "num_target")))
    names, types = (learner.texts(key, features) for key in ("feature_names", "feature_types"))

    objective = Objective.read(learner.section("objective"), tuple(document.integers("version", 3)), outputs)
    base = objective.base_margin(parameters.numbers_in_text("base_score"))
    trees = read_trees(learner.section("gradient_booster"), _iterations(learner), features, outputs, names, types)
    document.refuse_unread_keys()

    nodes, results = objective.graph(trees, base)
    rows = helper.make_tensor_value_info("input", TensorProto.FLOAT, [None, features])
    opsets = [helper.make_opsetid("", 13), helper.make_opsetid(ML, 1)]
    model = helper.make_model(helper.make_graph(nodes, "xgboost", [rows], results), opset_imports=opsets)
    if names:
        helper.set_model_props(model, {COLUMNS: json.dumps(names)})
    return model
