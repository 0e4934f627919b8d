"""Fitting polynomials, with the same result on every machine, and evaluating them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache, reduce
from typing import Any

import numpy as np
from numpy.polynomial.chebyshev import cheb2poly

from moose_py.dsl.constants import literal
from moose_py.dsl.tensor import Tensor
from moose_py.fixedpoint import primitives
from moose_py.fixedpoint.arithmetic import rescale
from moose_py.ir.dtypes import DType, inner

# Takes an mpmath context and a number from it.
RealFunction = Callable[[Any, Any], Any]

_NODES = 32


@cache
def exact_math() -> Any:
    """mpmath computes on integers, so unlike libm it does not depend on the machine."""
    import mpmath

    context = mpmath.mp.clone()
    context.prec = 100
    return context


@cache
def _chebyshev_series(function: RealFunction) -> list[Fraction]:
    mp = exact_math()
    sums = [mp.zero] * _NODES
    for node in range(_NODES):
        x = mp.cospi(mp.mpf(2 * node + 1) / (2 * _NODES))
        term, following = function(mp, x), function(mp, x) * x
        for degree in range(_NODES):
            sums[degree] += term
            term, following = following, 2 * x * following - term
    return [Fraction(int(mp.ldexp(value, 90)), _NODES << (89 if degree else 90)) for degree, value in enumerate(sums)]


def fit(function: RealFunction, bits: int) -> list[float]:
    """The coefficients, lowest first, of a polynomial within 2^-bits of `function` on [-1, 1]."""
    series = _chebyshev_series(function)
    count = next(n for n in range(1, _NODES) if sum(map(abs, series[n:])) <= Fraction(1, 1 << bits))
    return [float(value) for value in cheb2poly(np.array(series[:count], object))]


def evaluate(x: Tensor, coefficients: Sequence[float], dtype: DType | None = None) -> Tensor:
    """For |x| <= 1 in a working dtype, as low(x) + x^m high(x), which needs only the powers up to m."""
    work, middle = x.dtype, len(coefficients) // 2
    exact = inner(work.integ, 2 * work.frac, work.bits)
    powers = [literal(1, work), x]
    for n in range(2, middle + 1):
        powers.append(powers[n // 2] * powers[n - n // 2])

    def combination(weights: Sequence[float], *more: Tensor) -> Tensor:
        terms = [primitives.mul(power, literal(c, work), exact) for power, c in zip(powers, weights, strict=False)]
        return reduce(lambda a, b: primitives.add(a, b, exact), [*terms, *more])

    high = rescale(combination(coefficients[middle:]), work)
    return rescale(combination(coefficients[:middle], primitives.mul(powers[middle], high, exact)), dtype or work)
