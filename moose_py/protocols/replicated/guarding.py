"""Shares the value of an outside owner who may cheat, so that it gains nothing over some honest input.

Such an owner makes two keys and one part, and gives each to two parties. It could give them different copies, so the
two compare digests. It could also share a ring element that its dtype does not hold, on which comparisons go wrong, so
the parties keep only as many of its bits as the dtype has. Every ring element is a valid integer, and every word holds
valid booleans, so those need only the comparison.
"""

from __future__ import annotations

from moose_py.protocols.circuit import Wire
from moose_py.protocols.guards import clamped
from moose_py.protocols.replicated.comparison import borrow
from moose_py.protocols.replicated.costs import ReplicatedCosts
from moose_py.protocols.replicated.products import inject
from moose_py.protocols.replicated.shares import Shared, Trio, groups_with, share
from moose_runtime.kernels.checks import DIGEST


def _after_comparing(result: Shared, given: Shared, owner: str) -> Shared:
    """Return `result`, which no party can use before it has compared both its copies of what `owner` has `given`.

    The six digests take one round, which passes while `result` is computed.
    """
    trio, circuit = given.trio, given.circuit
    copies = [*map(circuit.key, groups_with(owner, trio)), given.parts[2]]
    digests: dict[str, list[tuple[Wire, Wire]]] = {host: [] for host in trio}
    for index, copy in enumerate(copies):
        one, other = trio.holders(index)
        digest = copy.apply("check.digest", DIGEST)
        for host, peer in ((one, other), (other, one)):
            digests[host].append((digest.only(host), digest.only(peer).sent(peer, host)))

    def compared_by(host: str, part: Wire) -> Wire:
        for own, theirs in digests[host]:
            part = circuit.apply("check.same", [part, own, theirs], part.layout, sender=owner)
        return part

    return result.map(lambda part: circuit.alias([compared_by(host, part) for host in trio if part.known_to(host)]))


def share_consistently(trio: Trio, owner: str, value: Wire) -> Shared:
    """Share `value` so that the parties' copies agree. Two rounds, and 2k bits."""
    given = share(trio, owner, value)
    return _after_comparing(given, given, owner)


def share_in_range(trio: Trio, owner: str, value: Wire, bits: int, costs: ReplicatedCosts) -> Shared:
    """Share `value` so that the copies agree and |value| < 2^bits. This adds a comparison of `bits`, and 2k bits.

    The owner shares the ones' complement, in which every pattern of bits + 1 bits stands for a number in that range:
    the lower bits, less 2^bits - 1 if the top one is set. With the secret as c - r, the lower bits are those of c less
    those of r, plus 2^bits if that borrows.
    """
    bits, shape, ring = max(bits, 0), value.shape, value.dtype
    value = clamped(value, bits)
    given = share(trio, owner, value - (value >> (value.bits - 1)))
    c, r = given.as_difference()
    c_planes, r_planes = c.planes(bits + 1), r.planes(bits + 1)
    borrows = borrow(trio, c_planes[:bits], r_planes[:bits], costs)
    is_negative = borrows + Shared.of_difference(trio, c_planes[bits:], r_planes[bits:])

    def times(row: Shared, factor: int) -> Shared:
        return inject(row.only_row(), shape, ring).map(lambda part: part * factor)

    lower = Shared.of_difference(trio, c.bit_field(0, bits, ring), r.bit_field(0, bits, ring))
    return _after_comparing(lower + times(borrows, 1 << bits) - times(is_negative, (1 << bits) - 1), given, owner)
