"""This module multiplies matrices modulo 2^128, as (batch, rows, inner) by (batch, inner, columns), none of them 0.

With x = a + 2^64 b and y = c + 2^64 d, xy = ac + 2^64 (ad + bc). The bracket is needed only modulo 2^64, and takes one
multiplication as (a + c)(b + d) - ab - cd, where the last two terms belong to a row or to a column alone. For ac, the
words are read as polynomials of three digits, and multiplied at five points (Toom-Cook), exactly, in float64.
"""

from __future__ import annotations

import numpy as np
from numba import uint64

from moose_runtime.kernels import threads
from moose_runtime.kernels.jit import array, compiled, has_feature
from moose_runtime.kernels.ring128 import add_words, multiply_words
from moose_runtime.kernels.vectors import LANES, LINE, Code, Memory, SumOfProducts, Variable, VectorValue, emitted
from moose_runtime.values import Array

_DIGIT, _MASK = 22, (1 << 22) - 1
_POINTS, _PARTS = 5, 7  # an element's parts are its values at the points, and its two words
_THIRD = pow(3, -1, 1 << 64)  # multiplying by it divides a multiple of 3 exactly
_DEPTH = 48  # a panel of y stays in L1; values lie below 9 * 2^20, so 101 products would still sum exactly
_HEIGHT = 192  # a block of x stays in L2
_ROWS = 3 if has_feature("avx512dq") else 1  # of a tile, which is one vector wide, and whose sums stay in registers
_STREAMS = 16  # rows of y that are read side by side
_IN, _OUT = array("uint64", 3), array("uint64", 3, written=True)


@compiled(_IN, _IN, _OUT)
def _directly(x: Array, y: Array, out: Array) -> None:
    """Add the product to `out` by the schoolbook method. Each element is two words of the last axis."""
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


def _take_apart(source: Memory, count: VectorValue, own: SumOfProducts, parts: Memory, stride: int) -> None:
    """Store the parts of one vector of elements, and add the products of their two words to `own`."""
    low, high = source.load_halves(count)
    d0, d1, d2 = low & _MASK, low >> _DIGIT & _MASK, low >> 2 * _DIGIT
    values = d0, d0 + d2 + d1, d0 + d2 - d1, d0 - d1 * 2 + d2 * 4, d2  # at 0, 1, -1, -2 and infinity
    for part, vector in enumerate([*(value.to_floats() for value in values), low, high]):
        (parts + part * stride).store(vector)
    own.add(low, high)


def _interpolate(
    at_0: VectorValue, at_1: VectorValue, at_minus_1: VectorValue, at_minus_2: VectorValue, c4: VectorValue
) -> tuple[VectorValue, VectorValue]:
    """Return the low and the high word of c0 + c1 t + ... + c4 t^4 at t = 2^_DIGIT.

    The arguments are that polynomial's values at 0, 1, -1 and -2, and at infinity, where it is c4.
    """
    odd = (at_1 - at_minus_1).signed_shift(1)  # c1 + c3
    c2 = at_minus_1 + odd - at_0 - c4
    c3 = (at_minus_1 - at_0 - (at_minus_2 - at_1) * _THIRD).signed_shift(1) + c4 * 2
    carried = odd - c3 + (at_0 >> _DIGIT)  # c1, with the carry from c0
    upper = c2 + (carried >> _DIGIT)
    low = at_0 & _MASK | (carried & _MASK) << _DIGIT | upper << 2 * _DIGIT
    return low, (upper >> 64 - 2 * _DIGIT) + (c3 << 3 * _DIGIT - 64) + (c4 << 4 * _DIGIT - 64)


def _tile(code: Code, rows: Memory, panel: Memory, depth: VectorValue) -> list[tuple[VectorValue, VectorValue]]:
    """Return the low and the high words of a tile, row by row. The terms ab and cd are yet to be subtracted.

    `rows` holds the parts of a few rows of x, and `panel` those of one vector's width of y, each `depth` terms deep. a,
    b, c and d are the words that the module's docstring names.
    """
    totals = [([Variable(code.spread(0)) for _ in range(_POINTS)], SumOfProducts(code.spread(0))) for _ in range(_ROWS)]
    with code.range(0, depth) as k:
        *values, c, d = ((panel + (k * _PARTS + part) * LANES).load() for part in range(_PARTS))
        column = (rows + k).pinned()
        for row, (points, bracket) in enumerate(totals):
            *factors, a, b = (column[(row * _PARTS + part) * _DEPTH] for part in range(_PARTS))
            for point, factor, value in zip(points, factors, values, strict=True):
                point.add_float_product(factor, value)
            bracket.add(a + c, b + d)
    words = [_interpolate(*(point.get().from_floats() for point in points)) for points, _ in totals]
    return [(low, high + bracket.get()) for (low, high), (_, bracket) in zip(words, totals, strict=True)]


@emitted
def _emit_in_tiles(code: Code, x: Memory, y: Memory, out: Memory, scratch: Memory) -> None:
    """Write the blocked product, which takes a block of x and a panel of y apart and then multiplies them by tiles.

    `row_terms` and `column_terms` are the sums of ab and of cd. `width` counts words, and `count` elements.
    """
    (batch, rows, _), (_, inner, width), block = x.shape, y.shape, scratch.aligned()
    panel, row_terms = code.scratch(_DEPTH * _PARTS * LANES), code.scratch(_HEIGHT + _ROWS)
    with code.range(0, batch) as matrix, code.range(0, rows, _HEIGHT) as top, code.range(0, inner, _DEPTH) as start:
        first, height, depth = matrix * rows + top, code.least(rows - top, _HEIGHT), code.least(inner - start, _DEPTH)
        # Past the edge the last row is made again, so a tile reads all its places before it writes any.
        with code.range(0, height + (_ROWS - 1)) as i:
            own, row = SumOfProducts(code.spread(0)), x + (first + code.least(i, height - 1)) * inner * 2
            with code.range(0, depth, LANES) as k:
                _take_apart(row + (start + k) * 2, depth - k, own, block + i * (_PARTS * _DEPTH) + k, _DEPTH)
            row_terms[i] = own.get().total()
        with code.range(0, width, 2 * LANES) as j:
            count, column_terms = width - j >> 1, SumOfProducts(code.spread(0))
            with code.range(0, depth) as k:
                source = y + (matrix * inner + start + k) * width + j
                _take_apart(source, count, column_terms, panel + k * (_PARTS * LANES), LANES)
                for ahead in range(2 * LANES, 4 * LANES, LINE):
                    (source + ahead).prefetch()
            with code.range(0, height, _ROWS) as i:
                strip = [code.least(i + each, height - 1) for each in range(_ROWS)]
                places, sums = [out + (first + n) * width + j for n in strip], []
                for place in places:
                    for ahead in range(0, 2 * LANES + 1, LINE):
                        (place + ahead).prefetch()
                tile = _tile(code, block + i * (_PARTS * _DEPTH), panel, depth)
                for n, place, (low, high) in zip(strip, places, tile, strict=True):
                    # The first block of terms loads no lanes, and so starts from zero.
                    old_low, old_high = place.load_halves(code.where(start < 1, 0, count))
                    high += old_high - row_terms[n] - column_terms.get()
                    sums.append((old_low + low, code.where((old_low + low).below(low), high + 1, high)))
                for place, (low, high) in zip(places, sums, strict=True):
                    place.store_halves(low, high, count)


@compiled(_IN, _IN, _OUT, array("uint64", written=True))
def _in_tiles(x: Array, y: Array, out: Array, scratch: Array) -> None:
    _emit_in_tiles(x, y, out, scratch)


def _band(x: Array, y: Array, out: Array) -> None:
    """Fill `out` with one thread's part of the product."""
    words = x.view(np.uint64), y.view(np.uint64), out.view(np.uint64)
    if x.shape[1] < 3 or x.shape[2] < 2 or y.shape[2] < 6:  # making the parts would cost more than vectors save
        words[2].fill(0)
        _directly(*words)
    else:
        _in_tiles(*words, np.empty((min(x.shape[1], _HEIGHT) + _ROWS) * _PARTS * _DEPTH + LINE, np.uint64))


def multiply(x: Array, y: Array) -> Array:
    """Return the batch of products. A multiplication of elements counts as four of words."""
    return threads.in_bands(_band, x, y, 4 * x.size * y.shape[2])
