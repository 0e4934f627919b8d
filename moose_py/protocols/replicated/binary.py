"""Bits of a secret. With x = c - r, where the pair knows c and the helper r, they are those of a subtraction.

The circuits run on planes: row j holds bit j of every element, 64 to a word (Mohassel and Rindal, CCS 2018).
"""

from __future__ import annotations

import numpy as np

from moose_py.fixedpoint.trees import sklansky
from moose_py.protocols.circuit import Wire
from moose_py.protocols.replicated.comparing import borrow, equality, no_borrow
from moose_py.protocols.replicated.products import multiply
from moose_py.protocols.replicated.shares import Shared, Trio, rearranged, share, stacked
from moose_runtime.values import Array


def _planes(x: Shared, width: int) -> tuple[Wire, Wire]:
    c, rest = x.split()
    return c.planes(width), (-rest).planes(width)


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
    """The lowest `width` bits, a row for each. About 10w bits, in 1 + log2(w) rounds.

    The prefix circuit runs on pairs of positions, and a last step fills in between (Ladner and Fischer, 1980).
    """
    trio, (c, r) = x.trio, _planes(x, width)
    not_c, shared_r = Shared.of_pair(trio, ~c), share(trio, trio.helper, r)
    generates, passes = multiply(not_c, shared_r), not_c + shared_r

    # What two positions generate and pass on is linear in the helper's bits and in their product.
    pairs, evens = (width - 1) // 2, width // 2  # the top position sends no borrow on
    lower, upper = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    both_not_c, both_r = multiply(not_c[lower], not_c[upper]), share(trio, trio.helper, r[lower] * r[upper])
    pair_generates = generates[upper] + multiply(both_not_c, shared_r[lower]) + multiply(not_c[lower], both_r)
    pair_passes = both_r + multiply(not_c[upper], shared_r[lower]) + multiply(not_c[lower], passes[upper])
    from_odd = _prefixes(pair_generates.replicated, pair_passes.replicated)

    entering = stacked(no_borrow(trio, c), from_odd)
    from_even = generates[0 : 2 * evens : 2] + multiply(passes[0 : 2 * evens : 2], entering[:evens])
    rows = np.arange(width)
    borrows = _rows(stacked(entering, from_even.replicated), rows // 2 + rows % 2 * (pairs + 1))
    return Shared.of_pair(trio, c) + shared_r + borrows
