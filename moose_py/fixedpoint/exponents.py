"""Splits numbers into a mantissa and a secret exponent, after Catrina and Saxena (Financial Cryptography 2010).

The exponent stays an index, and whatever depends on it is looked up.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from moose_py.dsl.movement import concatenate
from moose_py.dsl.tensor import Tensor
from moose_py.fixedpoint import primitives
from moose_py.fixedpoint.arithmetic import in_ring, magnitude_bits, rescale, spare_bits, weighted_bits, zeros
from moose_py.fixedpoint.comparison import choose
from moose_py.fixedpoint.fitting import exact_math, in_steps
from moose_py.ir.dtypes import DType, bool_, inner_fixed, uint8
from moose_runtime.values import Array


def table_entry(values: Sequence[Any], index: Tensor, dtype: DType) -> Tensor:
    """Return values[index], for public `values`."""
    return primitives.polynomial([[in_steps(each, dtype.frac)] for each in values], index, [], dtype)


def times_entry(m: Tensor, factors: Sequence[Any], index: Tensor, dtype: DType, saturates: bool = False) -> Tensor:
    """Return m * factors[index], for an approximate m from 1/2 to 2.

    If it `saturates`, the index after the last gives the end of the range. The product keeps as many bits of m as the
    ring has room for, and then up to two more of the factors.
    """
    end = 2 ** (dtype.integ + 2)  # this factor already overflows, so larger ones are cut down to it
    factors = [min(max(each, -end), end) for each in factors]
    integ = dtype.integ + 1 if saturates else min(int(max(map(abs, factors))).bit_length() + 2, dtype.integ + 1)
    # The fewest fraction bits that m must keep. A 64-bit dtype settles for fewer, since the larger ring costs more.
    least = max(dtype.frac + (-3 if dtype.bits == 64 else 2), 7)
    ring = inner_fixed(integ, min(dtype.frac + least, 126 - integ)).bits
    spare = spare_bits(inner_fixed(integ, dtype.frac, ring))
    m = rescale(m, inner_fixed(2, min(m.dtype.frac, spare, max(dtype.frac + 4, 14)), ring))
    frac = dtype.frac + min(spare - m.dtype.frac, 2)
    exact = inner_fixed(integ, frac + m.dtype.frac, ring)
    rows = [[0, in_steps(each, frac)] for each in factors]
    if saturates:
        rows.append([((1 << magnitude_bits(dtype)) - 1) << (exact.frac - dtype.frac), 0])
    return rescale(primitives.polynomial(rows, index, [(m, 1)], exact), dtype, approximate=True)


@dataclass(frozen=True)
class Normalized:
    """A number as x = signs[index] * (t + 3)/4 * 2^exponents[index], with |t| <= 1. Where the sign is 0, t is -1."""

    t: Tensor
    index: Tensor
    signs: Array
    exponents: Array
    negative: Tensor
    zero: Tensor

    def powers(self, exponents: Array, factor: Any = 1) -> list[Any]:
        """Return, for each index, its sign times `factor` times 2^exponents[index]."""
        mp = exact_math()
        return [int(sign) * factor * mp.power(2, float(each)) for sign, each in zip(self.signs, exponents, strict=True)]

    def shifted(self, value: Tensor, exponents: Array, dtype: DType) -> Tensor:
        """Return signs[index] * value * 2^exponents[index], which the caller expects to fit `dtype`.

        One product can shift right only by the ring's spare bits. Where that is too few, the exponents are cut into
        bands, and `value` is shifted beforehand for the lower ones.
        """
        product = inner_fixed(dtype.integ, value.dtype.frac, max(dtype.bits, value.dtype.bits))
        spare = spare_bits(inner_fixed(product.integ + 1, product.frac, product.bits))
        down = min(spare + 1, max(-int(exponents.min()), 1))  # the product's right shift, and so a band's width
        bands = np.maximum((-exponents - 1) // down, 0)
        # `value` is shifted right by band * down and the product by down, so the table's powers make up for both.
        lifted = np.minimum(exponents + (bands + 1) * down, product.integ + product.frac + down)
        powers = self.signs.astype(object) << lifted.astype(object)
        value, exact = in_ring(value, product.bits), inner_fixed(product.integ, product.frac + down, product.bits)
        columns = {
            min(band * down, product.bits - 2): np.where(bands == band, powers, 0) for band in np.unique(bands).tolist()
        }
        terms = [primitives.shift(value, -bits, value.dtype) for bits in columns]
        return rescale(_combined(list(columns.values()), self.index, terms, exact), dtype)


def _combined(columns: Sequence[Array], index: Tensor, terms: Sequence[Tensor], exact: DType) -> Tensor:
    """Return the sum of each term times its column's entry at `index`.

    Terms of another shape than the index share entries that are looked up once.
    """
    if terms[0].shape == index.shape:
        rows = [[0, *row] for row in zip(*columns, strict=True)]
        return primitives.polynomial(rows, index, [(term, 1) for term in terms], exact)
    entry = DType(exact.kind, exact.bits, True, magnitude_bits(exact) + 1, exact.frac - terms[0].dtype.frac)
    products = [
        primitives.mul(term, primitives.polynomial([[each] for each in column], index, [], entry), exact)
        for term, column in zip(terms, columns, strict=True)
    ]
    return sum(products[1:], products[0])


def _last_set(flags: Tensor) -> tuple[Tensor, Tensor]:
    """Return whether any row is set, and the binary digits of the last such row, or of 0. About two ANDs a row."""
    # A block of rows has a flag for whether any is set, and then the last one's digits, lowest first.
    blocks = flags[:, None]
    while len(blocks) > 1:
        if len(blocks) % 2:
            blocks = concatenate([blocks, zeros((1, *blocks.shape[1:]), bool_)])
        lower, upper = blocks[0::2], blocks[1::2]
        blocks = concatenate([choose(upper[:, :1], upper, lower), upper[:, :1]], 1)
    return blocks[0, 0], blocks[0, 1:]


def normalize(x: Tensor, signed: bool) -> Normalized:
    """Split `x` into sign, mantissa and exponent. Unless `signed`, a negative x has the sign 0."""
    size = magnitude_bits(x.dtype) + 1  # with a bit for an approximation that overshoots
    planes = primitives.bits(x, size + 1)
    negative = planes[size]
    # Flipping a negative number's bits gives |x| - 1, so a row below them catches the x of one step.
    nonzero, digits = _last_set(concatenate([negative[None], planes[:size] ^ negative if signed else planes]))
    weights = [1 << digit for digit in range(len(digits))]
    # The index is the bit length of x, and 0 for zero. A negative x adds size + 1 to that of |x| - 1 if `signed`, and
    # otherwise has the one index size + 1.
    if signed:
        index = weighted_bits(concatenate([digits, negative[None]]), [*weights, size + 1], uint8)
        lengths, signs = np.tile(np.arange(size + 1), 2), np.repeat([0, 1, -1], [1, size, size + 1])
    else:
        index = weighted_bits(digits, weights, uint8)
        lengths, signs = np.minimum(np.arange(size + 2), size), np.repeat([0, 1, 0], [1, size, 1])
    # Each row makes t = -3 + 4 |x| / 2^length, or -1 where the sign is 0.
    rows = [
        [-3 << (size - 2), sign << (size - length)] if sign else [-1 << (size - 2), 0]
        for sign, length in zip(signs.tolist(), lengths.tolist(), strict=True)
    ]
    t = primitives.polynomial(rows, index, [(x, 1)], inner_fixed(1, size - 2, x.dtype.bits))
    return Normalized(t, index, signs, lengths - x.dtype.frac, negative, ~nonzero)
