"""Whether a dtype suits some rows, and which to try if it does not.

The 128-bit ring holds unscaled values from 1e-6 to 1e9, but not their squares too. Its bits can be split otherwise.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from moose_py.analysis.calibration import agree
from moose_py.analysis.ranges import range_check, run_range_check
from moose_py.errors import TraceError
from moose_py.ir.dtypes import DType, fixed
from moose_py.ir.graph import Graph
from moose_runtime.errors import DomainError, RangeError
from moose_runtime.values import Array

T = TypeVar("T")

SPLITS = tuple(fixed(integ, (126 - integ) // 2) for integ in (40, 52, 64, 72, 24, 10))


class PrecisionCheck:
    """Follows rows through a graph in floats and then, if it is to be `rounded`, in the steps of its dtype."""

    def __init__(self, graph: Graph, dtype: DType, rounded: bool) -> None:
        self._dtype, self._checked = dtype, range_check(graph)
        self._rounded = range_check(graph, "rounded") if rounded else None

    def keeps_labels(self, arguments: Mapping[str, Array]) -> bool:
        """A RangeError if a value overflows, or if rounding moves a score."""
        expected = run_range_check(self._checked, arguments)
        moved = [
            expected[name]
            for name, x in run_range_check(self._rounded, arguments).items()
            if not agree(x, expected[name])
        ]
        if any(each.dtype.kind == "f" for each in moved):
            raise RangeError(f"Rounding to {self._dtype} moves the results for such rows too far. Scale the columns.")
        return not moved


def first_suitable(dtypes: Iterable[DType], attempt: Callable[[DType], tuple[T, bool]]) -> T:
    """The first result of `attempt` that it calls the best, or else its first; or else the first error.

    A label may be a true tie, which every dtype moves. So a moved label is a reason to look further, not to refuse.
    """
    results, errors = list[T](), list[Exception]()
    for dtype in dtypes:
        try:
            result, best = attempt(dtype)
        except (RangeError, DomainError, TraceError) as error:
            errors.append(error)
            continue
        if best:
            return result
        results.append(result)
    if not results:
        raise errors[0]
    return results[0]
