"""Who learns what, and which of it looks unintended."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from moose_py.compiler.program import EVERYONE, Disclosure, Program
from moose_py.dsl.movement import MOVEMENTS
from moose_py.ir.graph import EFFECTS, Graph, Location, Node
from moose_py.ir.placements import MirroredPlacement, Placement, ReplicatedPlacement


@dataclass(frozen=True)
class Exposure:
    hosts: tuple[str, ...]
    what: str
    location: Location
    origin: int | None = None  # the move's position in the logical graph
    doubt: str = ""  # why it may be a mistake

    def __str__(self) -> str:
        return f"{', '.join(self.hosts)} learn{'s' * (len(self.hosts) == 1)} {self.what}"


def _fates(graph: Graph) -> tuple[set[Node], set[Node]]:
    """The values that are returned or saved whole, and those that go on to be shared."""
    delivered, shared = set[Node](), set[Node]()
    for node in reversed(graph.nodes):
        if isinstance(node.placement, ReplicatedPlacement):
            shared.update(node.inputs if node.op == "move" else ())
        else:
            shared.update(node.inputs if node in shared else ())
            if node.op in EFFECTS or (node in delivered and node.op in ("cast", "move", *MOVEMENTS)):
                delivered.update(each for each in node.inputs if each.type.size <= node.type.size)
    return delivered, shared


def _moves(program: Program) -> list[Exposure]:
    delivered, shared = _fates(program.logical)
    counts = {node.inputs[1] for node in program.logical.nodes if node.op == "counted"}
    counts |= {node.inputs[0] for node in counts if node.op == "move"}
    found, positions = [], {node: position for position, node in enumerate(program.logical.nodes)}
    for node, disclosures in program.disclosures_by_node.items():
        first: Disclosure = disclosures[0]
        hosts, revealed = tuple(each.host for each in disclosures), isinstance(first.source, ReplicatedPlacement)
        what, doubt = f"{first.type}, {'revealed' if revealed else 'sent in the clear'} by {first.source.name}", ""
        if node.op == "counted":
            what = "how many rows `select` keeps"
        elif node in counts:
            continue
        elif node not in delivered:
            fate = "and is shared afterwards" if node in shared else "only a step to one"
            instead = first.source.name if revealed else "a Replicated placement"
            doubt = f"It is not a result, {fate}. Should this line be on {instead}?"
        found.append(Exposure(hosts, what, node.location, positions[node], doubt))
    return found


def _constants(graph: Graph) -> list[Exposure]:
    """A line each for arrays and for what is Mirrored, since their placement may suggest that they are hidden."""
    values = Counter[tuple[Location, Placement]]()
    for node in graph.nodes:
        if node.op == "constant" and (node.type.size > 1 or isinstance(node.placement, MirroredPlacement)):
            values[node.location, node.placement] += node.type.size
    return [
        Exposure((EVERYONE,), f"{count} constant value{'s' * (count != 1)} on {place.name}", location)
        for (location, place), count in values.items()
    ]


def exposures(program: Program) -> list[Exposure]:
    return [*_moves(program), *_constants(program.logical)]
