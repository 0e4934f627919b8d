"""Checks whether a dtype suits some rows, and finds another if it does not.

The 128-bit ring holds unscaled values from 1e-6 to 1e9, but not their squares too. Its bits can be split otherwise.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from moose_py.analysis.calibration import agree
from moose_py.analysis.ranges import RangeCheck
from moose_py.errors import TraceError
from moose_py.ir.dtypes import DType, fixed
from moose_py.ir.graph import Graph
from moose_runtime.errors import DomainError, RangeError
from moose_runtime.values import Array

T = TypeVar("T")

# The ways to split the 128-bit ring between integer and fraction bits, in the order in which to try them.
SPLITS = tuple(fixed(integ, (126 - integ) // 2) for integ in (40, 52, 64, 72, 24, 10))


class PrecisionCheck:
    """A range check of a graph and, if `rounded`, a second replay in which floats are rounded as `dtype` would be."""

    def __init__(self, graph: Graph, dtype: DType, rounded: bool) -> None:
        self._dtype, self._checked = dtype, RangeCheck(graph)
        self._rounded = RangeCheck(graph, "rounded") if rounded else None

    def keeps_labels(self, arguments: Mapping[str, Array]) -> bool:
        """Return whether rounding changes no label. Raise `RangeError` if it moves a score, or a value overflows."""
        expected = self._checked.run(arguments)
        rounded = self._rounded.run(arguments) if self._rounded else {}
        moved = [expected[name] for name, value in rounded.items() if not agree(value, expected[name])]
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
