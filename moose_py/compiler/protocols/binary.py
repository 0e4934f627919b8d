"""Bits of a secret. With x = c - r, where the pair knows c and the helper r, they are those of a subtraction.

The circuits run on planes: row j holds bit j of every element, 64 to a word (Mohassel and Rindal, CCS 2018).
"""

from __future__ import annotations

from moose_py.compiler.circuit import Wire
from moose_py.compiler.protocols.comparing import borrow, equality, no_borrow
from moose_py.compiler.protocols.products import multiply
from moose_py.compiler.protocols.shares import Shared, Trio, rearranged, share, stacked
from moose_py.fixedpoint.trees import sklansky
from moose_runtime.values import Array


def _planes(x: Shared, width: int) -> tuple[Wire, Wire]:
    c, rest = x.split()
    return c.planes(width), (-rest).planes(width)


def _cells(trio: Trio, c: Wire, r: Wire) -> tuple[Shared, Shared]:
    """For each position of c - r, whether it generates a borrow, and whether it passes one on."""
    not_c, shared_r = Shared.of_pair(trio, ~c), share(trio, trio.helper, r)
    return multiply(not_c, shared_r), not_c + shared_r


def _difference(trio: Trio, c: Wire, r: Wire) -> Shared:
    return Shared.of_pair(trio, c) + Shared.of_helper(trio, r)


def sign_bit(x: Shared, width: int) -> Shared:
    """One row: bit `width` - 1."""
    c, r = _planes(x, width)
    return _difference(x.trio, c[-1:], r[-1:]) + borrow(x.trio, c[:-1], r[:-1])


def is_zero(x: Shared, width: int) -> Shared:
    """One row: whether the lowest `width` bits are zero."""
    return equality(x.trio, *_planes(x, width))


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
    return _difference(x.trio, c, r) + stacked(no_borrow(x.trio, c), generates)
