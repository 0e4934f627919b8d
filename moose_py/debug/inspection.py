"""What can be said of a program without running it."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from moose_py.analysis.disclosures.exposure import Exposure, exposures
from moose_py.analysis.privacy.proof import Proof
from moose_py.artifacts.program import Program
from moose_py.compiler.listing import logical_listing, physical_listing
from moose_py.compiler.target import Target
from moose_py.debug.costs import Costs
from moose_py.debug.graphviz import to_dot
from moose_py.debug.page import Chart, Presentable, prose, scrolling, section
from moose_py.debug.subject import Bench, Debuggable, Subject
from moose_py.debug.tables import ReportTable, clipped, escaped, in_bytes, in_seconds
from moose_py.errors import PrivacyError
from moose_py.ir.ops import Trait
from moose_py.ir.placements import is_stand_in
from moose_py.ir.text import printable

_VERBS = {"argument": "takes", "load": "loads", "output": "gives", "save": "saves"}
_MOST_WARNINGS = 3  # at the top of a page
_PUBLIC = "Everyone may also know the graph, its shapes, all its constants, and arguments that are strings or shapes."


class Inspection(Presentable):
    def __init__(
        self, program: Program, name: str = "Program", latency: float | None = None, bandwidth: float | None = None
    ) -> None:
        self.program, self.name, self._costs = program, name, Costs(program, latency, bandwidth)
        self.lines, self.seconds = self._costs.lines, self._costs.seconds
        self.bytes_by_origin = self._costs.bytes_by_origin

    @cached_property
    def exposures(self) -> list[Exposure]:
        """Who learns what."""
        return exposures(self.program)

    @property
    def doubts(self) -> list[Exposure]:
        """The exposures that may be mistakes, which `moose approve` also shows first."""
        return [each for each in self.exposures if each.doubt]

    @cached_property
    def proof(self) -> Proof | PrivacyError:
        """What `Program.verify` proves and assumes; or its error, so that a faulty program can still be looked at."""
        try:
            return self.program.verify()
        except PrivacyError as error:
            return error

    def _proof_lists(self) -> dict[str, Sequence[str]]:
        if isinstance(proof := self.proof, PrivacyError):
            return {"Privacy could not be proved": [line.strip() for line in str(proof).splitlines()]}
        return {"What was proved": proof.proved, "What was assumed": proof.assumed}

    def logical(self) -> str:
        return logical_listing(self.program.logical)

    def physical(self, host: str) -> str:
        return physical_listing(self.program, host)

    def dot(self) -> str:
        return to_dot(self.program.logical, {each.origin for each in self.doubts})

    @property
    def summary(self) -> str:
        program, costs = self.program, self._costs
        return (
            f"{program.rounds} rounds and {in_bytes(program.bytes_sent)}: about {in_seconds(self.seconds)} on the "
            f"network, at {in_seconds(costs.latency)} a round and {costs.bandwidth / 1e6:,.4g} Mbit/s."
        )

    def _boundary(self) -> ReportTable:
        rows, parameters = [], self.program.logical.parameters
        for node in self.program.logical.nodes:
            name = node.attributes.get("name", node.attributes.get("key"))
            if (node.has(Trait.INPUT) or node.has(Trait.EFFECT)) and name not in parameters:
                rows.append([node.placement.name, _VERBS[node.op.removesuffix("_shares")], str(name), str(node.type)])
        return ReportTable(["owner", "", "name", "type"], rows)

    def _cost_table(self) -> ReportTable:
        rows = [
            [
                str(each.rounds),
                str(each.waited),
                in_bytes(each.bytes_sent),
                in_seconds(each.seconds),
                str(each.location),
            ]
            for each in self.lines
        ]
        return ReportTable(["rounds", "waited", "sent", "time", "source"], rows, range(4))

    def __str__(self) -> str:
        program, doubtful, learned = self.program, [], []
        for each in self.exposures:
            lines = [f"  {each.headline}", f"    {clipped(each.location, 110)}"]
            if each.doubt:
                doubtful += [
                    *lines,
                    textwrap.fill(each.warning, 110, initial_indent="    ! ", subsequent_indent=" " * 6),
                ]
            if each.verb == "learn":
                learned += [lines[0] + " (doubtful)" * bool(each.doubt), lines[1]]
        proof = []
        for title, sentences in self._proof_lists().items():
            proof += [f"\n{title}", *(f"  {printable(each)}" for each in sentences)]
        private = len(program.logical.parameters)
        return "\n".join(
            [
                f"{clipped(self.name, 100)}, for {', '.join(program.graphs)} ({program.target})",
                f"Digest {program.digest.hex()}",
                *(["\nDoubtful", *doubtful] if doubtful else []),
                "\nInputs and results",
                str(self._boundary()),
                *[f"  The caller also supplies {private} private parameters."] * bool(private),
                "\nWho learns what",
                *learned,
                f"  {_PUBLIC}",
                *proof,
                "\nCost by line",
                *[str(self._cost_table())] * bool(self.lines),
                f"  {self.summary}",
            ]
        )

    __repr__ = __str__

    def warnings(self) -> str:
        """Return the first doubts as HTML, and how many more there are."""
        boxes = [
            f"<p><b>{escaped(each.headline)}.</b> {escaped(each.warning)}</p>"
            f"<p><code>{escaped(each.location)}</code></p>"
            for each in self.doubts[:_MOST_WARNINGS]
        ]
        if more := len(self.doubts[_MOST_WARNINGS:]):
            boxes.append(f"<p><b>{more} more</b> under <i>Who learns what</i>.</p>")
        return "".join(f'<div class="verdict bad">{each}</div>' for each in boxes)

    def sections(self) -> str:
        """The costs and the disclosures, as HTML."""
        table, dearest = self._cost_table(), max((each.seconds for each in self.lines), default=0) or 1
        order = sorted(zip(self.lines, table.rows, strict=True), key=lambda pair: -pair[0].seconds)
        bars = [each.seconds / dearest for each, _ in order]
        costs = ReportTable(table.head, [row for _, row in order], table.numeric).html(bars)
        note = f"{self.summary} Dearest first; <i>waited</i> counts rounds on the longest chain of messages."
        rows = [[each.headline, str(each.location), each.warning] for each in self.exposures]
        learned = ReportTable(["who", "source", ""], rows).html()
        return section("Cost by line", note, scrolling(costs)) + section("Who learns what", _PUBLIC, scrolling(learned))

    def _body(self) -> str:
        chart = Chart(self.program.logical, [each.origin for each in self.doubts])
        about = f'<p class="aside">{escaped(self.program.target)}, digest {self.program.digest.hex()[:16]}</p>'
        boundary = section("Inputs and results", "", scrolling(self._boundary().html()))
        kind = "verdict bad" if isinstance(self.proof, PrivacyError) else "verdict"
        lists = (
            f"<p><b>{title}</b></p><ul>{''.join(f'<li>{prose(each)}</li>' for each in sentences)}</ul>"
            for title, sentences in self._proof_lists().items()
        )
        proof = f'<div class="{kind}">{"".join(lists)}</div>'
        return about + self.warnings() + proof + chart.graph(self.bytes_by_origin) + self.sections() + boundary


def _trusting_stand_ins(program: Program, exposure: Exposure) -> Exposure:
    """What goes to or from a placement that was moved to Host is seen by the person who moved it, and on purpose."""
    if exposure.origin is None:
        return exposure
    node = program.logical.nodes[exposure.origin]
    is_moved = any(is_stand_in(each.placement.name) for each in (node, *node.inputs))
    return replace(exposure, doubt="", advice="") if is_moved else exposure


def inspect(
    computation: Debuggable,
    arguments: Any = None,
    storage_mapping: Mapping[Any, Any] | None = None,
    *,
    target: Target | None = None,
    latency: float | None = None,
    bandwidth: float | None = None,
) -> Inspection:
    """Who learns what, and what each line costs, of a computation, a predictor or a program.

    `latency` is in seconds for a round, and `bandwidth` in bits a second for a link. They default to the target's.
    """
    subject = Subject.of(computation, arguments, Bench(storage_mapping, target))
    program = computation if isinstance(computation, Program) else subject.compiled()
    inspection = Inspection(program, subject.name, latency, bandwidth)
    if not isinstance(computation, Program):  # whose author could give a real host a stand-in's name
        inspection.exposures = [_trusting_stand_ins(program, each) for each in inspection.exposures]
    return inspection
