"""From a graph of primitives to a circuit, and what a move between two placements means."""

from __future__ import annotations

from collections import Counter

from moose_py.compiler.outsiders import leading_moves, most_trusted, moves_to_guard, parties_of, sender_of
from moose_py.compiler.target import NETWORKS, Target
from moose_py.fixedpoint.arithmetic import size_of
from moose_py.ir.graph import Graph, Node
from moose_py.ir.mapping import Rewritten
from moose_py.ir.ops import Trait
from moose_py.protocols import clear
from moose_py.protocols.circuit import Circuit, Wire
from moose_py.protocols.clear import Site
from moose_py.protocols.replicated import guarding, rules
from moose_py.protocols.replicated.opening import reshare, reveal
from moose_py.protocols.replicated.packed_bits import PackedBits, fewest_axes, pack
from moose_py.protocols.replicated.rules import Value
from moose_py.protocols.replicated.shares import Trio, share
from moose_runtime.errors import MooseError


def _disclosed(x: Wire) -> Wire:
    """Mark the value that its hosts learn by the move that is being lowered, for the privacy verifier."""
    if x.hosts is None:
        return x
    # `Circuit.wire` would merge the marks of two moves that give a host the same value.
    return Wire(x.circuit, "disclose", (x,), {}, x.layout, x.hosts, x.circuit.origin)


def _send(site: Site, x: Wire, is_guarded: bool) -> Wire:
    sender, hosts = sender_of(site.node, site.parties), site.node.placement.hosts
    if not is_guarded:
        return _disclosed(x.sent(sender, *hosts).only(*hosts))
    if site.dtype.is_fixedpoint:
        x = guarding.clamped(x, size_of(site.dtype))
    # One receiver passes the value on to the others, so that their copies cannot differ.
    relay = most_trusted((host for host in hosts if not x.known_to(host)), site.parties)
    first_copies = _disclosed(x.sent(sender, relay).only(*hosts))
    return site.checked(first_copies.sent(relay, *hosts))


def _share(site: Site, x: Wire, is_guarded: bool) -> Value:
    trio, owner = Trio(*site.node.placement.hosts), sender_of(site.node, site.parties)
    if is_guarded and site.dtype.is_fixedpoint:
        return guarding.share_in_range(trio, owner, x, size_of(site.dtype))
    protocol = guarding.share_compared if is_guarded else share
    if site.dtype.is_boolean:
        tail = fewest_axes(x.shape)
        return PackedBits(protocol(trio, owner, pack(x, tail)), tail)
    return protocol(trio, owner, x)


def _move(site: Site, x: Value, is_guarded: bool) -> Value:
    hosts, to_shares = site.node.placement.hosts, site.node.placement.is_secret
    if isinstance(x, Wire):
        if x.known_to(*hosts):  # so it stays in the clear, even on a Replicated placement
            return x.only(*hosts)
        return (_share if to_shares else _send)(site, x, is_guarded and 0 not in x.shape)
    shares = x.words if isinstance(x, PackedBits) else x
    if to_shares:
        shares = reshare(shares, Trio(*hosts))
        return PackedBits(shares, x.tail) if isinstance(x, PackedBits) else shares
    shares = shares.replicated if len(hosts) > 1 else shares
    opened = _disclosed(site.circuit.alias([reveal(shares, host) for host in hosts]))
    if isinstance(x, PackedBits):
        return opened.unpacked(x.tail)
    # This is the first chance to notice an overflow.
    return site.checked(opened, leeway=clear.leeway(site.dtype), revealed=True)


def _follow(site: Site, x: Value, leader: Node, led: Value) -> Value:
    """Lower a guarded move of a value that has become `led` by another."""
    if not isinstance(led, Wire):
        return _move(site, led, is_guarded=False)
    copy, owner = _move(site, x, is_guarded=True), sender_of(site.node, site.parties)
    if not isinstance(copy, Wire) or copy.hosts is None:
        return copy
    witness = most_trusted((host for host in leader.placement.hosts if host != owner), site.parties)
    return guarding.agreeing(copy, led, witness, owner)


def _lower(site: Site, inputs: list[Value], is_guarded: bool) -> Value:
    if site.node.op == "move":
        return _move(site, inputs[0], is_guarded)
    if site.node.has(Trait.ON_SHARES):
        return rules.lower(site, *inputs)
    wires = [x for x in inputs if isinstance(x, Wire)]
    if len(wires) == len(inputs):
        return clear.lower(site, *wires)
    return rules.lower(site, *inputs)


def lower(legal: Rewritten, logical: Graph, target: Target, guard_outsiders: bool = True) -> Circuit:
    parties = parties_of(legal.graph)
    guarded = moves_to_guard(legal.graph) if guard_outsiders else set()
    nodes = legal.graph.nodes
    leaders = leading_moves((node for node in nodes if node in guarded), parties)
    circuit = Circuit(NETWORKS[target.network].bytes_per_round if target.network == "wan" else 0)
    uses = Counter([*(operand for node in nodes for operand in node.inputs), *leaders.values()])
    # These take only the two terms of a split, which a value finds once for all its uses.
    passed_on = {x for node in nodes if node.op not in ("digit", "polynomial") for x in node.inputs}
    values: dict[Node, Value] = {}
    leaders_first = dict.fromkeys(each for node in nodes for each in (leaders.get(node, node), node))
    for node in leaders_first:
        circuit.origin = legal.origins[node]
        site = Site(circuit, target, node, logical.nodes[circuit.origin], parties)
        inputs = [values[operand] for operand in node.inputs]
        try:
            if leader := leaders.get(node):
                value = _follow(site, inputs[0], leader, values[leader])
            else:
                value = _lower(site, inputs, node in guarded)
        except MooseError as error:  # a constant has failed a check
            error.where = error.where or str(node.location)
            raise
        # Loose parts pass through linear ops to a single use. Several uses would each have to share them.
        values[node] = value if isinstance(value, Wire) or uses[node] < 2 or node not in passed_on else value.replicated
    return circuit
