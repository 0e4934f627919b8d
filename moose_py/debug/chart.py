"""Works out the figures and the geometry that `templates/chart.html` draws: a graph's steps, its edges, and plots."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from moose_py.debug.measuring import OpMeasurement
from moose_py.debug.outline import OutlineStep, colours, outline
from moose_py.debug.tables import figure, in_bytes
from moose_py.ir.graph import Graph
from moose_py.ir.placements import Placement

_LEAST_ERROR, _MOST_ERROR = 1e-16, 1e6  # errors are clipped to these for the plot
_MOST_LANES = 14  # a lane is here a vertical track for one edge of the drawing; further edges share the last
_MOST_COLUMNS = 350  # of a plot; beyond that, steps share a column

Series = Sequence[float | None]  # a value for each step, if one was measured
Worst = Callable[[list[float]], float]  # `min` or `max`


def _worst_known(values: Iterable[float | None], worst: Worst) -> float | None:
    known = [each for each in values if each is not None]
    return worst(known) if known else None


class Plot:
    """Some series along the steps, as `bars` or as `lines`, with a dashed line at `limit`.

    The name of a series is its class in the style sheet. Steps that share a column show their `worst` value.
    """

    WIDTH, HEIGHT, LEFT, MARGIN = 1100, 130, 48, 8  # in pixels

    def __init__(self, bars: Mapping[str, Series], lines: Mapping[str, Series], limit: float, worst: Worst) -> None:
        self.bars, self.lines, self.limit, self._worst = bars, lines, limit, worst
        series = [*bars.values(), *lines.values()]
        steps = range(len(series[0]))
        per_column = math.ceil(len(steps) / _MOST_COLUMNS)
        self.columns = [steps[start : start + per_column] for start in steps[::per_column]]
        self.column_width = (self.WIDTH - self.LEFT) / len(self.columns)
        known = [limit, *(value for each in series for value in each if value is not None)]
        # The vertical axis has whole-numbered ticks, which reach strictly past the values at both ends.
        spacing = max(math.ceil((max(known) - min(known)) / 5), 1)
        low, high = spacing * math.ceil(min(known) / spacing - 1), spacing * math.floor(max(known) / spacing + 1)
        self.ticks = range(low, high + 1, spacing)

    def y(self, value: float) -> float:
        """Return how far below the top a value is drawn."""
        low, high = self.ticks[0], self.ticks[-1]
        return round(self.MARGIN + self.HEIGHT * (high - value) / (high - low), 1)

    def points(self, series: Series) -> list[tuple[float, float]]:
        """Return the middle of each column that has a value in `series`, with that value."""
        values = [_worst_known((series[step] for step in column), self._worst) for column in self.columns]
        middles = (round(self.LEFT + (number + 0.5) * self.column_width, 1) for number in range(len(values)))
        return [(x, value) for x, value in zip(middles, values, strict=True) if value is not None]


class _EdgeStrip(NamedTuple):
    """The part of the graph's drawing that lies beside one step."""

    x: int  # of the step's dot
    paths: list[tuple[Placement, str]]  # in SVG's notation, each with the placement that its value comes from


class _Cell(NamedTuple):
    """One figure in the table beside the steps."""

    text: str
    is_over: bool = False  # whether it is past its limit, and so is shown in red


class Chart:
    """The steps of a graph, with what was measured of each. The steps that hold the `marked` positions stand out."""

    ROW, LANE = 22, 12  # in pixels

    def __init__(
        self, graph: Graph, marked: Iterable[int | None], rows: Iterable[OpMeasurement] = (), tolerance: float = 0
    ) -> None:
        self.steps, self.colours, self._tolerance = outline(graph), colours(graph), tolerance
        positions, by_origin = set(marked), defaultdict(list)
        for row in rows:
            by_origin[row.origin].append(row)
        self._rows = [[row for origin in step.nodes for row in by_origin[origin]] for step in self.steps]
        self.marked = [number for number, step in enumerate(self.steps) if not positions.isdisjoint(step.nodes)]

    def _series(self, field: str, worst: Worst = max) -> Series:
        """Return, for each step, the worst value that its ops have in one field of `OpMeasurement`."""
        return [_worst_known((getattr(row, field) for row in rows), worst) for rows in self._rows]

    def error_plot(self) -> Plot:
        """Return the plot of the errors, in powers of ten."""

        def logs(field: str) -> Series:
            return [math.log10(min(max(x, _LEAST_ERROR), _MOST_ERROR)) if x else None for x in self._series(field)]

        lines = {"host": logs("error"), "shares": logs("secret_error")}
        return Plot({"made": logs("made")}, lines, math.log10(self._tolerance), max)

    def spare_bits_plot(self) -> Plot:
        """Return the plot of the integer bits that the values leave unused."""
        return Plot({"spare": self._series("spare_bits", min)}, {}, 0, min)

    def columns(self, sent: Mapping[int, int]) -> dict[str, list[_Cell]]:
        """Return the columns of figures by title, each with a cell for each step. `sent` has the bytes by position."""

        def cells(series: Series, is_over: Callable[[float], bool], digits: int = 2) -> list[_Cell]:
            return [_Cell(figure(x, digits), x is not None and is_over(x)) for x in series]

        errors = {"Made": "made", "Inherited": "inherited", "Error": "error"}
        measured = {
            "Low": cells(self._series("low", min), math.isinf, 3),
            "High": cells(self._series("high"), math.isinf, 3),
            "Spare": cells(self._series("spare_bits", min), lambda bits: bits < 0, 4),
            **{title: cells(self._series(field), lambda x: x > self._tolerance) for title, field in errors.items()},
        }
        sizes = [sum(sent.get(origin, 0) for origin in step.nodes) for step in self.steps]
        traffic = {"Sent": [_Cell(in_bytes(size) if size else "-") for size in sizes]}
        return measured | traffic if any(self._rows) else traffic

    def edge_strips(self) -> list[_EdgeStrip]:
        """Return a strip for each step. Set one under another they draw the graph, as a version history is drawn.

        A value runs down its own lane, from the step that makes it to the last that uses it.
        """
        last_use = {source: step for step in self.steps for source in step.inputs}
        lanes: list[OutlineStep | None] = []  # the step whose value runs down each lane, or None if it is free
        strips, middle = [], self.ROW // 2

        for step in self.steps:
            arriving = {self._x(lane): source for lane, source in enumerate(lanes) if source in step.inputs}
            lanes = [None if source and last_use[source] is step else source for source in lanes]
            passing = {self._x(lane): source for lane, source in enumerate(lanes) if source}
            if None not in lanes:
                lanes.append(None)
            own = lanes.index(None)
            lanes[own] = step if step in last_use else None
            dot = self._x(own)
            # A value that passes is a straight line, one that arrives curves to the dot, and the step's own leaves it.
            paths = [(source.placement, f"M{x} 0v{self.ROW}") for x, source in passing.items()]
            paths += [(source.placement, f"M{x} 0q0 {middle} {dot - x} {middle}") for x, source in arriving.items()]
            if step in last_use:
                paths.append((step.placement, f"M{dot} {middle}v{middle}"))
            strips.append(_EdgeStrip(dot, paths))
        return strips

    def _x(self, lane: int) -> int:
        """Return how far from the left a lane is drawn."""
        return (min(lane, _MOST_LANES) + 1) * self.LANE
