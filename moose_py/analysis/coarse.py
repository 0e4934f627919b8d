"""Makes coarse ranges around a sample's extremes, which may be published in their place.

Each end moves strictly outward, to the next number of a grid. So an extreme that lies on the grid gives the same end as
its neighbours do. Zero is an end only where other samples, which do not reach it, would get it too.

Ranges and extremes are arrays whose first axis has the low and the high end.
"""

from __future__ import annotations

import numpy as np

from moose_runtime.values import Array

HEADROOM_BITS = 3

# A column of zeros is taken to have this magnitude, so that its range with headroom reaches 1.
_AS_ZEROS = 2.0 ** -(HEADROOM_BITS + 1)
_NEAR_ZERO = 8  # a column counts as including zero if one of its ends is within its `_reach` divided by this
_BITS_OF_A_CONSTANT = 8  # the most bits in the ends of a range around a column that has only one value


def _power_above(x: Array) -> Array:
    """Return the least power of two that exceeds each positive number."""
    return np.asarray(np.ldexp(1.0, np.frexp(x)[1]))


def _power_below(x: Array) -> Array:
    """Return the greatest power of two that each positive number exceeds."""
    return np.asarray(_power_above(np.nextafter(x, 0)) / 2)


def _reach(extremes: Array) -> Array:
    """Return the power of two beyond each column's largest magnitude."""
    largest = np.abs(extremes).max(0)
    return _power_above(np.where(largest > 0, largest, _AS_ZEROS))


def with_headroom(extremes: Array) -> Array:
    """Return ranges that reach over eight times the largest magnitude, on both sides of zero."""
    limit = _reach(extremes) * 2**HEADROOM_BITS
    return np.array([-limit, limit])


def from_zero(extremes: Array, factor: float = 1) -> Array:
    """Return ranges that include zero, and end there on a side to which the column does not go.

    Any other end is the next power of two, times `factor`. So (3, 5) gives (0, 8), and (-3, 5) gives (-4, 8).
    """
    low, high = extremes
    above = np.where(high > 0, _power_above(high), np.where(low < 0, 0, _reach(extremes)))
    return np.array([np.where(low < 0, -_power_above(-low), 0) * factor, above * factor])


def off_zero(extremes: Array, factor: float = 1) -> Array:
    """Return ranges between powers of two, which leave zero out if the column stays on one side of it.

    So (3, 5) gives (2, 8). `factor` widens both ends: with 2, it gives (1, 16).
    """
    (low, high), (below, above) = extremes, from_zero(extremes, factor)
    with np.errstate(all="ignore"):
        below = np.where(low > 0, _power_below(low) / factor, below)
        return np.array([below, np.where(high < 0, -_power_below(-high) / factor, above)])


def plain(extremes: Array) -> Array:
    """Return the ranges of `off_zero` for columns that keep away from zero, and of `from_zero` for the others."""
    keeps_away = np.abs(extremes).min(0) * _NEAR_ZERO > _reach(extremes)
    return np.where(keeps_away, off_zero(extremes), from_zero(extremes))


def on_grid(extremes: Array, bits: int) -> Array:
    """Return ranges whose ends have so many bits, for columns far from zero such as years.

    With 6 bits, (1990, 2020) gives (1984, 2048). A step is never less than a quarter of the column's spread, and no
    range is wider than that of `off_zero`.
    """
    (low, high), reach, (below, above) = extremes, _reach(extremes), off_zero(extremes)
    least = np.where(high > low, _power_above(high - low) / 4, reach / 2**_BITS_OF_A_CONSTANT)
    step = np.maximum(reach / 2**bits, least)
    ends = (np.ceil(low / step) - 1) * step, (np.floor(high / step) + 1) * step
    return np.array([np.maximum(ends[0], below), np.minimum(ends[1], above)])
