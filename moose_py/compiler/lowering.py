"""From a graph of primitives to a circuit, and what a move between two placements means."""

from __future__ import annotations

from collections import Counter

from moose_py.compiler import clear, secret
from moose_py.compiler.circuit import Circuit, Wire
from moose_py.compiler.clear import Site
from moose_py.compiler.flags import Flags, fewest_axes, pack
from moose_py.compiler.protocols.opening import reshare, reveal
from moose_py.compiler.protocols.shares import Trio, share
from moose_py.compiler.rewriter import Rewritten
from moose_py.compiler.secret import Value
from moose_py.compiler.target import NETWORKS, Target
from moose_py.ir.graph import Graph, Node
from moose_py.ir.placements import ReplicatedPlacement
from moose_py.ir.verifier import ON_SHARES
from moose_runtime.errors import MooseError


def _send(site: Site, x: Wire) -> Value:
    """A value in the clear stays so if the new placement's hosts are to know it, or all know it already."""
    owners, hosts = site.node.inputs[0].placement.hosts, site.node.placement.hosts
    sender = next((owner for owner in owners if owner in hosts), owners[0])
    if not isinstance(site.node.placement, ReplicatedPlacement) or x.known_to(*hosts):
        return x.sent(sender, *hosts).only(*hosts)
    if site.dtype.is_boolean:
        tail = fewest_axes(x.shape)
        return Flags(share(Trio(*hosts), sender, pack(x, tail)), tail)
    return share(Trio(*hosts), sender, x)


def _move(site: Site, x: Value) -> Value:
    if isinstance(x, Wire):
        return _send(site, x)
    hosts, shares = site.node.placement.hosts, x.words if isinstance(x, Flags) else x
    if isinstance(site.node.placement, ReplicatedPlacement):
        shares = reshare(shares, Trio(*hosts))
        return Flags(shares, x.tail) if isinstance(x, Flags) else shares
    shares = shares.replicated if len(hosts) > 1 else shares
    opened = site.circuit.alias([reveal(shares, host) for host in hosts])
    if isinstance(x, Flags):
        return opened.unpacked(x.tail)
    return site.checked(
        opened, leeway=clear.leeway(site.dtype), revealed=True
    )  # the first chance to notice an overflow


def _lower(site: Site, inputs: list[Value]) -> Value:
    if site.node.op == "move":
        return _move(site, *inputs)
    if site.node.op in ON_SHARES:
        return secret.lower(site, *inputs)
    wires = [x for x in inputs if isinstance(x, Wire)]
    if len(wires) == len(inputs):
        return clear.lower(site, *wires)
    return secret.lower(site, *inputs)


def lower(legal: Rewritten, logical: Graph, target: Target) -> Circuit:
    circuit = Circuit(NETWORKS[target.network].bytes_per_round if target.network == "wan" else 0)
    uses = Counter(operand for node in legal.graph.nodes for operand in node.inputs)
    # These take only the two terms of a split, which a value finds once for all its uses.
    passed_on = {x for node in legal.graph.nodes if node.op not in ("digit", "polynomial") for x in node.inputs}
    values: dict[Node, Value] = {}
    for node in legal.graph.nodes:
        circuit.origin = legal.origins[node]
        site = Site(circuit, target, node, logical.nodes[circuit.origin])
        try:
            value = _lower(site, [values[operand] for operand in node.inputs])
        except MooseError as error:  # a constant has failed a check
            error.where = error.where or str(node.location)
            raise
        # Loose parts pass through linear ops to a single use. Several uses would each have to share them.
        values[node] = value if isinstance(value, Wire) or uses[node] < 2 or node not in passed_on else value.replicated
    return circuit
