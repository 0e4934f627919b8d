"""Numbers as a mantissa and a secret exponent, after Catrina and Saxena (Financial Cryptography 2010)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from moose_py.dsl.constants import literal
from moose_py.dsl.movement import concatenate, gather, reshape, stack
from moose_py.dsl.tensor import Tensor
from moose_py.fixedpoint import primitives
from moose_py.fixedpoint.arithmetic import from_bits, in_ring, rescale, room, sum_of_products, wider, with_room, zeros
from moose_py.fixedpoint.trees import fold, scan
from moose_py.ir.dtypes import DType, Kind, bool_, inner
from moose_runtime.values import Array


def power_of_two(digits: Tensor, largest: int, ring: int, more: Sequence[tuple[Tensor, int]] = ()) -> Tensor:
    """2^e, for the binary `digits` of an e of at most `largest`; times each `more` factor whose flag is set."""
    dtype = DType(Kind.FIXED, ring, integ=largest + 1)
    flags = concatenate([digits, *(flag[None] for flag, _ in more)])
    factors = [2.0 ** (1 << digit) for digit in range(len(digits))] + [factor for _, factor in more]
    one, column = literal(1, dtype), (len(flags),) + (1,) * (flags.ndim - 1)
    excess = primitives.sub(reshape(literal(factors, dtype), column), one, dtype)
    chosen = primitives.add(one, primitives.mask(excess, flags), dtype)
    return fold(chosen, lambda a, b: primitives.mul(a, b, dtype))


@dataclass(frozen=True)
class Normalized:
    """|x| = mantissa * 2^exponents[i], with 1/2 <= mantissa <= 1, where row i of `position` is set.

    For zero no row is set, and the mantissa is 1/2.
    """

    position: Tensor
    exponents: Array
    negative: Tensor
    zero: Tensor

    def among(self, rows: Array) -> Tensor:
        """Whether the set row is one of those that the boolean `rows` marks."""
        if not rows.any():
            return zeros(self.zero.shape, bool_)
        return primitives.total(gather(self.position, 0, np.flatnonzero(rows)), (0,), bool_)

    def _digits(self, numbers: Array) -> Tensor:
        return stack(
            [self.among(numbers >> digit & 1 == 1) for digit in range(max(int(numbers.max()).bit_length(), 1))]
        )

    def exponent(self, ring: int) -> Tensor:
        lowest, dtype = int(self.exponents.min()), inner(8, 0, ring)
        return from_bits(self._digits(self.exponents - lowest), dtype) + lowest

    def power(self, exponents: Array, ring: int) -> Tensor:
        """sign(x) * 2^exponents[i], for exponents that are not negative."""
        return power_of_two(self._digits(exponents), int(exponents.max()), ring, [(self.negative, -1), (self.zero, 0)])

    def shifted(self, value: Tensor, exponents: Array, dtype: DType) -> Tensor:
        """sign(x) * value * 2^exponents[i], which the caller expects to fit `dtype`.

        One product can shift right only by the ring's spare bits. Where that is too few, the exponents are
        cut into bands, and `value` is shifted beforehand for the lower ones.
        """
        product = inner(dtype.integ, value.dtype.frac, max(dtype.bits, value.dtype.bits))
        down = min(room(inner(product.integ + 1, product.frac, product.bits)) + 1, max(-int(exponents.min()), 1))
        bands = np.maximum((-exponents - 1) // down, 0)
        lifted = np.minimum(exponents + (bands + 1) * down, product.integ + product.frac + down)
        power = self.power(lifted, product.bits)
        power = primitives.shift(power, 0, DType(dtype.kind, product.bits, True, power.dtype.integ - down, down))
        value, pairs = in_ring(value, product.bits), []
        for band in np.unique(bands).tolist():
            factor = primitives.mask(power, self.among(bands == band)) if bands.any() else power
            pairs.append((primitives.shift(value, -min(band * down, product.bits - 2), value.dtype), factor))
        return sum_of_products(pairs, dtype)


def normalize(x: Tensor, work: DType) -> tuple[Tensor, Normalized]:
    """The mantissa of `x` in the working dtype, and the rest."""
    x = with_room(x)
    size = wider(x.dtype, 1).integ + x.dtype.frac  # with a bit for an approximation that overshoots
    planes = primitives.bits(x, size + 1)
    negative = planes[size]
    # Flipping a negative number's bits gives |x| - 1, so a last row catches the x of one step.
    descending = concatenate([planes[size - 1 :: -1] ^ negative, negative[None]])
    seen = scan(descending, lambda a, b: a | b)
    position = concatenate([seen[:1], seen[1:] ^ seen[:-1]])
    rest = Normalized(position, size - x.dtype.frac - np.arange(size + 1), negative, ~seen[-1])
    aligned = inner(size + 1 - x.dtype.frac, x.dtype.frac, x.dtype.bits)
    scaled = primitives.mul(in_ring(x, aligned.bits), rest.power(np.arange(size + 1), aligned.bits), aligned)
    mantissa = rescale(primitives.shift(scaled, 0, inner(1, size, aligned.bits)), work)
    return mantissa + primitives.mask(literal(0.5, work), rest.zero), rest
