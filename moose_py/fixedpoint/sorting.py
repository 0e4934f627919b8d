"""Sorts along the first axis, by steps that do not depend on the data.

The network is Batcher's merge exchange (Knuth, volume 3, algorithm 5.2.2M). Rows whose positions are equal modulo a
stride form a class. With every class in order, merging them in pairs halves the stride.
"""

from __future__ import annotations

import math

import numpy as np

from moose_py.dsl.constants import literal
from moose_py.dsl.movement import broadcast_to, concatenate, reshape, stack
from moose_py.dsl.tensor import Tensor
from moose_py.dsl.tracer import current_strategy
from moose_py.fixedpoint import primitives
from moose_py.fixedpoint.arithmetic import as_whole_number, bits_for, difference, from_bits, magnitude_bits, relabel
from moose_py.fixedpoint.comparison import width
from moose_py.fixedpoint.tournament import level_cost, pairwise_wins, row_numbers
from moose_py.ir.dtypes import int64, uint8

_MOST_RANKED = 128  # rows of a class whose pairs are all compared at once


def _joined(*parts: Tensor) -> Tensor:
    """Concatenate blocks of rows, of which some may be empty."""
    return concatenate([part for part in parts if len(part)] or parts[:1])


def _precedes(x: Tensor, y: Tensor) -> Tensor:
    """Return x < y for keys, whose spare bit holds a difference."""
    return primitives.sign_bit(difference(x, y), width(x.dtype))


def _compare_exchange(lower: Tensor, upper: Tensor, skipped: int) -> tuple[Tensor, Tensor]:
    """Put the smaller value in row i of `lower` and the larger in row `skipped` + i of `upper`, wherever both exist."""
    count = min(len(lower), len(upper) - skipped)
    low, high = lower[:count], upper[skipped : skipped + count]
    change = primitives.mask(difference(high, low), _precedes(high, low))
    low, high = primitives.add(low, change, low.dtype), primitives.sub(high, change, low.dtype)
    return _joined(low, lower[count:]), _joined(upper[:skipped], high, upper[skipped + count :])


def _distances(length: int, stride: int) -> list[int]:
    """Return the distances by which the later layers of a merge skip ahead among the even rows."""
    return [1 << power for power in reversed(range(bits_for(stride), bits_for(length) - 1))]


def _merge_classes(x: Tensor, stride: int) -> Tensor:
    """Merge sorted classes modulo 2 * `stride` into sorted classes modulo `stride`.

    With even and odd blocks kept apart, each layer compares two plain slices.
    """
    rest, blocks = x.shape[1:], len(x) // (2 * stride)
    pairs, left_over = reshape(x[: 2 * stride * blocks], (blocks, 2, stride, *rest)), x[2 * stride * blocks :]
    even, odd = (reshape(pairs[:, side], (blocks * stride, *rest)) for side in (0, 1))
    even, odd = _compare_exchange(_joined(even, left_over[:stride]), _joined(odd, left_over[stride:]), 0)
    for distance in _distances(len(x), stride):
        odd, even = _compare_exchange(odd, even, distance)
    pairs = stack([reshape(side[: blocks * stride], (blocks, stride, *rest)) for side in (even, odd)], 1)
    return _joined(reshape(pairs, (2 * stride * blocks, *rest)), even[blocks * stride :], odd[blocks * stride :])


def _sort_classes(x: Tensor, stride: int, count: int) -> Tensor:
    """Sort each class as far as its first `count` rows, by comparing all its pairs at once to find their ranks."""
    rest, size = x.shape[1:], -(-len(x) // stride)
    largest = primitives.steps((1 << magnitude_bits(x.dtype)) - 1, x.dtype)
    classes = reshape(_joined(x, broadcast_to(largest, (size * stride - len(x), *rest))), (size, stride, *rest))
    # A row's rank is the number of rows in its class that precede it.
    ranks = primitives.total(primitives.inject(~pairwise_wins(classes, _precedes), uint8), (0,), uint8)
    wanted = literal(np.arange(min(size, count)).reshape(-1, *[1] * classes.ndim), uint8)
    chosen = primitives.mask(classes, primitives.is_zero(ranks - wanted, bits_for(size)))
    return reshape(primitives.total(chosen, (1,), x.dtype), (len(wanted) * stride, *rest))[: len(x)]


def _first_stride(x: Tensor, count: int) -> int:
    """Return the stride at which it is cheapest to sort classes by ranks, and to merge from there on."""
    costs, sorts = current_strategy().costs, math.prod(x.shape[1:])  # each column is sorted by itself
    totals, merging = {}, 0  # `merging` is the cost of all merges from this stride down to 1
    for stride in (1 << power for power in range(bits_for(len(x)) + 1)):
        size = -(-len(x) // stride)
        if size == 1:
            totals[stride] = merging
        elif size <= _MOST_RANKED:
            rows, rounds = size * stride * sorts, 2 + bits_for(bits_for(size))
            elements = rows * (size + costs.product_elements * min(size, count))  # to count wins, and to pick rows
            totals[stride] = merging + level_cost(costs, x.dtype, rounds, rows * size // 2, elements)
        length = min(len(x), 2 * count * stride)
        for distance in (0, *_distances(length, stride)):
            pairs = (length // 2 - distance) * sorts
            merging += level_cost(costs, x.dtype, 1, pairs, costs.selection_elements(1) * pairs)
    return min(totals, key=totals.__getitem__)


def _smallest(x: Tensor, count: int) -> Tensor:
    """Return the `count` smallest keys in order. Each merge keeps only the first `count` rows of a class."""
    if not count or not x.size:
        return x[:count]
    stride = _first_stride(x, count)
    x = _sort_classes(x, stride, count) if stride < len(x) else x
    while stride > 1:
        stride //= 2
        x = _merge_classes(x, stride)[: count * stride]
    return x


def _keys(x: Tensor, descending: bool, extra: int) -> Tensor:
    """Return keys that sort as `x` is to, with `extra` bits to spare.

    One more bit is for filling rows that lie above every value, even one that overshoots.
    """
    keys = as_whole_number(x, extra + 1)
    return -keys if descending else keys


def _with_positions(x: Tensor, count: int, descending: bool) -> tuple[Tensor, int]:
    """Return sorted keys whose lowest bits hold their position, which also breaks ties, and the count of those bits."""
    bits = max(bits_for(len(x)), 1)
    keys = _keys(x, descending, bits)
    positions = relabel(row_numbers(x, int64), keys.dtype)
    return _smallest(primitives.shift(keys, bits, keys.dtype) + positions, count), bits


def order(x: Tensor, count: int, descending: bool) -> Tensor:
    """Return the positions of the first `count` rows in sorted order. Equal rows keep their order."""
    keys, bits = _with_positions(x, count, descending)
    return from_bits(primitives.bits(keys, bits), int64)


def ordered(x: Tensor, count: int, descending: bool, keyed: bool) -> Tensor:
    """Return the first `count` rows in sorted order. If `keyed`, share the network of `order`, for a caller of both."""
    if keyed:
        keys, bits = _with_positions(x, count, descending)
        keys = primitives.shift(keys, -bits, keys.dtype, "floor")
    else:
        keys = _smallest(_keys(x, descending, 0), count)
    keys = -keys if descending else keys
    return keys != 0 if x.dtype.is_boolean else primitives.shift(keys, 0, x.dtype, approximate=True)
