"""Elementwise arithmetic, and casts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from moose_py.dsl.define import Operand, op
from moose_py.dsl.tensor import Tensor, emit
from moose_py.fixedpoint import arithmetic, casts, comparison, division, exponential, integers, primitives
from moose_py.ir.dtypes import ANY, NUMERIC, REAL, as_dtype
from moose_py.ir.ops import Op, Trait, register_pure
from moose_py.ir.rules import elementwise
from moose_py.ir.types import Type

__all__ = [
    "add", "add_n", "cast", "div", "divide", "floor_divide", "mod", "mul", "multiply", "negative", "power", "remainder",
    "square", "sub", "subtract",
]  # fmt: skip

register_pure(Op("cast", lambda x, *, dtype: Type(dtype, x.shape), casts.cast, traits=[Trait.KEEPS_LABELS]))


@op(
    accepts=ANY,
    reference=lambda x, dtype: x.astype(as_dtype(dtype).numpy_dtype),
    departure="`astype`. A real number that does not fit is an error in the clear, and wraps on shares.",
)
def cast(x: Tensor, dtype: Any) -> Tensor:
    """`x` in another dtype."""
    return x if as_dtype(dtype) == x.dtype else emit("cast", x, dtype=as_dtype(dtype))


@op(elementwise, accepts=NUMERIC, reference=np.add, kernel="numpy.add", traits=[Trait.KEEPS_LABELS])
def add(lhs: Operand, rhs: Operand) -> Tensor:
    """lhs + rhs."""
    return primitives.add(lhs, rhs, lhs.dtype)


@op(elementwise, accepts=NUMERIC, reference=np.subtract, kernel="numpy.subtract", traits=[Trait.KEEPS_LABELS])
def sub(lhs: Operand, rhs: Operand) -> Tensor:
    """lhs - rhs."""
    return primitives.sub(lhs, rhs, lhs.dtype)


@op(elementwise, accepts=NUMERIC, reference=np.multiply, kernel="numpy.multiply", traits=[Trait.KEEPS_LABELS])
def mul(lhs: Operand, rhs: Operand) -> Tensor:
    """lhs * rhs."""
    return arithmetic.multiply(lhs, rhs, lhs.dtype)


@op(elementwise, accepts=REAL, reference=np.divide, kernel="numpy.divide", nonlinear=True)
def div(lhs: Operand, rhs: Operand) -> Tensor:
    """lhs / rhs."""
    return division.divide(lhs, rhs, lhs.dtype)


@op(elementwise, accepts=NUMERIC, reference=np.negative, kernel="numpy.negative", traits=[Trait.KEEPS_LABELS])
def negative(x: Tensor) -> Tensor:
    """-x."""
    return comparison.negated(x)


_DIVIDES_EXACTLY = Trait.TAKES_COUNT, Trait.JUMPS


def _with_nonzero_divisor(function: Callable[[Tensor, Tensor], Tensor], lhs: Tensor, rhs: Tensor) -> Tensor:
    result = function(lhs, rhs)
    return primitives.require(result, rhs != 0, "Division by zero.") if lhs.dtype.is_fixedpoint else result


@op(elementwise, accepts=NUMERIC, reference=np.floor_divide, kernel="numpy.floor_divide", traits=_DIVIDES_EXACTLY)
def floor_divide(lhs: Operand, rhs: Operand) -> Tensor:
    """lhs // rhs, exactly."""
    return arithmetic.rescale(_with_nonzero_divisor(integers.floor_quotient, lhs, rhs), lhs.dtype)


@op(elementwise, accepts=NUMERIC, reference=np.remainder, kernel="numpy.remainder", traits=_DIVIDES_EXACTLY)
def remainder(lhs: Operand, rhs: Operand) -> Tensor:
    """lhs % rhs, exactly, with the sign of rhs."""
    return _with_nonzero_divisor(integers.remainder, lhs, rhs)


@op(elementwise, accepts=NUMERIC, reference=np.power, kernel="numpy.power", nonlinear=True)
def power(lhs: Operand, rhs: Operand) -> Tensor:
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


subtract, multiply, divide, mod = sub, mul, div, remainder
