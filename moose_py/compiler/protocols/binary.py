"""Bits of a secret. With x = c - r, where the pair knows c and the helper r, they are those of a subtraction.

The circuits run on planes: row j holds bit j of every element, 64 to a word (Mohassel and Rindal, CCS 2018).
"""

from __future__ import annotations

import numpy as np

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


def _prefixes(generates: Shared, passes: Shared) -> Shared:
    """Whether each run of blocks from the lowest up generates a borrow, by Sklansky's circuit."""
    count = generates.layout.shape[0]
    for level, (earlier, later, merged) in enumerate(sklansky(count)):
        upper = _rows(passes, later)
        borrows = _rows(generates, later) + multiply(upper, _rows(generates, earlier))
        generates = _rows(stacked(generates, borrows.replicated), merged)
        done = int((later < 2 << level).sum())  # nothing enters a run that has reached the lowest block
        both = multiply(upper[done:], _rows(passes, earlier[done:]))
        passes = _rows(stacked(passes, both.replicated), merged - done * (merged >= count))
    return generates


def bits(x: Shared, width: int) -> Shared:
    """The lowest `width` bits, a row for each. About 12w bits, in 2 + log2(w) rounds.

    The prefix circuit runs on pairs of positions, and a last step fills in between (Ladner and Fischer, 1980).
    """
    c, r = _planes(x, width)
    generates, passes = _cells(x.trio, c, r)
    even, odd = width // 2 * 2, (width - 1) // 2 * 2  # positions 0 to w - 2 send a borrow on
    lower, upper = generates[0:even:2].replicated, passes[1:odd:2]
    pairs = generates[1:odd:2] + multiply(upper, lower[: odd // 2])
    from_odd = _prefixes(pairs.replicated, multiply(upper, passes[0:odd:2]).replicated)
    from_even = lower[1:] + multiply(passes[2:even:2], from_odd[: max(even // 2 - 1, 0)])
    borrows = stacked(no_borrow(x.trio, c), from_odd, lower[:1], from_even.replicated)
    rows = np.arange(width)
    return passes + Shared.of_pair(x.trio, c.like(-1)) + _rows(borrows, rows // 2 + rows % 2 * (odd // 2 + 1))
