"""Ranges for the inputs of a private model, whose clients cannot follow their rows through it to look for overflow.

The owner follows the corners of the ranges instead. That is a test, and no proof, so they are first moved outward.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from moose_py.frontends.onnx.client import Feed
from moose_py.ir.graph import Graph, Node
from moose_py.predictors import calibration
from moose_py.predictors.interface import Ranges, as_arguments
from moose_py.predictors.ranges import rehearsal, rehearse
from moose_runtime.errors import DomainError, RangeError
from moose_runtime.values import Array

WIDEST = 2.0**30  # past 1e9
_STEP = 8  # between two ranges, which are public and so are kept coarse
_MOST_COLUMNS = 512  # that each get a range of their own without a sample
_FEWEST_CORNERS = 8


def _indices(graph: Graph) -> set[str]:
    """The integer arguments that look up rows. Clients check those against the tables' lengths."""
    found, weighted = set[Node](), set[Node]()  # a client cannot check an index that weights go into
    for node in graph.nodes:
        if not weighted.isdisjoint(node.inputs) or (
            node.op == "argument" and node.attributes["name"] in graph.parameters
        ):
            weighted.add(node)
    for node in reversed(graph.nodes):
        found.update(set(node.inputs[1:]) - weighted if node.op == "take" else ())
        found.update(each for each in node.inputs if node in found and each.type.dtype.is_integer)
    return {name for name, node in graph.named("argument").items() if node in found}


def _outward(ends: Array) -> Array:
    """To powers of two."""
    with np.errstate(divide="ignore"):
        exponents = np.log2(np.abs(ends))
    away = np.array([ends[0] < 0, ends[1] > 0])
    return np.asarray(np.sign(ends) * 2.0 ** np.where(away, np.ceil(exponents), np.floor(exponents)))


class Prober:
    def __init__(self, graph: Graph, feeds: Sequence[Feed], example: Sequence[Array]) -> None:
        """`example` has an array for each feed, of the shape that the graph takes."""
        self._rehearsal, self.example, indices = rehearsal(graph), example, _indices(graph)
        self.fault: Exception | None = None  # why the last ranges that failed did so
        self._bounded = [
            not feed.coded and (array.dtype.kind == "f" or array.itemsize > 1) and name not in indices
            for feed, (name, array) in zip(feeds, as_arguments(example).items(), strict=True)
        ]
        width = sum(array[0].size for array, bounded in zip(example, self._bounded, strict=True) if bounded)
        self._margin = min(2 * math.sqrt(width), 8)  # random corners reach 1 / sqrt(width) of what the worst one does

    def holds(self, ranges: Ranges, margin: float | None = None) -> bool:
        rng, rows = np.random.default_rng(0), len(self.example[0])
        for start in range(0, max(rows, _FEWEST_CORNERS), rows):
            feeds = []
            for array, ends in zip(self.example, ranges, strict=True):
                high = rng.random(array.shape) < 0.5
                for row in range(start, min(start + rows, 2)):  # the first two are all low and all high
                    high[row - start] = row
                scale = (margin or self._margin) if array.dtype.kind == "f" else 1
                feeds.append(array if ends is None else np.where(high, ends[1], ends[0]) * scale)
            try:
                rehearse(
                    self._rehearsal,
                    as_arguments([np.asarray(x, e.dtype) for x, e in zip(feeds, self.example, strict=True)]),
                )
            except (RangeError, DomainError) as error:
                self.fault = error
                return False
        return True

    def _each(self, ranges: Sequence[Array]) -> Ranges:
        return [ends if bounded else None for ends, bounded in zip(ranges, self._bounded, strict=True)]

    def around(self, extremes: Sequence[Array]) -> Iterator[Ranges]:
        """Ranges that hold a sample's extremes, from the widest to the tightest."""
        yield self._each([_outward(calibration.with_headroom(ends)) for ends in extremes])
        for factor in (2**calibration.HEADROOM_BITS, 2, 1):
            grown = [ends * np.where([ends[0] < 0, ends[1] > 0], factor, 1 / factor) for ends in extremes]
            yield self._each([_outward(ends) for ends in grown])

    def near(self, extremes: Sequence[Array]) -> Ranges:
        """For columns far from zero, such as years: ranges in steps of at most half the sample's spread."""
        ranges = []
        for low, high in extremes:
            step = 2.0 ** np.ceil(np.log2(np.where(high > low, high - low, 4))) / 4
            ranges.append(np.array([np.floor(low / step), np.ceil(high / step)]) * step)
        return self._each(ranges)

    def widest(self, integ: int) -> Ranges | None:
        """Without a sample: each column's range is cut until it holds by itself, and then all until they hold."""
        widest = min(WIDEST, 2.0 ** (integ - 4))
        by_column = sum(array[0].size for array in self.example) <= _MOST_COLUMNS
        limits = [np.full(array.shape[1:] if array.ndim == 2 and by_column else (), widest) for array in self.example]
        limits = [np.minimum(x, 2 ** (8 * e.itemsize - 2), out=x) for x, e in zip(limits, self.example, strict=True)]

        def ranges(each: Sequence[Array]) -> Ranges:
            return self._each([np.array([-limit, limit]) for limit in each])

        if self.holds(ranges(limits)):
            return ranges(limits)
        if not self.holds(ranges(alone := [np.zeros_like(limit) for limit in limits])):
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
