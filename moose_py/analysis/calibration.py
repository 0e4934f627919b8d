"""Checks whether a dtype suits some rows, and chooses one from a sample of typical rows.

The 128-bit ring holds unscaled values from 1e-6 to 1e9, but not their squares too, so its bits may need to be split
otherwise. The 64-bit ring halves the traffic, where a sample shows that it is enough.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import numpy as np

from moose_py.analysis.coarse import HEADROOM_BITS
from moose_py.analysis.ranges import RangeCheck
from moose_py.errors import TraceError
from moose_py.ir.dtypes import DType, fixed
from moose_py.ir.graph import Graph
from moose_runtime.errors import DomainError, InputError, MooseError, RangeError
from moose_runtime.values import Array

T = TypeVar("T")

# The ways to split the 128-bit ring between integer and fraction bits, in the order in which to try them.
SPLITS = tuple(fixed(integ, (126 - integ) // 2) for integ in (40, 52, 64, 72, 24, 10))

_TOLERANCE = 2e-5  # on the sample, so that other rows stay within 1e-4
_MOST_VALUES = 1 << 16  # a larger sample is thinned out to about this many values before it is run


def extremes(sample: Array) -> Array:
    """Return the least and the greatest value of each column of a table of floats, or else of the whole array."""
    if not sample.size:
        raise InputError("The sample is empty.")
    axis = 0 if sample.ndim == 2 and sample.dtype.kind == "f" else None
    return np.array([sample.min(axis), sample.max(axis)], float)


def evenly_spread_rows(inputs: Mapping[str, Array]) -> dict[str, Array]:
    """Return evenly spread rows of the sample, few enough to run quickly."""
    step = max(sum(each.size for each in inputs.values()) // _MOST_VALUES, 1)
    return {name: each[::step] if each.ndim and step > 1 else each for name, each in inputs.items()}


def _agree(result: Array, expected: Array) -> bool:
    """Return whether labels are equal, or scores are within the tolerance."""
    if expected.dtype.kind != "f":
        return np.array_equal(result, expected)
    return bool(np.all(np.abs(result - expected) <= _TOLERANCE * np.maximum(1, np.abs(expected))))


class PrecisionCheck:
    """A range check of a graph and, if `rounded`, a second replay in which floats are rounded as `dtype` would be."""

    def __init__(self, graph: Graph, dtype: DType, rounded: bool) -> None:
        self._dtype, self._checked = dtype, RangeCheck(graph)
        self._rounded = RangeCheck(graph, "rounded") if rounded else None

    def keeps_labels(self, arguments: Mapping[str, Array]) -> bool:
        """Return whether rounding changes no label. Raise `RangeError` if it moves a score, or a value overflows."""
        expected = self._checked.run(arguments)
        rounded = self._rounded.run(arguments) if self._rounded else {}
        moved = [expected[name] for name, value in rounded.items() if not _agree(value, expected[name])]
        if any(each.dtype.kind == "f" for each in moved):
            raise RangeError(f"Rounding to {self._dtype} moves the results for such rows too far. Scale the columns.")
        return not moved


def first_suitable(dtypes: Iterable[DType], attempt: Callable[[DType], tuple[T, bool]]) -> T:
    """Try the dtypes in order, and return the result of the first that suits fully.

    `attempt` returns a result and whether the dtype suits fully. If none does, this returns the first result, and if
    every attempt fails it raises the first error.

    A label may be a true tie, which every dtype moves. So a moved label is a reason to look further, not to refuse.
    """
    results, errors = list[T](), list[Exception]()
    for dtype in dtypes:
        try:
            result, suits = attempt(dtype)
        except (RangeError, DomainError, TraceError) as error:
            errors.append(error)
            continue
        if suits:
            return result
        results.append(result)
    if not results:
        raise errors[0]
    return results[0]


def narrowest_dtype(outputs: Callable[[DType], dict[str, Array]], wide: DType, holds: Callable[[DType], bool]) -> DType:
    """Return the most precise dtype of the 64-bit ring that suits a sample, or else `wide`.

    `outputs` runs the sample in a dtype, and `holds` is the caller's own condition. A dtype suits if it leaves integer
    bits to spare over the sample, and gives the results that `wide` gives.
    """
    expected = outputs(wide)
    for integ in range(8, 27, 2):
        frac = (62 - integ) // 2  # the most that the 64-bit ring has room for
        if not holds(fixed(integ, frac)):
            continue
        try:
            results = outputs(fixed(integ - HEADROOM_BITS, frac))
        except MooseError:
            continue
        # The first dtype that does not overflow decides, since later ones have fewer fraction bits.
        return fixed(integ, frac) if all(_agree(results[name], expected[name]) for name in expected) else wide
    return wide
