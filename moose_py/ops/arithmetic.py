"""Elementwise arithmetic, and casts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from moose_py.dsl.define import exported, op
from moose_py.dsl.tensor import Tensor, emit
from moose_py.fixedpoint import arithmetic, casts, comparison, division, exponential, integers, primitives
from moose_py.ir.dtypes import ANY, NUMERIC, REAL, as_dtype
from moose_py.ir.ops import Op, register
from moose_py.ir.rules import elementwise
from moose_py.ir.types import Type

register(Op("cast", lambda x, *, dtype: Type(dtype, x.shape), casts.cast))


@op(
    accepts=ANY,
    reference=lambda x, dtype: x.astype(as_dtype(dtype).numpy_dtype),
    departure="`astype`. A real number that does not fit is an error in the clear, and wraps on shares.",
)
def cast(x: Tensor, dtype: Any) -> Tensor:
    """`x` in another dtype."""
    return x if as_dtype(dtype) == x.dtype else emit("cast", x, dtype=as_dtype(dtype))


@op(elementwise, accepts=NUMERIC, reference=np.add, kernel="numpy.add")
def add(lhs: Tensor, rhs: Tensor) -> Tensor:
    """lhs + rhs."""
    return primitives.add(lhs, rhs, lhs.dtype)


@op(elementwise, accepts=NUMERIC, reference=np.subtract, kernel="numpy.subtract")
def sub(lhs: Tensor, rhs: Tensor) -> Tensor:
    """lhs - rhs."""
    return primitives.sub(lhs, rhs, lhs.dtype)


@op(elementwise, accepts=NUMERIC, reference=np.multiply, kernel="numpy.multiply")
def mul(lhs: Tensor, rhs: Tensor) -> Tensor:
    """lhs * rhs."""
    return arithmetic.multiply(lhs, rhs, lhs.dtype)


@op(elementwise, accepts=REAL, reference=np.divide, kernel="numpy.divide", nonlinear=True)
def div(lhs: Tensor, rhs: Tensor) -> Tensor:
    """lhs / rhs."""
    return division.divide(lhs, rhs, lhs.dtype)


@op(elementwise, accepts=NUMERIC, reference=np.negative, kernel="numpy.negative")
def negative(x: Tensor) -> Tensor:
    """-x."""
    return comparison.negated(x)


def _floor_divide(function: Callable[[Tensor, Tensor], Tensor], lhs: Tensor, rhs: Tensor) -> Tensor:
    result = function(lhs, rhs)
    return primitives.require(result, rhs != 0, "Division by zero.") if lhs.dtype.is_fixedpoint else result


@op(elementwise, accepts=NUMERIC, reference=np.floor_divide, kernel="numpy.floor_divide")
def floor_divide(lhs: Tensor, rhs: Tensor) -> Tensor:
    """lhs // rhs, exactly."""
    return arithmetic.rescale(_floor_divide(integers.floor_quotient, lhs, rhs), lhs.dtype)


@op(elementwise, accepts=NUMERIC, reference=np.remainder, kernel="numpy.remainder")
def remainder(lhs: Tensor, rhs: Tensor) -> Tensor:
    """lhs % rhs, exactly, with the sign of rhs."""
    return _floor_divide(integers.remainder, lhs, rhs)


@op(elementwise, accepts=NUMERIC, reference=np.power, kernel="numpy.power", nonlinear=True)
def power(lhs: Tensor, rhs: Tensor) -> Tensor:
    """lhs ** rhs."""
    return (integers.power if lhs.dtype.is_integer else exponential.power)(lhs, rhs)


@op(accepts=NUMERIC, reference=np.square)
def square(x: Tensor) -> Tensor:
    """x * x."""
    return x * x


@op(accepts=NUMERIC, reference=lambda arrays: reduce(np.add, arrays))
def add_n(arrays: Sequence[Tensor]) -> Tensor:
    """The sum of a list of tensors."""
    return reduce(add, arrays)


subtract, multiply, divide = exported("subtract", sub), exported("multiply", mul), exported("divide", div)
mod = exported("mod", remainder)
