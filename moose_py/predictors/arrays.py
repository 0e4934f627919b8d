"""ONNX models from arrays, in float64, so that predictors built from those work exactly as imported ones do."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from moose_py.errors import ModelError
from moose_py.frontends.onnx.table import ML
from moose_py.frontends.trees.xgboost import COLUMNS
from moose_runtime.values import Array

_ACTIVATIONS = {
    "identity": "Identity",
    "none": "Identity",
    "logistic": "Sigmoid",
    **{name.lower(): name for name in ("Gelu", "Relu", "Sigmoid", "Softmax", "Tanh")},
}


class Tree(NamedTuple):
    """As scikit-learn's `tree_`. Node 0 is the root, and a row goes left if float32(x[feature]) <= threshold."""

    feature: Any
    threshold: Any
    left: Any  # negative at a leaf
    right: Any
    value: Any  # for each node a number, or a row of them
    missing_go_left: Any = False


def numbers(value: Any, what: str, *ndims: int) -> Array:
    try:
        array = np.array(value, np.float64)
    except (ValueError, TypeError):
        raise ModelError(f"The {what} are not an array of numbers.") from None
    if array.ndim not in ndims or not array.size or not np.isfinite(array).all():
        axes = " or ".join(map(str, ndims))
        raise ModelError(f"The {what} must be finite numbers with {axes} axes, and have shape {array.shape}.")
    return array


def _for_doubles(thresholds: Array) -> Array:
    """The greatest float64s whose float32s pass, since scikit-learn rounds its rows. One written as 0.6 passes 0.6."""
    with np.errstate(over="ignore", invalid="ignore"):
        near = thresholds.astype(np.float32)
        written = (near.astype(str).astype(float) == thresholds) & (thresholds != np.rint(thresholds))
        last = np.where((near <= thresholds) | written, near, np.nextafter(near, -np.inf))
        middle = (last.astype(float) + np.nextafter(last, np.inf)) / 2
        moved = np.where(middle.astype(np.float32) == last, middle, np.nextafter(middle, -np.inf))
    return np.where(np.isfinite(middle) & np.isfinite(near), moved, thresholds)


class OnnxBuilder:
    """A chain of nodes from the input `x`."""

    def __init__(self, features: int, columns: Sequence[str] | None) -> None:
        if columns is not None and len(columns) != features:
            raise ModelError(f"The model takes {features} features, and {len(columns)} columns are named.")
        self.width, self._features, self._columns, self._last = features, features, columns, "x"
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
        biases = numbers(biases, "biases", 0, 1, 2).ravel()
        if len(biases) not in (1, self.width):
            raise ModelError(f"There are {len(biases)} biases for {self.width} scores.")
        self._add("Add", self._last, self._constant(biases))

    def dense(self, weights: Array, biases: Any) -> None:
        if len(weights) != self.width:
            raise ModelError(f"Weights of shape {weights.shape} cannot follow a layer of width {self.width}.")
        self._add("MatMul", self._last, self._constant(weights))
        self.width = weights.shape[1]
        if biases is not None:
            self.shift(biases)

    def activate(self, activation: Any) -> None:
        """By its name, or by a member of an enum of that name."""
        if (name := str(getattr(activation, "name", activation)).lower()) not in _ACTIVATIONS:
            raise ModelError(f"An activation is one of {', '.join(_ACTIVATIONS)}; not {activation!r}.")
        self._add(_ACTIVATIONS[name], self._last)

    def forest(self, trees: Sequence[Tree], factor: float) -> None:
        """One ensemble for all targets: a leaf of ONNX's scores one, so each target repeats the trees that score it."""
        nodes: list[tuple[int, float, bool, int, bool, int, bool]] = []
        leaves: list[tuple[int, float]] = []
        roots, self.width = [], numbers(trees[0].value, "leaves' values", 1, 2, 3)[0].size
        for tree in trees:
            left, right = np.asarray(tree.left), np.asarray(tree.right)
            values = numbers(tree.value, "leaves' values", 1, 2, 3).reshape(len(left), self.width) * factor
            is_leaf, missing = left < 0, np.broadcast_to(tree.missing_go_left, len(left))
            for target in np.flatnonzero(values[is_leaf].any(0)).tolist() or [0]:
                places = np.where(is_leaf, len(leaves) + np.cumsum(is_leaf), len(nodes) + np.cumsum(~is_leaf)) - 1
                roots.append(len(nodes))
                for node in np.flatnonzero(~is_leaf):
                    children = [int(each[child]) for child in (left[node], right[node]) for each in (places, is_leaf)]
                    nodes.append((int(tree.feature[node]), tree.threshold[node], bool(missing[node]), *children))  # type: ignore[arg-type]
                nodes += [(0, 0.0, False, len(leaves), True, len(leaves), True)] if is_leaf[0] else []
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
            nodes_splits=numpy_helper.from_array(_for_doubles(np.array(splits, float))),
            nodes_modes=numpy_helper.from_array(np.zeros(len(nodes), np.uint8)),
            leaf_targetids=[target for target, _ in leaves],
            leaf_weights=numpy_helper.from_array(np.array([value for _, value in leaves])),
            **{f"nodes_{name}": list(map(int, each)) for name, each in zip(names, flags, strict=True)},
        )

    def _model(self, outputs: dict[str, tuple[str, int, list[int | None]]]) -> ModelProto:
        self._nodes += [helper.make_node("Identity", [source], [name]) for name, (source, *_) in outputs.items()]
        ports = [helper.make_tensor_value_info(name, element, shape) for name, (_, element, shape) in outputs.items()]
        x = helper.make_tensor_value_info("x", TensorProto.DOUBLE, [None, self._features])
        opsets = [helper.make_opsetid("", 20), helper.make_opsetid(ML, 5)]
        graph = helper.make_graph(self._nodes, "predictor", [x], ports, self._weights)
        model = helper.make_model(graph, opset_imports=opsets, producer_name="moose-py")
        helper.set_model_props(model, {} if self._columns is None else {COLUMNS: json.dumps(list(self._columns))})
        return model

    def regressor(self) -> ModelProto:
        return self._model({"variable": (self._last, TensorProto.DOUBLE, [None, self.width])})

    def classifier(self, transform: Any, classes: Sequence[Any] | None) -> ModelProto:
        """One score is that of the second of two classes. By default it takes a sigmoid, and several a softmax."""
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
        return self._model({"label": label, "probabilities": (probabilities, TensorProto.DOUBLE, [None, count])})  # type: ignore[dict-item]
