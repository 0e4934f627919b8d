"""This module writes a graph as protobuf, the form in which it travels and is stored, and reads it back."""

from __future__ import annotations

from hashlib import sha256

from google.protobuf.message import DecodeError

from moose_py.errors import TraceError
from moose_py.ir import logical_pb2
from moose_py.ir.dtypes import DType, Type, as_dtype
from moose_py.ir.graph import Graph, Location, Node
from moose_py.ir.limits import MOST_NODES, check_nodes, within_memory
from moose_py.ir.placements import HostPlacement, make_placement
from moose_py.ir.verifier import verify
from moose_runtime.encoding import check_encodable, has_more_fields
from moose_runtime.values import read_attributes, write_attributes

FORMAT_VERSION = 1


def to_bytes(graph: Graph, locations: bool = True) -> bytes:
    """Encode a graph. Without locations, this is the canonical encoding that a program's digest covers."""
    message = logical_pb2.LogicalGraph(format_version=FORMAT_VERSION)
    check_encodable(node.attributes for node in graph.nodes)
    placements = {placement: position for position, placement in enumerate(graph.placements)}
    for placement in placements:
        players = () if isinstance(placement, HostPlacement) else placement.hosts
        message.placements.add(kind=placement.kind, name=placement.name, players=players)
    positions = {node: position for position, node in enumerate(graph.nodes)}
    for node in graph.nodes:
        entry = message.nodes.add(
            op=node.op,
            inputs=[positions[operand] for operand in node.inputs],
            dtype=node.type.dtype.name,
            shape=node.type.shape,
            placement=placements[node.placement],
            location=logical_pb2.Location(**node.location._asdict()) if locations else None,
        )
        plain = {name: value.name if isinstance(value, DType) else value for name, value in node.attributes.items()}
        write_attributes(plain, entry.attributes)
    return message.SerializeToString(deterministic=True)


def _parse(data: bytes) -> logical_pb2.LogicalGraph:
    """Decode the message, after checking from its bytes that it does not have too many entries."""
    if has_more_fields(data, 2 * MOST_NODES + 1):  # each node may have a placement of its own
        raise TraceError(f"The graph has more than {MOST_NODES:,} ops, which is the most in one graph.")
    try:
        return logical_pb2.LogicalGraph.FromString(data)
    except DecodeError:
        raise TraceError("The graph is not valid protobuf, or nests it over 100 deep.") from None


def digest_of_bytes(data: bytes) -> bytes:
    """Return the digest that a manifest has for this graph, whichever release wrote it and whatever its ops are."""
    message = _parse(data)
    for node in message.nodes:
        node.ClearField("location")
    return sha256(message.SerializeToString(deterministic=True)).digest()


@within_memory()
def from_bytes(data: bytes) -> Graph:
    """Decode and verify a graph. The bytes may come from anyone."""
    message = _parse(data)
    if message.format_version != FORMAT_VERSION:
        raise TraceError(f"The graph has format version {message.format_version}, not {FORMAT_VERSION}.")
    check_nodes("The graph", len(message.nodes))
    placements = [make_placement(each.kind, each.name, each.players) for each in message.placements]
    nodes: list[Node] = []
    for entry in message.nodes:
        if entry.placement >= len(placements) or any(index >= len(nodes) for index in entry.inputs):
            raise TraceError(f"Node {len(nodes)} refers to something that is not defined before it.")
        attributes = read_attributes(entry.attributes)
        if "dtype" in attributes:
            attributes["dtype"] = as_dtype(attributes["dtype"])
        inputs = tuple(nodes[index] for index in entry.inputs)
        result = Type(as_dtype(entry.dtype), tuple(entry.shape))
        location = Location(entry.location.file, entry.location.line, entry.location.text)
        nodes.append(Node(entry.op, inputs, attributes, result, placements[entry.placement], location))
    return verify(Graph(tuple(nodes)))
