"""Reads and writes program files.

After the line `moose program 2` come sections, each with its length in eight bytes, least significant first: JSON with
the release and the lowering that wrote it, the manifest, the logical graph, and the physical graph of each party that
the manifest names, in its order. Format version 1 has no JSON.

A program is its logical graph and its target, so reading a file compiles those again. The physical graphs in the file
never run. They show what its digest stood for, and whether a file of this lowering has been altered.
"""

from __future__ import annotations

import json
import re
from dataclasses import replace
from pathlib import Path, PurePath
from typing import NamedTuple

from google.protobuf.message import DecodeError

from moose_py.compiler.pipeline import LOWERING_VERSION, Compilation
from moose_py.ir import proto
from moose_py.ir.graph import Graph, Location, Node
from moose_py.ir.mapping import map_graph
from moose_py.ir.text import printable
from moose_runtime import __version__
from moose_runtime.durable import replacing
from moose_runtime.errors import InputError, ProgramError
from moose_runtime.program import MOST_GRAPH_BYTES
from moose_runtime.protos.physical_pb2 import Manifest

MAGIC = b"moose program "
FORMAT_VERSION = 2

_MOST_HEAD_BYTES = 4 << 20  # of the JSON and of the manifest, which is also the most that a worker takes
_HEADER = re.compile(re.escape(MAGIC) + rb"(\d{1,9})\n")


class ProgramSections(NamedTuple):
    """A file's sections, as they were written."""

    release: str
    lowering: int | None  # which format version 1 does not state
    manifest: bytes
    logical: bytes
    graphs: dict[str, bytes]  # by host


def relocated(graph: Graph) -> Graph:
    """Return the graph with source locations that name no folder, and whose text is safe to print."""

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        file, line, text = node.location
        return replace(node, inputs=inputs, location=Location(printable(PurePath(file).name), line, printable(text)))

    return map_graph(Graph(graph.nodes), rule).graph


def write(program: Compilation, path: Path, source: bool = True) -> None:
    """Write a program file in one step. Without `source` it holds no line of the user's code."""
    logical = proto.to_bytes(relocated(program.logical), locations=source)
    writer = json.dumps({"release": __version__, "lowering": LOWERING_VERSION}).encode()
    sections = [writer, program.manifest, logical, *(program.encoded_graphs[host] for host in sorted(program.graphs))]
    if max(map(len, sections)) > MOST_GRAPH_BYTES:
        raise ProgramError(f"A graph in a program file takes at most {MOST_GRAPH_BYTES} bytes.")
    try:
        with replacing(path) as file:
            file.write(b"%s%d\n" % (MAGIC, FORMAT_VERSION))
            for section in sections:
                file.write(len(section).to_bytes(8, "little"))
                file.write(section)
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be written: {getattr(error, 'strerror', 'it names no file')}.") from None


def _release_and_lowering(section: bytes) -> tuple[str, int]:
    """Parse the JSON section, which says what wrote the file."""
    try:
        fields = json.loads(section)
        return str(fields["release"])[:32], int(fields["lowering"])
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        raise ProgramError("It is damaged: it does not say which release wrote it.") from None


def contents(path: Path) -> ProgramSections:
    """Return the sections of a program file. Only their lengths and the manifest's syntax are checked."""
    with path.open("rb") as file:
        size = path.stat().st_size

        def section(most: int = MOST_GRAPH_BYTES) -> bytes:
            prefix = file.read(8)
            length = int.from_bytes(prefix, "little")
            if len(prefix) < 8 or length > size - file.tell():
                raise ProgramError("It is cut short.")
            if length > most:
                raise ProgramError(f"A section takes more than {most} bytes.")
            return file.read(length)

        header = _HEADER.fullmatch(file.readline(len(MAGIC) + 10))
        if not header:
            raise ProgramError("It is not a program file, or was changed by being copied as text.")
        version = int(header[1])
        if version not in range(1, FORMAT_VERSION + 1):
            raise ProgramError(f"It has format version {version}, and this release reads up to {FORMAT_VERSION}.")
        release, lowering = _release_and_lowering(section(_MOST_HEAD_BYTES)) if version > 1 else (None, None)
        manifest = section(_MOST_HEAD_BYTES)
        try:
            message = Manifest.FromString(manifest)
        except DecodeError:
            raise ProgramError("Its manifest is not valid protobuf.") from None
        logical, graphs = section(), {party.host: section() for party in message.parties}
        if file.read(1):
            raise ProgramError("It goes on past its last graph.")
    return ProgramSections(release or message.compiler_version, lowering, manifest, logical, graphs)
