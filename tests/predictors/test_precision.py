"""Unscaled and discrete columns, where fixed point and the client's own steps could drift from onnxruntime."""

import numpy as np
import pandas as pd
import pytest
import xgboost
from skl2onnx import to_onnx
from sklearn import cluster, compose, datasets, decomposition, ensemble, linear_model, naive_bayes, preprocessing
from sklearn.pipeline import make_pipeline

import moose_py as pm
from moose_py.debug.hosting import HostRuntime
from moose_py.frontends.onnx import Model
from moose_py.frontends.onnx.evaluation import evaluate
from moose_py.predictors import Tree, TreeEnsembleRegressor, from_onnx
from tests.predictors.oracle import assert_agrees, parsed, plaintext
from tests.repeats import repeat

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

RNG = np.random.default_rng(0)
AGES, COINS = RNG.integers(18, 90, (256, 2)), RNG.integers(0, 2, 256)
HOUSES = np.float32(np.c_[AGES[:, 0], RNG.uniform(1e5, 2.3e6, 256)])
TINY = np.float32(RNG.uniform(1e-6, 9e-6, (256, 3)))


def forest():
    return ensemble.RandomForestClassifier(3, max_depth=7, random_state=0)


@pytest.mark.parametrize(
    ("step", "result", "x"),
    [
        ("Scaler<offset = [50.5, 3.0], scale = [0.3, 0.7]>", "float", AGES),
        ("Scaler<offset = [50.5, 3.0], scale = [0.3, 0.7]>", "float", AGES / 7),
        *[(f'Normalizer<norm = "{norm}">', "float", AGES - 50) for norm in ("MAX", "L1", "L2")],
        ("Binarizer<threshold = 0.1>", "float", np.float32([[0.1, 0.2]])),
        ("Imputer<imputed_value_int64s = [7, 9], replaced_value_int64 = 20>", "int64", AGES),
        ("LabelEncoder<keys_floats = [1.0, nan], values_int64s = [5, 6]>", "int64", np.float32([[np.nan, 1], [2, 1]])),
        ('LabelEncoder<keys_int64s = [20, 21], values_strings = ["a", "long"]>', "string", AGES),
        ("OneHotEncoder<cats_int64s = [1, 2]>", "float", np.float32([[1.5, 2], [0, 1]])),
    ],
)
def test_the_client_computes_as_onnxruntime_does_to_the_bit(step, result, x):
    element = {"float32": "float", "float64": "double"}.get(x.dtype.name, x.dtype.name)
    shape = "N, 2, 2" if "OneHot" in step else "N, 2"
    model = parsed(f"({element}[N, 2] x) => ({result}[{shape}] y)", f"y = ai.onnx.ml.{step}(x)")
    model.opset_import[1].version = 4
    ours = Model(model)
    assert_agrees({"y": evaluate(ours.steps, ours.opsets, {"x": x})["y"]}, plaintext(model, x), 0)


@pytest.mark.parametrize("private", [False, True])
def test_a_forest_behind_a_scaler_of_integers(private):
    model = to_onnx(make_pipeline(preprocessing.StandardScaler(), forest()).fit(AGES, COINS), AGES[:1])
    predictor = from_onnx(model, private=private)
    assert_agrees(predictor.predict(AGES), plaintext(model, AGES))
    assert not predictor.caveats


@pytest.mark.parametrize("other", [preprocessing.StandardScaler(), decomposition.PCA(1)], ids=["scaled", "projected"])
def test_each_feature_of_a_private_forest_is_exact_if_it_can_be(other):
    projects = isinstance(other, decomposition.PCA)
    frame = pd.DataFrame({"age": np.float32(AGES[:, 0]), "a": TINY[:, 0] * 1e6, "b": TINY[:, 1] * 1e6})
    frame["city"] = pd.Series(np.array(list("pqrstuv"))[AGES[:, 1] % 7], dtype=object)
    frame.loc[:: 256 if projects else 9, "a"] = 1 if projects else np.nan
    columns = compose.make_column_transformer(
        (preprocessing.StandardScaler(), [0]), (other, [1, 2]), (preprocessing.TargetEncoder(), [3])
    )
    np.random.seed(0)  # for the encoder's folds
    model = to_onnx(make_pipeline(columns, forest()).fit(frame, COINS), frame[:1])
    frame.loc[5, "city"] = "unknown"
    predictor = from_onnx(model).variant(private=True)
    assert_agrees(predictor.predict(frame), plaintext(model, {name: frame[[name]].to_numpy() for name in frame}))
    assert bool(predictor.caveats) == projects == (predictor.dtype.bits == 128)


@pytest.mark.parametrize(
    ("steps", "private"), [([preprocessing.StandardScaler()], True), repeat([], True), ([], False)]
)
def test_tiny_weights_on_huge_columns(steps, private, rng):
    x = np.float32(rng.uniform(1e8, 1e9, (64, 8)))
    pipeline = make_pipeline(*steps, linear_model.LinearRegression())
    model = to_onnx(pipeline.fit(x, (x - x.mean(0)) @ rng.normal(size=8) * (4e-7 if steps else 4e-9)), x[:1])
    assert_agrees(from_onnx(model, private=private).predict(x), plaintext(model, x))


@pytest.mark.parametrize("private", [repeat(False), True])
@pytest.mark.parametrize("x", [TINY, repeat(HOUSES)], ids=["tiny", "large"])
def test_naive_bayes_on_columns_whose_squares_leave_the_dtype(x, private):
    model = to_onnx(naive_bayes.GaussianNB().fit(x, x[:, 1] > np.median(x[:, 1])), x[:1])
    outputs, expected = from_onnx(model, private=private).predict(x[:32]), plaintext(model, x[:32])
    assert_agrees(outputs, expected)


@pytest.mark.parametrize(("x", "dtype"), [(HOUSES[:64], pm.fixed(52, 37)), repeat(TINY / 4, pm.fixed(24, 51))])
def test_rows_that_the_dtype_does_not_suit_get_another(x, dtype):
    means = cluster.KMeans(8, n_init=1, random_state=0).fit(x)
    model = to_onnx(means, x[:1])
    result = from_onnx(model, private=True).run(x)
    assert result.outputs["label"].tolist() == plaintext(model, x)["label"].tolist()
    assert dtype in {node.type.dtype for node in result.program.logical.nodes}


def test_rounding_that_no_dtype_mends_is_refused():
    body = "a = ai.onnx.ml.Normalizer(x) b = Mul(x, x) c = Mul(b, b) d = Mul(c, big) y = Mul(d, big)"
    with pytest.raises(pm.RangeError, match=r"Rounding to fixed\(40, 43\) moves the results"):
        from_onnx(parsed("(float[N, 3] x) => (float[N, 3] y)", body, big=np.float32(1e10))).predict(TINY)


def test_a_private_power_transform_whose_unused_branch_is_nan():
    x = np.float32([[-3], [-1], [-0.5], [0], [0.5], [1], [2], [40]])
    model = to_onnx(preprocessing.PowerTransformer().fit(x), x[:1])
    assert_agrees(from_onnx(model, private=True).predict(x), plaintext(model, x))


def test_trees_from_arrays_round_rows_as_scikit_learn_does():
    x = datasets.load_iris().data
    model = ensemble.RandomForestRegressor(8, max_features=1, random_state=0).fit(x[::2, :3], x[::2, 3])
    own = [each.tree_ for each in model.estimators_]
    trees = [Tree(each.feature, each.threshold, each.children_left, each.children_right, each.value) for each in own]
    trees.append(Tree([0, 0, 0], [4.9, 0, 0], [1, -1, -1], [2, -1, -1], [0, 8, 0]))  # as a person would write it
    scores = TreeEnsembleRegressor(trees, 3, learning_rate=1 / 8).predict(x[:, :3])["variable"]
    np.testing.assert_allclose(scores[:, 0], model.predict(x[:, :3]) + (x[:, 0] <= 4.9), atol=1e-6)


def test_xgboost_with_several_labels(tmp_path):
    model = xgboost.XGBClassifier(n_estimators=2, max_depth=2, n_jobs=1).fit(AGES, AGES > 50)
    model.save_model(tmp_path / "model.json")
    expected = {"label": model.predict(AGES).astype(np.int64), "probabilities": model.predict_proba(AGES)}
    assert_agrees(from_onnx(tmp_path / "model.json").predict(AGES), expected)


@pytest.mark.parametrize("secret", [False, True])
@pytest.mark.parametrize(("batch", "index"), [repeat(0, [[1, -1], [0, 2]]), (1, [[2], [-3]])])
def test_gather_nd(batch, index, secret, rng):
    given, index = {"x": np.float32(rng.normal(size=(2, 3, 4)))}, np.array(index)
    ports = f"float[2, 3, 4] x, int64{list(index.shape)} i" if secret else "float[2, 3, 4] x"
    body = f"y = GatherND<batch_dims = {batch}>(x, i)"
    model = parsed(f"({ports}) => (float[2, 4] y)", body, **({} if secret else {"i": index}))
    given |= {"i": index} if secret else {}
    assert_agrees(from_onnx(model).predict(given), plaintext(model, given))
    if secret:
        with pytest.raises(pm.MooseError, match="index"):
            from_onnx(model).predict(given | {"i": np.full_like(index, 3) * [0, 1][-index.shape[1] :]})


def test_the_client_looks_for_nan_only_before_the_first_layer():
    body = "m = IsNaN(x) a = Where(m, z, x) b = MatMul(a, w) c = Softmax(b) n = IsNaN(c) y = Where(n, z, c)"
    model = parsed("(float[N, 2] x) => (float[N, 2] y)", body, z=np.float32(0), w=np.float32([[1, 2], [3, 5]]))
    predictor, x = from_onnx(model), np.float32([[np.nan, 1]])
    assert [step.op for step in predictor.interface.client.steps] == ["IsNaN", "Where"]
    assert_agrees(predictor.predict(x), plaintext(model, x))


def test_on_a_host_floats_do_not_overflow():
    model = parsed("(float[N, 1] x) => (float[N, 1] y)", "y = Mul(x, x)")
    predictor, x = from_onnx(model, pm.fixed(14, 23)), np.float32([[1], [1e3], [2]])
    assert predictor.predict(x, HostRuntime(numbers="float"))["y"].tolist() == (x * x).tolist()
