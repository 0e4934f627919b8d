"""Predictors built from arrays, against the scikit-learn estimators that the arrays come from."""

import numpy as np
import pytest
from sklearn import datasets, ensemble, linear_model, neural_network, preprocessing

import moose_py as pm
from moose_py import predictors
from tests.placements import evaluate

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X, Y = datasets.load_wine(return_X_y=True)
X, NAMES = preprocessing.scale(X).astype(np.float32).astype(float), np.array(["barolo", "grignolino", "barbera"])[Y]


def trees_of(estimators):
    fitted = [each.tree_ for each in np.ravel(estimators)]
    return [predictors.Tree(t.feature, t.threshold, t.children_left, t.children_right, t.value) for t in fitted]


def linear(model):
    return model.coef_, model.intercept_


def layers(model):
    return model.coefs_, model.intercepts_


def network(cls):
    return cls(hidden_layer_sizes=(5, 4), activation="tanh", max_iter=20, random_state=0)


CASES = [
    (linear_model.Ridge(), Y, lambda m: predictors.LinearRegressor(*linear(m), private=True)),
    (linear_model.LogisticRegression(), NAMES, lambda m: predictors.LinearClassifier(*linear(m), classes=m.classes_)),
    (linear_model.LogisticRegression(), Y % 2, lambda m: predictors.LinearClassifier(*linear(m))),
    (network(neural_network.MLPRegressor), Y, lambda m: predictors.MLPRegressor(*layers(m), "tanh")),
    (network(neural_network.MLPClassifier), Y, lambda m: predictors.MLPClassifier(*layers(m), "tanh")),
    (network(neural_network.MLPRegressor), Y, lambda m: predictors.NeuralNetwork(*layers(m), ["tanh", "tanh", None])),
    (
        ensemble.GradientBoostingRegressor(n_estimators=4, random_state=0),
        Y,
        lambda m: predictors.TreeEnsembleRegressor(trees_of(m.estimators_), 13, Y.mean(), 0.1, private=True),
    ),
    (
        ensemble.RandomForestClassifier(5, random_state=0),
        Y,
        lambda m: predictors.TreeEnsembleClassifier(trees_of(m.estimators_), 13, 0, 0.2, post_transform="none"),
    ),
]


@pytest.mark.parametrize(("estimator", "y", "build"), CASES, ids=[type(case[0]).__name__ for case in CASES])
def test_from_arrays(estimator, y, build):
    x, outputs = X[::9], build(estimator.fit(X, y)).predict(X[::9])
    if hasattr(estimator, "classes_"):
        assert outputs["label"].tolist() == estimator.predict(x).tolist()
        np.testing.assert_allclose(outputs["probabilities"], estimator.predict_proba(x), atol=1e-8)
    else:
        np.testing.assert_allclose(outputs["variable"][:, 0], estimator.predict(x), atol=1e-8)


def test_a_stump_and_a_lone_leaf_inside_a_computation():
    stump = predictors.Tree([1, 0, 0], [0.5, 0, 0], [1, -1, -1], [2, -1, -1], [0, 10, 20])
    forest = predictors.TreeEnsembleRegressor([stump, predictors.Tree([0], [0], [-1], [-1], [1])], 2)
    assert evaluate(forest, np.array([[9, 0.5], [0, 0.6]]), dtype=pm.fixed(14, 23)).tolist() == [11, 21]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: predictors.LinearRegressor([1, np.nan]), "finite numbers"),
        (lambda: predictors.LinearRegressor([[1, 2]], [1, 2]), "2 biases for 1 scores"),
        (lambda: predictors.LinearRegressor([1, 2], columns=["a"]), "1 columns are named"),
        (lambda: predictors.LinearClassifier([1, 2], classes="abc"), "scores 2 classes"),
        (lambda: predictors.MLPRegressor([np.ones((2, 3)), np.ones((2, 1))], [0, 0]), "cannot follow"),
        (lambda: predictors.NeuralNetwork([np.ones((2, 3))], [0], ["swish"]), "An activation is one of"),
        (lambda: predictors.TreeEnsembleRegressor([([0], [0], [1], [2], [1])], 1), "entry for every node"),
    ],
)
def test_bad_arrays(build, message):
    with pytest.raises(pm.ModelError, match=message):
        build()
