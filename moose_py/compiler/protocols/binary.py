"""Bits of a secret. With x = c - r, where the pair knows c and the helper r, they are those of a subtraction.

The circuits run on planes: row j holds bit j of every element, 64 to a word (Mohassel and Rindal, CCS 2018).
"""

from __future__ import annotations

from moose_py.compiler.circuit import Wire
from moose_py.compiler.protocols.products import multiply
from moose_py.compiler.protocols.shares import Shared, Trio, rearranged, share, stacked
from moose_py.fixedpoint.trees import sklansky
from moose_runtime.values import Array, Layout


def _planes(x: Shared, width: int) -> tuple[Wire, Wire]:
    c, rest = x.split()
    return c.planes(width), (-rest).planes(width)


def _cells(trio: Trio, c: Wire, r: Wire) -> tuple[Shared, Shared]:
    """For each position of c - r, whether it generates a borrow, and whether it passes one on."""
    not_c, shared_r = Shared.of_pair(trio, ~c), share(trio, trio.helper, r)
    return multiply(not_c, shared_r), not_c + shared_r


def _difference(trio: Trio, c: Wire, r: Wire) -> Shared:
    return Shared.of_pair(trio, c) + Shared.of_helper(trio, r)


def _no_borrow(trio: Trio, planes: Wire) -> Shared:
    return Shared.of_pair(trio, planes.circuit.zeros(Layout("bits", (1, planes.shape[1]))))


def borrow(trio: Trio, c: Wire, r: Wire) -> Shared:
    """One row: whether c < r, for w planes of each. About 6.5w bits, in log2(w) rounds.

    Of two neighbouring blocks, only the lower one's borrow enters a product, so the other stays loose.
    """
    if not (count := c.shape[0]):
        return _no_borrow(trio, c)
    generates, passes = _cells(trio, c, r)
    passes = passes[1:]  # nothing enters the lowest block
    while count > 1:
        even = count - count % 2
        upper, lower = passes[0 : even - 1 : 2], passes[1 : even - 1 : 2]
        generates = stacked(generates[1:even:2] + multiply(upper, generates[0:even:2]), generates[even:])
        passes = stacked(multiply(upper[1:], lower).replicated, passes[even - 1 :])
        count -= even // 2
    return generates


def sign_bit(x: Shared, width: int) -> Shared:
    """One row: bit `width` - 1."""
    c, r = _planes(x, width)
    return _difference(x.trio, c[-1:], r[-1:]) + borrow(x.trio, c[:-1], r[:-1])


def is_zero(x: Shared, width: int) -> Shared:
    """One row: whether the lowest `width` bits are zero. About 4w bits, in log2(w) rounds."""
    _, same = _cells(x.trio, *_planes(x, width))
    while (count := same.layout.shape[0]) > 1:
        even, same = count - count % 2, same.replicated
        both = multiply(same[0:even:2], same[1:even:2])
        same = stacked(both.replicated, same[even:]) if count > even else both
    return same


def _rows(x: Shared, indices: Array) -> Shared:
    return rearranged("gather", [x], (len(indices), x.layout.shape[1]), axis=0, indices=indices)


def bits(x: Shared, width: int) -> Shared:
    """The lowest `width` bits, a row for each, by Sklansky's prefix circuit in 1 + log2(w) rounds."""
    c, r = _planes(x, width)
    generates, passes = _cells(x.trio, c[:-1], r[:-1])
    generates = generates.replicated
    for earlier, later, merged in sklansky(width - 1):
        upper = _rows(passes, later)
        borrows = _rows(generates, later) + multiply(upper, _rows(generates, earlier))
        generates = _rows(stacked(generates, borrows.replicated), merged)
        passes = _rows(stacked(passes, multiply(upper, _rows(passes, earlier)).replicated), merged)
    return _difference(x.trio, c, r) + stacked(_no_borrow(x.trio, c), generates)
