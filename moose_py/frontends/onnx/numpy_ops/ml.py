"""The ops of ai.onnx.ml whose reference implementation departs from onnxruntime.

They round as onnxruntime does, since a forest may follow.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from moose_py.frontends.onnx.limits import check_size
from moose_py.frontends.onnx.numpy_ops.standard import softmax
from moose_runtime.values import Array

# For each kind of a LabelEncoder's values: the suffix of the attribute with its default, that default, and the dtype.
_DEFAULTS = {
    "floats": ("float", -0.0, np.float32),
    "int64s": ("int64", -1, np.int64),
    "strings": ("string", "_Unused", object),
}


def _scaler(x: Array, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Array:
    x = x if x.dtype == np.float64 else x.astype(np.float32)
    return np.asarray((x - np.array(offset, np.float32)) * np.array(scale, np.float32), np.float32)


def _normalizer(x: Array, norm: str = "MAX") -> Array:
    x = x.astype(np.float32)
    terms = {"MAX": x, "L1": np.abs(x), "L2": x * x}[norm]
    size = x.max(-1, keepdims=True) if norm == "MAX" else np.cumsum(terms, -1)[..., -1:]  # summed in order
    return np.where(size == 0, x, np.copysign(np.sqrt(terms / size), x) if norm == "L2" else x / size)


def _label_encoder(x: Array, opset: int, **attributes: Any) -> Array:
    """Look each element up among the keys. A key of NaN matches only from opset 4 on."""
    matches_nan = opset >= 4
    [keys] = [np.asarray(value, object).tolist() for name, value in attributes.items() if name.startswith("keys_")]
    [(kind, values)] = [
        (name.removeprefix("values_"), value) for name, value in attributes.items() if name.startswith("values_")
    ]
    if kind == "tensor":
        kind, dtype = {"f": "floats", "O": "strings"}.get(values.dtype.kind, "int64s"), values.dtype
    else:
        dtype = _DEFAULTS[kind][2]
    name, default, _ = _DEFAULTS[kind]
    default = attributes.get("default_tensor", attributes.get(f"default_{name}", default))
    places = {key if key == key else None: place for place, key in enumerate(keys)}  # None stands for NaN
    index = [places.get(each if each == each or not matches_nan else None, -1) for each in x.ravel().tolist()]
    table: Array = np.array([*values, np.ravel(default).item()], dtype)  # an index of -1 picks the default
    return np.asarray(table[np.array(index, int)].reshape(x.shape))


def _one_hot_encoder(x: Array, cats_int64s: Any = (), cats_strings: Any = (), zeros: int = 1) -> Array:
    categories = cats_int64s or cats_strings
    places = {category: place for place, category in enumerate(categories)}
    keys = (x.astype(np.int64) if cats_int64s else x).ravel().tolist()
    index = np.array([places.get(key, -1) for key in keys], int)
    if not zeros and (index < 0).any():
        raise ValueError(f"{x.ravel().tolist()[index.argmin()]!r} is not one of its categories")
    return np.asarray(np.equal.outer(index.reshape(x.shape), np.arange(len(categories))), np.float32)


def _transformed(scores: Array, post_transform: str) -> Array:
    """Apply a model's post-transform to its scores."""
    if post_transform == "NONE":
        return scores
    if post_transform == "LOGISTIC":
        return np.asarray(1 / (1 + np.exp(-scores)))
    if post_transform == "SOFTMAX" and scores.shape[1] > 1:
        return softmax(scores, 1)
    if post_transform == "SOFTMAX_ZERO" and scores.shape[1] > 1:
        return softmax(np.where(np.abs(scores) > 1e-7, scores, -np.inf), 1)
    raise ValueError(f"the client does not run the post-transform {post_transform} of {scores.shape[1]} scores")


def _linear(x: Array, coefficients: Sequence[float], intercepts: Sequence[float], targets: int) -> Array:
    weights = np.array(coefficients, np.float32).reshape(targets, -1)
    return np.asarray(np.atleast_2d(x).astype(np.float32) @ weights.T + np.array(intercepts or 0, np.float32))


def _linear_regressor(
    x: Array,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Array:
    if post_transform != "NONE" and targets == 1:  # runtimes disagree on whether it applies
        raise ValueError(f"the post-transform {post_transform} of one target is not supported")
    return _transformed(_linear(x, coefficients, intercepts, targets), post_transform)


def _linear_classifier(
    x: Array,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
) -> tuple[Array, Array]:
    """Return the labels and the scores. A single score is that of the second of two classes."""
    names = np.array(classlabels_strings, object) if classlabels_strings else np.array(classlabels_ints, np.int64)
    scores = _linear(x, coefficients, intercepts, len(intercepts) or len(names))
    result = _transformed(scores, post_transform)
    if scores.shape[1] == 1:
        return names[(scores[:, 0] > 0).astype(int)], np.hstack([1 - result, result])
    return names[scores.argmax(1)], result


def pairwise_weights(coefficients: Sequence[float], vectors_per_class: Sequence[int], classes: int) -> Array:
    """Turn libsvm's coefficients into a matrix with a row per support vector, and a column per pair of classes."""
    check_size("The table of a support vector machine's weights", [sum(vectors_per_class), math.comb(classes, 2)])
    owners = np.repeat(range(len(vectors_per_class)), vectors_per_class)
    one_hot = np.equal.outer(range(classes), owners).astype(float)  # the class of each support vector
    duals, pairs = np.reshape(coefficients, (-1, len(owners))), combinations(range(classes), 2)
    return np.column_stack([duals[j - 1] * one_hot[i] + duals[i] * one_hot[j] for i, j in pairs])


def _pairwise_coupling(chances: Array, classes: int) -> Array:
    """Return the classes' probabilities, from the chance that the first of every two classes beats the second.

    This is the second method of Wu, Lin and Weng (JMLR 2004). Each row stops early, where libsvm stops.
    """
    first, second = np.triu_indices(classes, 1)
    beats = np.zeros((len(chances), classes, classes))
    beats[:, first, second], beats[:, second, first] = chances, 1 - chances
    # The probabilities minimise the quadratic form of this matrix, which is the paper's Q.
    form = np.eye(classes) * (beats**2).sum(1)[:, None] - beats * beats.swapaxes(1, 2)
    p = np.full((len(chances), classes), 1 / classes)

    def residuals() -> Array:
        product = np.einsum("nij,nj->ni", form, p)
        return np.asarray((p * product).sum(1, keepdims=True) - product)

    for _ in range(100):
        if not (moving := np.abs(residuals()).max(1) >= 0.005 / classes).any():
            break
        for each in range(classes):
            p[:, each] += np.where(moving, residuals()[:, each] / form[:, each, each], 0)
            p /= p.sum(1, keepdims=True)
    return p.astype(np.float32)


def _svm_classifier(
    x: Array,
    coefficients: Sequence[float],
    support_vectors: Sequence[float],
    vectors_per_class: Sequence[int],
    rho: Sequence[float],
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (0, 0, 0),
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    post_transform: str = "NONE",
) -> tuple[Array, Array]:
    """Return the labels, for which every two classes cast a vote, and the scores or else the probabilities."""
    names = np.array(classlabels_strings, object) if classlabels_strings else np.array(classlabels_ints, np.int64)
    weights, (gamma, offset, degree) = pairwise_weights(coefficients, vectors_per_class, len(names)), kernel_params
    rows, support = np.atleast_2d(x).astype(float), np.reshape(support_vectors, (len(weights), -1))
    inner = rows @ support.T
    kernel = {
        "LINEAR": lambda: inner,
        "POLY": lambda: (gamma * inner + offset) ** degree,
        "RBF": lambda: np.exp(gamma * (2 * inner - (rows**2).sum(1, keepdims=True) - (support**2).sum(1))),
        "SIGMOID": lambda: np.tanh(gamma * inner + offset),
    }[kernel_type]()
    scores = (kernel @ weights + rho).astype(np.float32)
    first, second = np.transpose(list(combinations(range(len(names)), 2)))  # the classes of each pair
    winners = np.where(scores > 0, first, second)
    votes = np.equal.outer(winners, np.arange(len(names))).sum(1)
    if prob_a:  # Platt's scaling
        scores = _pairwise_coupling(np.clip(1 / (1 + np.exp(scores * prob_a + prob_b)), 1e-7, 1 - 1e-7), len(names))
    elif len(names) == 2:
        scores = np.hstack([-scores, scores])
    return names[votes.argmax(1)], _transformed(scores, post_transform)


def _feature_vectorizer(*inputs: Array, inputdimensions: Sequence[int]) -> Array:
    """Lay the inputs side by side, each cut or filled up with zeros to its stated width."""
    parts = []
    for x, width in zip(map(np.atleast_2d, inputs), inputdimensions, strict=True):
        check_size("A feature vector", [len(x), width])
        rows = x.reshape(len(x), math.prod(x.shape[1:]))[:, :width]
        parts.append(np.pad(rows, [(0, 0), (0, width - rows.shape[1])]))
    return np.hstack(parts).astype(np.float32)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "FeatureVectorizer": _feature_vectorizer,
    "LabelEncoder": _label_encoder,
    "LinearClassifier": _linear_classifier,
    "LinearRegressor": _linear_regressor,
    "Normalizer": _normalizer,
    "OneHotEncoder": _one_hot_encoder,
    "Scaler": _scaler,
    "SVMClassifier": _svm_classifier,
    "ZipMap": lambda x: x,
}
