"""Float@Host, Fixed@Host and Fixed@Replicated, op by op."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from moose_py.analysis.faults import largest
from moose_py.analysis.probes import watches
from moose_py.analysis.replay import replay_until_fault
from moose_py.analysis.retarget import in_floats, on_hosts
from moose_py.compiler.target import Target
from moose_py.debug.blame import first_fault, on_a_step
from moose_py.debug.graphviz import to_dot
from moose_py.debug.inspection import Inspection
from moose_py.debug.measuring import Measures, OpMeasurement
from moose_py.debug.page import Chart, Presentable, prose, scrolling, section
from moose_py.debug.recommending import Recommendation, recommend
from moose_py.debug.subject import Bench, Debuggable, Subject
from moose_py.debug.tables import ReportTable, clipped, escaped, figure, in_bytes
from moose_py.dsl.computation import Computation
from moose_py.dsl.watches import Watched
from moose_py.ir.dtypes import DType
from moose_runtime.errors import ConfigurationError, DomainError, RangeError
from moose_runtime.values import Array

_ROWS_SHOWN = 40
_LEAST_TOLERANCE = 1e-18  # about the last bit of the finest dtype
_SMALL = 100  # tolerances: a result below that may be off by more than 1% of its size


class Sight(NamedTuple):
    """A watched value on Host. Past a fault it is None."""

    floats: Array | None
    fixed: Array | None


def _watched(subject: Subject) -> dict[str, Sight]:
    if not isinstance(subject.graph, Watched):
        return {}
    graph = subject.graph.watching
    nodes = watches(graph)
    runs = [replay_until_fault(graph, nodes.values(), subject.data, change).values for change in (in_floats, on_hosts)]
    return {label: Sight(*(values.get(node) for values in runs)) for label, node in nodes.items()}


class Report(Presentable):
    """`rows` has each op that computes, `errors` the worst of each result, and `fault` is None if all is well."""

    def __init__(self, subject: Subject, tolerance: float, headroom: int) -> None:
        is_number = isinstance(tolerance, int | float | np.integer | np.floating) and not isinstance(tolerance, bool)
        if not is_number or not _LEAST_TOLERANCE <= tolerance < math.inf:
            raise ConfigurationError(f"The tolerance is a positive number from {_LEAST_TOLERANCE}, not {tolerance!r}.")
        if not isinstance(headroom, int | np.integer) or isinstance(headroom, bool) or not 0 <= headroom <= 64:
            raise ConfigurationError(f"The headroom is a count of bits from 0 to 64, not {headroom!r}.")
        tolerance, headroom = float(tolerance), int(headroom)
        self.name, self.tolerance, self._subject, self._headroom = subject.name, tolerance, subject, headroom
        measures = Measures(subject)
        self.rows: list[OpMeasurement] = list(measures.rows.values())
        self.fault = first_fault(subject, measures, tolerance)
        on_shares = measures.errors(measures.on_shares)
        self.errors = {name: max(x, on_shares.get(name, 0)) for name, x in measures.errors(measures.on_host).items()}
        self.watched = _watched(subject)
        complete = measures.shadow.failure is None
        self._true = {label: measures.floats[node] for label, node in measures.results.items()} if complete else {}
        self._step = on_a_step(measures, tolerance)
        sizes = {label: largest(x) for label, x in self._true.items() if x.dtype.kind == "f" and subject.dtypes}
        self.small_results = {label: size for label, size in sizes.items() if 0 < size < min(_SMALL * tolerance, 1)}
        self._undefined = any(
            node.type.dtype.is_fixedpoint and not np.isfinite(value).all() for node, value in measures.floats.items()
        )

    @cached_property
    def recommendation(self) -> Recommendation | None:
        """The cheapest dtype that meets the tolerance on the sample, if any does. Finding it takes further runs."""
        if self._undefined:
            return None
        rows = [row for row in self.rows if row.type.dtype in self._subject.dtypes]
        magnitude = max((abs(end or 0) for row in rows for end in (row.low, row.high)), default=0)
        return recommend(self._subject, self._true, magnitude, self.tolerance, self._headroom)

    @cached_property
    def inspection(self) -> Inspection | None:
        """Of the secret program. None if a constant that does not fit keeps it from compiling."""
        try:
            return Inspection(self._subject.compiled(), self.name)
        except (RangeError, DomainError):
            return None

    def dot(self) -> str:
        return to_dot(self._subject.graph, [self.fault.origin] if self.fault else [])

    @property
    def _agreement(self) -> str:
        worst = max(self.errors.values(), default=0)
        return f"The results are within {figure(worst)} of floats, and the tolerance is {self.tolerance:g}."

    @property
    def _caution(self) -> str:
        if not self.small_results:
            return ""
        label, size = min(self.small_results.items(), key=lambda pair: pair[1])
        allowed = "all of it" if size <= self.tolerance else f"{self.tolerance / size:.0%} of that"
        return (
            f"Warning: the result {clipped(label, 60)} is at most {size:.2g}, and below 1 the tolerance is absolute, "
            f"so it allows an error of {allowed}. "
            f"If its digits matter, give a tolerance of {max(self.tolerance * size, _LEAST_TOLERANCE):.0e}."
        )

    @property
    def _advice(self) -> str:
        if not self._subject.dtypes:
            return "Nothing is in fixed point, so there is no dtype to choose."
        if (found := self.recommendation) is None:
            cause = f"{self._step}. Move it off the step" if self._step else "rescale or rearrange the values"
            cause = "a value is NaN or infinite in floats too" if self._undefined else cause
            cause = cause if self._true else "it fails in floats too"
            return f"No fixed dtype was found that meets the tolerance: {cause}."
        now = self.inspection and self.inspection.program
        change = f" in place of {' and '.join(map(str, found.replaces))}" * (found.replaces != (found.dtype,))
        return (
            f"Recommended: `{found.dtype}`{change}. On this sample it is the cheapest that meets {self.tolerance:g} "
            f"with {self._headroom} integer bits to spare: error {figure(found.error)}, {found.rounds} rounds and "
            f"{in_bytes(found.bytes_sent)}" + (f" (now {now.rounds} and {in_bytes(now.bytes_sent)})." if now else ".")
        )

    def _table(self, rows: list[OpMeasurement]) -> ReportTable:
        head = ["", "op", "low", "high", "spare", "made", "inherited", "on Host", "on shares", "source"]
        cells = [
            [
                ">" * bool(self.fault and self.fault.origin == row.origin),
                row.op,
                *(figure(each, 4) for each in (row.low, row.high, row.spare_bits)),
                *map(figure, (row.made, row.inherited, row.error, row.secret_error)),
                clipped(row.location, 70),
            ]
            for row in rows
        ]
        return ReportTable(head, cells, range(2, 9))

    def _sights(self) -> ReportTable:
        def brief(x: Array | None) -> str:
            return "-" if x is None else np.array2string(x.ravel(), 999, precision=6, threshold=4, edgeitems=2)

        rows = [[label, *map(brief, sight)] for label, sight in self.watched.items()]
        return ReportTable(["watched", "in floats", "in fixed point"], rows)

    def text(self, every_op: bool = False) -> str:
        """A long table is cut to the ops around the fault, or to the last ones, unless `every_op` is wanted."""
        origin, shown = self.fault.origin if self.fault else math.inf, len(self.rows) if every_op else _ROWS_SHOWN
        centre = sum(row.origin < origin for row in self.rows)
        start = max(min(centre - shown // 2, len(self.rows) - shown), 0)
        rows = self.rows[start : start + shown]
        part = f"ops {start + 1} to {start + len(rows)} of " * (len(rows) < len(self.rows))
        doubts = self.inspection.doubts if self.inspection else []
        parts = [
            f"{clipped(self.name, 100)}: {part}{len(self.rows)}{'' if part else ' ops'} ({self._subject.data.target})",
            str(self._table(rows)),
            *[str(self._sights())] * bool(self.watched),
            *(f"{each.headline}. {each.warning}\n  {clipped(each.location, 110)}" for each in doubts),
            str(self.fault or f"No op diverges. {self._agreement}"),
            *filter(None, [self._caution]),
            self._advice,
        ]
        return "\n\n".join(parts)

    def __repr__(self) -> str:
        return self.text()

    def _body(self) -> str:
        fault, inspection = self.fault, self.inspection
        chart = Chart(self._subject.graph, [fault.origin] if fault else [], self.rows, self.tolerance)
        verdict = f'<div class="verdict"><p><b>No op diverges.</b> {self._agreement}</p></div>'
        if fault:
            link = f' href="#moose-step-{chart.marked[0]}"' if chart.marked else ""
            verdict = (
                f'<div class="verdict bad"><p><b>{prose(fault.headline)}</b></p>'
                f"<p><a{link}><code>{escaped(fault.location)}</code></a></p><p>{prose(fault.message)}</p></div>"
            )
        return "".join(
            [
                f'<p class="aside">In floats, on Host and on shares; {escaped(self._subject.data.target)}</p>',
                verdict,
                f'<div class="verdict bad"><p>{escaped(self._caution)}</p></div>' if self.small_results else "",
                f'<div class="verdict advice"><p>{prose(self._advice)}</p></div>',
                inspection.warnings() if inspection else "",
                chart.plots(),
                chart.graph(inspection.bytes_by_origin if inspection else {}),
                section("Watched values", "", scrolling(self._sights().html())) if self.watched else "",
                inspection.sections() if inspection else "",
            ]
        )


def compare(
    computation: Debuggable,
    arguments: Any = None,
    storage_mapping: Mapping[Any, Any] | None = None,
    *,
    tolerance: float = 1e-4,
    headroom: int = 2,
    target: Target | None = None,
    rebuild: Callable[[DType], Computation] | None = None,
) -> Report:
    """Run a computation, a predictor or a program on sample data in floats, in fixed point, and on shares.

    All of it happens in this process, and nothing is saved. `arguments` is a dict by name, or a predictor's rows.
    A result may be off by `tolerance` times max(1, |true value|). The recommended dtype leaves `headroom` integer bits
    unused. If tracing depends on the dtype, give `rebuild`, which makes the computation for another.
    """
    if rebuild is not None and not callable(rebuild):
        raise ConfigurationError(f"rebuild= takes a function from a dtype to a computation, not {rebuild!r}.")
    bench = Bench(storage_mapping, target)
    again = None if rebuild is None else lambda dtype: (rebuild(dtype), arguments or {})
    return Report(Subject.of(computation, arguments, bench, again), tolerance, headroom)
