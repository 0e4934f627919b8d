"""A program is named by the digest of its manifest, which lets each host check that a graph belongs to it."""

from __future__ import annotations

from collections.abc import Mapping
from hashlib import sha256
from typing import NamedTuple

from google.protobuf.message import DecodeError

from moose_runtime.errors import ProgramError
from moose_runtime.graph import Boundary, PhysicalGraph
from moose_runtime.protos.physical_pb2 import Manifest

FORMAT_VERSION = 1
MOST_GRAPH_BYTES = 1 << 30

# A digest must follow the graphs and not the release. The first release put its number into every manifest, so all
# later ones repeat that number. A program that compiles to the same graphs then keeps its digest and its approvals.
_COMPILER_VERSION = "0.1.0"


def digest_of(data: bytes) -> bytes:
    """Return the SHA-256 of `data`."""
    return sha256(data).digest()


def write_manifest(target: str, logical: bytes, graphs: Mapping[str, bytes]) -> bytes:
    """Return the encoded manifest of a program, from its encoded logical graph and each host's encoded graph."""
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        compiler_version=_COMPILER_VERSION,
        target=target,
        logical_digest=digest_of(logical),
        parties=[Manifest.Party(host=host, graph_digest=digest_of(graphs[host])) for host in sorted(graphs)],
    )
    return manifest.SerializeToString(deterministic=True)


def open_graph(digest: bytes, manifest: bytes, host: str, data: bytes) -> PhysicalGraph:
    """Decode `data`, provided that it is `host`'s graph in the program called `digest`."""
    if digest_of(manifest) != digest:
        raise ProgramError("The program does not match its digest.")
    try:
        message = Manifest.FromString(manifest)
    except DecodeError:
        raise ProgramError("The program's manifest is not valid protobuf.") from None
    if message.format_version != FORMAT_VERSION:
        raise ProgramError(
            f"The program has format version {message.format_version}, and this release reads {FORMAT_VERSION}."
        )
    if Manifest.Party(host=host, graph_digest=digest_of(data)) not in message.parties:
        raise ProgramError(f"The graph is not the one that the program gives to {host}.")
    if (graph := PhysicalGraph.from_bytes(data)).host != host:
        raise ProgramError(f"The graph that the program gives to {host} names another host as its own.")
    return graph


class EncodedProgram(NamedTuple):
    """A program as far as a launch needs it, for a job or a repair, neither of which has arguments or outputs."""

    digest: bytes
    manifest: bytes
    encoded_graphs: dict[str, bytes]
    layouts: dict[str, Boundary]
