"""Square roots, kept as a mantissa and an exponent until they have been applied."""

from __future__ import annotations

import math

from moose_py.dsl.movement import broadcast_to
from moose_py.dsl.tensor import Tensor
from moose_py.fixedpoint import primitives
from moose_py.fixedpoint.approximation import approximate
from moose_py.fixedpoint.arithmetic import with_room, working
from moose_py.fixedpoint.division import number, times_mantissa
from moose_py.fixedpoint.exponents import normalize, scaled
from moose_py.fixedpoint.fitting import Curve, exact_math
from moose_py.ir.dtypes import DType, inner
from moose_py.ir.rules import common_shape

# Of twice the mantissa, so that the root of a power of four is exact.
_ROOTS = {1: Curve(lambda mp, m: mp.sqrt(m), 1, 2), -1: Curve(lambda mp, m: 1 / mp.sqrt(m), 1, 2)}


def times_root(x: Tensor | None, y: Tensor, sign: int, dtype: DType, square: float = 1) -> Tensor:
    """x * y^(sign / 2) * sqrt(square), with x = 1 if left out. On shares it is 0 where that is not defined."""
    mp, parts = exact_math(), normalize(y, signed=False)
    t = primitives.require(parts.t, ~parts.negative, "The square root of a negative value.")
    if sign < 0:
        t = primitives.require(t, ~parts.zero, "Division by zero.")
    root, doubled = approximate(_ROOTS[sign], t, dtype), sign * (parts.exponents - 1)
    if x is None or number(x) is not None:
        factors = parts.powers(doubled / 2, mp.sqrt(square) * (1 if x is None else number(x)))
        return broadcast_to(
            scaled(root, factors, parts.index, dtype), common_shape(y.shape, (y if x is None else x).shape)
        )

    fraction, exponent = math.frexp(square)
    doubled += exponent
    factors = parts.powers(doubled % 2 / 2, mp.sqrt(fraction))
    mantissa = scaled(root, factors, parts.index, inner(1, working(dtype).frac))  # from 1/2 to 2
    shifted = parts.shifted(with_room(x), doubled // 2, inner(dtype.integ + 2, dtype.frac, dtype.bits))
    return times_mantissa(shifted, mantissa, dtype)
