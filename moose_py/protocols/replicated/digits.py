"""A secret's digits, for nothing: with x = c - r, each is a field of c's bits less the same field of r's.

No borrow passes between such digits, so they may be negative, but together they still make up x.
"""

from __future__ import annotations

from moose_py.protocols.circuit import Wire
from moose_py.protocols.replicated.shares import Shared
from moose_py.protocols.replicated.truncation import below


def field(x: Wire, low: int, high: int, ring: str) -> Wire:
    """Bits `low` to `high` - 1, as a number in `ring`."""
    return (x << (x.bits - high) >> (x.bits - high + low)).resized(ring)


def digit(x: Shared, low: int, high: int, ring: str, exact: bool) -> Shared:
    """An `exact` digit is the field of x's own bits, and takes a comparison for the borrow at each of its ends."""
    trio, (c, rest) = x.trio, x.split()
    result = Shared.of_pair(trio, field(c, low, high, ring)) - Shared.of_helper(trio, field(-rest, low, high, ring))
    if exact and low:
        result -= below(trio, c, -rest, low, ring)
    if exact and high < c.bits:
        result += below(trio, c, -rest, high, ring).map(lambda borrow: borrow * (1 << high - low))
    return result
