"""Rows of a table by index: in the clear, and as one server's answer to a private query."""

from __future__ import annotations

import numpy as np
from numba import boolean, int64, uint64
from numba.cpython.unsafe.numbers import trailing_zeros

from moose_runtime.errors import DomainError
from moose_runtime.kernels import ring, wide
from moose_runtime.kernels.jit import array, compiled
from moose_runtime.kernels.table import kernel
from moose_runtime.kernels.wide import add_words
from moose_runtime.values import UINT128, Array, Layout


@kernel("lookup.take")
def take(table: Array, index: Array, *, signed: bool) -> Array:
    """`index` is in a ring. A negative one counts from the end."""
    positions = ring.resize(index, dtype="uint64", signed=signed)
    positions = ring.as_signed(positions) if signed else positions
    if (outside := (positions < -len(table)) | (positions >= len(table))).any():
        message = f"An index lies outside an axis of length {len(table)}."
        raise DomainError(message, private=f"The first is {positions[outside].flat[0]}.")
    return np.asarray(np.take(table, positions.astype(np.intp), axis=0))


@kernel("lookup.point")
def point(positions: Array, *, count: int) -> Array:
    """For each position modulo `count`, a packed row with that bit alone set."""
    positions = positions % np.uint64(count)
    rows = np.zeros((len(positions), -(-count // 64)), np.uint64)
    rows[np.arange(len(positions)), positions >> 6] = np.uint64(1) << (positions & 63)
    return rows


@compiled(
    array("uint64", 2),
    array("uint64"),
    array("uint64", 2),
    int64,
    int64,
    boolean,
    boolean,
    array("uint64", 3, written=True),
)
def _sum_selected(
    table: Array, offsets: Array, selectors: Array, span: int, modulus: int, signed: bool, pairs: bool, out: Array
) -> None:
    rows, one = len(table), uint64(1)
    for element in range(len(offsets)):
        for block in range(out.shape[1]):
            start, total = int64(offsets[element]) - block * span, out[element, block]
            for word in range(selectors.shape[1]):
                flags = selectors[element, word] & (~uint64(0) >> uint64(max(64 - span, 0)))
                while flags:
                    row = (start - 64 * word - int64(trailing_zeros(flags))) & (modulus - 1)
                    flags &= flags - one
                    if signed and row >= modulus - rows:
                        row -= modulus - rows
                    if row >= rows:
                        continue
                    values = table[uint64(row)]
                    if pairs:
                        for j in range(0, len(total), 2):
                            total[j], total[j + 1] = add_words(total[j], total[j + 1], values[j], values[j + 1])
                    else:
                        for j in range(len(total)):
                            total[j] += values[j]


@kernel("lookup.answer")
def answer(table: Array, offsets: Array, selectors: Array, *, span: int, modulus: int, signed: bool) -> Array:
    """out[i, h] is the sum of table[offsets[i] - h * span - j] over the set bits j < span of selectors[i].

    Positions are modulo a power of two. Past the table's end they hold zeros, or if `signed`, the table again
    at the very end.
    """
    if len(selectors) != len(offsets) or not 0 < span <= modulus or len(table) > modulus:
        raise ValueError("the query does not fit the table")
    pairs, columns = table.dtype == UINT128, table.shape[1]
    words = wide.words(table if pairs else ring.resize(table, dtype="uint64")).reshape(len(table), columns << pairs)
    out = np.zeros((len(offsets), modulus // span, columns << pairs), np.uint64)
    _sum_selected(words, wide.words(offsets), np.ascontiguousarray(selectors), span, modulus, signed, pairs, out)
    return out.view(UINT128) if pairs else ring.resize(out, dtype=Layout.of(table).dtype)
