"""The SVG of a report: the edges beside the table of steps, and the plots along it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from moose_py.debug.outline import OutlineStep
from moose_py.debug.tables import clipped, escaped
from moose_py.ir.placements import Placement

_ROW, _LANE, _MOST_LANES = 22, 12, 14  # further edges share the last lane
_WIDTH, _HEIGHT, _LEFT, _MARGIN, _MOST_COLUMNS = 1100, 130, 48, 8, 350


def _lanes(steps: Sequence[OutlineStep]) -> Iterator[tuple[dict[int, OutlineStep], dict[int, OutlineStep], int]]:
    """For each step, the values that come from above and those that pass on below, by lane, and its own lane."""
    last_use = {source: step for step in steps for source in step.inputs}
    lanes: list[OutlineStep | None] = []
    for step in steps:
        above = {min(lane, _MOST_LANES): each for lane, each in enumerate(lanes) if each in step.inputs}
        lanes = [None if each and last_use[each] is step else each for each in lanes]
        passing = {min(lane, _MOST_LANES): each for lane, each in enumerate(lanes) if each}
        own = [*lanes, None].index(None)
        lanes[own : own + 1] = [step if step in last_use else None]
        yield above, passing, min(own, _MOST_LANES)


def edges(steps: Sequence[OutlineStep], colour: Mapping[Placement, str]) -> list[str]:
    """A strip for each step. Set one under another they draw the graph, as a version history is drawn."""
    strips, widest, middle, used = [], 0, _ROW // 2, {source for step in steps for source in step.inputs}
    for step, (above, passing, own) in zip(steps, _lanes(steps), strict=True):
        x, widest = (own + 1) * _LANE, max(widest, own)
        paths = [(each, f"M{(lane + 1) * _LANE} 0v{_ROW}") for lane, each in passing.items()]
        paths += [
            (each, f"M{(lane + 1) * _LANE} 0q0 {middle} {(own - lane) * _LANE} {middle}")
            for lane, each in above.items()
        ]
        paths += [(step, f"M{x} {middle}v{middle}")] * (step in used)
        drawn = "".join(f'<path d="{path}" stroke="{colour[each.placement]}"/>' for each, path in paths)
        strips.append(f'{drawn}<circle cx="{x}" cy="{middle}" r="4.5" fill="{colour[step.placement]}"/>')
    return [f'<svg class="edges" width="{(widest + 2) * _LANE}" height="{_ROW}">{strip}</svg>' for strip in strips]


class Series(NamedTuple):
    name: str  # which is its class in the style sheet
    values: Sequence[float | None]  # one for each step
    as_bars: bool = False


class Plot(NamedTuple):
    series: Sequence[Series]
    limit: float  # where a dashed line is drawn
    worst: Callable[[Sequence[float]], float]  # of steps that share a column
    tick: Callable[[int], str]


def plot(what: Plot, steps: Sequence[OutlineStep], colour: Mapping[Placement, str], marked: int | None) -> str:
    """Each column links to its step's row. A strip underneath shows the placements."""
    group = -(-len(steps) // _MOST_COLUMNS)
    starts = range(0, len(steps), group)
    known = [what.limit, *(value for each in what.series for value in each.values if value is not None)]
    spacing = max(math.ceil((max(known) - min(known)) / 5), 1)
    low, high = spacing * math.ceil(min(known) / spacing - 1), spacing * math.floor(max(known) / spacing + 1)
    width = (_WIDTH - _LEFT) / len(starts)

    def y(value: float) -> float:
        return round(_MARGIN + _HEIGHT * (high - value) / (high - low), 1)

    parts = []
    for tick in range(low, high + 1, spacing):
        parts.append(f'<path class="grid" d="M{_LEFT} {y(tick)}H{_WIDTH}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(tick) + 4}">{what.tick(tick)}</text>')
    for name, values, as_bars in what.series:
        groups = ([each for each in values[start : start + group] if each is not None] for start in starts)
        points = [(round(_LEFT + (n + 0.5) * width, 1), what.worst(some)) for n, some in enumerate(groups) if some]
        if as_bars:
            base, size = y(0 if what.limit == 0 else low), round(min(0.7 * width, 18), 2)
            for x, value in points:
                kind = f"{name} over" if what.limit == 0 and value < 0 else name
                parts.append(f'<path class="{kind}" stroke-width="{size}" d="M{x} {base}V{y(value)}"/>')
        else:
            parts.append(f'<polyline class="{name}" points="{" ".join(f"{x},{y(value)}" for x, value in points)}"/>')
    parts.append(f'<path class="limit" d="M{_LEFT} {y(what.limit)}H{_WIDTH}"/>')
    for number, start in enumerate(starts):
        is_marked = marked is not None and start <= marked < start + group
        shown = marked if marked is not None and is_marked else start
        box, step = f'x="{_LEFT + number * width:.1f}" width="{width:.1f}"', steps[shown]
        parts.append(
            f'<a href="#moose-step-{shown}"><title>{escaped(clipped(step.location, 160))}</title>'
            f'<rect class="{"marked" if is_marked else "column"}" {box} y="{_MARGIN}" height="{_HEIGHT}"/>'
            f'<rect {box} y="{_HEIGHT + _MARGIN + 4}" height="6" fill="{colour[step.placement]}"/></a>'
        )
    return f'<svg class="plot" viewBox="0 0 {_WIDTH} {_HEIGHT + _MARGIN + 12}">{"".join(parts)}</svg>'
