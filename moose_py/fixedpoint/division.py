"""Division, over the whole range of both operands."""

from __future__ import annotations

import numpy as np

from moose_py.dsl.constants import literal, value_of
from moose_py.dsl.tensor import Tensor
from moose_py.fixedpoint import primitives
from moose_py.fixedpoint.approximation import approximate, centred, current_method
from moose_py.fixedpoint.arithmetic import rescale, room, scale, sum_of_products, wider, with_room, working
from moose_py.fixedpoint.exponents import normalize
from moose_py.fixedpoint.fitting import Curve
from moose_py.ir.dtypes import DType, inner
from moose_runtime.errors import DomainError

_RECIPROCAL = Curve(lambda mp, m: 1 / m, 0.5, 1)


def invert_mantissa(m: Tensor) -> Tensor:
    """1/m for 1/2 <= m <= 1 in a working dtype: from a table, or by Goldschmidt's iteration."""
    if current_method() == "table":
        return approximate(_RECIPROCAL, centred(m), m.dtype)
    estimate = 3 - 2 * m
    error, correct_bits = 1 - m * estimate, 3
    while correct_bits < m.dtype.frac - 2:
        estimate, error = estimate + estimate * error, error * error
        correct_bits *= 2
    return estimate


def times_mantissa(x: Tensor, m: Tensor, dtype: DType) -> Tensor:
    """x * m for an approximate m of at most 2, keeping as many of its bits as the ring has room for."""
    x = with_room(x)
    spare = room(inner(dtype.integ + 1, x.dtype.frac, x.dtype.bits))
    m = rescale(m, inner(2, min(m.dtype.frac, spare), x.dtype.bits))
    return sum_of_products([(x, m)], dtype, approximate=True)


def numerator(x: Tensor, dtype: DType) -> tuple[Tensor, int]:
    """`x` as a value and a public exponent, by which a constant keeps its precision, however large or small."""
    if x.size != 1 or (value := value_of(x)) is None or not np.isfinite(value).all():
        return with_room(x), 0
    fraction, exponent = np.frexp(value)
    return with_room(literal(2 * fraction, inner(2, dtype.frac + 1, dtype.bits))), exponent.item() - 1


def divide(x: Tensor, y: Tensor, dtype: DType) -> Tensor:
    """The reciprocal stays a mantissa and an exponent, in the divisor's shape. On shares, x / 0 is 0."""
    if (divisors := value_of(y)) is not None:
        if not divisors.all():
            raise DomainError("Division by a constant zero.")
        return scale(x, 1 / divisors, dtype)
    mantissa, rest = normalize(y, working(dtype))
    mantissa = primitives.require(mantissa, ~rest.zero, "Division by zero.")
    x, exponent = numerator(x, dtype)
    shifted = rest.shifted(x, exponent - rest.exponents, wider(inner(dtype.integ, dtype.frac, x.dtype.bits), 1))
    return times_mantissa(shifted, invert_mantissa(mantissa), dtype)
