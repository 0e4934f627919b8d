"""The HTML of a report. It has no script, and refers to nothing outside itself."""

from __future__ import annotations

import math
import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.resources import files
from pathlib import Path

from moose_py.debug import drawing
from moose_py.debug.drawing import Plot, Series
from moose_py.debug.measuring import OpMeasurement
from moose_py.debug.outline import colours, outline
from moose_py.debug.tables import clipped, escaped, figure, in_bytes
from moose_py.ir.graph import Graph
from moose_runtime.durable import replacing
from moose_runtime.errors import InputError

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_LEAST_ERROR, _MOST_ERROR = 1e-16, 1e6  # that are plotted


class Presentable(ABC):
    name: str

    @abstractmethod
    def _body(self) -> str: ...

    @abstractmethod
    def dot(self) -> str:
        """The graph for Graphviz."""

    def _repr_html_(self) -> str:
        """The last two classes keep a notebook from reading dollar signs in the user's text as mathematics."""
        style = files(__package__).joinpath("page.css").read_text("utf-8")
        heading = f"<h1>{escaped(self.name)}</h1>"
        return f'<style>{style}</style><div class="moose tex2jax_ignore mathjax_ignore">{heading}{self._body()}</div>'

    def html(self) -> str:
        """A whole page."""
        return (
            f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escaped(self.name)}</title>'
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}"><link rel="icon" href="data:,">'
            f'<meta name="viewport" content="width=device-width"><body>{self._repr_html_()}</body></html>\n'
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page to a .html file, or the graph to a .dot or .gv file."""
        forms: dict[str, Callable[[], str]] = {".html": self.html, ".htm": self.html, ".dot": self.dot, ".gv": self.dot}
        if (form := forms.get(Path(path).suffix.lower())) is None:
            raise InputError(f"{path} must end in .html, or for Graphviz in .dot.")
        try:
            with replacing(Path(path)) as file:
                file.write(form().encode())
        except OSError as error:
            raise InputError(f"{path} cannot be written: {error.strerror}.") from None


def section(title: str, note: str, content: str) -> str:
    """`note` and `content` are HTML."""
    return f'<h2>{title}</h2><p class="aside">{note}</p>{content}'


def scrolling(table: str) -> str:
    return f'<div class="scroll">{table}</div>'


def prose(text: str) -> str:
    """With what stands between backticks as code."""
    return "".join(f"<code>{part}</code>" if n % 2 else part for n, part in enumerate(escaped(text).split("`")))


def _known(values: Iterable[float | None], worst: Callable[[list[float]], float] = max) -> float | None:
    numbers = [each for each in values if each is not None]
    return worst(numbers) if numbers else None


class Chart:
    """The steps of a graph, with what was measured of each."""

    def __init__(
        self, graph: Graph, marked: Iterable[int | None], rows: Iterable[OpMeasurement] = (), tolerance: float = 0
    ) -> None:
        self._steps, self._colours, self._tolerance = outline(graph), colours(graph), tolerance
        positions, by_origin = set(marked), defaultdict(list)
        for row in rows:
            by_origin[row.origin].append(row)
        self._rows = [[row for origin in step.nodes for row in by_origin[origin]] for step in self._steps]
        self.marked = [number for number, step in enumerate(self._steps) if not positions.isdisjoint(step.nodes)]

    def _each(self, field: str, worst: Callable[[list[float]], float] = max) -> list[float | None]:
        return [_known((getattr(row, field) for row in rows), worst) for rows in self._rows]

    def _plot(self, what: Plot) -> str:
        return drawing.plot(what, self._steps, self._colours, next(iter(self.marked), None))

    def plots(self) -> str:
        def logs(field: str) -> list[float | None]:
            return [math.log10(min(max(x, _LEAST_ERROR), _MOST_ERROR)) if x else None for x in self._each(field)]

        series = [
            Series("made", logs("made"), True),
            Series("host", logs("error")),
            Series("shares", logs("secret_error")),
        ]
        errors = self._plot(Plot(series, math.log10(self._tolerance), max, lambda power: f"1e{power}"))
        spare = self._plot(Plot([Series("spare", self._each("spare_bits", min), True)], 0, min, str))
        key = (
            'Against floats, as a fraction of max(1, |value|): <b class="host">on Host</b>, <b class="shares">on '
            'shares</b>, and <b class="made">made by the step itself</b>. The red line is the tolerance. Click a step '
            "to find it in the graph."
        )
        unused = "Integer bits that the sample leaves unused. Below zero, a value overflows."
        return section("Error along the graph", key, errors) + section("Spare bits", unused, spare)

    def _measured(self) -> dict[str, list[str]]:
        def cells(values: Sequence[float | None], is_over: Callable[[float], bool], digits: int = 2) -> list[str]:
            marks = (" over" if each is not None and is_over(each) else "" for each in values)
            return [f'<td class="n{mark}">{figure(x, digits)}</td>' for mark, x in zip(marks, values, strict=True)]

        errors = {"Made": "made", "Inherited": "inherited", "Error": "error"}
        return {
            "Low": cells(self._each("low", min), math.isinf, 3),
            "High": cells(self._each("high"), math.isinf, 3),
            "Spare": cells(self._each("spare_bits", min), lambda bits: bits < 0, 4),
            **{name: cells(self._each(field), lambda x: x > self._tolerance) for name, field in errors.items()},
        }

    def graph(self, sent: Mapping[int, int]) -> str:
        """`sent` has the bytes by position in the graph."""
        sizes = [sum(sent.get(origin, 0) for origin in step.nodes) for step in self._steps]
        columns = self._measured() if any(self._rows) else {}
        columns["Sent"] = [f'<td class="n">{in_bytes(size) if size else "-"}</td>' for size in sizes]
        chips = {
            place: f'<span class="chip" style="background:{colour}">{escaped(clipped(place.name, 24))}</span>'
            for place, colour in self._colours.items()
        }
        lines, marked = [], set(self.marked)
        for number, (step, strip) in enumerate(
            zip(self._steps, drawing.edges(self._steps, self._colours), strict=True)
        ):
            source, ops = escaped(clipped(step.location, 400)), escaped(step.ops)
            shown = source if step.location.line else escaped(clipped(step.location.text, 400))
            lines.append(
                f'<tr id="moose-step-{number}" class="{"marked" * (number in marked)}"><td>{strip}</td>'
                f'<td>{chips[step.placement]}</td><td class="source" title="{source}">{shown}</td>'
                f'<td class="ops" title="{ops}">{ops}</td><td title="{step.type}">{list(step.type.shape)}</td>'
                f"{''.join(cells[number] for cells in columns.values())}</tr>"
            )
        head = "".join(f"<th>{name}</th>" for name in ("", "On", "Source", "Ops", "Shape"))
        head += "".join(f'<th class="n">{name}</th>' for name in columns)
        key = " &nbsp; ".join(f"{chip} {place.kind}" for place, chip in chips.items())
        table = f'<table class="steps"><thead><tr>{head}</tr></thead>{"".join(lines)}</table>'
        return section("Graph", f"{len(lines)} steps, without constants. &nbsp; {key}", scrolling(table))
