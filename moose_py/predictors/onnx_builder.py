"""Building ONNX models from arrays, in float64, so that predictors made from those work as imported ones do."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from moose_py.errors import ModelError
from moose_py.frontends.onnx.steps import COLUMNS, ML
from moose_runtime.values import Array

_ACTIVATIONS = {
    "identity": "Identity",
    "none": "Identity",
    "logistic": "Sigmoid",
    **{name.lower(): name for name in ("Gelu", "Relu", "Sigmoid", "Softmax", "Tanh")},
}


class Tree(NamedTuple):
    """A decision tree as arrays with an entry for each node, like scikit-learn's `tree_`.

    Node 0 is the root, and a row goes left if `float32(x[feature]) <= threshold`.

    Args:
        feature: The column that each node tests.
        threshold: The greatest value that goes left.
        left: The position of the left child, or a negative number at a leaf.
        right: The position of the right child.
        value: The score of a leaf: a number, or a row of them.
        missing_go_left: Whether NaN goes left, for each node or for all.

    Example:
        >>> stump = pm.predictors.Tree([0, 0, 0], [0.5, 0, 0], left=[1, -1, -1], right=[2, -1, -1], value=[0, -2, 3])
        >>> pm.predictors.TreeEnsembleRegressor([stump], 1).predict([[0.9]])["variable"].round(6)
        array([[3.]])
    """

    feature: Any
    threshold: Any
    left: Any
    right: Any
    value: Any
    missing_go_left: Any = False


def finite_array(value: Any, what: str, *ndims: int) -> Array:
    """Return a value as finite float64s with one of these numbers of axes. The error calls it `what`."""
    try:
        array = np.array(value, np.float64)
    except (ValueError, TypeError):
        raise ModelError(f"The {what} are not an array of numbers.") from None
    if array.ndim not in ndims or not array.size or not np.isfinite(array).all():
        axes = " or ".join(map(str, ndims))
        raise ModelError(f"The {what} must be finite numbers with {axes} axes, and have shape {array.shape}.")
    return array


def _float64_thresholds(thresholds: Array) -> Array:
    """Return, for each threshold, the greatest float64 that passes it once it is rounded to float32.

    scikit-learn rounds its rows so. A threshold written as a short decimal, such as 0.6, passes its own float32.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        near = thresholds.astype(np.float32)
        # `written` marks the short decimals, and `last` is the greatest float32 that passes. Float64s round to `last`
        # up to the middle between it and the next float32, and the middle itself may round either way.
        written = (near.astype(str).astype(float) == thresholds) & (thresholds != np.rint(thresholds))
        last = np.where((near <= thresholds) | written, near, np.nextafter(near, -np.inf))
        middle = (last.astype(float) + np.nextafter(last, np.inf)) / 2
        moved = np.where(middle.astype(np.float32) == last, middle, np.nextafter(middle, -np.inf))
    return np.where(np.isfinite(middle) & np.isfinite(near), moved, thresholds)


class OnnxBuilder:
    """An ONNX model under construction: a chain of nodes from the input `x`."""

    def __init__(self, features: int, columns: Sequence[str] | None) -> None:
        if columns is not None and len(columns) != features:
            raise ModelError(f"The model takes {features} features, and {len(columns)} columns are named.")
        self._features, self._columns = features, columns
        self._last, self.width = "x", features  # the latest value, and the number of its columns
        self._nodes: list[NodeProto] = []
        self._weights: list[TensorProto] = []

    def _constant(self, array: Array) -> str:
        self._weights.append(numpy_helper.from_array(array, f"weight {len(self._weights)}"))
        return self._weights[-1].name

    def _add(self, op: str, *inputs: str, **attributes: Any) -> str:
        self._last = f"value {len(self._nodes)}"
        self._nodes.append(helper.make_node(op, inputs, [self._last], **attributes))
        return self._last

    def shift(self, biases: Any) -> None:
        """Add a bias to each column, or one to all."""
        biases = finite_array(biases, "biases", 0, 1, 2).ravel()
        if len(biases) not in (1, self.width):
            raise ModelError(f"There are {len(biases)} biases for {self.width} scores.")
        self._add("Add", self._last, self._constant(biases))

    def dense(self, weights: Array, biases: Any) -> None:
        """Multiply by a matrix of weights, and add the biases if there are any."""
        if len(weights) != self.width:
            raise ModelError(f"Weights of shape {weights.shape} cannot follow a layer of width {self.width}.")
        self._add("MatMul", self._last, self._constant(weights))
        self.width = weights.shape[1]
        if biases is not None:
            self.shift(biases)

    def activate(self, activation: Any) -> None:
        """Apply an activation, which is given by its name or by an enum's member of that name."""
        if (name := str(getattr(activation, "name", activation)).lower()) not in _ACTIVATIONS:
            raise ModelError(f"An activation is one of {', '.join(_ACTIVATIONS)}; not {activation!r}.")
        self._add(_ACTIVATIONS[name], self._last)

    def forest(self, trees: Sequence[Tree], factor: float) -> None:
        """Apply the sum of the trees, times `factor`.

        A leaf in ONNX scores one target, so a tree is repeated for each target that it scores.
        """
        # A branch is (feature, threshold, NaN goes left, left's place, left is a leaf, right's place, right is a leaf).
        # A place is a position in `leaves` for a leaf, and in `nodes` for a branch.
        nodes: list[tuple[Any, ...]] = []
        leaves: list[tuple[int, float]] = []  # each with its target and its value
        roots, self.width = [], finite_array(trees[0].value, "leaves' values", 1, 2, 3)[0].size
        for tree in trees:
            left, right = np.asarray(tree.left), np.asarray(tree.right)
            values = finite_array(tree.value, "leaves' values", 1, 2, 3).reshape(len(left), self.width) * factor
            is_leaf, missing = left < 0, np.broadcast_to(tree.missing_go_left, len(left))
            for target in np.flatnonzero(values[is_leaf].any(0)).tolist() or [0]:
                places = np.where(is_leaf, len(leaves) + np.cumsum(is_leaf), len(nodes) + np.cumsum(~is_leaf)) - 1
                roots.append(len(nodes))
                for node in np.flatnonzero(~is_leaf):
                    children = [int(each[child]) for child in (left[node], right[node]) for each in (places, is_leaf)]
                    nodes.append((int(tree.feature[node]), tree.threshold[node], bool(missing[node]), *children))
                if is_leaf[0]:  # a root must be a branch, so both of its sides go to the only leaf
                    nodes.append((0, 0.0, False, len(leaves), True, len(leaves), True))
                leaves += [(target, value) for value in values[is_leaf, target]]
        features, splits, *flags = zip(*nodes, strict=True)
        names = ("missing_value_tracks_true", "truenodeids", "trueleafs", "falsenodeids", "falseleafs")
        self._add(
            "TreeEnsemble",
            self._last,
            domain=ML,
            n_targets=self.width,
            tree_roots=roots,
            nodes_featureids=features,
            nodes_splits=numpy_helper.from_array(_float64_thresholds(np.array(splits, float))),
            nodes_modes=numpy_helper.from_array(np.zeros(len(nodes), np.uint8)),  # mode 0 is `<=`
            leaf_targetids=[target for target, _ in leaves],
            leaf_weights=numpy_helper.from_array(np.array([value for _, value in leaves])),
            **{f"nodes_{name}": list(map(int, each)) for name, each in zip(names, flags, strict=True)},
        )

    def _model(self, outputs: dict[str, tuple[str, int, Sequence[int | None]]]) -> ModelProto:
        """Return the finished model. Each output is given by its value's name, its element type and its shape."""
        self._nodes += [helper.make_node("Identity", [source], [name]) for name, (source, *_) in outputs.items()]
        ports = [helper.make_tensor_value_info(name, element, shape) for name, (_, element, shape) in outputs.items()]
        x = helper.make_tensor_value_info("x", TensorProto.DOUBLE, [None, self._features])
        opsets = [helper.make_opsetid("", 20), helper.make_opsetid(ML, 5)]
        graph = helper.make_graph(self._nodes, "predictor", [x], ports, self._weights)
        model = helper.make_model(graph, opset_imports=opsets, producer_name="moose-py")
        helper.set_model_props(model, {} if self._columns is None else {COLUMNS: json.dumps(list(self._columns))})
        return model

    def regressor(self) -> ModelProto:
        """Return the model whose output `variable` is the latest value."""
        return self._model({"variable": (self._last, TensorProto.DOUBLE, [None, self.width])})

    def classifier(self, transform: Any, classes: Sequence[Any] | None) -> ModelProto:
        """Return the model that turns the latest value, the scores, into `label` and `probabilities`.

        A single score is that of the second of two classes. By default it gets a sigmoid, and several get a softmax.
        """
        scores, count = self._last, max(self.width, 2)
        names = np.arange(count) if classes is None else np.asarray(classes)
        if names.shape != (count,):
            raise ModelError(f"The model scores {count} classes, and {names.size} are named.")
        if self.width == 1:
            scores = self._add("Concat", self._add("Neg", scores), scores, axis=1)
        self.activate(transform or ("sigmoid" if self.width == 1 else "softmax"))
        probabilities, names = self._last, names.astype(object) if names.dtype.kind == "U" else names
        position = self._add("ArgMax", scores, axis=1, keepdims=0)
        if names.dtype != np.int64 or not np.array_equal(names, np.arange(count)):  # or the position is the label
            self._add("Gather", self._constant(names), position)
        label = self._last, helper.np_dtype_to_tensor_dtype(names.dtype), [None]
        return self._model({"label": label, "probabilities": (probabilities, TensorProto.DOUBLE, [None, count])})
