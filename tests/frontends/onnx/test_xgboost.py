"""XGBoost's own files, against the predictions of the installed version. `make test-xgboost` tries every version."""

import json
import struct

import numpy as np
import pytest
import xgboost

import moose_py as pm
from moose_py.frontends.onnx.xgboost import xgboost_to_onnx
from tests.predictors.oracle import assert_agrees, plaintext
from tests.repeats import only, repeat

VERSION = tuple(map(int, xgboost.__version__.split(".")[:2]))

_rng = np.random.default_rng(14)
_complete = _rng.normal(size=(240, 4)).astype(np.float32)
X = np.where(_rng.random(_complete.shape) < 0.15, np.nan, _complete)
REAL = 3 * _complete[:, 0] + _complete[:, 1] ** 2 + _rng.normal(size=len(X))
POSITIVE, BINARY, CLASSES = np.exp(REAL / 4), REAL > 2, np.digitize(REAL, [-2, 3])
SEVERAL = np.stack([REAL, 5 - _complete[:, 2], _complete[:, 3]], 1)
QUERIES = {"label": BINARY, "qid": np.arange(len(X)) // 12}

DROPOUT = {"rate_drop": 0.5, "one_drop": 1, **({"booster": "dart"} if VERSION < (3, 3) else {})}
VECTORS = {"multi_strategy": "multi_output_tree"}
QUANTILES = {"objective": "reg:quantileerror", "quantile_alpha": [0.45, 0.5, 0.55]}
EXPECTILES = {"objective": "reg:expectileerror", "expectile_alpha": [0.1, 0.5, 0.9]}
SOFTPROB = {"objective": "multi:softprob", "num_class": 3}
LOGISTIC = {"objective": "binary:logistic"}

# Each case has the parameters, the labels, and the first version that trains it.
CASES = {
    **{
        objective: ({"objective": objective}, labels, (2, 1))
        for objectives, labels in (
            ("reg:squarederror reg:pseudohubererror reg:absoluteerror", REAL),
            ("reg:squaredlogerror count:poisson reg:gamma reg:tweedie survival:cox", POSITIVE),
            ("reg:logistic binary:logistic binary:logitraw binary:hinge", BINARY),
            ("rank:pairwise rank:ndcg rank:map", QUERIES),
            ("survival:aft", {"label_lower_bound": POSITIVE, "label_upper_bound": POSITIVE + 1}),
        )
        for objective in objectives.split()
    },
    "multi:softprob": (SOFTPROB, CLASSES, (2, 1)),
    "multi:softmax": ({"objective": "multi:softmax", "num_class": 3}, CLASSES, (2, 1)),
    "softmax of two classes": (SOFTPROB | {"num_class": 2}, BINARY, (2, 1)),
    "unbiased ranking": ({"objective": "rank:ndcg", "lambdarank_unbiased": True}, QUERIES, (2, 1)),
    "one quantile": (QUANTILES | {"quantile_alpha": 0.8}, REAL, (2, 1)),
    "quantiles": (QUANTILES, REAL, (2, 1)),
    "one expectile": (EXPECTILES | {"expectile_alpha": 0.8}, REAL, (3, 3)),
    "expectiles": (EXPECTILES, REAL, (3, 3)),
    "expectiles from one base": (EXPECTILES | {"base_score": 0.5}, REAL, (3, 3)),
    "several targets": ({}, SEVERAL, (2, 1)),
    "several counts": ({"objective": "count:poisson"}, np.abs(SEVERAL), (3, 2)),
    "several labels": (LOGISTIC | {"base_score": 0.4}, SEVERAL > 1, (2, 1)),
    "a label that no row has": (LOGISTIC, SEVERAL > [1, 99, -99], (3, 2)),
    "vector leaves": (VECTORS, SEVERAL, (2, 1)),
    "vector leaves of classes": (VECTORS | SOFTPROB, CLASSES, (2, 1)),
    "vector leaves of quantiles": (VECTORS | QUANTILES, REAL, (3, 2)),
    "vector leaves with dropout": (VECTORS | DROPOUT, SEVERAL, (3, 4)),
    "dropout": (DROPOUT, REAL, (2, 1)),
    "dropout of classes": (DROPOUT | SOFTPROB | {"normalize_type": "forest"}, CLASSES, (2, 1)),
    "the booster dart": (DROPOUT | LOGISTIC | {"booster": "dart"}, BINARY, (2, 1)),
    "a random forest": (SOFTPROB | {"num_parallel_tree": 3, "subsample": 0.6}, CLASSES, (2, 1)),
    "pruned trees": ({"tree_method": "exact", "gamma": 25, "max_depth": 6}, REAL, (2, 1)),
    "trees grown by loss": ({"grow_policy": "lossguide", "max_depth": 0, "max_leaves": 9}, REAL, (2, 1)),
    "a stated base": (LOGISTIC | {"base_score": 0.2}, BINARY, (2, 1)),
    "only positive leaves": (LOGISTIC | {"base_score": 0.05, "eta": 0.05, "max_depth": 1}, REAL > -1, (2, 1)),
    "vector leaves of two classes": (VECTORS | SOFTPROB | {"num_class": 2}, BINARY, (2, 1)),
    "a stated base of raw scores": ({"objective": "binary:logitraw", "base_score": 0.2}, BINARY, (2, 1)),
    "a stated base of classes": (SOFTPROB | {"base_score": 0.2}, CLASSES, (2, 1)),
    "a vector as the base": (SOFTPROB | {"base_score": "[0.2,0.3,0.5]"}, CLASSES, (3, 1)),
}


def trained(parameters, labels, rounds=6, **options):
    rows = xgboost.DMatrix(X, **(labels if isinstance(labels, dict) else {"label": labels}))
    return xgboost.train({"nthread": 1, "max_depth": 3, "verbosity": 0, **parameters}, rows, rounds, **options)


def trained_case(name):
    parameters, labels, first_version = CASES[name]
    if first_version > VERSION:
        pytest.skip(f"XGBoost {xgboost.__version__} does not train this.")
    return trained(parameters, labels)


def own_predictions(booster, rows):
    objective = json.loads(booster.save_config())["learner"]["objective"]["name"]
    values = booster.predict(xgboost.DMatrix(rows), strict_shape=True)
    if objective == "multi:softmax":  # XGBoost gives only the label, and its classifier takes the margins' softmax
        weights = np.exp(booster.predict(xgboost.DMatrix(rows), output_margin=True))
        return {"label": values[:, 0].astype(np.int64), "probabilities": weights / weights.sum(1, keepdims=True)}
    if objective == "binary:logistic" and values.shape[1] > 1:
        return {"label": (values > 0.5).astype(np.int64), "probabilities": values}
    values = np.hstack([1 - values, values]) if objective == "binary:logistic" else values
    if objective in ("binary:logistic", "multi:softprob"):
        return {"label": values.argmax(1), "probabilities": values}
    return {"variable": values}


def in_onnxruntime(data, rows):
    model = xgboost_to_onnx(bytes(data))
    model.ir_version = 9  # onnxruntime lags behind onnx
    return plaintext(model, rows)


def assert_converts(booster):
    for form in ("json", "ubj"):
        assert_agrees(in_onnxruntime(booster.save_raw(form), X), own_predictions(booster, X), 1e-5)


@pytest.mark.parametrize("case", CASES)
def test_the_converted_model_predicts_as_xgboost_does(case):
    assert_converts(trained_case(case))


@pytest.mark.parametrize("private", [repeat(False), True], ids=["public", "private"])
@pytest.mark.parametrize("case", only(CASES, "dropout", "quantiles", "expectiles", "vector leaves of two classes"))
def test_on_shares(case, private):
    booster = trained_case(case)
    predictor = pm.predictors.from_onnx(bytes(booster.save_raw("ubj")), private=private)
    assert_agrees(predictor.predict(X[:60]), own_predictions(booster, X[:60]))


@pytest.mark.parametrize(("first", "then"), [({}, DROPOUT), (DROPOUT, {"rate_drop": 0, "one_drop": 0})])
def test_training_that_goes_on_with_other_dropout(first, then):
    if VERSION < (3, 3) and not first:
        pytest.skip("Before XGBoost 3.3, a model keeps its booster.")
    assert_converts(trained(first | then, REAL, xgb_model=trained(first, REAL)))


def test_a_slice_of_a_model_and_one_without_trees():
    assert_converts(trained(DROPOUT | SOFTPROB, CLASSES)[2:5])
    assert_converts(trained({"base_score": 3.5}, REAL, rounds=0))


@pytest.mark.parametrize("options", [{}, DROPOUT, VECTORS, {"num_parallel_tree": 2, "subsample": 0.5}], ids=str)
def test_only_an_estimator_stops_at_its_best_iteration(options, tmp_path):
    estimator = xgboost.XGBRegressor(n_jobs=1, early_stopping_rounds=2, learning_rate=0.9, verbosity=0, **options)
    estimator.fit(X[:160], SEVERAL[:160], eval_set=[(X[160:], SEVERAL[160:])], verbose=False)
    assert estimator.best_iteration + 1 < estimator.get_booster().num_boosted_rounds()
    estimator._estimator_type = "regressor"  # older versions of XGBoost save this, and scikit-learn has dropped it
    estimator.save_model(path := tmp_path / "model.ubj")
    assert_agrees(in_onnxruntime(path.read_bytes(), X), {"variable": estimator.predict(X)}, 1e-5)
    assert_converts(estimator.get_booster())


def document_of(booster):
    return json.loads(booster.save_raw("json"))


def test_the_forms_of_later_versions():
    """The same trees as XGBoost 3.3 and 3.4 would save them, so that any installed version tests these."""
    booster = trained(QUANTILES, REAL)
    margins, document = booster.predict(xgboost.DMatrix(X), output_margin=True), document_of(booster)
    assert (np.diff(margins) < -0.01).any()
    for version, expected in (([3, 3, 0], margins), ([3, 4, 0], np.sort(margins))):
        predictor = pm.predictors.from_onnx(json.dumps(document | {"version": version}).encode())
        assert_agrees(predictor.predict(X), {"variable": expected})

    booster, weights = trained({"base_score": 0}, REAL, rounds=2), [0.25, 0.75]
    expected = sum(weight * own_predictions(tree, X)["variable"] for weight, tree in zip(weights, booster, strict=True))
    for place in ("learner.gradient_booster", "learner.gradient_booster.model"):
        data = edited(f"{place}.weight_drop", weights, document_of(booster))
        assert_agrees(in_onnxruntime(data, X), {"variable": expected}, 1e-5)


def refusal(data):
    with pytest.raises(pm.ModelError) as caught:
        pm.predictors.from_onnx(bytes(data))
    return str(caught.value)


def test_categorical_splits_and_the_linear_booster_are_refused():
    columns = {"feature_names": ["age", "region"], "feature_types": ["q", "c"], "enable_categorical": True}
    booster = xgboost.train({"nthread": 1}, xgboost.DMatrix(np.stack([X[:, 3], CLASSES], 1), REAL, **columns), 2)
    assert "categories of the column 'region'" in refusal(booster.save_raw("json"))
    assert "booster 'gblinear'" in refusal(trained({"booster": "gblinear"}, REAL).save_raw("ubj"))


def objects_in(value, path=""):
    if isinstance(value, list) and value:
        yield from objects_in(value[-1], f"{path[:-1]}[{len(value) - 1}].")
    elif isinstance(value, dict) and not path.endswith(("attributes.", "cats.")):
        yield path, value
        for key, item in list(value.items()):
            yield from objects_in(item, f"{path}{key}.")


def test_an_unknown_key_is_refused_by_name_wherever_it_is():
    document = document_of(trained(DROPOUT, REAL))
    places = list(objects_in(document))
    assert len(places) >= 10
    for path, fields in places:
        fields["leaf_scale"] = 2
        assert f"`{path}leaf_scale`" in refusal(json.dumps(document).encode())
        del fields["leaf_scale"]


def edited(path, value, document=None):
    """Return a model's JSON with the value at a dotted path replaced, or for None removed."""
    document = inner = document or document_of(trained({"max_depth": 1}, REAL, rounds=2))
    *parents, last = [int(key) if key.isdigit() else key for key in path.split(".")]
    for key in parents:
        inner = inner[key]
    inner[last] = value
    if value is None:
        del inner[last]
    return json.dumps(document).encode()


MODEL, PARAMETERS = "learner.gradient_booster.model", "learner.learner_model_param"
TREE = f"{MODEL}.trees.1"


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("learner", None, "no key `learner`"),
        ("learner.objective.name", "reg:new", "objective 'reg:new'"),
        ("learner.feature_names", ["a"], "feature_names` must be empty or a list of 4"),
        ("learner.attributes", {"scikit_learn": "{}", "best_iteration": "2"}, "holds no such iteration"),
        ("learner.attributes", {"scikit_learn": '{"missing": -999}'}, "missing=-999"),
        ("learner.attributes", {"scikit_learn": '{"classes_": [1, 2]}'}, "renames the classes"),
        (f"{PARAMETERS}.base_score", "half", "base_score` must be a number"),
        (f"{PARAMETERS}.base_score", "[1,2]", "2 values for 1 outputs"),
        (f"{PARAMETERS}.base_score", "NaN", "infinite or NaN"),
        (f"{PARAMETERS}.num_class", str(10**12), "num_class` is 1000000000000, and the limit is 65536"),
        (f"{PARAMETERS}.num_feature", str(10**12), "the limit is 16777216"),
        (f"{PARAMETERS}.num_target", "-1", "must be a whole number"),
        (f"{MODEL}.tree_info", [0], "tree_info` has 1 entries, and 2 are needed"),
        (f"{MODEL}.tree_info", [0, 1], "an output that the model does not have"),
        (f"{MODEL}.weight_drop", [1.0], "weight_drop` has 1 entries"),
        (f"{MODEL}.gbtree_model_param.num_trees", "3", "does not agree"),
        (f"{TREE}.id", 0, "out of order"),
        (f"{TREE}.default_left", None, "trees[1].default_left` is missing"),
        (f"{TREE}.left_children.0", 0, "do not form a tree"),
        (f"{TREE}.right_children.0", -1, "do not form a tree"),
        (f"{TREE}.split_indices.0", 4, "names feature 4, and the model has 4"),
        (f"{TREE}.split_conditions.0", "1.5", "must be a list of numbers"),
        (f"{TREE}.split_conditions.0", np.nan, "no threshold"),
        (f"{TREE}.split_conditions.1", np.inf, "leaf 1 of tree 1 is infinite"),
        (f"{TREE}.tree_param.num_nodes", str(10**9), "has 3 entries"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_damaged_model_is_refused_with_the_cause(path, value, message):
    assert message in refusal(edited(path, value))


def chain(depth):
    """Return a model whose first tree has a leaf on the left of each branch."""
    document, nodes = document_of(trained({}, REAL, rounds=1)), range(2 * depth + 1)
    tree = document["learner"]["gradient_booster"]["model"]["trees"][0]
    tree["tree_param"]["num_nodes"] = str(len(nodes))
    tree |= dict.fromkeys(("split_indices", "split_conditions", "split_type", "default_left"), [0] * len(nodes))
    for key, step in (("left_children", 1), ("right_children", 2)):
        tree[key] = [node + step if node % 2 == 0 and node < 2 * depth else -1 for node in nodes]
    return document


def test_limits_of_a_forest():
    assert xgboost_to_onnx(json.dumps(chain(1000)).encode()).graph.node
    assert "more than 1000 levels deep" in refusal(json.dumps(chain(1001)).encode())
    assert "limit of their product" in refusal(edited(f"{PARAMETERS}.num_target", "65536", chain(5000)))


def test_a_file_that_does_not_parse_is_refused_with_the_place():
    booster = trained({}, REAL)
    text, binary = bytes(booster.save_raw("json")), bytes(booster.save_raw("ubj"))
    opening, huge = b"{i\x01a", b"#L" + struct.pack(">q", 2**60)
    for data, message in (
        (text[:900], "may have been cut short"),
        (text.replace(b":", b"=", 1), "JSON is broken at line 1, column 11"),
        (text.replace(b"gbtree", b"gb\xfftree"), "not UTF-8"),
        (f"[{','.join(booster.get_dump(dump_format='json'))}]".encode(), "use `save_model`"),
        (b'{"a":' * 200_000, "more than 32 deep"),
        (binary[:900], "the file ends"),
        (binary + b"}", "more data follows"),
        (opening + b"[" * 200_000, "more than 32 deep"),
        (opening + b"[$d" + huge, "the file ends"),
        (opening + b"[" + huge + b"ZZ", "the file ends"),
        (opening + b"[$Z" + huge, "array of numbers"),
    ):
        assert message in refusal(data)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_that_an_editor_has_saved(encoding):
    booster = trained({}, REAL)
    text = "\r\n\t" + json.dumps(document_of(booster), indent="\t")
    predictor = pm.predictors.from_onnx(text.encode(encoding))
    assert_agrees(predictor.predict(X[:20]), own_predictions(booster, X[:20]))
