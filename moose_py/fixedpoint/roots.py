"""Square roots, kept as a mantissa and an exponent until they have been applied."""

from __future__ import annotations

import math
from dataclasses import replace

from moose_py.dsl.constants import literal
from moose_py.dsl.tensor import Tensor
from moose_py.fixedpoint import primitives
from moose_py.fixedpoint.approximation import approximate, centred
from moose_py.fixedpoint.arithmetic import working
from moose_py.fixedpoint.comparison import choose
from moose_py.fixedpoint.division import numerator, times_mantissa
from moose_py.fixedpoint.exponents import normalize
from moose_py.fixedpoint.fitting import Curve
from moose_py.ir.dtypes import DType, inner

_ROOTS = {1: Curve(lambda mp, m: mp.sqrt(m), 0.5, 1), -1: Curve(lambda mp, m: 1 / mp.sqrt(m), 0.5, 1)}


def times_root(x: Tensor | None, y: Tensor, sign: int, dtype: DType, square: float = 1) -> Tensor:
    """x * y^(sign / 2) * sqrt(square), with x = 1 if left out. On shares it is 0 where that is not defined."""
    work = working(dtype)
    mantissa, rest = normalize(y, work)
    mantissa = primitives.require(mantissa, ~rest.negative, "The square root of a negative value.")
    if sign < 0:
        mantissa = primitives.require(mantissa, ~rest.zero, "Division by zero.")

    fraction, exponent = math.frexp(square)
    fraction, exponent = (1, exponent - 1) if fraction == 0.5 else (fraction, exponent)
    doubled = sign * rest.exponents + exponent
    factor = choose(rest.among(doubled % 2 == 1), *(literal(math.sqrt(each * fraction), work) for each in (2, 1)))
    mantissa = approximate(_ROOTS[sign], centred(mantissa), work) * factor  # from 1/2 to 2

    x, exponent = numerator(literal(1, dtype) if x is None else x, dtype)
    rest = replace(rest, zero=rest.zero ^ rest.negative)
    return times_mantissa(
        rest.shifted(x, doubled // 2 + exponent, inner(dtype.integ + 2, dtype.frac, dtype.bits)), mantissa, dtype
    )
