"""Computes sin, cos and atan2 of fixed-point numbers."""

from __future__ import annotations

import math

from moose_py.dsl.tensor import Tensor
from moose_py.fixedpoint import primitives
from moose_py.fixedpoint.approximation import approximate
from moose_py.fixedpoint.arithmetic import relabel, rescale, times_power_of_two, wider, working_dtype, wrapping_dtype
from moose_py.fixedpoint.comparison import choose
from moose_py.fixedpoint.division import divide
from moose_py.fixedpoint.exponential import unit_dtype
from moose_py.fixedpoint.fitting import Curve, exact_math

SINE = Curve(lambda mp, t: mp.sinpi(t), -1, 1, pinned=0)
COSINE = Curve(lambda mp, t: mp.cospi(t), -1, 1, pinned=0)

_ARCTANGENT = Curve(lambda mp, q: mp.atan(q), 0, 1)


def periodic(curve: Curve, x: Tensor) -> Tensor:
    """Return SINE or COSINE at the angle `x`.

    With a full turn scaled to the size of the ring, a wrapping product reduces any angle to within a step.
    """
    mp, dtype, work = exact_math(), x.dtype, working_dtype(x.dtype)
    whole = wrapping_dtype(dtype)
    per_step = primitives.steps(int(mp.nint(mp.ldexp(1 / mp.pi, dtype.bits - 1 - dtype.frac))), whole)
    turns = primitives.mul(relabel(x, whole), per_step, whole)
    t = primitives.shift(turns, work.frac + 1 - dtype.bits, work)
    return rescale(approximate(curve, t, dtype), dtype, approximate=True)


def atan2(y: Tensor, x: Tensor) -> Tensor:
    """Return the angle of (x, y), which is found in the first octant and then reflected into place."""
    dtype, work = x.dtype, working_dtype(x.dtype)
    a, b = abs(rescale(x, wider(dtype, 1))), abs(rescale(y, wider(dtype, 1)))
    steep = a < b
    larger = choose(steep, b, a)
    # At the origin the divisor becomes one step, so the angle is 0.
    divisor = larger + primitives.mask(primitives.steps(1, larger.dtype), larger == 0)
    ratio = divide(choose(steep, a, b), divisor, unit_dtype(dtype))
    angle = rescale(approximate(_ARCTANGENT, _at_most_one(times_power_of_two(ratio, 1, work) - 1), dtype), work)
    angle = choose(steep, math.pi / 2 - angle, angle)
    angle = choose(x < 0, math.pi - angle, angle)
    return rescale(choose(y < 0, -angle, angle), dtype, approximate=True)


def _at_most_one(t: Tensor) -> Tensor:
    """Clamp `t` to 1, since a quotient of equal values may come out a few steps above it."""
    return t - primitives.mask(t - 1, t > 1)
