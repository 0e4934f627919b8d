"""Batches of matrix products modulo 2^64.

Few CPUs multiply 64-bit vector lanes quickly, but with a = a0 + 2^32 a1 and b alike,
ab = a0 b0 + 2^32 (a0 b1 + a1 b0). The first term is one widening multiply, and the bracket, needed only
modulo 2^32, is one 32-bit multiply of a by b with its halves swapped.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types, uint64
from numba.core import cgutils

from moose_runtime.kernels.jit import array, compiled, has_feature, intrinsic
from moose_runtime.values import Array

# A tile's row is one vector, with two accumulators: 20 of AVX-512's 32 registers, or 10 of AVX2's 16.
_ROWS, _COLUMNS = (10, 8) if has_feature("avx512f") else (5, 4)
_DEPTH, _HEIGHT = 2048 // _COLUMNS, 60  # a panel of the right operand stays in L1, and a block of the left one in L2
_IN, _OUT = array("uint64", 3), array("uint64", 3, written=True)


@intrinsic
def _tile_product(typing_context: Any, left: Any, right: Any, depth: Any, tile: Any) -> Any:
    """tile = left.T @ right, for `left` packed as (depth, rows) and `right` as (depth, columns)."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word, index = ir.IntType(64), ir.IntType(32)
        words, halves = ir.VectorType(word, _COLUMNS), ir.VectorType(index, 2 * _COLUMNS)
        left, right, tile = (
            context.make_array(signature.args[i])(context, builder, arguments[i]).data for i in (0, 1, 3)
        )
        right, tile = (builder.bitcast(pointer, words.as_pointer()) for pointer in (right, tile))

        def low(vector: Any) -> Any:
            return builder.and_(vector, words([0xFFFFFFFF] * _COLUMNS))

        def accumulate(slot: Any, a: Any, b: Any) -> None:
            builder.store(builder.add(builder.load(slot), builder.mul(a, b)), slot)

        straight = [cgutils.alloca_once_value(builder, words(None)) for _ in range(_ROWS)]
        crossed = [cgutils.alloca_once_value(builder, halves(None)) for _ in range(_ROWS)]
        with cgutils.for_range(builder, arguments[2]) as loop:
            b = builder.load(builder.gep(right, [loop.index]), align=8)
            b_halves = builder.bitcast(b, halves)
            swapped = builder.shuffle_vector(b_halves, b_halves, halves([i ^ 1 for i in range(2 * _COLUMNS)]))
            column = builder.gep(left, [builder.mul(loop.index, word(_ROWS))])
            for row in range(_ROWS):
                a = builder.insert_element(words(None), builder.load(builder.gep(column, [word(row)])), index(0))
                a = builder.shuffle_vector(a, a, ir.VectorType(index, _COLUMNS)(None))
                accumulate(straight[row], low(a), low(b))
                accumulate(crossed[row], builder.bitcast(a, halves), swapped)
        for row in range(_ROWS):
            pairs, half = builder.bitcast(builder.load(crossed[row]), words), words([32] * _COLUMNS)
            bracket = builder.shl(builder.add(pairs, builder.lshr(pairs, half)), half)
            total = builder.add(builder.load(straight[row]), bracket)
            builder.store(total, builder.gep(tile, [word(row)]), align=8)
        return context.get_dummy_value()

    return types.none(left, right, types.int64, tile), generate


@compiled(_IN, _IN, _OUT)
def _tiled(x: Array, y: Array, out: Array) -> None:
    rows, inner, columns = x.shape[1], x.shape[2], y.shape[2]
    # Rows and columns past the edge hold stale values, whose results are not stored.
    left = np.zeros((_HEIGHT // _ROWS, min(inner, _DEPTH), _ROWS), np.uint64)
    right = np.zeros((-(-columns // _COLUMNS), min(inner, _DEPTH), _COLUMNS), np.uint64)
    tile = np.empty((_ROWS, _COLUMNS), np.uint64)
    for batch in range(x.shape[0]):
        for start in range(0, inner, _DEPTH):
            depth = min(_DEPTH, inner - start)
            for k in range(depth):
                for j in range(columns):
                    right[uint64(j // _COLUMNS), k, uint64(j % _COLUMNS)] = y[batch, uint64(start + k), j]
            for top in range(0, rows, _HEIGHT):
                height = min(_HEIGHT, rows - top)
                for i in range(height):
                    strip, slot = left[i // _ROWS], uint64(i % _ROWS)
                    for k in range(depth):
                        strip[k, slot] = x[batch, uint64(top + i), uint64(start + k)]
                for first in range(0, columns, _COLUMNS):
                    for i in range(0, height, _ROWS):
                        _tile_product(left[i // _ROWS], right[first // _COLUMNS], depth, tile)
                        for row in range(min(_ROWS, height - i)):
                            for j in range(min(_COLUMNS, columns - first)):
                                out[batch, uint64(top + i + row), uint64(first + j)] += tile[row, j]


@compiled(_IN, _IN, _OUT)
def _by_rows(x: Array, y: Array, out: Array) -> None:
    for batch in range(x.shape[0]):
        for i in range(x.shape[1]):
            if y.shape[2] == 1:
                total = uint64(0)
                for k in range(x.shape[2]):
                    total += x[batch, i, k] * y[batch, k, 0]
                out[batch, i, 0] = total
            else:
                for k in range(x.shape[2]):
                    a = x[batch, i, k]
                    for j in range(y.shape[2]):
                        out[batch, i, j] += a * y[batch, k, j]


def multiply(x: Array, y: Array) -> Array:
    """(batch, rows, inner) by (batch, inner, columns)."""
    out = np.zeros((*x.shape[:2], y.shape[2]), np.uint64)
    worth_packing = x.shape[1] >= 4 and y.shape[2] > 1
    (_tiled if worth_packing else _by_rows)(np.ascontiguousarray(x), np.ascontiguousarray(y), out)
    return out
