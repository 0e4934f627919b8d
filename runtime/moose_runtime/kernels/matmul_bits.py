"""This module multiplies a matrix in the 64-bit or 128-bit ring by a matrix of bits (the method of the Four Russians).

For every few elements in a row of x, the sums of all their subsets fill one or two vectors, and a permutation within
those registers picks a sum for each lane. So neither a branch nor an address depends on the bits.
"""

from __future__ import annotations

import numpy as np

from moose_runtime.kernels import ring128, threads
from moose_runtime.kernels.jit import array, compiled
from moose_runtime.kernels.vectors import LANES, PICKING_BITS, Code, Memory, Variable, VectorValue, emitted
from moose_runtime.values import UINT128, Array

_ROWS, _VECTORS = 4, 2  # of a tile
_DEPTH, _SUBSETS = 256, 1 << PICKING_BITS  # the sums for a tile's rows at that depth fit in L1
_GROUP = _ROWS * _SUBSETS  # the words of `sums` for each `PICKING_BITS` terms of a tile's rows
_IN, _OUT = array("uint64", 3), array("uint64", 3, written=True)


def _tabulate(code: Code, row: Memory, depth: VectorValue, sums: Memory) -> None:
    """Store in `sums` the sums of all subsets of each `PICKING_BITS` neighbouring elements of a row."""
    with code.range(0, depth, PICKING_BITS) as k:
        terms = [row[code.least(k + bit, depth - 1)] for bit in range(PICKING_BITS)]  # bits past the end are zero
        for first in range(0, _SUBSETS, LANES):
            total = code.spread(0)
            for bit, term in enumerate(terms):
                # Each lane stands for the subset with the number first + lane, which has a term if that bit is set.
                total += code.where((code.lanes() + first & 1 << bit).equals(0), 0, term)
            (sums + k * (_GROUP // PICKING_BITS) + first).store(total)


def _strip(
    code: Code,
    rows: int,
    sums: Memory,
    bits: Memory,
    start: VectorValue,
    depth: VectorValue,
    out: Memory,
    columns: VectorValue,
) -> None:
    """Add to a few rows of `out` the tabulated sums that the bits pick, for `depth` terms from `start` on."""
    with code.range(0, columns, _VECTORS * LANES) as first:
        lanes = [first + vector * LANES for vector in range(_VECTORS)]
        totals = [
            [Variable(code.resumed(out + columns * i + j, columns - j, start)) for j in lanes] for i in range(rows)
        ]
        with code.range(0, depth, 64) as top:
            flags = [Variable((bits + (start + top >> 6) * columns + j).load(columns - j)) for j in lanes]
            with code.range(top, code.least(depth, top + 64), PICKING_BITS) as k:
                for i, row in enumerate(totals):
                    for total, each in zip(row, flags, strict=True):
                        total.add((sums + k * (_GROUP // PICKING_BITS) + i * _SUBSETS).pick(each.get()))
                for each in flags:
                    each.set(each.get() >> PICKING_BITS)
        for i, row in enumerate(totals):
            for total, j in zip(row, lanes, strict=True):
                (out + columns * i + j).store(total.get(), columns - j)


@emitted
def _emit_multiply(code: Code, x: Memory, bits: Memory, out: Memory) -> None:
    """Write the product of words, which tabulates a few rows of x at a time and then passes over the bits."""
    (batch, rows, inner), (_, words, columns) = x.shape, bits.shape
    sums = code.scratch(_DEPTH // PICKING_BITS * _GROUP)
    with code.range(0, batch) as matrix, code.range(0, rows, _ROWS) as top, code.range(0, inner, _DEPTH) as start:
        first, height, depth = matrix * rows + top, code.least(rows - top, _ROWS), code.least(inner - start, _DEPTH)
        with code.range(0, height) as i:
            _tabulate(code, x + (first + i) * inner + start, depth, sums + i * _SUBSETS)
        for count in range(1, _ROWS + 1):  # a lookup's table is often narrower than one tile
            with code.only_if(height.equals(count)):
                _strip(code, count, sums, bits + matrix * words * columns, start, depth, out + first * columns, columns)


@compiled(_IN, _IN, _OUT)
def _multiply(x: Array, bits: Array, out: Array) -> None:
    _emit_multiply(x, bits, out)


@emitted
def _emit_carry(code: Code, sums: Memory, out: Memory) -> None:
    """Write the loop that makes 128-bit elements from sums of low words, of their upper halves, and of high words."""
    rows, _, columns = sums.shape
    with code.range(0, rows) as i, code.range(0, columns, LANES) as j:
        low, middle, high = ((sums + (i * 3 + part) * columns + j).load(columns - j) for part in range(3))
        # low - (middle << 32) is the sum of the lower halves. With `middle`, that gives the bits past 2^64.
        carry = middle + (low - (middle << 32) >> 32) >> 32
        (out + (i * columns + j) * 2).store_halves(low, high + carry, columns - j)


@compiled(_IN, array("uint64", written=True))
def _carry(sums: Array, out: Array) -> None:
    _emit_carry(sums, out)


def multiply(x: Array, bits: Array) -> Array:
    """Multiply (batch, rows, inner) by bits that are packed along `inner`, as (batch, words, columns).

    No axis is empty. A 128-bit row is multiplied as three rows of words, which `_carry` puts together again.
    """
    if x.dtype != UINT128:
        return threads.in_bands(_multiply, x, bits, x.size * bits.shape[2] // 4)
    low, high = ring128.halves(x)
    parts = np.stack([low, low >> np.uint64(32), high], axis=2)  # the sum of the middle ones tells the carry
    sums = multiply(parts.reshape(len(x), -1, x.shape[2]), bits)
    out = np.empty((*x.shape[:2], bits.shape[2]), UINT128)
    _carry(sums.reshape(-1, 3, bits.shape[2]), ring128.words(out))
    return out


@emitted
def _emit_low_bits(code: Code, y: Memory, out: Memory) -> None:
    """Write the loop of `low_bits`. An element of y is one word or two."""
    (batch, inner, width), (_, words, columns) = y.shape, out.shape
    with code.range(0, batch) as matrix, code.range(0, inner) as k, code.range(0, columns, LANES) as j:
        row, place = y + (matrix * inner + k) * width, out + (matrix * words + (k >> 6)) * columns + j
        low = Variable((row + j).load(columns - j))
        with code.only_if(columns < width):  # two words for each element
            low.set((row + j * 2).load_halves(columns - j)[0])
        place.store(code.resumed(place, columns - j, k & 63) | (low.get() & 1) << (k & 63), columns - j)


@compiled(_IN, _OUT)
def _low_bits(y: Array, out: Array) -> None:
    _emit_low_bits(y, out)


def low_bits(y: Array) -> Array:
    """Return the lowest bits of a batch of matrices, packed as `multiply` takes them."""
    out = np.empty((len(y), -(-y.shape[1] // 64), y.shape[2]), np.uint64)
    _low_bits(np.ascontiguousarray(y).view(np.uint64), out)
    return out
