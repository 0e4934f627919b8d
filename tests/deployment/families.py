"""A small model of every family that can be deployed. Each function trains or draws one from a random generator."""

import json
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import lightgbm
import numpy as np
import onnx
import onnxmltools
import pandas as pd
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from onnxruntime import quantization
from skl2onnx import to_onnx
from sklearn import (
    cluster,
    compose,
    decomposition,
    ensemble,
    feature_selection,
    impute,
    linear_model,
    naive_bayes,
    neural_network,
    preprocessing,
    svm,
    tree,
)
from sklearn.base import clone, is_classifier
from sklearn.pipeline import make_pipeline

import moose_py as pm
from moose_py.predictors import from_onnx
from tests.predictors.oracle import parsed, plaintext

ROWS = 48


class Trained(NamedTuple):
    predictor: pm.predictors.Predictor
    x: object
    expected: dict
    tolerance: float = 1e-4


def table(rng, classes=0):
    """Rows of four columns, and a target that depends on two of them, which differ from one generator to the next."""
    x = np.float32(rng.normal(rng.normal(size=4), rng.uniform(0.5, 2, 4), (ROWS, 4)))
    y = x[:, rng.permutation(4)[:2]] @ rng.uniform(1, 2, 2) + rng.normal(0, 0.2, ROWS)
    return x, (np.argsort(np.argsort(y)) * classes // ROWS if classes else y)


def imported(model, x, pad=None, tolerance=1e-4, dtype=None):
    predictor = from_onnx(model, dtype, private=True)
    given = {name: x[[name]].to_numpy() for name in x} if hasattr(x, "columns") else x
    return Trained(predictor.padded(pad) if pad else predictor, x, plaintext(model, given), tolerance)


def fitted(*steps, classes=2, pad=None):
    def train(rng):
        pipeline = clone(make_pipeline(*steps) if len(steps) > 1 else steps[0])
        x, y = table(rng, classes * is_classifier(pipeline))
        return imported(to_onnx(pipeline.fit(x, y), x[:1]), x, pad)

    return train


def support_vector_machine(rng, kernel):
    """With so little room for each coefficient, every row is a support vector, and so all models have one shape."""
    x, y = table(rng, 2)
    return imported(to_onnx(svm.SVC(C=1e-4, kernel=kernel, gamma=rng.uniform(0.1, 0.3)).fit(x, y), x[:1]), x)


def mixed_columns(rng, last, pad=None):
    x, y = table(rng, 2)
    frame = pd.DataFrame(x[:, :2], columns=["age", "income"]).mask(rng.random((ROWS, 2)) < 0.1)
    for name, words in (("city", "pqr"), ("job", "stuv"), ("grade", "abc")):
        frame[name] = pd.Series(rng.permutation(np.resize(list(words), ROWS)), dtype=object)
    columns = compose.make_column_transformer(
        (make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler()), [0, 1]),
        (preprocessing.OneHotEncoder(), [2]),
        (preprocessing.TargetEncoder(), [3]),
        (preprocessing.OrdinalEncoder(), [4]),
    )
    pipeline = make_pipeline(columns, clone(last)).fit(frame, np.array(["bad", "good"])[y])
    return imported(to_onnx(pipeline, frame[:1]), frame, pad)


def boosted(rng, library, classes):
    x, y = table(rng, classes)
    kind, size = "Classifier" if classes else "Regressor", {"n_estimators": 2, "max_depth": 2, "n_jobs": 1}
    if library == "lightgbm":
        estimator = getattr(lightgbm, f"LGBM{kind}")(min_child_samples=4, verbose=-1, **size).fit(x, y)
        return imported(
            onnxmltools.convert_lightgbm(estimator, initial_types=[("x", FloatTensorType([None, 4]))]), x, (6, 3)
        )
    estimator = getattr(xgboost, f"XGB{kind}")(**size).fit(x, y)
    if library == "xgboost":
        return imported(
            onnxmltools.convert_xgboost(estimator, initial_types=[("x", FloatTensorType([None, 4]))]), x, (6, 3)
        )
    expected = {"variable": estimator.predict(x)[:, None]}
    if classes:
        expected = {"label": estimator.predict(x).astype(np.int64), "probabilities": estimator.predict_proba(x)}
    saved = json.dumps(json.loads(estimator.get_booster().save_raw("json"))).encode()
    return Trained(from_onnx(saved, private=True).padded((6, 3)), x, expected)


def normal(rng, *shape):
    return np.asarray(rng.normal(0, 0.5, shape), np.float32)


def convolutional_model(rng):
    body = """
        c = Conv<pads = [1, 1, 1, 1]>(x, filters, bias) r = Relu(c)
        p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r) d = Conv(p, mixing) s = Add(d, p) f = Flatten(s)
        g = Gemm<transB = 1>(f, u, i) h = Sigmoid(g) y = MatMul(h, v)
    """
    shapes = {"filters": (2, 1, 3, 3), "bias": (2,), "mixing": (2, 2, 1, 1), "u": (5, 8), "i": (5,), "v": (5, 3)}
    weights = {name: normal(rng, *shape) for name, shape in shapes.items()}
    return parsed("(float[N, 1, 4, 4] x) => (float[N, 3] y)", body, **weights)


def convolutional(rng):
    return imported(convolutional_model(rng), normal(rng, 4, 1, 4, 4))


class _Batches(quantization.CalibrationDataReader):
    def __init__(self, x):
        self.batches = iter([{"x": x}])

    def get_next(self):
        return next(self.batches, None)


def quantized(rng, form):
    """The scale of the input is the client's, so all models are calibrated on the same rows."""
    x = normal(np.random.default_rng(0), 4, 1, 4, 4)
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(convolutional_model(rng), source := Path(folder, "real.onnx"))
        target, unsigned = Path(folder, "quantized.onnx"), quantization.QuantType.QUInt8
        if form == "dynamic":
            quantization.quantize_dynamic(source, target, weight_type=unsigned)
        else:
            options = {"per_channel": form == "QDQ", "activation_type": unsigned, "weight_type": unsigned}
            quantization.quantize_static(source, target, _Batches(x), quantization.QuantFormat[form], **options)
        return imported(onnx.load(target), x, tolerance=0.02)


def masked_attention(rng):
    """With a stored mask that hides other scores in each model, and its first row whole."""
    body = """
        t = Transpose<perm = [0, 2, 1]>(x) scores = MatMul(x, t) s = Add(scores, mask)
        p = Softmax(s) empty = IsNaN(p) y = Where(empty, zero, p)
    """
    mask = rng.choice(np.float32([0, 0.5, -np.inf]), (3, 3))
    mask[0] = -np.inf
    model = parsed("(float[N, 3, 2] x) => (float[N, 3, 3] y)", body, mask=mask, zero=np.float32(0))
    return imported(model, normal(rng, 4, 3, 2))


def transformer(rng):
    """With scalars in Constant nodes, as PyTorch exports them, of which the temperature and the slope are learned."""
    body = f"""
        words = Gather(embeddings, x) e = LayerNormalization(words, scale, shift)
        q = MatMul(e, wq) k = Transpose<perm = [0, 2, 1]>(e) scores = MatMul(q, k)
        temperature = Constant<value = float {{{rng.uniform(1, 3)}}}>() cooled = Div(scores, temperature)
        weights = Softmax(cooled) r = MatMul(weights, e)
        m = ReduceMean<axes = [-1]>(r) d = Sub(r, m) two = Constant<value = float {{2}}>() squares = Pow(d, two)
        v = ReduceMean<axes = [-1]>(squares) epsilon = Constant<value = float {{1e-5}}>() w = Add(v, epsilon)
        root = Sqrt(w) n = Div(d, root) slope = Constant<value_float = {rng.uniform(0.1, 0.3)}>() a = PRelu(n, slope)
        first = Constant<value = int64 {{0}}>() y = Gather<axis = 1>(a, first)
    """
    shapes = {"embeddings": (20, 4), "scale": (4,), "shift": (4,), "wq": (4, 4)}
    model = parsed("(int64[N, 3] x) => (float[N, 4] y)", body, **{k: normal(rng, *v) for k, v in shapes.items()})
    return imported(model, rng.integers(0, 20, (4, 3)))


def from_arrays(rng):
    x, weights, biases = table(rng)[0], [rng.normal(size=(4, 3)), rng.normal(size=(3, 1))], [[0, 0, 0], rng.normal()]
    expected = np.maximum(x @ weights[0], 0) @ weights[1] + biases[1]
    return Trained(pm.predictors.MLPRegressor(weights, biases, private=True), x, {"variable": expected})


def stump(rng):
    x, feature, threshold, leaves = table(rng)[0], rng.integers(4), rng.normal(), rng.normal(size=2)
    trees = [pm.predictors.Tree([feature, 0, 0], [threshold, 0, 0], [1, -1, -1], [2, -1, -1], [0, *leaves])]
    expected = np.where(x[:, [feature]] <= threshold, *leaves)
    return Trained(pm.predictors.TreeEnsembleRegressor(trees, 4, private=True), x, {"variable": expected})


class Written(pm.predictors.Predictor):
    private, input_shape = True, (None, 4)

    def __init__(self, function):
        self.function = function

    def predictor_fn(self, x, fixedpoint_dtype):
        return self.function(self, x, fixedpoint_dtype)


def in_the_dsl(rng):
    x, (w, v), (scale, cut) = table(rng)[0], rng.normal(size=(2, 4, 4)), rng.uniform(1, 2, 2).tolist()

    def function(self, x, dtype):
        with self.mirrored:
            positive = pm.cast(pm.exp(pm.constant(v)), dtype)
        hidden = pm.relu(x @ self.parameter("w", w) + self.fixedpoint_constant(v[0], self.mirrored, dtype))
        return pm.minimum(hidden @ positive / scale, cut) ** 2

    expected = np.minimum(np.maximum(x @ w + v[0], 0) @ np.exp(v) / scale, cut) ** 2
    return Trained(Written(function), x, {"output_0": expected})


def in_jax(rng, frozen=False):
    x, w, b, gain = table(rng)[0][:4], normal(rng, 4, 3), normal(rng, 3), rng.uniform(1, 2)

    def network(x):
        scores = jax.nn.standardize(jax.nn.gelu(x @ w + b)) * gain
        return jax.nn.softmax(jax.numpy.where(np.array([True, True, False]), scores, -np.inf))

    module = pm.from_stablehlo(jax.jit(network).lower(x).as_text()) if frozen else pm.from_jax(network)
    predictor = Written(lambda self, x, dtype: module(x)).variant(input_shape=(4, 4))
    return Trained(predictor, x, {"output_0": np.float64(network(x))})


SCALER = preprocessing.StandardScaler()
LOGISTIC = linear_model.LogisticRegression()
FOREST = ensemble.RandomForestClassifier(3, max_depth=2, random_state=0)

# For each family, how it is trained, and the rules that it needs other than those of the ranges and the dtype.
FAMILIES = {
    "linear": (fitted(linear_model.Ridge()), ""),
    "logistic": (fitted(SCALER, LOGISTIC, classes=3), "labels"),
    "clipped": (fitted(preprocessing.MinMaxScaler(clip=True), linear_model.HuberRegressor()), ""),
    "linear SVM": (fitted(svm.LinearSVC(), classes=3), "labels"),
    "RBF SVM": (partial(support_vector_machine, kernel="rbf"), "labels"),
    "polynomial SVM": (partial(support_vector_machine, kernel="poly"), "labels setting"),
    "naive Bayes": (fitted(naive_bayes.GaussianNB()), "shape setting"),
    "k-means": (fitted(decomposition.PCA(2), cluster.KMeans(3, random_state=0)), "setting shape"),
    "MLP": (fitted(SCALER, neural_network.MLPClassifier(3, max_iter=5, random_state=0)), "shape"),
    "feature selection": (fitted(feature_selection.SelectKBest(k=2), LOGISTIC), "labels"),
    "bins": (fitted(preprocessing.KBinsDiscretizer(3, encode="onehot-dense"), linear_model.Ridge()), "shape"),
    "power transform": (fitted(preprocessing.PowerTransformer(), linear_model.Ridge()), "form setting"),
    "mixed columns": (partial(mixed_columns, last=LOGISTIC), "client labels shape"),
    "tree": (fitted(tree.DecisionTreeRegressor(max_depth=3, random_state=0), pad=(1, 7)), ""),
    "forest": (fitted(SCALER, FOREST, pad=(3, 3)), "labels"),
    "forest of three classes": (fitted(FOREST, classes=3, pad=(3, 3)), "labels"),
    "forest after a selection": (fitted(feature_selection.SelectKBest(k=2), FOREST, pad=(3, 3)), "labels"),
    "forest of mixed columns": (partial(mixed_columns, last=FOREST, pad=(3, 3)), "client labels"),
    "gradient boosting": (fitted(ensemble.GradientBoostingClassifier(n_estimators=2), pad=(2, 7)), "labels"),
    "AdaBoost": (
        fitted(ensemble.AdaBoostRegressor(tree.DecisionTreeRegressor(max_depth=1), n_estimators=2)),
        "shape trees",
    ),
    "XGBoost": (partial(boosted, library="xgboost", classes=2), "labels"),
    "XGBoost's JSON": (partial(boosted, library="json", classes=2), "labels"),
    "XGBoost's JSON of three classes": (partial(boosted, library="json", classes=3), "labels"),
    "XGBoost's JSON of a regression": (partial(boosted, library="json", classes=0), ""),
    "LightGBM": (partial(boosted, library="lightgbm", classes=2), "labels"),
    "LightGBM regression": (partial(boosted, library="lightgbm", classes=0), ""),
    "CNN": (convolutional, ""),
    "masked attention": (masked_attention, ""),
    "transformer": (transformer, "index setting"),
    "quantized in pairs": (partial(quantized, form="QDQ"), "client form"),
    "quantized in ops": (partial(quantized, form="QOperator"), "client"),
    "quantized dynamically": (partial(quantized, form="dynamic"), "shape"),
    "arrays": (from_arrays, ""),
    "unpadded tree": (stump, "trees"),
    "DSL": (in_the_dsl, "code setting"),
    "JAX": (in_jax, "code setting"),
    "StableHLO": (partial(in_jax, frozen=True), "code setting"),
}
