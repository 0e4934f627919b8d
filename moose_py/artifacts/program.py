"""A compiled computation, and all that is known of it before it runs."""

from __future__ import annotations

import os
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from moose_py.analysis.privacy.proof import Proof, prove_privacy
from moose_py.compiler.legalize import Choice
from moose_py.compiler.schedule import Link
from moose_py.compiler.target import Target
from moose_py.dsl.constants import value_of
from moose_py.dsl.tensor import Tensor
from moose_py.ir import proto
from moose_py.ir.graph import Graph, Location, Node, Type
from moose_py.ir.placements import Placement, ReplicatedPlacement
from moose_runtime.graph import Boundary, PhysicalGraph
from moose_runtime.program import digest_of, write_manifest

EVERYONE = "everyone"

# Raise this whenever `Program.disclosures` changes for some logical graph. Approvals of release 0.1.0 do not record
# what the party was told, so `moose upgrade` can take that from this code only while the version is 1.
DISCLOSURES_VERSION = 1


class Disclosure(NamedTuple):
    """A value that a host comes to see in the clear, and that was not its own."""

    host: str
    type: Type
    source: Placement
    location: Location

    def __str__(self) -> str:
        how = "revealed by" if isinstance(self.source, ReplicatedPlacement) else "sent by"
        return f"{self.host} learns {self.type}, {how} {self.source.name}"


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    logical: Graph
    target: Target
    graphs: Mapping[str, PhysicalGraph]  # by host
    rounds: int
    bytes_by_link: Mapping[Link, int]
    choices: tuple[Choice, ...] = ()

    @property
    def bytes_sent(self) -> int:
        """The payload that the hosts send each other in one run."""
        return sum(self.bytes_by_link.values())

    @cached_property
    def disclosures(self) -> list[Disclosure]:
        """Who learns what. Beyond this, everyone may know the graph, its shapes and its constants."""
        return [each for some in self.disclosures_by_node.values() for each in some]

    @cached_property
    def disclosures_by_node(self) -> dict[Node, list[Disclosure]]:
        found = {}
        for node in self.logical.nodes:
            if node.op == "counted":
                found[node] = [Disclosure(EVERYONE, node.inputs[1].type, node.placement, node.location)]
            if node.op != "move" or isinstance(node.placement, ReplicatedPlacement):
                continue
            source = node.inputs[0].placement
            knew = () if isinstance(source, ReplicatedPlacement) else source.hosts
            learners = [host for host in node.placement.hosts if host not in knew]
            if learners and value_of(Tensor(node)) is None:
                found[node] = [Disclosure(host, node.type, source, node.location) for host in learners]
        return found

    def verify(self) -> Proof:
        """Prove that the hosts' graphs show each of them no more than `disclosures` lists.

        Returns what was proved and what was assumed. Raises `PrivacyError` with the first cause and its line, if the
        proof fails. It takes time in proportion to the program's size.
        """
        judged = (self.logical, *self.graphs.values())
        if (key := (*self.graphs, *map(id, judged))) not in self._proofs:
            self._proofs[key] = prove_privacy(self.logical, self.graphs, self.target.rounding == "exact"), judged
        return self._proofs[key][0]

    @cached_property
    def _proofs(self) -> dict[Hashable, tuple[Proof, object]]:
        """Proofs by the identities of the graphs that they judge. Each keeps its graphs, so no identity is reused."""
        return {}

    @cached_property
    def layouts(self) -> dict[str, Boundary]:
        return {host: Boundary(each.layouts("argument"), each.layouts("output")) for host, each in self.graphs.items()}

    @cached_property
    def encoded_graphs(self) -> dict[str, bytes]:
        return {host: graph.to_bytes() for host, graph in self.graphs.items()}

    @cached_property
    def manifest(self) -> bytes:
        return write_manifest(str(self.target), proto.to_bytes(self.logical, locations=False), self.encoded_graphs)

    @cached_property
    def digest(self) -> bytes:
        """Names the program. It is the same on every machine, and does not depend on source locations."""
        return digest_of(self.manifest)

    def save(self, path: str | os.PathLike[str], source: bool = True) -> None:
        """Write a program file. It holds no private parameter, and without `source` no line of the user's code."""
        from moose_py.artifacts.program_file import write

        write(self, Path(path), source)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Program:
        """Read a program file of this release or an earlier one, by compiling its logical graph again."""
        from moose_py.artifacts.program_file import read

        return read(Path(path)).program

    def __repr__(self) -> str:
        return f"<Program for {', '.join(self.graphs)}: {self.rounds} rounds, {self.bytes_sent} bytes>"
