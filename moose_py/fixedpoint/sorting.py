"""Sorting along the first axis, by steps that do not depend on the data.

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
from moose_py.fixedpoint.arithmetic import bits_for, difference, from_bits, relabel, size_of, whole
from moose_py.fixedpoint.comparison import width
from moose_py.fixedpoint.tournament import duels, level_cost
from moose_py.ir.dtypes import int64, uint8
from moose_py.ir.limits import check_public

_MOST_RANKED = 128


def _joined(*parts: Tensor) -> Tensor:
    return concatenate([part for part in parts if len(part)] or parts[:1])


def _precedes(x: Tensor, y: Tensor) -> Tensor:
    """x < y, for keys, whose spare bit holds a difference."""
    return primitives.sign_bit(difference(x, y), width(x.dtype))


def _exchanged(lower: Tensor, upper: Tensor, skipped: int) -> tuple[Tensor, Tensor]:
    """Row i of `lower` becomes the smaller, and row `skipped` + i of `upper` the larger, wherever both exist."""
    count = min(len(lower), len(upper) - skipped)
    low, high = lower[:count], upper[skipped : skipped + count]
    change = primitives.mask(difference(high, low), _precedes(high, low))
    low, high = primitives.add(low, change, low.dtype), primitives.sub(high, change, low.dtype)
    return _joined(low, lower[count:]), _joined(upper[:skipped], high, upper[skipped + count :])


def _distances(length: int, stride: int) -> list[int]:
    """By which a merge's later layers skip ahead among the even rows."""
    return [1 << power for power in reversed(range(bits_for(stride), bits_for(length) - 1))]


def _merged(x: Tensor, stride: int) -> Tensor:
    """From classes modulo 2 * `stride`. With even and odd blocks kept apart, each layer compares two plain slices."""
    rest, blocks = x.shape[1:], len(x) // (2 * stride)
    pairs, left_over = reshape(x[: 2 * stride * blocks], (blocks, 2, stride, *rest)), x[2 * stride * blocks :]
    even, odd = (reshape(pairs[:, side], (blocks * stride, *rest)) for side in (0, 1))
    even, odd = _exchanged(_joined(even, left_over[:stride]), _joined(odd, left_over[stride:]), 0)
    for distance in _distances(len(x), stride):
        odd, even = _exchanged(odd, even, distance)
    pairs = stack([reshape(side[: blocks * stride], (blocks, stride, *rest)) for side in (even, odd)], 1)
    return _joined(reshape(pairs, (2 * stride * blocks, *rest)), even[blocks * stride :], odd[blocks * stride :])


def _ranked(x: Tensor, stride: int, count: int) -> Tensor:
    """With each class in order as far as its first `count` rows, by comparing all its pairs at once."""
    rest, size = x.shape[1:], -(-len(x) // stride)
    largest = primitives.steps((1 << size_of(x.dtype)) - 1, x.dtype)
    classes = reshape(_joined(x, broadcast_to(largest, (size * stride - len(x), *rest))), (size, stride, *rest))
    ranks = primitives.total(primitives.inject(~duels(classes, _precedes), uint8), (0,), uint8)
    wanted = literal(np.arange(min(size, count)).reshape(-1, *[1] * classes.ndim), uint8)
    chosen = primitives.mask(classes, primitives.is_zero(ranks - wanted, bits_for(size)))
    return reshape(primitives.total(chosen, (1,), x.dtype), (len(wanted) * stride, *rest))[: len(x)]


def _first_stride(x: Tensor, count: int) -> int:
    """The one whose classes it is cheapest to rank before merging."""
    costs, lanes = current_strategy().costs, math.prod(x.shape[1:])
    totals, merging = {}, 0
    for stride in (1 << power for power in range(bits_for(len(x)) + 1)):
        size = -(-len(x) // stride)
        if size == 1:
            totals[stride] = merging
        elif size <= _MOST_RANKED:
            rows, rounds = size * stride * lanes, 2 + bits_for(bits_for(size))
            elements = rows * (size + costs.product_elements * min(size, count))  # to count wins, and to pick rows
            totals[stride] = merging + level_cost(costs, x.dtype, rounds, rows * size // 2, elements)
        length = min(len(x), 2 * count * stride)
        for distance in (0, *_distances(length, stride)):
            pairs = (length // 2 - distance) * lanes
            merging += level_cost(costs, x.dtype, 1, pairs, costs.selection_elements(1) * pairs)
    return min(totals, key=totals.__getitem__)


def _smallest(x: Tensor, count: int) -> Tensor:
    """Only the first `count` rows of a class can be among them, so each merge may leave fewer for the next."""
    if not count or not x.size:
        return x[:count]
    stride = _first_stride(x, count)
    x = _ranked(x, stride, count) if stride < len(x) else x
    while stride := stride // 2:
        x = _merged(x, stride)[: count * stride]
    return x


def _keys(x: Tensor, descending: bool, extra: int) -> Tensor:
    """With a bit to spare, for filling rows that lie above every value, even one that overshoots."""
    keys = whole(x, extra + 1)
    return -keys if descending else keys


def _with_positions(x: Tensor, count: int, descending: bool) -> tuple[Tensor, int]:
    """Sorted keys that carry their position in their lowest bits, which also breaks ties; and how many bits."""
    bits = max(bits_for(len(x)), 1)
    keys = _keys(x, descending, bits)
    check_public("The positions along the axis", len(x))
    positions = relabel(literal(np.arange(len(x)).reshape(-1, *[1] * (x.ndim - 1)), int64), keys.dtype)
    return _smallest(primitives.shift(keys, bits, keys.dtype) + positions, count), bits


def order(x: Tensor, count: int, descending: bool) -> Tensor:
    keys, bits = _with_positions(x, count, descending)
    return from_bits(primitives.bits(keys, bits), int64)


def ordered(x: Tensor, count: int, descending: bool, keyed: bool) -> Tensor:
    """If `keyed`, from the network of `order`, for a caller who wants both."""
    if keyed:
        keys, bits = _with_positions(x, count, descending)
        keys = primitives.shift(keys, -bits, keys.dtype, "floor")
    else:
        keys = _smallest(_keys(x, descending, 0), count)
    keys = -keys if descending else keys
    return keys != 0 if x.dtype.is_boolean else primitives.shift(keys, 0, x.dtype, approximate=True)
