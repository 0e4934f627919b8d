"""Chooses ranges for a private model's inputs, since clients without its weights cannot check rows for overflow.

The owner runs the model in floats on corners of the ranges instead: rows in which every value is at one end of its
range. That is a test and no proof, so the corners are first moved outward.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from moose_py.analysis import coarse
from moose_py.analysis.ranges import RangeCheck
from moose_py.artifacts.interface import Ranges, as_arguments
from moose_py.frontends.onnx.client import Feed
from moose_py.ir.graph import Graph, Node
from moose_py.ir.mapping import map_nodes
from moose_runtime.errors import DomainError, RangeError
from moose_runtime.values import Array

WIDEST = 2.0**30  # the end of the widest range, just past 1e9
_STEP = 8  # the ratio between two ranges, which are public and so are kept coarse
_MOST_COLUMNS = 512  # without a sample, up to so many columns each get a range of their own
_FEWEST_CORNERS = 8
_FACTORS = (2**coarse.HEADROOM_BITS, 2, 1)  # by which a range may reach beyond the sample
_GRID_BITS = (4, 8, 12, 16, 20)


def _index_arguments(graph: Graph) -> set[str]:
    """Return the integer arguments that look up rows. They need no range, since clients check them against lengths."""
    weights = {node for name, node in graph.named("argument").items() if name in graph.parameters}
    uses_weights: dict[Node, bool] = map_nodes(graph.nodes, lambda node, operands: node in weights or any(operands))
    found: set[Node] = set()  # the indices of each `take`, and the integers from which they are computed
    for node in reversed(graph.nodes):
        if node.op == "take":  # a client cannot check an index that weights go into
            found.update(each for each in node.inputs[1:] if not uses_weights[each])
        if node in found:
            found.update(each for each in node.inputs if each.type.dtype.is_integer)
    return {name for name, node in graph.named("argument").items() if node in found}


class RangeProber:
    """Searches for ranges of a graph's feeds that "hold": at whose corners nothing overflows.

    `example` has an array for each feed, of the shape that the graph takes.
    """

    def __init__(self, graph: Graph, feeds: Sequence[Feed], example: Sequence[Array]) -> None:
        self.check, self.example = RangeCheck(graph), example
        self._failed_corners: Sequence[Array] = example  # of the last ranges that did not hold
        indices = _index_arguments(graph)
        self._bounded = [  # whether each feed needs a range; a forest's codes, one-byte values and indices do not
            not feed.coded and (array.dtype.kind == "f" or array.itemsize > 1) and name not in indices
            for feed, (name, array) in zip(feeds, as_arguments(example).items(), strict=True)
        ]
        width = sum(array[0].size for array, bounded in zip(example, self._bounded, strict=True) if bounded)
        self._margin = min(2 * math.sqrt(width), 8)  # random corners reach 1 / sqrt(width) of what the worst one does

    def holds(self, ranges: Ranges, margin: float | None = None) -> bool:
        """Return whether nothing overflows at random corners of the ranges.

        Floats are first multiplied by `margin`, which by default grows with the number of columns.
        """
        rng, rows = np.random.default_rng(0), len(self.example[0])
        for start in range(0, max(rows, _FEWEST_CORNERS), rows):
            feeds = []
            for array, ends in zip(self.example, ranges, strict=True):
                high = rng.random(array.shape) < 0.5
                for row in range(start, min(start + rows, 2)):  # the first corner is all low, and the second all high
                    high[row - start] = row == 1
                scale = (margin or self._margin) if array.dtype.kind == "f" else 1
                corner = array if ends is None else np.where(high, ends[1], ends[0]) * scale
                feeds.append(np.asarray(corner, array.dtype))
            if not self.check.passes(as_arguments(feeds)):
                self._failed_corners = feeds
                return False
        return True

    def last_fault(self) -> RangeError | DomainError | None:
        """Return why the last ranges that did not hold failed."""
        try:
            self.check.run(as_arguments(self._failed_corners))
        except (RangeError, DomainError) as error:
            return error
        return None

    def _where_bounded(self, ranges: Sequence[Array]) -> Ranges:
        """Return the ranges, with None for each feed that needs none."""
        return [ends if bounded else None for ends, bounded in zip(ranges, self._bounded, strict=True)]

    def with_headroom(self, extremes: Sequence[Array]) -> Ranges:
        """Return the widest ranges that a sample gets."""
        return self._where_bounded(list(map(coarse.with_headroom, extremes)))

    def around(self, extremes: Sequence[Array]) -> tuple[Ranges, bool]:
        """Return the widest ranges that hold and include a sample's extremes, and whether any such were found.

        It tries ranges that include zero, then ranges that keep off it, and then tighter ones without a margin. If none
        hold, it returns those of `coarse.plain`.
        """

        def each(function: Callable[..., Array], *arguments: int) -> Ranges:
            """Return the ranges that `function` makes of each feed's extremes."""
            return self._where_bounded([function(ends, *arguments) for ends in extremes])

        for ranges in (self.with_headroom(extremes), *(each(coarse.from_zero, factor) for factor in _FACTORS)):
            if self.holds(ranges):
                return ranges, True
        tight = [(each(coarse.off_zero, factor), None) for factor in _FACTORS]
        tighter = [each(coarse.from_zero), each(coarse.off_zero), *(each(coarse.on_grid, n) for n in _GRID_BITS)]
        for ranges, margin in (*tight, *((ranges, 1) for ranges in tighter)):
            if self.holds(ranges, margin):
                # The first option, a range of zero alone, extends a column's range to zero.
                return self._loosened(ranges, [each(np.zeros_like), *tighter], margin), True
        return each(coarse.plain), False

    def _loosened(self, ranges: Ranges, options: Sequence[Ranges], margin: float | None) -> Ranges:
        """Widen each column's range to cover that of each option in turn, wherever the ranges then still hold."""
        result = [None if ends is None else ends.copy() for ends in ranges]
        for option in options:
            for ends, other in zip(result, option, strict=True):
                if ends is None or other is None:
                    continue
                own, (low, high) = ends.reshape(2, -1), other.reshape(2, -1)  # `own` is a view, which changes `result`
                wide = np.array([np.minimum(low, own[0]), np.maximum(high, own[1])])
                groups = [np.flatnonzero((wide != own).any(0))]
                while groups:  # by halves, since most columns can be widened together
                    columns, before = groups.pop(), own.copy()
                    own[:, columns] = wide[:, columns]
                    if len(columns) and not self.holds(result, margin):
                        own[:] = before
                        if len(columns) > 1:
                            groups += np.array_split(columns, 2)
        return result

    def widest(self, integ: int) -> Ranges | None:
        """Return wide ranges around zero for a model without a sample, or None if none hold.

        Each column's range is cut until it holds by itself, and then all are cut until they hold together.
        """
        widest = min(WIDEST, 2.0 ** (integ - 4))
        by_column = sum(array[0].size for array in self.example) <= _MOST_COLUMNS
        limits = [np.full(array.shape[1:] if array.ndim == 2 and by_column else (), widest) for array in self.example]
        # An integer's range must fit its own dtype. `out` keeps a scalar limit an array, which is assigned to below.
        limits = [np.minimum(x, 2 ** (8 * e.itemsize - 2), out=x) for x, e in zip(limits, self.example, strict=True)]

        def ranges(each: Sequence[Array]) -> Ranges:
            return self._where_bounded([np.array([-limit, limit]) for limit in each])

        if self.holds(ranges(limits)):
            return ranges(limits)
        alone = [np.zeros_like(limit) for limit in limits]  # in which one column at a time gets a range
        if not self.holds(ranges(alone)):
            return None
        for limit, single in zip(limits, alone, strict=True):
            for column in np.ndindex(limit.shape):
                single[column] = limit[column]
                while single[column] > 1 / WIDEST and not self.holds(ranges(alone), self._margin**2):
                    single[column] /= _STEP
                limit[column], single[column] = single[column], 0
        for _ in range(4):
            if self.holds(ranges(limits)):
                return ranges(limits)
            limits = [limit / _STEP for limit in limits]
        return None
