"""The two ways to evaluate a smooth function on an interval: one polynomial, or a table of short ones."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import reduce

from moose_py.dsl.constants import literal
from moose_py.dsl.tensor import Tensor
from moose_py.fixedpoint import primitives
from moose_py.fixedpoint.arithmetic import rescale, size_of, sum_of_products, times_power_of_two, wider
from moose_py.fixedpoint.fitting import SEGMENT_BITS, Curve, RealFunction, exact_math, fit_segments, fit_series
from moose_py.ir.dtypes import DType, inner, uint8

MOST_TABULATED_BITS = 9  # a dtype with no more has its functions looked up whole

_method: ContextVar[str | None] = ContextVar("method", default=None)


def current_method() -> str | None:
    return _method.get()


@contextmanager
def using(method: str | None) -> Iterator[None]:
    """The compiler's choice for an op, which holds for every approximation inside it."""
    token = _method.set(method)
    try:
        yield
    finally:
        _method.reset(token)


def centred(mantissa: Tensor) -> Tensor:
    """From [1/2, 1] to [-1, 1]."""
    return times_power_of_two(mantissa, 2, mantissa.dtype) - 3


def approximate(curve: Curve, t: Tensor, dtype: DType) -> Tensor:
    """For |t| <= 1 in a working dtype, and a curve that stays below 4."""
    return (_by_table if current_method() == "table" else _by_series)(curve, t, dtype)


def _by_series(curve: Curve, t: Tensor, dtype: DType) -> Tensor:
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
    return rescale(combination(low, primitives.mul(terms[middle], upper, exact)), dtype)


def _by_table(curve: Curve, t: Tensor, dtype: DType) -> Tensor:
    """Segments overlap, so that the index may round either way, and needs no comparison."""
    work = t.dtype
    position = times_power_of_two(t + 1, SEGMENT_BITS - 1, inner(SEGMENT_BITS + 1, work.frac, work.bits))
    index = rescale(position, inner(SEGMENT_BITS + 1, 0, work.bits))
    r = primitives.sub(position, rescale(index, position.dtype), work)
    row = primitives.lookup(primitives.steps(fit_segments(curve, work.frac), work), index)
    powers = [literal(1, work), r]
    for n in range(2, row.shape[-1]):
        powers.append(powers[n // 2] * powers[n - n // 2])
    return sum_of_products([(row[..., n], power) for n, power in enumerate(powers)], dtype)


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
