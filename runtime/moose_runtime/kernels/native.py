"""NumPy's own functions, for floats, integers and booleans in the clear. Each is told its result's `dtype`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from moose_runtime.errors import DomainError
from moose_runtime.kernels.jit import array, compiled
from moose_runtime.kernels.table import kernel
from moose_runtime.values import Array

# IEEE 754 fixes the results of these. Those of the others depend on the CPU or on the order of a sum.
_EXACT = """
    add subtract multiply divide negative absolute sign sqrt maximum minimum floor ceil trunc
    floor_divide remainder less less_equal equal logical_or bitwise_and bitwise_or bitwise_xor left_shift right_shift
"""
_INEXACT = "exp exp2 expm1 log log2 log1p tanh sin cos arctan2 matmul"
_ALONG_AXES = "sum prod mean var std median max min argmax argmin cumsum"


def _function(name: str) -> Callable[..., Any]:
    function = getattr(np, name)
    arity = function.nin  # NumPy would write its result over a further argument
    return lambda *operands, dtype: np.asarray(function(*operands[:arity]), dtype)


def _along_axes(name: str) -> Callable[..., Any]:
    function = getattr(np, name)
    return lambda x, *, dtype, **options: np.asarray(function(x, **options)).astype(dtype, copy=False)


for _name in (_EXACT + _INEXACT).split():
    kernel(f"numpy.{_name}", exact=_name in _EXACT.split())(_function(_name))
for _name in _ALONG_AXES.split():
    kernel(f"numpy.{_name}", exact=False)(_along_axes(_name))


@kernel("numpy.astype")
def astype(x: Array, *, dtype: str) -> Array:
    return x.astype(dtype, copy=False)


@kernel("numpy.rint")
def rint(x: Array, *, dtype: str) -> Array:
    return np.asarray(np.rint(x)) if x.dtype.kind == "f" else x


@kernel("numpy.power", exact=False)
def power(x: Array, y: Array, *, dtype: str) -> Array:
    if y.dtype.kind == "i" and (y < 0).any():
        raise DomainError("An integer to a negative power.")
    return np.asarray(np.power(x, y), dtype)


@kernel("numpy.sigmoid", exact=False)
def sigmoid(x: Array, *, dtype: str) -> Array:
    small = np.exp(-np.abs(x))
    return np.asarray(np.where(x < 0, small, 1) / (1 + small), dtype)


@compiled(array("float64"), array("float64", written=True))
def _erf(x: Array, out: Array) -> None:
    for i in range(x.size):
        out[i] = math.erf(x[i])


@kernel("numpy.erf", exact=False)
def erf(x: Array, *, dtype: str) -> Array:
    out = np.empty(x.shape)
    _erf(np.ascontiguousarray(x, np.float64).reshape(-1), out.reshape(-1))
    return out.astype(dtype, copy=False)


@kernel("numpy.where")
def where(condition: Array, x: Array, y: Array, *, dtype: str) -> Array:
    return np.asarray(np.where(condition, x, y), dtype)


@kernel("numpy.order")
def order(x: Array, *, count: int, descending: bool, dtype: str) -> Array:
    """The positions of the first `count` rows in sorted order. Of equal ones, the earlier comes first."""
    if descending:
        return (len(x) - 1 - np.argsort(x[::-1], axis=0, kind="stable")[::-1][:count]).astype(dtype)
    return np.argsort(x, axis=0, kind="stable")[:count].astype(dtype)


@kernel("numpy.ordered", exact=False)  # the order of 0.0 and -0.0 depends on the CPU
def ordered(x: Array, *, count: int, descending: bool, keyed: bool, dtype: str) -> Array:
    return np.sort(x, axis=0)[:: -1 if descending else 1][:count]


@kernel("numpy.inverse", exact=False)
def inverse(x: Array, *, dtype: str) -> Array:
    try:
        return np.linalg.inv(x)
    except np.linalg.LinAlgError:
        raise DomainError("The matrix is singular.") from None


@kernel("numpy.segment_sum", exact=False)
def segment_sum(x: Array, *, indices: Array, count: int, dtype: Any) -> Array:
    """Row i of the result is the sum of the rows whose index is i."""
    out = np.zeros((count, *x.shape[1:]), dtype)
    np.add.at(out, indices, x)
    return out
