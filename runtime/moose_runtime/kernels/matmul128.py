"""Batches of matrix products modulo 2^128, each (batch, rows, inner) by (batch, inner, columns) with `inner` above 0.

With x = a + 2^64 b and y = c + 2^64 d, xy = ac + 2^64 (ad + bc). The bracket is a product modulo 2^64. Only ac is
needed in full: a and c are cut into three signed digits, whose nine products come from six exact float64 BLAS products
by Karatsuba's identity.
"""

from __future__ import annotations

from itertools import product

import numpy as np
from numba import int64, uint64

from moose_runtime.kernels import matmul64, wide
from moose_runtime.kernels.jit import array, compiled
from moose_runtime.kernels.vectors import LANES, LINE, Code, Memory, Value, emitted
from moose_runtime.kernels.wide import add_words, multiply_words
from moose_runtime.values import UINT128, Array

_DIGIT = 21  # bits; the top digit has one more, so a sum of two lies within ±3 * 2^20
_DEPTH = 896  # so many products of such sums stay below 2^53
_BLAS_FROM = 16  # in every dimension; below it, converting costs more than BLAS saves
_STREAMS = 16  # rows of y that are read side by side

_IN, _OUT = array("uint64", 3), array("uint64", 3, written=True)
_FLAT_IN, _FLAT_OUT = array("uint64"), array("uint64", written=True)


@compiled(_IN, _IN, _OUT)
def _directly(x: Array, y: Array, out: Array) -> None:
    inner, one = y.shape[1], uint64(1)
    step = _STREAMS if y.shape[2] > LINE else inner
    for batch in range(x.shape[0]):
        for i in range(x.shape[1]):
            for start in range(0, inner, step):
                for column in range(0, y.shape[2], 2):
                    j = uint64(column)
                    low, high = out[batch, i, j], out[batch, i, j + one]
                    for k in range(uint64(start), uint64(min(start + step, inner))):
                        term_low, term_high = multiply_words(
                            x[batch, i, k + k], x[batch, i, k + k + one], y[batch, k, j], y[batch, k, j + one]
                        )
                        low, high = add_words(low, high, term_low, term_high)
                    out[batch, i, j], out[batch, i, j + one] = low, high


@emitted
def _emit_split(code: Code, x: Memory, low_at: Value, digits: Memory, halves: Memory) -> None:
    groups, _, size = halves.shape
    with code.range(0, groups) as group, code.range(0, size, LANES) as i:
        at, count = group * size + i, size - i
        low, high = (x + at * 2).load_halves(count)
        (halves + (group * 2 + low_at) * size + i).store(low, count)
        (halves + (group * 2 + (low_at ^ 1)) * size + i).store(high + (low >> 63), count)  # `low` is read as signed
        middle = low.signed_shift(_DIGIT) + (low >> _DIGIT - 1 & 1)
        d0, d1 = ((each << 64 - _DIGIT).signed_shift(64 - _DIGIT) for each in (low, middle))
        d2 = (middle - d1).signed_shift(_DIGIT)
        for plane, vector in enumerate([d0, d1, d2, d0 + d1, d0 + d2, d1 + d2]):
            (digits + groups * size * plane + at).store(vector.to_floats(), count)


@compiled(_FLAT_IN, int64, _FLAT_OUT, _OUT)
def _split_into(x: Array, low_at: int, digits: Array, halves: Array) -> None:
    _emit_split(x, low_at, digits, halves)


def _split(x: Array, groups: int, low_at: int) -> tuple[Array, Array]:
    """The six matrices for BLAS, and for each of `groups` parts of `x`, its low words before or after its high ones."""
    digits, halves = np.empty((6, *x.shape)), np.empty((groups, 2, x.size // groups), np.uint64)
    _split_into(wide.words(x), low_at, wide.words(digits), halves)
    return digits, halves


@emitted
def _emit_join(code: Code, products: Memory, bracket: Memory, out: Memory) -> None:
    (size,), mask = bracket.shape, (1 << _DIGIT) - 1
    with code.range(0, size, LANES) as i:
        p0, p1, p2, p01, p02, p12 = ((products + size * plane + i).load(size - i).from_floats() for plane in range(6))
        c1 = p01 - p0 - p1 + p0.signed_shift(_DIGIT)
        c2 = p02 - p0 - p2 + p1 + c1.signed_shift(_DIGIT)
        c3 = p12 - p1 - p2 + c2.signed_shift(_DIGIT)
        low = p0 & mask | (c1 & mask) << _DIGIT | (c2 & mask) << 2 * _DIGIT | c3 << 3 * _DIGIT
        high = c3.signed_shift(64 - 3 * _DIGIT) + (p2 << 4 * _DIGIT - 64) + (bracket + i).load(size - i)
        (out + i * 2).store_halves(low, high, size - i)


@compiled(_FLAT_IN, _FLAT_IN, _FLAT_OUT)
def _join(products: Array, bracket: Array, out: Array) -> None:
    _emit_join(products, bracket, out)


def _by_digits(x: Array, y: Array) -> Array:
    (batch, rows, inner), columns = x.shape, y.shape[2]
    (x_digits, x_halves), (y_digits, y_halves) = _split(x, batch * rows, 0), _split(y, batch, 1)
    bracket = matmul64.multiply(x_halves.reshape(batch, rows, 2 * inner), y_halves.reshape(batch, 2 * inner, columns))
    out = np.empty(bracket.shape, UINT128)
    _join(wide.words(x_digits @ y_digits), bracket.reshape(-1), wide.words(out))
    return out


def _parts(size: int, most: int) -> list[slice]:
    step = -(-size // -(-size // most))
    return [slice(start, start + step) for start in range(0, size, step)]


def multiply(x: Array, y: Array) -> Array:
    (batch, rows, inner), columns = x.shape, y.shape[2]
    if min(rows, inner, columns) < _BLAS_FROM:
        words = np.zeros((batch, rows, 2 * columns), np.uint64)
        _directly(np.ascontiguousarray(x).view(np.uint64), np.ascontiguousarray(y).view(np.uint64), words)
        return words.view(UINT128)
    # Digits take four times the room of an operand, so they are made for one block at a time.
    side, out = min(max(2 * inner, 128), 512), np.empty((batch, rows, columns), UINT128)
    matrices = max(128**3 // (rows * inner * columns), 1)
    for n, i, j, k in product(
        _parts(batch, matrices), _parts(rows, side), _parts(columns, side), _parts(inner, _DEPTH)
    ):
        block = _by_digits(x[n, i, k], y[n, k, j])
        out[n, i, j] = wide.add(out[n, i, j], block) if k.start else block
    return out
