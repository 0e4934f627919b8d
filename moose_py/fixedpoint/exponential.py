"""Exponentials and logarithms."""

from __future__ import annotations

import math

from moose_py.dsl.constants import literal, value_of
from moose_py.dsl.movement import broadcast_to
from moose_py.dsl.tensor import Tensor
from moose_py.fixedpoint import primitives
from moose_py.fixedpoint.approximation import approximate, centred, require_fit
from moose_py.fixedpoint.arithmetic import loose, rescale, room, scale, size_of, sum_of_products, wider, working
from moose_py.fixedpoint.comparison import below, choose
from moose_py.fixedpoint.division import times_mantissa
from moose_py.fixedpoint.exponents import normalize, power_of_two
from moose_py.fixedpoint.fitting import Curve, exact_math
from moose_py.ir.dtypes import DType, bool_, inner
from moose_py.ir.rules import common_shape

LOG2_E = 1.4426950408889634
LN_2 = 0.6931471805599453

_EXP2 = Curve(lambda mp, r: mp.power(2, r), -1, 1, pinned=0)
_LOG2 = Curve(lambda mp, m: mp.log(m, 2), 0.5, 1)


def exp(x: Tensor, dtype: DType, log2_base: float = LOG2_E, positive: bool = True) -> Tensor:
    """2^(x log2_base) as 2^n 2^r, with n whole and |r| < 1. Say if `x` cannot be `positive`.

    A result below one step is 0. On shares, one that `dtype` cannot hold saturates.
    """
    work, top = working(dtype), dtype.integ if positive else 0
    vanishes = below(x, (0.01 - dtype.frac) / log2_base)
    fits = below(x, top / log2_base) if positive else literal(True, bool_)
    matters = fits ^ vanishes
    size = (max(dtype.frac, top) + 1).bit_length()
    small = primitives.assume(require_fit(x, fits, dtype), matters)
    reach = size + max(1 - math.frexp(log2_base)[1], 0)
    small = rescale(small, inner(min(reach, x.dtype.integ + 1), x.dtype.frac, x.dtype.bits))
    t = scale(small, log2_base, inner(size, work.frac, work.bits))
    n = rescale(t, inner(size + 1, 0, work.bits))
    r = primitives.sub(t, rescale(n, inner(size + 1, work.frac, work.bits)), work)

    largest, ring = top + 1 + dtype.frac, dtype.bits if room(dtype) >= 8 else 128
    digits = primitives.bits(primitives.add(n, literal(dtype.frac, n.dtype), loose(n.dtype)), largest.bit_length())
    power = power_of_two(digits, largest, ring, [(~matters, 0)])
    power = primitives.shift(power, 0, inner(top + 2, dtype.frac, ring))
    result = times_mantissa(power, approximate(_EXP2, r, work), dtype)
    if not positive:
        return result
    saturated = primitives.mask(primitives.steps((1 << size_of(dtype)) - 1, dtype), ~fits)
    return rescale(primitives.add(result, saturated, loose(dtype)), dtype, approximate=True)


def unit(dtype: DType) -> DType:
    """For values from 0 to 1, with the precision of `working(dtype)`."""
    return inner(1, working(dtype).frac, working(dtype).bits)


def log2_magnitude(x: Tensor, work: DType) -> tuple[Tensor, Tensor, Tensor]:
    """log2 |x| with the precision of `work`, and whether x is negative, and whether it is zero."""
    mantissa, rest = normalize(x, work)
    wide = inner(8, work.frac, work.bits)
    result = rescale(rest.exponent(work.bits), wide) + approximate(_LOG2, centred(mantissa), wide)
    return result, rest.negative, rest.zero


def log(x: Tensor, dtype: DType, factor: float = LN_2) -> Tensor:
    """log2(x) * factor. On shares, it is 0 where x is not positive."""
    result, negative, zero = log2_magnitude(x, working(dtype))
    positive = ~(negative ^ zero)
    result = primitives.require(result, positive, "The logarithm of a value that is not positive.")
    return scale(primitives.mask(result, positive), factor, dtype)


def power(x: Tensor, y: Tensor) -> Tensor:
    """2^(y log2 |x|), with the sign that a whole y gives it. On shares it is 0 where that is not defined."""
    dtype, work = x.dtype, working(x.dtype)
    if x.size == 1 and (base := value_of(x)) is not None and 0 < base.item() < math.inf and base.item() != 1:
        rate, y = float(exact_math().log(base.item(), 2)), rescale(y, wider(dtype, 1))
        return broadcast_to(exp(y if rate > 0 else -y, dtype, abs(rate)), common_shape(x.shape, y.shape))
    logarithm, negative, zero = log2_magnitude(x, work)
    is_whole = primitives.is_zero(y, dtype.frac) if dtype.frac else literal(True, bool_)
    defined = ~(negative & ~is_whole) & ~(zero & (y < 0))
    logarithm = primitives.require(logarithm, defined, "A negative value to a fraction, or zero to a negative power.")
    frac = min(work.frac, 126 - 8 - size_of(dtype))
    logarithm = rescale(primitives.mask(logarithm, ~zero), inner(8, frac, work.bits))
    result = exp(sum_of_products([(y, logarithm)], inner(dtype.integ + 8, frac, work.bits)), dtype, 1)
    result = rescale(result, loose(dtype))
    result = choose(negative & primitives.sign_bit(y, dtype.frac + 1), -result, result)
    return rescale(primitives.mask(result, defined & ~(zero & (y != 0))), dtype, approximate=True)
