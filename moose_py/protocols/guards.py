"""These functions guard values in the clear against a sender who may cheat. Any protocol may use them."""

from __future__ import annotations

from moose_py.protocols.circuit import Wire
from moose_runtime.kernels.checks import DIGEST


def clamped(x: Wire, bits: int) -> Wire:
    """Return `x` with |x| < 2^bits. An honest host's rounding may have taken it just past that."""
    if x.kernel == "fixed.encode":  # encoding gives only values in range
        return x
    largest = x.like((1 << max(bits, 0)) - 1)
    room_above, room_below = largest - x, x + largest
    # The top bit of a room is 1 where that room is negative, and there `x` moves back by as much.
    return x + room_above * (room_above >> (x.bits - 1)) - room_below * (room_below >> (x.bits - 1))


def agreeing(x: Wire, copy: Wire, witness: str, owner: str) -> Wire:
    """Return `x`, once its hosts have seen that `owner` gave `witness` the same in `copy`. One round."""
    theirs = copy.only(witness).apply("check.digest", DIGEST).sent(witness, *sorted(x.hosts or ()))
    return x.circuit.apply("check.same", [x, x.apply("check.digest", DIGEST), theirs], x.layout, sender=owner)
