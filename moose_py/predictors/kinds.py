"""The kinds of predictor. Each is built from arrays, or by `from_onnx`, which also finds the kind of a model.

Every constructor also takes `columns=`, `dtype=`, `private=` and `sample=`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from moose_py.dsl.tensor import Tensor
from moose_py.errors import ModelError
from moose_py.frontends.onnx import Model, Source
from moose_py.frontends.onnx.dataflow import TREES
from moose_py.predictors.arrays import OnnxBuilder, Tree, numbers
from moose_py.predictors.imported import OnnxPredictor, is_tabular

Names = Sequence[str] | None
Classes = Sequence[Any] | None


def _layers(weights: Sequence[Any], biases: Sequence[Any], activations: Sequence[Any], columns: Names) -> OnnxBuilder:
    if not len(weights) == len(biases) == len(activations) > 0:
        counts = f"{len(weights)}, {len(biases)} and {len(activations)}"
        raise ModelError(f"Every layer needs weights, biases and an activation; there are {counts}.")
    matrices = [numbers(each, "weights", 1, 2) for each in weights]
    builder = OnnxBuilder(len(matrices[0]), columns)
    for matrix, bias, activation in zip(matrices, biases, activations, strict=True):
        builder.dense(matrix.reshape(len(matrix), -1), bias)
        builder.activate(activation)
    return builder


def _linear(coeffs: Any, intercepts: Any, columns: Names) -> OnnxBuilder:
    return _layers([np.atleast_2d(numbers(coeffs, "coefficients", 1, 2)).T], [intercepts], ["identity"], columns)


def _perceptron(weights: Sequence[Any], biases: Sequence[Any], activation: Any, columns: Names) -> OnnxBuilder:
    return _layers(weights, biases, [*[activation] * (len(weights) - 1), "identity"], columns)


def _forest(trees: Sequence[Tree], features: int, base_score: Any, learning_rate: float, columns: Names) -> OnnxBuilder:
    builder = OnnxBuilder(features, columns)
    try:
        builder.forest([Tree(*each) for each in trees], learning_rate)
    except (ValueError, TypeError, IndexError):
        raise ModelError("A forest is a list of `Tree`s, each of arrays that have an entry for every node.") from None
    builder.shift(base_score)
    return builder


class LinearRegressor(OnnxPredictor):
    def __init__(self, coeffs: Any, intercepts: Any = None, *, columns: Names = None, **options: Any) -> None:
        """`coeffs` has a row for each target."""
        super().__init__(_linear(coeffs, intercepts, columns).regressor(), **options)


class LinearClassifier(OnnxPredictor):
    def __init__(
        self,
        coeffs: Any,
        intercepts: Any = None,
        post_transform: Any = None,
        *,
        classes: Classes = None,
        columns: Names = None,
        **options: Any,
    ) -> None:
        """`coeffs` has a row for each class, or one row for the second of two."""
        super().__init__(_linear(coeffs, intercepts, columns).classifier(post_transform, classes), **options)


class MLPRegressor(OnnxPredictor):
    def __init__(
        self, weights: Any, biases: Any, activation: Any = "relu", *, columns: Names = None, **options: Any
    ) -> None:
        """Each layer's weights have a row for each of its inputs. The last layer has no activation."""
        super().__init__(_perceptron(weights, biases, activation, columns).regressor(), **options)


class MLPClassifier(OnnxPredictor):
    def __init__(
        self,
        weights: Any,
        biases: Any,
        activation: Any = "relu",
        *,
        classes: Classes = None,
        columns: Names = None,
        **options: Any,
    ) -> None:
        super().__init__(_perceptron(weights, biases, activation, columns).classifier(None, classes), **options)


class NeuralNetwork(OnnxPredictor):
    def __init__(self, weights: Any, biases: Any, activations: Any, *, columns: Names = None, **options: Any) -> None:
        super().__init__(_layers(weights, biases, activations, columns).regressor(), **options)


class TreeEnsembleRegressor(OnnxPredictor):
    def __init__(
        self,
        trees: Sequence[Tree],
        n_features: int,
        base_score: Any = 0.0,
        learning_rate: float = 1.0,
        *,
        columns: Names = None,
        **options: Any,
    ) -> None:
        """The scores are `base_score` plus `learning_rate` times the sum of the trees."""
        super().__init__(_forest(trees, n_features, base_score, learning_rate, columns).regressor(), **options)

    def post_transform(self, y: Tensor) -> Tensor:
        """As in PyMoose, one target gives a vector."""
        return y[:, 0] if y.shape[1:] == (1,) else y


class TreeEnsembleClassifier(OnnxPredictor):
    def __init__(
        self,
        trees: Sequence[Tree],
        n_features: int,
        base_score: Any = 0.0,
        learning_rate: float = 1.0,
        *,
        post_transform: Any = None,
        classes: Classes = None,
        columns: Names = None,
        **options: Any,
    ) -> None:
        builder = _forest(trees, n_features, base_score, learning_rate, columns)
        super().__init__(builder.classifier(post_transform, classes), **options)


def _kind(model: Model) -> type[OnnxPredictor]:
    counts = Counter(step.op for step in model.steps)
    classifies = any(
        counts[op] for op in ("LinearClassifier", "SVMClassifier", "TreeEnsembleClassifier", "ArgMax", "ZipMap")
    )
    if any(counts[op] for op in TREES):
        return TreeEnsembleClassifier if classifies else TreeEnsembleRegressor
    if not is_tabular(model):
        return NeuralNetwork
    if counts["MatMul"] > 1:
        return MLPClassifier if classifies else MLPRegressor
    return LinearClassifier if classifies else LinearRegressor


def from_onnx(model: Source, dtype: Any = None, *, sample: Any = None, private: bool = False) -> OnnxPredictor:
    """From ONNX, as a path, bytes or a ModelProto, or from XGBoost's JSON.

    `dtype` is the fixed dtype that `predict` computes in; or it is chosen from a `sample` of rows.
    A `private` model's weights are kept from the workers.
    """
    parsed = Model(model)
    return _kind(parsed).from_onnx(parsed, dtype, sample=sample, private=private)
