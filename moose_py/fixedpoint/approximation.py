"""Evaluates a smooth function on an interval, by one polynomial or by a table of short ones."""

from __future__ import annotations

from collections.abc import Sequence

from moose_py.dsl.constants import literal
from moose_py.dsl.tensor import Tensor
from moose_py.dsl.tracer import current_strategy
from moose_py.fixedpoint import primitives, segments
from moose_py.fixedpoint.arithmetic import magnitude_bits, rescale, times_power_of_two, wider, working_dtype
from moose_py.fixedpoint.fitting import Curve, RealFunction, exact_math, fit_series
from moose_py.ir.dtypes import DType, inner_fixed, uint8

MOST_TABULATED_BITS = 9  # a dtype with no more has its functions looked up whole

_OVERFLOWS, _UNDEFINED = 1, 2  # what may be wrong with an entry of such a table


def approximate(curve: Curve, t: Tensor, like: DType) -> Tensor:
    """Return the curve at |t| <= 1, to about a step of `like` and not truncated. The curve must stay below 4."""
    if current_strategy().method != "table":
        return _by_series(curve, rescale(t, working_dtype(like)))
    has_room = t.dtype.frac + 1 + segments.MOST_INDEX_BITS <= t.dtype.bits
    return segments.on_interval(curve, t if has_room else rescale(t, working_dtype(like)), like)


def _by_series(curve: Curve, t: Tensor) -> Tensor:
    """Evaluate a Chebyshev series as low(t) + T_m(t) high(t), which needs only T_1 to T_m."""
    work, series = t.dtype, fit_series(curve, t.dtype.frac)
    exact, middle = inner_fixed(work.integ, 2 * work.frac, work.bits), len(series) // 2
    terms = [literal(1, work), t]
    for n in range(2, middle + 1):  # T_(a+b) = 2 T_a T_b - T_(b-a), where b - a is 0 or 1
        doubled = times_power_of_two(primitives.mul(terms[n // 2], terms[n - n // 2], exact), 1, work)
        terms.append(doubled - terms[n % 2])

    def combination(weights: Sequence[int], *more: Tensor) -> Tensor:
        # Weights of zero are left out, except the first, so that the sum has a term.
        pairs = [(terms[k], weight) for k, weight in enumerate(weights) if weight or k == 0]
        products = [primitives.mul(term, primitives.steps(weight, work), exact) for term, weight in pairs]
        return primitives.add_all([*products, *more], exact)

    low, high = series[: middle + 1], series[middle + 1 :]
    for j, weight in enumerate(high, 1):  # T_(m+j) = 2 T_m T_j - T_(m-j)
        low[middle - j] -= weight
    upper = rescale(combination([0, *(2 * weight for weight in high)]), work)
    return combination(low, primitives.mul(terms[middle], upper, exact))


def tabulate(function: RealFunction, x: Tensor) -> Tensor:
    """Look up the step nearest to the true result, in a table of every value of a narrow dtype and its overshoot."""
    mp, dtype, limit = exact_math(), x.dtype, 1 << magnitude_bits(x.dtype)
    results, faults = [], []
    for step in (*range(2 * limit), *range(-2 * limit, 0)):  # a negative index counts from the end
        try:
            y = mp.ldexp(mp.mpf(function(mp, mp.ldexp(step, -dtype.frac))), dtype.frac)
        except (TypeError, ZeroDivisionError):  # complex, or a pole
            y = mp.nan
        if mp.isfinite(y):
            results.append(int(mp.nint(min(max(y, 1 - limit), limit - 1))))
            faults.append(0 if abs(y) < limit else _OVERFLOWS)
        else:
            results.append(0)
            faults.append(_UNDEFINED)
    index = rescale(x, wider(dtype, 1))
    fault = primitives.lookup(literal(faults, uint8), index, signed=True)
    result = primitives.lookup(primitives.steps(results, dtype), index, signed=True)
    result = primitives.require(result, fault != _UNDEFINED, "A value lies outside the function's domain.")
    return require_fit(result, fault != _OVERFLOWS, dtype)


def require_fit(x: Tensor, fits: Tensor, dtype: DType) -> Tensor:
    """Return `x`. In the clear, raise the RangeError of `dtype` unless `fits` holds everywhere."""
    return primitives.require(x, fits, f"A value lies outside {dtype}, which ends at ±{2**dtype.integ}.", overflow=True)
