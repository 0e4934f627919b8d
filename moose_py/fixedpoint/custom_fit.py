"""Fits a user's function with polynomials, each on as long a piece as the tolerance allows."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from moose_py.errors import TraceError
from moose_py.ir.dtypes import DType
from moose_runtime.values import Array

MOST_PIECES = 512

_PROBES = 4096  # spread over the domain, so that a long piece cannot pass over a feature wider than their gap
# Where a piece is sampled, as fractions of its length: evenly, and at Chebyshev's points, which crowd near the ends.
_SAMPLES = np.unique(np.concatenate([np.linspace(0, 1, 23), (1 - np.cos(np.linspace(0, np.pi, 40))) / 2]))


class Grid:
    """The values of a dtype within a domain, numbered as multiples of `step`, and a function's values there."""

    def __init__(self, function: Callable[[float], Any], domain: tuple[float, ...], dtype: DType) -> None:
        self._function, self._dtype, self._known = function, dtype, dict[int, float]()
        if dtype.is_integer:
            self._range = float(np.iinfo(dtype.name).min), float(np.iinfo(dtype.name).max)
        else:
            end = math.nextafter(2.0**dtype.integ, 0) if dtype.is_fixedpoint else float(np.finfo(dtype.name).max)
            self._range = -end, end
        low, high = max(domain[0], self._range[0]), min(domain[1], self._range[1])
        smallest = min(abs(each) for each in (low, high, 1) if each)
        # Floats have no single step, so they get one that is far finer than their spacing at `smallest`.
        self.step = 2.0 ** (max(math.frexp(smallest)[1], -200) - 80 if dtype.is_float else -dtype.frac)
        self.first, self.last = math.ceil(low / self.step), math.floor(high / self.step)
        self.size = self.last - self.first + 1
        self.is_whole = max(-self.first, self.last) <= 2**53  # whether a float holds each of the points
        if self.size < 1 or (dtype.is_integer and not self.is_whole):
            raise TraceError(f"The domain {domain} holds no value of {dtype}, or integers past 2^53.")

    def _value(self, point: int) -> float:
        """Call the function at a point, check the result and remember it."""
        x = point if self._dtype.is_integer else point * self.step
        try:
            y = float(exact := self._function(x))
        except (ArithmeticError, ValueError, TypeError) as error:
            raise TraceError(f"The function fails at {x}, inside its domain: {error}.") from None
        if self._dtype.is_integer and isinstance(exact, int | np.integer) and int(exact) != y:
            raise TraceError(f"The function is {exact} at {x}, and a table holds 53 bits of a value.")
        if not self._range[0] <= y <= self._range[1]:
            raise TraceError(f"The function is {y} at {x}, which {self._dtype} cannot hold.")
        return self._known.setdefault(point, y)

    def values(self, points: Iterable[int]) -> Array:
        """Return the function's values at these points."""
        return np.array([self._known[point] if point in self._known else self._value(point) for point in points])

    def table(self) -> Array:
        """Return the function's value at every point."""
        return self.values(range(self.first, self.last + 1))


def _nearest_float(point: int, first: int, last: int) -> int:
    """Return a point near `point`, from `first` to `last`, that a float holds exactly. It holds `first`."""
    near = float(min(point, last))
    return max(int(near if near <= last else math.nextafter(near, -math.inf)), first)


def _next_float(point: int) -> int:
    """Return the first point after `point` that a float holds exactly."""
    near = float(point + 1)
    return int(near if near > point else math.nextafter(near, math.inf))


def _fit_piece(grid: Grid, first: int, last: int, probes: list[int], degree: int, tolerance: float) -> Array | None:
    """Return the row of `fit_pieces` for the points from `first` to `last`, or None if it misses the tolerance."""
    inside = probes[bisect_left(probes, first) : bisect_right(probes, last)]
    samples = (_nearest_float(first + round(each), first, last) for each in _SAMPLES * float(last - first))
    points = sorted({*inside, *samples})
    centre = _nearest_float((first + last) // 2, first, last)
    bits = max(centre - first, _next_float(last) - centre).bit_length()
    y, r = grid.values(points), np.ldexp([float(point - centre) for point in points], -bits)
    weights = 1 / np.maximum(1, np.abs(y))
    powers = np.vander(r, min(degree + 1, len(points)), increasing=True)
    coefficients = np.linalg.lstsq(powers * weights[:, None], y * weights)[0]
    if np.max(np.abs(powers @ coefficients - y) * weights) > tolerance and first < last:
        return None
    head = [first * grid.step, centre * grid.step, 2.0**-bits / grid.step]
    return np.concatenate([head, coefficients, np.zeros(degree + 1 - len(coefficients))])


def fit_pieces(grid: Grid, tolerance: float) -> Array:
    """Return a row for each piece: its start, its centre, a power of two s, and a polynomial in (x - centre) * s."""
    degree = min(max(round(-math.log2(tolerance) / 4), 2), 9)
    spread = (grid.first + (grid.size - 1) * n // _PROBES for n in range(_PROBES + 1))
    probes = sorted({_nearest_float(point, grid.first, grid.last) for point in spread})
    rows: list[Array | None] = []
    first = grid.first
    while first <= grid.last:
        if len(rows) == MOST_PIECES:
            raise TraceError(
                f"The function needs over {MOST_PIECES} pieces. Narrow its domain, or raise the tolerance."
            )
        good, bad = first, grid.last + 1  # bisect for the last point up to which one polynomial fits
        while _next_float(good) < bad:
            last = (good + bad) // 2
            if _fit_piece(grid, first, last, probes, degree, tolerance) is None:
                bad = last
            else:
                good = last
        rows.append(_fit_piece(grid, first, good, probes, degree, tolerance))
        first = _next_float(good)
    return np.array(rows)
