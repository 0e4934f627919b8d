"""exp, and the functions built on it."""

from __future__ import annotations

import math
from typing import Any

from moose_py.dsl.constants import literal
from moose_py.dsl.tensor import Tensor
from moose_py.fixedpoint import primitives
from moose_py.fixedpoint.arithmetic import loose, rescale, room, scale, working
from moose_py.fixedpoint.comparison import choose, is_negative, less, negated
from moose_py.fixedpoint.division import invert_mantissa, times_mantissa
from moose_py.fixedpoint.exponents import power_of_two
from moose_py.fixedpoint.polynomials import evaluate, fit
from moose_py.ir.dtypes import DType, bool_, inner

LOG2_E = 1.4426950408889634


def _exp2_slope(mp: Any, r: Any) -> Any:
    """(2^r - 1) / r. Fitting this makes 2^0 exactly 1."""
    return mp.powm1(2, r) / r


def _below(x: Tensor, bound: float) -> Tensor:
    if abs(bound) >= 2**x.dtype.integ:
        return literal(bound > 0, bool_)
    return less(x, literal(math.ldexp(math.ceil(math.ldexp(bound, x.dtype.frac)), -x.dtype.frac), x.dtype))


def exp(x: Tensor, dtype: DType, log2_base: float = LOG2_E, positive: bool = True) -> Tensor:
    """2^(x log2_base) as 2^n 2^r, with n whole and |r| < 1. Say if `x` cannot be `positive`.

    A result below one step is 0. On shares, one that `dtype` cannot hold saturates.
    """
    work, top = working(dtype), dtype.integ if positive else 0
    vanishes = _below(x, (0.01 - dtype.frac) / log2_base)
    fits = _below(x, top / log2_base) if positive else literal(True, bool_)
    x = primitives.require(x, fits, f"A result lies outside {dtype}, which ends at ±{2**dtype.integ}.", overflow=True)
    matters = fits ^ vanishes
    size = (max(dtype.frac, top) + 1).bit_length()
    small = rescale(primitives.assume(x, matters), inner(min(size, x.dtype.integ), x.dtype.frac, x.dtype.bits))
    t = scale(small, log2_base, inner(size, work.frac, work.bits))
    n = rescale(t, inner(size + 1, 0, work.bits))
    r = primitives.sub(t, rescale(n, inner(size + 1, work.frac, work.bits)), work)
    mantissa = evaluate(r, [1.0, *fit(_exp2_slope, work.frac - 1)])

    largest, ring = top + 1 + dtype.frac, dtype.bits if room(dtype) >= 8 else 128
    digits = primitives.bits(primitives.add(n, literal(dtype.frac, n.dtype), loose(n.dtype)), largest.bit_length())
    power = power_of_two(digits, largest, ring, [(~matters, 0)])
    power = primitives.shift(power, 0, inner(top + 2, dtype.frac, ring))
    result = times_mantissa(power, mantissa, dtype)
    if not positive:
        return result
    saturated = primitives.mask(literal(math.nextafter(2**dtype.integ, 0), dtype), ~fits)
    return rescale(primitives.add(result, saturated, loose(dtype)), dtype, approximate=True)


def unit(dtype: DType) -> DType:
    """For values from 0 to 1, with the precision of `working(dtype)`."""
    return inner(1, working(dtype).frac, working(dtype).bits)


def sigmoid(x: Tensor, dtype: DType) -> Tensor:
    """1 / (1 + e^-|x|), whose divisor needs no normalizing, and its complement for negative x."""
    work, negative = working(dtype), is_negative(x)
    small = exp(choose(negative, x, negated(x)), unit(dtype), positive=False)
    half = primitives.shift(rescale(small, work) + 1, -1, work)
    upper = primitives.shift(invert_mantissa(half), dtype.frac - work.frac - 1, inner(1, dtype.frac, dtype.bits))
    return rescale(choose(negative, 1 - upper, upper), dtype, approximate=True)
