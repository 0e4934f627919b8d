"""Sorting along the first axis by Batcher's bitonic network (1968), whose steps do not depend on the data."""

from __future__ import annotations

import numpy as np

from moose_py.dsl.constants import literal
from moose_py.dsl.movement import broadcast_to, concatenate, reshape
from moose_py.dsl.tensor import Tensor
from moose_py.fixedpoint import primitives
from moose_py.fixedpoint.arithmetic import bits_for, difference, from_bits, relabel, size_of, whole
from moose_py.ir.dtypes import int64


def _exchange(x: Tensor, span: int, mirrored: bool, lower_only: bool = False) -> Tensor:
    """In each block of 2 * span rows, put the smaller of each pair in the lower half."""
    rows, rest = len(x), x.shape[1:]
    blocks, partial = divmod(rows, 2 * span)
    if partial > span or (partial and lower_only):  # fill the last block with rows that stay at its end
        largest = primitives.steps((1 << size_of(x.dtype)) - 1, x.dtype)
        x, blocks = concatenate([x, broadcast_to(largest, (2 * span - partial, *rest))]), blocks + 1
    halves = reshape(x[: blocks * 2 * span], (blocks, 2, span, *rest))
    order = slice(None, None, -1 if mirrored else 1)
    lower, upper = halves[:, :1], halves[:, 1:, order]
    change = primitives.mask(difference(upper, lower), upper < lower)
    lower = primitives.add(lower, change, x.dtype)
    if lower_only:
        return reshape(lower, (blocks * span, *rest))
    upper = primitives.sub(upper, change, x.dtype)[:, :, order]
    done = reshape(concatenate([lower, upper], 1), (blocks * 2 * span, *rest))
    return done[:rows] if len(done) >= rows else concatenate([done, x[len(done) :]])


def _smallest(x: Tensor, count: int) -> Tensor:
    """Once sorted blocks hold `count` rows, merging two keeps only the smaller half."""
    span = 1
    while span < len(x):
        enough = span >= count
        x = _exchange(x, span, mirrored=True, lower_only=enough)
        for level in reversed(range(span.bit_length() - 1)):
            x = _exchange(x, 1 << level, mirrored=False)
        span *= 1 if enough else 2
    return x[:count]


def _keys(x: Tensor, descending: bool, extra: int) -> Tensor:
    """With a bit to spare, for filling rows that lie above every value, even one that overshoots."""
    keys = whole(x, extra + 1)
    return -keys if descending else keys


def _with_positions(x: Tensor, count: int, descending: bool) -> tuple[Tensor, int]:
    """Sorted keys that carry their position in their lowest bits, which also breaks ties; and how many bits."""
    bits = max(bits_for(len(x)), 1)
    keys = _keys(x, descending, bits)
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
