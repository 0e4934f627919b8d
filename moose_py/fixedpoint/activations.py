"""Functions that are a step or a ramp, corrected by a tail that dies away on both sides of zero."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

from moose_py.dsl.tensor import Tensor
from moose_py.fixedpoint import primitives
from moose_py.fixedpoint.approximation import approximate
from moose_py.fixedpoint.arithmetic import loose, rescale, times_power_of_two, working
from moose_py.fixedpoint.comparison import below, choose, is_negative
from moose_py.fixedpoint.fitting import Curve, RealFunction, exact_math
from moose_py.ir.dtypes import inner


@cache
def _reach(tail: RealFunction, frac: int) -> float:
    """Where the tail falls to 32 working steps. Up to there it exceeds the fit's error, so its sign is right."""
    mp, low, high = exact_math(), 1.0, 65.0
    for _ in range(12):
        middle = (low + high) / 2
        low, high = (middle, high) if abs(tail(mp, mp.mpf(middle))) > mp.ldexp(1, 5 - frac) else (low, middle)
    return low


def _parts(x: Tensor, tail: RealFunction) -> tuple[Tensor, Tensor, Tensor]:
    """Whether x is negative, max(x, 0), and tail(|x|)."""
    dtype, work, negative = x.dtype, working(x.dtype), is_negative(x)
    ramp = primitives.mask(x, ~negative)
    size = primitives.add(ramp, primitives.sub(ramp, x, loose(dtype)), loose(dtype))
    size = rescale(size, dtype, approximate=True)
    reach = _reach(tail, work.frac)
    near, bits = below(size, reach), math.frexp(reach)[1]
    t = times_power_of_two(primitives.assume(size, near), 1 - bits, work) - 1
    value = approximate(Curve(tail, 0, 2**bits), t, inner(2, dtype.frac, dtype.bits))
    return negative, ramp, primitives.mask(value, near)


def step(x: Tensor, tail: RealFunction, lowest: int) -> Tensor:
    """1 - tail(x), and `lowest` + tail(-x) for negative x."""
    negative, _, value = _parts(x, tail)
    return rescale(choose(negative, value + lowest, 1 - value), x.dtype, approximate=True)


def ramp(x: Tensor, tail: RealFunction) -> Tensor:
    """max(x, 0) + tail(|x|)."""
    _, positive, value = _parts(x, tail)
    return rescale(primitives.add(positive, value, loose(x.dtype)), x.dtype, approximate=True)


def logistic_tail(mp: Any, a: Any) -> Any:
    return 1 / (1 + mp.exp(a))


def tanh_tail(mp: Any, a: Any) -> Any:
    return 2 * logistic_tail(mp, 2 * a)


def erf_tail(mp: Any, a: Any) -> Any:
    return 1 - mp.erf(a)


def gelu_tail(mp: Any, a: Any) -> Any:
    return -a * erf_tail(mp, a / mp.sqrt(2)) / 2


def tanh_gelu_tail(mp: Any, a: Any) -> Any:
    return -a * tanh_tail(mp, mp.sqrt(2 / mp.pi) * (a + mp.mpf("0.044715") * a**3)) / 2


def silu_tail(mp: Any, a: Any) -> Any:
    return -a * logistic_tail(mp, a)


def softplus_tail(mp: Any, a: Any) -> Any:
    return mp.log(1 + mp.exp(-a))
