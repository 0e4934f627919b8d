"""Divides fixed-point numbers, over the whole range of both operands."""

from __future__ import annotations

import numpy as np

from moose_py.dsl.constants import constant_value
from moose_py.dsl.movement import broadcast_to
from moose_py.dsl.tensor import Tensor
from moose_py.dsl.tracer import current_strategy
from moose_py.fixedpoint import primitives
from moose_py.fixedpoint.approximation import approximate
from moose_py.fixedpoint.arithmetic import (
    rescale,
    room,
    scale,
    sum_of_products,
    times_power_of_two,
    wider,
    with_room,
    working_dtype,
)
from moose_py.fixedpoint.exponents import normalize, times_entry
from moose_py.fixedpoint.fitting import Curve
from moose_py.ir.dtypes import DType, inner_fixed
from moose_py.ir.rules import common_shape
from moose_runtime.errors import DomainError

_RECIPROCAL = Curve(lambda mp, m: 1 / m, 0.5, 1)


def _inverse(t: Tensor, like: DType) -> Tensor:
    """Return 1/m for the mantissa m = (t + 3)/4, from a table or by Goldschmidt's iteration."""
    if current_strategy().method == "table":
        return approximate(_RECIPROCAL, t, like)
    m = times_power_of_two(t, -2, working_dtype(like)) + 0.75
    estimate = 3 - 2 * m
    error, correct_bits = 1 - m * estimate, 3
    while correct_bits < m.dtype.frac - 2:
        estimate, error = estimate + estimate * error, error * error
        correct_bits *= 2
    return estimate


def times_mantissa(x: Tensor, m: Tensor, dtype: DType) -> Tensor:
    """Return x * m for an approximate m of at most 2, keeping as many of its bits as the ring has room for."""
    x = with_room(x)
    spare = room(inner_fixed(dtype.integ + 1, x.dtype.frac, x.dtype.bits))
    m = rescale(m, inner_fixed(2, min(m.dtype.frac, working_dtype(dtype).frac, spare), x.dtype.bits))
    return sum_of_products([(x, m)], dtype, approximate=True)


def constant_scalar(x: Tensor) -> float | None:
    """Return the value of a single finite constant, or else None. It can go into a table, and so keep its precision."""
    value = constant_value(x) if x.size == 1 else None
    return None if value is None or not np.isfinite(value).all() else value.item()


def divide(x: Tensor, y: Tensor, dtype: DType) -> Tensor:
    """Return x / y in `dtype`. On shares, x / 0 is 0.

    The reciprocal stays a mantissa and an exponent, in the divisor's shape, until it has been applied.
    """
    if (divisors := constant_value(y)) is not None:
        if not divisors.all():
            raise DomainError("Division by a constant zero.")
        return scale(x, 1 / divisors, dtype)
    split = normalize(y, signed=True)
    inverse = _inverse(primitives.require(split.t, ~split.zero, "Division by zero."), dtype)
    if (factor := constant_scalar(x)) is not None:
        result = times_entry(inverse, split.powers(-split.exponents, factor), split.index, dtype)
        return broadcast_to(result, common_shape(x.shape, y.shape))
    x = with_room(x)
    shifted = split.shifted(x, -split.exponents, wider(inner_fixed(dtype.integ, dtype.frac, x.dtype.bits), 1))
    return times_mantissa(shifted, inverse, dtype)
