"""The kinds of predictor. Each is built from arrays or by `from_onnx`, and `AesWrapper` gives it encrypted rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from moose_py import ops
from moose_py.dsl.computation import Argument, Computation
from moose_py.dsl.tensor import Tensor
from moose_py.dsl.vtypes import AesKeyType, AesTensorType
from moose_py.errors import ModelError
from moose_py.frontends.onnx import Model, Source
from moose_py.frontends.onnx.steps import TREES
from moose_py.ir.dtypes import DType
from moose_py.ir.placements import Placement
from moose_py.predictors.base import DEFAULT_FIXED_DTYPE, Predictor
from moose_py.predictors.onnx_builder import OnnxBuilder, Tree, finite_array
from moose_py.predictors.onnx_predictor import OnnxPredictor, is_tabular

Names = Sequence[str] | None
Classes = Sequence[Any] | None

_CLASSIFYING = ("LinearClassifier", "SVMClassifier", "TreeEnsembleClassifier", "ArgMax", "ZipMap")  # ops of ONNX


def _layers(weights: Sequence[Any], biases: Sequence[Any], activations: Sequence[Any], columns: Names) -> OnnxBuilder:
    """Return a builder that holds a dense layer and an activation for each matrix of weights."""
    if not len(weights) == len(biases) == len(activations) > 0:
        counts = f"{len(weights)}, {len(biases)} and {len(activations)}"
        raise ModelError(f"Every layer needs weights, biases and an activation; there are {counts}.")
    matrices = [finite_array(each, "weights", 1, 2) for each in weights]
    builder = OnnxBuilder(len(matrices[0]), columns)
    for matrix, bias, activation in zip(matrices, biases, activations, strict=True):
        builder.dense(matrix.reshape(len(matrix), -1), bias)
        builder.activate(activation)
    return builder


def _linear(coeffs: Any, intercepts: Any, columns: Names) -> OnnxBuilder:
    return _layers([np.atleast_2d(finite_array(coeffs, "coefficients", 1, 2)).T], [intercepts], ["identity"], columns)


def _perceptron(weights: Sequence[Any], biases: Sequence[Any], activation: Any, columns: Names) -> OnnxBuilder:
    return _layers(weights, biases, [*[activation] * (len(weights) - 1), "identity"], columns)


def _forest(trees: Sequence[Tree], features: int, base_score: Any, learning_rate: float, columns: Names) -> OnnxBuilder:
    """Return a builder that holds the sum of the trees, scaled and shifted."""
    builder = OnnxBuilder(features, columns)
    try:
        builder.forest([Tree(*each) for each in trees], learning_rate)
    except (ValueError, TypeError, IndexError):
        raise ModelError("A forest is a list of `Tree`s, each of arrays that have an entry for every node.") from None
    builder.shift(base_score)
    return builder


class LinearRegressor(OnnxPredictor):
    """A linear model, whose output is `variable`.

    Args:
        coeffs: A row of coefficients for each target, or one vector.
        intercepts: A number for each target.
        columns: The names of the features, by which to match the columns of a table.
        **options: `dtype`, `private` and `sample`, as `from_onnx` takes them.

    Example:
        >>> pm.predictors.LinearRegressor([2, -1], 0.5).predict([[3, 1]])["variable"].round(6)
        array([[5.5]])
    """

    def __init__(self, coeffs: Any, intercepts: Any = None, *, columns: Names = None, **options: Any) -> None:
        super().__init__(_linear(coeffs, intercepts, columns).regressor(), **options)


class LinearClassifier(OnnxPredictor):
    """A linear classifier, whose outputs are `label` and `probabilities`.

    Args:
        coeffs: A row of coefficients for each class, or one row for the second of two.
        intercepts: A number for each row of `coeffs`.
        post_transform: An activation, or "none". By default one score gets a sigmoid, and several a softmax.
        classes: The label of each class; by default its position.
        columns: The names of the features, by which to match the columns of a table.
        **options: `dtype`, `private` and `sample`, as `from_onnx` takes them.

    Example:
        >>> predictor = pm.predictors.LinearClassifier([2, -1], classes=["no", "yes"])
        >>> predictor.predict([[3, 1], [0, 4]])["label"].tolist()
        ['yes', 'no']
    """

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
        super().__init__(_linear(coeffs, intercepts, columns).classifier(post_transform, classes), **options)


class MLPRegressor(OnnxPredictor):
    """A multilayer perceptron, whose output is `variable`.

    Args:
        weights: A matrix for each layer, with a row for each of the layer's inputs, as scikit-learn has them.
        biases: A vector for each layer.
        activation: The activation of all layers but the last, as `NeuralNetwork` takes it.
        columns: The names of the features, by which to match the columns of a table.
        **options: `dtype`, `private` and `sample`, as `from_onnx` takes them.

    Example:
        >>> weights, biases = [[[1, -1]], [[1], [1]]], [[0, 0], [-1]]
        >>> pm.predictors.MLPRegressor(weights, biases).predict([[-3]])["variable"].round(6)
        array([[2.]])
    """

    def __init__(
        self, weights: Any, biases: Any, activation: Any = "relu", *, columns: Names = None, **options: Any
    ) -> None:
        super().__init__(_perceptron(weights, biases, activation, columns).regressor(), **options)


class MLPClassifier(OnnxPredictor):
    """A multilayer perceptron that classifies, whose outputs are `label` and `probabilities`.

    Args:
        weights: A matrix for each layer, with a row for each of the layer's inputs, as scikit-learn has them.
        biases: A vector for each layer.
        activation: The activation of all layers but the last, as `NeuralNetwork` takes it.
        classes: The label of each class; by default its position.
        columns: The names of the features, by which to match the columns of a table.
        **options: `dtype`, `private` and `sample`, as `from_onnx` takes them.

    Example:
        >>> weights, biases = [[[1, -1]], [[1], [1]]], [[0, 0], [-1]]
        >>> predictor = pm.predictors.MLPClassifier(weights, biases, classes=["near", "far"])
        >>> predictor.predict([[-3], [0.5]])["label"].tolist()
        ['far', 'near']
    """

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
    """A network of dense layers that each have their own activation, whose output is `variable`.

    Args:
        weights: A matrix for each layer, with a row for each of the layer's inputs, as scikit-learn has them.
        biases: A vector for each layer.
        activations: For each layer, "identity", "relu", "sigmoid", "tanh", "gelu" or "softmax".
        columns: The names of the features, by which to match the columns of a table.
        **options: `dtype`, `private` and `sample`, as `from_onnx` takes them.

    Example:
        >>> weights, biases = [[[1, -1]], [[1], [1]]], [[0, 0], [-1]]
        >>> predictor = pm.predictors.NeuralNetwork(weights, biases, ["relu", "identity"])
        >>> predictor.predict([[-3]])["variable"].round(6)
        array([[2.]])
    """

    def __init__(self, weights: Any, biases: Any, activations: Any, *, columns: Names = None, **options: Any) -> None:
        super().__init__(_layers(weights, biases, activations, columns).regressor(), **options)


class TreeEnsembleRegressor(OnnxPredictor):
    """A forest, whose output `variable` is `base_score` plus `learning_rate` times the sum of its trees.

    Args:
        trees: A `Tree` for each tree.
        n_features: The number of features.
        base_score: What is added to the scores.
        learning_rate: The factor of the sum of the trees.
        columns: The names of the features, by which to match the columns of a table.
        **options: `dtype`, `private` and `sample`, as `from_onnx` takes them.

    Example:
        >>> stump = pm.predictors.Tree([0, 0, 0], [0.5, 0, 0], [1, -1, -1], [2, -1, -1], [0, -2, 3])
        >>> pm.predictors.TreeEnsembleRegressor([stump, stump], 1).predict([[0.2], [0.9]])["variable"].round(6)
        array([[-4.],
               [ 6.]])
    """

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
        super().__init__(_forest(trees, n_features, base_score, learning_rate, columns).regressor(), **options)

    def post_transform(self, y: Tensor) -> Tensor:
        """Return the scores of a single target as a vector, as PyMoose does.

        Args:
            y: The scores, with a column for each target.

        Example:
            >>> stump = pm.predictors.Tree([0, 0, 0], [0.5, 0, 0], [1, -1, -1], [2, -1, -1], [0, -2, 3])
            >>> forest = pm.predictors.TreeEnsembleRegressor([stump], 1)
            >>> pm.evaluate(forest.post_transform, [[-2.0], [3.0]])
            array([-2.,  3.])
        """
        return y[:, 0] if y.shape[1:] == (1,) else y


class TreeEnsembleClassifier(OnnxPredictor):
    """A forest that classifies, whose outputs are `label` and `probabilities`.

    Args:
        trees: A `Tree` for each tree.
        n_features: The number of features.
        base_score: What is added to the scores.
        learning_rate: The factor of the sum of the trees.
        post_transform: An activation, or "none". By default one score gets a sigmoid, and several a softmax.
        classes: The label of each class; by default its position.
        columns: The names of the features, by which to match the columns of a table.
        **options: `dtype`, `private` and `sample`, as `from_onnx` takes them.

    Example:
        >>> stump = pm.predictors.Tree([0, 0, 0], [0.5, 0, 0], [1, -1, -1], [2, -1, -1], [0, -2, 3])
        >>> predictor = pm.predictors.TreeEnsembleClassifier([stump], 1, classes=["low", "high"])
        >>> predictor.predict([[0.2], [0.9]])["label"].tolist()
        ['low', 'high']
    """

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


def AesWrapper(cls: type[Predictor]) -> type[Any]:
    """Return a subclass of a predictor's class that takes its rows encrypted.

    Calling an instance gives a computation of `aes_data` and `aes_key`. It decrypts alice's rows on shares, and reveals
    the scores to bob.

    Args:
        cls: A subclass of `Predictor`.

    Example:
        >>> predictor = pm.predictors.AesWrapper(pm.predictors.LinearRegressor)([2, -1])
        >>> list(predictor().arguments)
        ['aes_data', 'aes_key']
    """

    class AesPredictor(cls):  # type: ignore[valid-type,misc]
        """The predictor, whose call gives a computation on encrypted rows."""

        @classmethod
        def handle_aes_input(cls, aes_key: Any, aes_data: Any, decryptor: Placement) -> Tensor:
            """Decrypt the rows on the placement `decryptor`."""
            return ops.decrypt(aes_key, aes_data, placement=decryptor)

        def aes_predictor_factory(self, fixedpoint_dtype: DType = DEFAULT_FIXED_DTYPE) -> Computation:
            """Return the computation that decrypts the rows, scores them, and reveals the scores to bob."""

            def predictor(aes_data: Any, aes_key: Any) -> Any:
                x = self.handle_aes_input(aes_key, aes_data, self.replicated)
                with self.replicated:
                    return self.handle_output(cls.__call__(self, x), self.bob)

            predictor.__annotations__ = {
                "aes_data": Argument(self.alice, vtype=AesTensorType(fixedpoint_dtype)),
                "aes_key": Argument(self.replicated, vtype=AesKeyType()),
            }
            return Computation(predictor)

        def __call__(self, fixedpoint_dtype: DType = DEFAULT_FIXED_DTYPE) -> Computation:
            return self.aes_predictor_factory(fixedpoint_dtype)

    return AesPredictor


def _kind(model: Model) -> type[OnnxPredictor]:
    """Return the class that names the kind of a model. All the classes run a model in the same way."""
    counts = Counter(step.op for step in model.steps)
    classifies = any(counts[op] for op in _CLASSIFYING)
    if any(counts[op] for op in TREES):
        return TreeEnsembleClassifier if classifies else TreeEnsembleRegressor
    if not is_tabular(model):
        return NeuralNetwork
    if counts["MatMul"] > 1:
        return MLPClassifier if classifies else MLPRegressor
    return LinearClassifier if classifies else LinearRegressor


def from_onnx(model: Source, dtype: Any = None, *, sample: Any = None, private: bool = False) -> OnnxPredictor:
    """Import a model, and return the predictor of its kind.

    Args:
        model: A path, bytes or a `ModelProto` of ONNX, or XGBoost's JSON.
        dtype: The fixed dtype that `predict` computes in. By default one is chosen.
        sample: Typical rows, from which to choose the dtype and the ranges of the rows that are accepted.
        private: Whether the weights are kept from the workers.

    Raises:
        ModelError: The model cannot be read, or has an op that is not supported.

    Example:
        >>> from moose_py.demo import MODEL, ROWS
        >>> rows = np.loadtxt(ROWS, delimiter=",", skiprows=1)[:2]
        >>> outputs = pm.predictors.from_onnx(MODEL).predict(rows)
        >>> {name: each.shape for name, each in outputs.items()}
        {'label': (2,), 'probabilities': (2, 2)}
    """
    parsed = Model(model)
    return _kind(parsed).from_onnx(parsed, dtype, sample=sample, private=private)
