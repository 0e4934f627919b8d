"""A compilation is what the compiler makes of a logical graph."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from moose_py.compiler.legalize import MethodChoice
from moose_py.compiler.schedule import Link
from moose_py.compiler.target import Target
from moose_py.ir import proto
from moose_py.ir.graph import Graph
from moose_runtime.graph import Boundary, PhysicalGraph
from moose_runtime.program import digest_of, write_manifest


@dataclass(frozen=True, eq=False, repr=False)
class Compilation:
    """A logical graph, the physical graph of each host, and what running those costs."""

    logical: Graph
    target: Target
    graphs: Mapping[str, PhysicalGraph]  # by host
    rounds: int
    bytes_by_link: Mapping[Link, int]
    choices: tuple[MethodChoice, ...] = ()

    @property
    def bytes_sent(self) -> int:
        """Return the bytes of payload that the hosts send each other in one run."""
        return sum(self.bytes_by_link.values())

    @cached_property
    def layouts(self) -> dict[str, Boundary]:
        """Return the layouts of each host's arguments and outputs."""
        return {host: Boundary(each.layouts("argument"), each.layouts("output")) for host, each in self.graphs.items()}

    @cached_property
    def encoded_graphs(self) -> dict[str, bytes]:
        """Return each host's physical graph as protobuf."""
        return {host: graph.to_bytes() for host, graph in self.graphs.items()}

    @cached_property
    def manifest(self) -> bytes:
        """Return the manifest, which holds the target and the digest of every graph."""
        return write_manifest(str(self.target), proto.to_bytes(self.logical, locations=False), self.encoded_graphs)

    @cached_property
    def digest(self) -> bytes:
        """Return the program's name, a SHA-256. It is the same on every machine, and ignores source locations."""
        return digest_of(self.manifest)
