"""Nonlinear functions of real numbers."""

from __future__ import annotations

import numpy as np

from moose_py.dsl.constants import literal
from moose_py.dsl.define import op
from moose_py.dsl.movement import reshape
from moose_py.dsl.tensor import Tensor, emit
from moose_py.fixedpoint import division, exponential, primitives
from moose_py.fixedpoint.arithmetic import rescale, sum_of_products, wide_sum, wider, with_room
from moose_py.ir.dtypes import REAL, inner
from moose_py.ir.graph import Type
from moose_py.ir.ops import Op, register
from moose_py.ir.rules import Axes, axes_of, elementwise, nonempty_reduction
from moose_py.ops import reductions
from moose_runtime.values import Array


@op(elementwise, accepts=REAL, reference=np.exp, kernel="numpy.exp")
def exp(x: Tensor) -> Tensor:
    """e^x."""
    return exponential.exp(x, x.dtype)


@op(elementwise, accepts=REAL, reference=lambda x: np.exp(-np.logaddexp(0, -x)), kernel="numpy.sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    """1 / (1 + e^-x)."""
    return exponential.sigmoid(x, x.dtype)


@op(elementwise, accepts=REAL, reference=np.tanh, kernel="numpy.tanh")
def tanh(x: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    dtype, x = x.dtype, with_room(x)
    doubled = primitives.shift(x, 1, wider(x.dtype, 1))
    halfway = exponential.sigmoid(doubled, inner(1, dtype.frac + 1, dtype.bits)) - 0.5
    return primitives.shift(halfway, 0, dtype, approximate=True)


def _along_axes(x: Type, *, axis: Axes) -> Type:
    nonempty_reduction(x, axis=axis, keepdims=True)
    return x


def _softmax(x: Tensor, axis: Axes) -> Tensor:
    largest = reductions.max(x, axis, keepdims=True)
    if x.dtype.is_float:
        weights = exp(x - largest)
        return weights / reductions.sum(weights, axis, keepdims=True)
    unit, wide = exponential.unit(x.dtype), wider(x.dtype, 1)
    weights = exponential.exp(rescale(x, wide) - rescale(largest, wide), unit, positive=False)
    total = reshape(wide_sum(weights, axes_of(axis, x.ndim)), largest.shape)
    share = division.divide(literal(1, unit), total, unit)
    result = sum_of_products([(weights, share)], inner(1, x.dtype.frac, x.dtype.bits))
    return rescale(result, x.dtype, approximate=True)


register(Op("softmax", _along_axes, _softmax))


def _numpy_softmax(x: Array, axis: Axes = -1) -> Array:
    return np.asarray(np.exp(x - np.logaddexp.reduce(x, axes_of(axis, x.ndim), keepdims=True)))


@op(accepts=REAL, reference=_numpy_softmax)
def softmax(x: Tensor, axis: int = -1, upmost_index: int | None = None) -> Tensor:
    """Exponentials along `axis`, scaled to sum to one."""
    reductions.check_length(x, axis, upmost_index)
    return emit("softmax", x, axis=axis)
