"""Support vector machines, in libsvm's layout."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from moose_py import ops
from moose_py.dsl.constants import literal
from moose_py.dsl.tensor import Tensor
from moose_py.errors import ModelError
from moose_py.frontends.onnx.classical import Floats, as_rows, class_names, transformed
from moose_py.frontends.onnx.exact_ml import pairwise_weights
from moose_py.frontends.onnx.table import ML, HandlerContext, Labels, Value, handles
from moose_py.ir.dtypes import int64
from moose_runtime.values import Array


def _decision(
    context: HandlerContext, x: Value, vectors: Floats, weights: Array, kind: str, parameters: Floats
) -> Tensor:
    """The kernel of each row and each support vector, times `weights`."""
    rows, support = as_rows(context, x), np.reshape(vectors, (len(weights), -1))
    if rows.shape[1] != support.shape[1]:
        raise ModelError(f"The model takes {support.shape[1]} features, and the input has {rows.shape[1]}.")
    if kind == "LINEAR":
        return context.product(ops.matmul, rows, support.T @ weights)
    gamma, offset, degree = parameters
    if kind == "RBF":  # centred and scaled first, so that the three terms are small where they cancel
        centre, root = support.mean(0), np.sqrt(gamma)
        rows = context.product(ops.mul, rows - context.tensor(centre), np.array([root]))
        support = (support - centre) * root
        near = rows @ context.tensor(2 * support.T) - context.tensor(np.sum(support**2, 1))
        return ops.exp(near - ops.sum(rows * rows, 1, keepdims=True)) @ context.tensor(weights)
    if kind == "POLY":
        context.publish("setting", f"the degree {degree:g}")
    inner = context.product(ops.matmul, rows, gamma * support.T) + context.tensor(np.array([offset]))
    return {"POLY": lambda: inner**degree, "SIGMOID": lambda: ops.tanh(inner)}[kind]() @ context.tensor(weights)


@handles("SVMRegressor", domain=ML, no_effect="post_transform")  # as in onnxruntime
def regressor(
    context: HandlerContext,
    x: Value,
    *,
    coefficients: Floats,
    support_vectors: Floats,
    rho: Floats,
    n_supports: int = 0,
    kernel_type: str = "LINEAR",
    kernel_params: Floats = (0, 0, 0),
    one_class: int = 0,
) -> Tensor:
    if n_supports != len(coefficients):
        raise ModelError(f"n_supports is {n_supports}, and there are {len(coefficients)} coefficients.")
    weights = np.reshape(coefficients, (-1, 1))
    scores = _decision(context, x, support_vectors, weights, kernel_type, kernel_params) + context.tensor(np.array(rho))
    return ops.cast(scores > 0, context.dtype) * 2 - 1 if one_class else scores


@handles("SVMClassifier", domain=ML)
def classifier(
    context: HandlerContext,
    x: Value,
    *,
    coefficients: Floats,
    support_vectors: Floats,
    vectors_per_class: Sequence[int],
    rho: Floats,
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    kernel_type: str = "LINEAR",
    kernel_params: Floats = (0, 0, 0),
    post_transform: str = "NONE",
) -> tuple[Labels, Tensor]:
    """Every two classes have a classifier, which gives one of them a vote."""
    names = class_names(classlabels_ints, classlabels_strings)
    weights, pairs = pairwise_weights(coefficients, vectors_per_class, len(names)), combinations(range(len(names)), 2)
    scores = _decision(context, x, support_vectors, weights, kernel_type, kernel_params) + context.tensor(np.array(rho))
    first, second = (np.eye(len(names), dtype=np.int64)[list(side)] for side in zip(*pairs, strict=True))
    votes = ops.cast(scores > 0, int64) @ literal(first - second, int64) + literal(second.sum(0), int64)
    scores = ops.concatenate([-scores, scores], 1) if len(names) == 2 else scores
    return Labels(ops.argmax(votes, 1), names), transformed(scores, post_transform)
