"""Computes square roots, which stay a mantissa and an exponent until they have been applied."""

from __future__ import annotations

import math

from moose_py.dsl.movement import broadcast_to
from moose_py.dsl.tensor import Tensor
from moose_py.fixedpoint import primitives
from moose_py.fixedpoint.approximation import approximate
from moose_py.fixedpoint.arithmetic import with_room, working_dtype
from moose_py.fixedpoint.division import constant_scalar, times_mantissa
from moose_py.fixedpoint.exponents import normalize, times_entry
from moose_py.fixedpoint.fitting import Curve, exact_math
from moose_py.ir.dtypes import DType, inner_fixed
from moose_py.ir.rules import common_shape

# Of twice the mantissa, so that the root of a power of four is exact.
_ROOTS = {1: Curve(lambda mp, m: mp.sqrt(m), 1, 2), -1: Curve(lambda mp, m: 1 / mp.sqrt(m), 1, 2)}


def times_root(x: Tensor | None, y: Tensor, sign: int, dtype: DType, square: float = 1) -> Tensor:
    """Return x * y^(sign / 2) * sqrt(square), with x = 1 if it is None. On shares it is 0 where undefined."""
    mp, split = exact_math(), normalize(y, signed=False)
    t = primitives.require(split.t, ~split.negative, "The square root of a negative value.")
    if sign < 0:
        t = primitives.require(t, ~split.zero, "Division by zero.")
    root, doubled = approximate(_ROOTS[sign], t, dtype), sign * (split.exponents - 1)
    if x is None or constant_scalar(x) is not None:
        factors = split.powers(doubled / 2, mp.sqrt(square) * (1 if x is None else constant_scalar(x)))
        shape = y.shape if x is None else common_shape(y.shape, x.shape)
        return broadcast_to(times_entry(root, factors, split.index, dtype), shape)

    fraction, exponent = math.frexp(square)
    doubled += exponent
    factors = split.powers(doubled % 2 / 2, mp.sqrt(fraction))
    mantissa = times_entry(root, factors, split.index, inner_fixed(1, working_dtype(dtype).frac))  # from 1/2 to 2
    shifted = split.shifted(with_room(x), doubled // 2, inner_fixed(dtype.integ + 2, dtype.frac, dtype.bits))
    return times_mantissa(shifted, mantissa, dtype)
