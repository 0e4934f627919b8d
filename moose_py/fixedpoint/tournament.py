"""Finds the largest or smallest row, and its position, by a tournament whose groups are as wide as pays.

Comparing all pairs of a group at once takes more bytes than comparing neighbours level by level, but fewer rounds.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from moose_py.dsl.constants import literal
from moose_py.dsl.movement import broadcast_to, concatenate, gather
from moose_py.dsl.tensor import Tensor
from moose_py.dsl.tracer import current_strategy
from moose_py.fixedpoint import primitives
from moose_py.fixedpoint.arithmetic import bits_for, relabel
from moose_py.fixedpoint.comparison import choose, width
from moose_py.fixedpoint.trees import Columns, fold
from moose_py.ir.costs import CostModel
from moose_py.ir.dtypes import DType, Kind, uint16, uint32, uint64
from moose_py.ir.limits import check_public

Beats = Callable[[Tensor, Tensor], Tensor]  # says where its first operand wins over its second

_WIDEST = 16  # rows in a group


def level_cost(costs: CostModel, dtype: DType, rounds: int, comparisons: int, elements: int) -> int:
    """Return, as bytes, the cost of making `comparisons` at once, and then sending `elements` in so many `rounds`."""
    comparison = costs.comparison(width(dtype))
    waiting = (comparison.rounds + rounds) * costs.network.bytes_per_round
    return waiting + comparisons * (comparison.bits // 8) + elements * dtype.bits // 8


def pairwise_wins(x: Tensor, beats: Beats) -> Tensor:
    """Return, at [j, i], whether row i beats the jth of the other rows. The earlier row wins a tie."""
    count = len(x)
    earlier, later = np.triu_indices(count, 1)
    upsets = beats(gather(x, 0, later), gather(x, 0, earlier))
    # Each pair is compared once. Its later row reads the result in `upsets`, and its earlier row in `~upsets`.
    places = np.empty((count - 1, count), np.int64)
    places[earlier, later], places[later - 1, earlier] = np.arange(2 * len(later)).reshape(2, -1)
    return gather(concatenate([upsets, ~upsets]), 0, places)


def _group_sizes(x: Tensor, columns: int) -> tuple[int, ...]:
    """Return the size of the groups at each level of the cheapest tournament."""
    costs, tournaments = current_strategy().costs, math.prod(x.shape[1:])

    def level(count: int, size: int) -> int:
        groups, pairs = -(-count // size) * tournaments, size * (size - 1) // 2
        if size == 2:
            elements = costs.selection_elements(1) * columns
        else:
            elements = costs.selection_elements(size) * columns + pairs  # gathering a pair is work too
        return level_cost(costs, x.dtype, 1 + bits_for(size - 1), groups * pairs, groups * elements)

    @cache
    def cheapest(count: int) -> tuple[int, tuple[int, ...]]:
        if count == 1:
            return 0, ()
        sizes = range(2, min(count, 2 if x.dtype.is_boolean else _WIDEST) + 1)
        rests = ((size, *cheapest(-(-count // size))) for size in sizes)
        return min((level(count, size) + cost, (size, *rest)) for size, cost, rest in rests)

    return cheapest(len(x))[1]


def _winners(columns: Columns, size: int, beats: Beats) -> Columns:
    """Return the winner of each group of `size` neighbouring rows, judged by the first column."""
    count = len(columns[0])
    if size == 2:
        even = count - count % 2
        wins = beats(columns[0][1:even:2], columns[0][0:even:2])
        chosen = ((choose(wins, x[1:even:2], x[0:even:2]), x) for x in columns)
        return tuple(concatenate([won, x[even:]]) if count > even else won for won, x in chosen)
    # Copies of the last row fill the last group, and lose their ties.
    check_public("The positions along the axis", count)
    members = np.minimum(np.arange(size)[:, None] + np.arange(0, count, size), count - 1)
    groups = [gather(x, 0, members) for x in columns]
    wins = fold(pairwise_wins(groups[0], beats), lambda a, b: a & b)
    return tuple(primitives.total(primitives.mask(x, wins), (0,), x.dtype) for x in groups)


def best(columns: Columns, beats: Beats) -> Columns:
    """Return, of each column, the first row that no other beats in the first column."""
    for size in _group_sizes(columns[0], len(columns)):
        columns = _winners(columns, size, beats)
    return tuple(x[0] for x in columns)


def row_numbers(x: Tensor, dtype: DType) -> Tensor:
    """Return the number of each row of `x`, as a constant that broadcasts with it."""
    check_public("The positions along the axis", len(x))
    return literal(np.arange(len(x)).reshape(-1, *[1] * (x.ndim - 1)), dtype)


def position_of_best(x: Tensor, beats: Beats) -> Tensor:
    """Return the position of the first row that no other beats.

    Positions stay in a narrow ring where that saves more than the rounds of widening the result.
    """
    fitting = (each for each in (uint16, uint32) if bits_for(len(x)) + 2 <= each.bits)
    costs = current_strategy().costs
    saved_bytes = 4 * costs.selection_elements(1) * x.size  # a narrow ring is at least four bytes shorter
    dtype = next(fitting, uint64) if saved_bytes > costs.widening_rounds * costs.network.bytes_per_round else uint64
    position = best((x, broadcast_to(row_numbers(x, dtype), x.shape)), beats)[1]
    if dtype == uint64:
        return position
    # As fixed point with a spare top bit, the position widens without a comparison.
    return relabel(relabel(position, DType(Kind.FIXED, dtype.bits, integ=dtype.bits - 2)), uint64)
