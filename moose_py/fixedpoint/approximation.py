"""The two ways to evaluate a smooth function on an interval: one polynomial, or a table of short ones."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from moose_py.dsl.constants import literal
from moose_py.dsl.tensor import Tensor
from moose_py.dsl.tracer import current_strategy
from moose_py.fixedpoint import primitives, segments
from moose_py.fixedpoint.arithmetic import rescale, size_of, times_power_of_two, wider, working
from moose_py.fixedpoint.fitting import Curve, RealFunction, exact_math, fit_series
from moose_py.ir.dtypes import DType, inner, uint8

MOST_TABULATED_BITS = 9  # a dtype with no more has its functions looked up whole


def approximate(curve: Curve, t: Tensor, like: DType) -> Tensor:
    """To about a step of `like`, and not truncated, for |t| <= 1 and a curve that stays below 4."""
    if current_strategy().method != "table":
        return _by_series(curve, rescale(t, working(like)))
    has_room = t.dtype.frac + 1 + segments.MOST_INDEX_BITS <= t.dtype.bits
    return segments.on_interval(curve, t if has_room else rescale(t, working(like)), like)


def _by_series(curve: Curve, t: Tensor) -> Tensor:
    """low(t) + T_m(t) high(t) in Chebyshev's basis, which is stable at any degree and needs only T_1 to T_m."""
    work, series = t.dtype, fit_series(curve, t.dtype.frac)
    exact, middle = inner(work.integ, 2 * work.frac, work.bits), len(series) // 2
    terms = [literal(1, work), t]
    for n in range(2, middle + 1):
        doubled = times_power_of_two(primitives.mul(terms[n // 2], terms[n - n // 2], exact), 1, work)
        terms.append(doubled - terms[n % 2])

    def combination(weights: Sequence[int], *more: Tensor) -> Tensor:
        pairs = [
            (term, weight) for k, (term, weight) in enumerate(zip(terms, weights, strict=False)) if weight or not k
        ]
        products = [primitives.mul(term, primitives.steps(weight, work), exact) for term, weight in pairs]
        return reduce(lambda a, b: primitives.add(a, b, exact), [*products, *more])

    low, high = series[: middle + 1], series[middle + 1 :]
    for j, weight in enumerate(high, 1):  # T_(m+j) = 2 T_m T_j - T_(m-j)
        low[middle - j] -= weight
    upper = rescale(combination([0, *(2 * weight for weight in high)]), work)
    return combination(low, primitives.mul(terms[middle], upper, exact))


def tabulate(function: RealFunction, x: Tensor) -> Tensor:
    """The nearest step to the true result, from a table of every value of a narrow dtype and of its overshoot."""
    mp, dtype, limit = exact_math(), x.dtype, 1 << size_of(x.dtype)
    results, faults = [], []
    for step in (*range(2 * limit), *range(-2 * limit, 0)):
        try:
            y = mp.ldexp(mp.mpf(function(mp, mp.ldexp(step, -dtype.frac))), dtype.frac)
        except (TypeError, ZeroDivisionError):  # complex, or a pole
            y = mp.nan
        defined = mp.isfinite(y)
        results.append(int(mp.nint(min(max(y, 1 - limit), limit - 1))) if defined else 0)
        faults.append(0 if defined and abs(y) < limit else 1 if defined else 2)
    index = rescale(x, wider(dtype, 1))
    fault = primitives.lookup(literal(faults, uint8), index, signed=True)
    result = primitives.lookup(primitives.steps(results, dtype), index, signed=True)
    result = primitives.require(result, fault != 2, "A value lies outside the function's domain.")
    return require_fit(result, fault != 1, dtype)


def require_fit(x: Tensor, fits: Tensor, dtype: DType) -> Tensor:
    return primitives.require(x, fits, f"A value lies outside {dtype}, which ends at ±{2**dtype.integ}.", overflow=True)
