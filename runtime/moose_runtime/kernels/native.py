"""These kernels are NumPy's own functions, for values in the clear. Each has its result's `dtype` as an attribute."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from moose_runtime.errors import DomainError
from moose_runtime.kernels import rules
from moose_runtime.kernels.jit import array, compiled
from moose_runtime.kernels.movement import where_rule
from moose_runtime.kernels.rules import FLOATS, INTEGERS, NATIVE, NUMBERS, Axes, need, need_within, one_of
from moose_runtime.kernels.table import kernel
from moose_runtime.values import Array, Layout

_FUNCTIONS = {  # by the dtypes that they take
    NATIVE: "add multiply maximum minimum less less_equal equal",
    NUMBERS: "subtract negative absolute sign floor ceil trunc floor_divide remainder",
    FLOATS: "divide sqrt exp exp2 expm1 log log2 log1p tanh sin cos arctan2",
    INTEGERS: "left_shift right_shift",
    ("bool", *INTEGERS): "bitwise_and bitwise_or bitwise_xor",
    ("bool",): "logical_or",
}
_COMPARISONS = ("less", "less_equal", "equal")
# IEEE 754 fixes the results of a division and of a root. Those of the other functions of floats depend on the CPU.
_INEXACT = set(_FUNCTIONS[FLOATS].split()) - {"divide", "sqrt"}
_POSITIONS = ("int64", "uint64")


def _contiguous(x: Array) -> Array:
    """Return floats in C order. NumPy's loops for other strides round differently, and back ends differ in strides."""
    if x.dtype.kind != "f":
        return x
    return x.copy() if x.size == 1 else np.asarray(x, order="C")  # one element counts as in order, whatever its stride


def _with_dtype(result: Layout, dtype: str) -> Layout:
    """Return `result`, provided that the attribute `dtype` agrees with it."""
    need(dtype == result.dtype, f"Its `dtype` is not {result.dtype}.")
    return result


def _elementwise_rule(dtypes: Collection[str], is_comparison: bool = False) -> rules.ResultRule:
    """Return the rule of an elementwise function that takes `dtypes`."""

    def rule(*operands: Layout, dtype: str) -> Layout:
        result = rules.elementwise(dtypes)(*operands)
        return _with_dtype(Layout("bool", result.shape) if is_comparison else result, dtype)

    return rule


def _ufunc_kernel(function: np.ufunc) -> Callable[..., Array]:
    """Return the kernel that applies a ufunc of one operand or two."""

    def unary(x: Array, *, dtype: str) -> Array:
        return np.asarray(function(_contiguous(x)), dtype)

    def binary(x: Array, y: Array, *, dtype: str) -> Array:
        return np.asarray(function(_contiguous(x), _contiguous(y)), dtype)

    return unary if function.nin == 1 else binary


for _dtypes, _names in _FUNCTIONS.items():
    for _name in _names.split():
        _rule = _elementwise_rule(_dtypes, _name in _COMPARISONS)
        kernel(f"numpy.{_name}", _rule, exact=_name not in _INEXACT)(_ufunc_kernel(getattr(np, _name)))


def _reduction_rule(dtypes: Collection[str], fewest: int) -> Callable[..., Layout]:
    """Return the rule of a reduction over at least `fewest` + `ddof` elements. A sum needs none, and a maximum one."""

    def rule(x: Layout, *, axis: Axes, keepdims: bool | int, dtype: str, ddof: bool | int = 0) -> Layout:
        rules.need_few_axes(len(x.shape))
        count = math.prod(x.shape[each] for each in rules.axes_of(x, axis))
        need(0 <= ddof <= count - fewest, "Its axes have too few elements.")
        return _with_dtype(Layout(one_of(dtypes, x.dtype), rules.reduced_shape(x, axis, keepdims)), dtype)

    return rule


def _position_rule(x: Layout, *, axis: Axes, keepdims: bool | int, dtype: str) -> Layout:
    """Return the layout of the result of `argmax` or `argmin`."""
    need(not isinstance(axis, tuple), "It takes one axis, or all.")
    best = _reduction_rule(NATIVE, 1)(x, axis=axis, keepdims=keepdims, dtype=x.dtype)
    return Layout(one_of(_POSITIONS, dtype), best.shape)


def _reduction_kernel(function: Callable[..., Any]) -> Callable[..., Array]:
    """Return the kernel that applies one of NumPy's reductions."""

    def reduce(x: Array, *, axis: Axes, keepdims: bool | int = False, dtype: str) -> Array:
        if not math.prod(shape := rules.reduced_shape(Layout.of(x), axis, keepdims)):
            return np.zeros(shape, dtype)  # an empty result, on which NumPy's median fails
        return np.asarray(function(_contiguous(x), axis, keepdims=bool(keepdims))).astype(dtype, copy=False)

    return reduce


def _variance_kernel(function: Callable[..., Any]) -> Callable[..., Array]:
    """Return the kernel that applies `np.var` or `np.std`."""

    def reduce(x: Array, *, axis: Axes, ddof: bool | int, keepdims: bool | int, dtype: str) -> Array:
        return np.asarray(function(_contiguous(x), axis, ddof=ddof, keepdims=bool(keepdims)), dtype)

    return reduce


for _names, _rule, _make in [
    ("sum prod", _reduction_rule(NUMBERS, 0), _reduction_kernel),
    ("mean median", _reduction_rule(FLOATS, 1), _reduction_kernel),
    ("max min", _reduction_rule(NATIVE, 1), _reduction_kernel),
    ("argmax argmin", _position_rule, _reduction_kernel),
    ("var std", _reduction_rule(FLOATS, 1), _variance_kernel),
]:
    for _name in _names.split():
        kernel(f"numpy.{_name}", _rule, exact=False)(_make(getattr(np, _name)))


def _cumsum_rule(x: Layout, *, axis: int, dtype: str) -> Layout:
    rules.axis_length(x, axis)
    return _with_dtype(Layout(one_of(NUMBERS, x.dtype), x.shape), dtype)


@kernel("numpy.cumsum", _cumsum_rule, exact=False)
def cumsum(x: Array, *, axis: int, dtype: str) -> Array:
    return np.cumsum(_contiguous(x), axis).astype(dtype, copy=False)


def _matmul_rule(x: Layout, y: Layout, *, dtype: str) -> Layout:
    return _with_dtype(Layout(rules.common_dtype(NUMBERS, x, y), rules.product_shape(x.shape, y.shape)), dtype)


@kernel("numpy.matmul", _matmul_rule, exact=False)
def matmul(x: Array, y: Array, *, dtype: str) -> Array:
    return np.asarray(np.matmul(_contiguous(x), _contiguous(y)), dtype)


def _astype_rule(x: Layout, *, dtype: str) -> Layout:
    """Allow any cast but from floats to integers, which NumPy leaves partly undefined. `fixed.to_integer` does that."""
    return Layout(one_of(("bool", *FLOATS) if one_of(NATIVE, x.dtype) in FLOATS else NATIVE, dtype), x.shape)


@kernel("numpy.astype", _astype_rule)
def astype(x: Array, *, dtype: str) -> Array:
    return x.astype(dtype, copy=False)


@kernel("numpy.rint", _elementwise_rule(NUMBERS))
def rint(x: Array, *, dtype: str) -> Array:
    return np.asarray(np.rint(_contiguous(x))) if x.dtype.kind == "f" else x


@kernel("numpy.power", _elementwise_rule(NUMBERS), exact=False)
def power(x: Array, y: Array, *, dtype: str) -> Array:
    if y.dtype.kind == "i" and (y < 0).any():
        raise DomainError("An integer to a negative power.")
    return np.asarray(np.power(_contiguous(x), _contiguous(y)), dtype)


@kernel("numpy.sigmoid", _elementwise_rule(FLOATS), exact=False)
def sigmoid(x: Array, *, dtype: str) -> Array:
    x = _contiguous(x)
    small = np.exp(-np.abs(x))  # at most 1, so that it cannot overflow
    return np.asarray(np.where(x < 0, small, 1) / (1 + small), dtype)


@compiled(array("float64"), array("float64", written=True))
def _erf(x: Array, out: Array) -> None:
    for i in range(x.size):
        out[i] = math.erf(x[i])


@kernel("numpy.erf", _elementwise_rule(FLOATS), exact=False)
def erf(x: Array, *, dtype: str) -> Array:
    out = np.empty(x.shape)
    _erf(np.ascontiguousarray(x, np.float64).reshape(-1), out.reshape(-1))
    return out.astype(dtype, copy=False)


def _where_rule(condition: Layout, x: Layout, y: Layout, *, dtype: str) -> Layout:
    return _with_dtype(where_rule(condition, x, y), one_of(NATIVE, dtype))


@kernel("numpy.where", _where_rule)
def where(condition: Array, x: Array, y: Array, *, dtype: str) -> Array:
    return np.asarray(np.where(condition, x, y), dtype)


def _first_rows(x: Layout, count: int) -> Layout:
    """Return the layout of the first `count` rows of `x`."""
    need_within("count", count, 0, rules.axis_length(x, 0))
    rules.need_few_axes(len(x.shape))
    return Layout(one_of(NATIVE, x.dtype), (count, *x.shape[1:]))


@kernel("numpy.order", lambda x, *, count, dtype, **_: Layout(one_of(_POSITIONS, dtype), _first_rows(x, count).shape))
def order(x: Array, *, count: int, descending: bool, dtype: str) -> Array:
    """Return the positions of the first `count` rows in sorted order. Of equal ones, the earlier comes first."""
    if descending:
        # NumPy sorts only upward. Sorting the reversed rows and reversing the result keeps equal ones in order.
        return (len(x) - 1 - np.argsort(x[::-1], axis=0, kind="stable")[::-1][:count]).astype(dtype)
    return np.argsort(x, axis=0, kind="stable")[:count].astype(dtype)


# It is not exact, since the order of 0.0 and -0.0 depends on the CPU.
@kernel("numpy.ordered", lambda x, *, count, dtype, **_: _with_dtype(_first_rows(x, count), dtype), exact=False)
def ordered(x: Array, *, count: int, descending: bool, keyed: bool, dtype: str) -> Array:
    """Return the first `count` rows in sorted order. `keyed` matters only to the op's algorithm in fixed point."""
    return np.sort(_contiguous(x), axis=0)[:: -1 if descending else 1][:count]


def _inverse_rule(x: Layout, *, dtype: str) -> Layout:
    need(len(x.shape) >= 2 and x.shape[-2] == x.shape[-1], "Its operand is not a square matrix.")
    return _with_dtype(Layout(one_of(FLOATS, x.dtype), x.shape), dtype)


@kernel("numpy.inverse", _inverse_rule, exact=False)
def inverse(x: Array, *, dtype: str) -> Array:
    try:
        return np.linalg.inv(x)
    except np.linalg.LinAlgError:
        raise DomainError("The matrix is singular.") from None


def _segment_sum_rule(x: Layout, *, indices: Array, count: int, dtype: str) -> Layout:
    return _with_dtype(Layout(one_of(NUMBERS, x.dtype), rules.segments_shape(x, indices, count)), dtype)


@kernel("numpy.segment_sum", _segment_sum_rule, exact=False)
def segment_sum(x: Array, *, indices: Array, count: int, dtype: str) -> Array:
    """Return `count` rows, of which row i is the sum of the rows of `x` whose index is i."""
    row = (math.prod(x.shape[1:]),) if x.ndim > 1 else ()  # `at` crashes the process on more than 32 axes
    out = np.zeros((count, *row), dtype)
    np.add.at(out, indices, _contiguous(x).reshape(len(x), *row))
    return out.reshape(count, *x.shape[1:])
