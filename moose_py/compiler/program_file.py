"""The program file.

After the line `moose program 1` come sections, each with its length in eight bytes, least significant first: the
manifest, the logical graph, and the physical graph of each party that the manifest names, in its order.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from moose_py.compiler.pipeline import compile_graph
from moose_py.compiler.program import Program
from moose_py.compiler.target import Target
from moose_py.ir import proto
from moose_py.ir.graph import Graph, Location, Node
from moose_py.ir.text import printable
from moose_runtime import __version__
from moose_runtime.errors import InputError, MooseError, ProgramError
from moose_runtime.program import MOST_GRAPH_BYTES
from moose_runtime.protos.physical_pb2 import Manifest
from moose_runtime.storage.files import replacing

MAGIC = b"moose program "
FORMAT_VERSION = 1

_HEADER = re.compile(re.escape(MAGIC) + rb"(\d{1,9})\n")


class Contents(NamedTuple):
    """What a file claims. Nothing in it is checked against the rest."""

    manifest: bytes
    compiler_version: str
    target: Target
    logical: Graph
    graphs: dict[str, bytes]  # by host


def _relocated(graph: Graph) -> Graph:
    """Without the folders of the author's machine, and with text that is safe to print."""
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        file, line, text = node.location
        location = Location(printable(PurePath(file).name), line, printable(text))
        new[node] = replace(node, inputs=tuple(new[each] for each in node.inputs), location=location)
    return Graph(tuple(new.values()))


def write(program: Program, path: Path, source: bool = True) -> None:
    logical = proto.to_bytes(_relocated(program.logical), locations=source)
    sections = [program.manifest, logical, *(program.encoded_graphs[host] for host in sorted(program.graphs))]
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


def _target(text: str) -> Target:
    options: dict[str, Any] = dict(word.partition("=")[::2] for word in text.split())
    return Target(options.pop("rounding", None), options.pop("network", None), options)


@contextmanager
def _as_damage() -> Iterator[None]:
    """Whatever was written had compiled, so these errors are not about the user's code."""
    try:
        yield
    except MooseError as error:
        raise ProgramError(f"It is damaged or altered; compile it again. ({error.message})") from None


def contents(path: Path) -> Contents:
    with path.open("rb") as file:
        size = path.stat().st_size

        def section() -> bytes:
            length = int.from_bytes(prefix := file.read(8), "little")
            if len(prefix) < 8 or length > size - file.tell():
                raise ProgramError("It is cut short.")
            if length > MOST_GRAPH_BYTES:
                raise ProgramError(f"A section takes more than {MOST_GRAPH_BYTES} bytes.")
            return file.read(length)

        if not (header := _HEADER.fullmatch(file.readline(len(MAGIC) + 10))):
            raise ProgramError("It is not a program file, or was changed by being copied as text.")
        if int(header[1]) != FORMAT_VERSION:
            raise ProgramError(f"It has format version {int(header[1])}, and this release reads {FORMAT_VERSION}.")
        try:
            message = Manifest.FromString(manifest := section())
        except DecodeError:
            raise ProgramError("Its manifest is not valid protobuf.") from None
        logical, graphs = section(), {party.host: section() for party in message.parties}
        if file.read(1):
            raise ProgramError("It goes on past its last graph.")
    with _as_damage():
        graph = _relocated(proto.from_bytes(logical))
        return Contents(manifest, message.compiler_version, _target(message.target), graph, graphs)


def _checked(stored: Contents) -> Program:
    """What is said of a program, such as who learns what, comes from its logical graph. The parties run the others."""
    if stored.compiler_version != __version__:
        raise ProgramError(f"It was compiled by release {stored.compiler_version}; compile it again by {__version__}.")
    with _as_damage():
        program = compile_graph(stored.logical, stored.target)
    if program.manifest != stored.manifest or program.encoded_graphs != stored.graphs:
        raise ProgramError("Its parties' graphs are not what its logical graph compiles to: it is damaged or altered.")
    return program


def read(path: Path) -> Program:
    try:
        return _checked(contents(path))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    except MooseError as error:
        raise ProgramError(f"{path.name}: {printable(error.message)}") from None
    except Exception as error:  # a type rule sees to it that a graph can be typed, and not that a tracer made it
        raise ProgramError(
            f"{path.name}: It is damaged: its graph does not compile ({type(error).__name__})."
        ) from None
