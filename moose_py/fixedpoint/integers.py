"""Computes exactly on the steps of a number: bitwise logic, shifts, rounding, division and powers."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from moose_py.dsl.constants import constant_value, literal
from moose_py.dsl.movement import broadcast_to, concatenate, reshape
from moose_py.dsl.tensor import Tensor
from moose_py.fixedpoint import primitives
from moose_py.fixedpoint.arithmetic import as_whole_number, from_bits, magnitude_bits, relabel, rescale, wider, zeros
from moose_py.fixedpoint.comparison import choose, is_negative
from moose_py.fixedpoint.trees import fold
from moose_py.ir.dtypes import bool_, inner_fixed
from moose_py.ir.rules import common_shape
from moose_runtime.values import Array, Shape

_SMALL_DIVISOR = 1 << 30


def _planes(x: Tensor, count: int, shape: Shape) -> Tensor:
    """Return the lowest `count` bits of `x`, ready to broadcast with those of a tensor of `shape`."""
    return primitives.bits(reshape(x, (1,) * (len(shape) - x.ndim) + x.shape), count)


def bitwise(x: Tensor, y: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Apply a boolean function to each pair of bits of two integers."""
    shape = common_shape(x.shape, y.shape)
    return from_bits(combine(*(_planes(each, x.dtype.bits, shape) for each in (x, y))), x.dtype)


def shifted(x: Tensor, amount: Tensor, left: bool) -> Tensor:
    """Shift integers left or right. An amount that is negative, or at least the width, shifts every bit out."""
    dtype, k, shape = x.dtype, x.dtype.bits, common_shape(x.shape, amount.shape)
    extends = dtype.is_signed and not left
    if amount.size == 1 and (known := constant_value(amount)) is not None:
        all_bits = k - 1 if extends else k
        count = known.item() if 0 <= known.item() < k else all_bits
        distance = count if left else -count
        result = zeros(x.shape, dtype) if count == k else primitives.shift(x, distance, dtype, "floor")
        return broadcast_to(result, shape)
    planes = broadcast_to(_planes(x, k, shape), (k, *shape))
    digits, levels = _planes(amount, k, shape), k.bit_length() - 1
    fill = planes[-1:] if extends else literal(False, bool_)
    for level in range(levels):  # bit `level` of the amount shifts by 2^level; any higher bit shifts all out
        entering = broadcast_to(fill, (1 << level, *shape))
        moved = [entering, planes[: -len(entering)]] if left else [planes[len(entering) :], entering]
        planes = choose(digits[level], concatenate(moved), planes)
    return from_bits(choose(fold(digits[levels:], lambda a, b: a | b), fill, planes), dtype)


def rounded_down(x: Tensor, raised_by: Tensor | None = None) -> Tensor:
    """Return the floor of `x`, or of `x` + `raised_by`, in the dtype of `x`."""
    dtype, wide = x.dtype, wider(x.dtype, 1)
    x = x if raised_by is None else rescale(x, wide) + rescale(raised_by, wide)
    return rescale(rescale(x, inner_fixed(dtype.integ + 2, 0, dtype.bits), "floor"), dtype)


def _small_quotient(n: Tensor, divisors: Array) -> Tensor:
    """Return n // d by one product, for 0 <= n < 2^62 and n / d < 2^33 (Granlund and Montgomery, PLDI 1994)."""
    product = inner_fixed(126, 0)
    multipliers = primitives.steps(-(-(1 << 92) // divisors), product)  # 2^92 / d, rounded up
    return primitives.shift(primitives.mul(relabel(n, product), multipliers, product), -92, n.dtype, "floor")


def _by_small_constants(n: Tensor, divisors: Array) -> Tensor:
    """Divide a whole number of at most 64 bits, as two digits of 32, by public divisors, rounding down."""
    if divisors.size == 1 and (divisor := int(divisors.flat[0])).bit_count() == 1:  # a power of two
        return primitives.shift(n, 1 - divisor.bit_length(), n.dtype, "floor")
    dtype = inner_fixed(100, 0)
    d, has_two_digits, n = primitives.steps(divisors, dtype), magnitude_bits(n.dtype) > 33, relabel(n, dtype)
    high = primitives.shift(n, -32, dtype, "floor") if has_two_digits else n
    offset = primitives.steps(1 << 31, dtype)  # adding this multiple of d makes the dividend non-negative
    upper = _small_quotient(high + primitives.mul(d, offset, dtype), divisors) - offset
    if not has_two_digits:
        return upper
    upper = primitives.shift(upper, 32, dtype)
    return upper + _small_quotient(n - primitives.mul(upper, d, dtype), divisors)


def _long_division(n: Tensor, d: Tensor, size: int) -> Tensor:
    """Return n // d for a positive whole d, a bit at a time. For negative n, n // d is ~(~n // d)."""
    dtype, planes = n.dtype, primitives.bits(n, size + 1)
    negative = planes[size]
    digits = primitives.inject(planes[:size] ^ negative, dtype)
    rest = quotient = literal(0, dtype)
    for bit in reversed(range(size)):
        rest = rest + rest + digits[bit]
        fits = rest >= d
        rest -= primitives.mask(d, fits)
        quotient = quotient + quotient + primitives.inject(fits, dtype)
    return choose(negative, -1 - quotient, quotient)


def floor_quotient(x: Tensor, y: Tensor) -> Tensor:
    """Return x // y as a whole number that does not wrap. It is 0 where y is 0."""
    shape, size, n = common_shape(x.shape, y.shape), magnitude_bits(x.dtype), as_whole_number(x, 1)
    if (known := constant_value(y)) is not None and size <= 64 and np.all(np.abs(known.astype(float)) < _SMALL_DIVISOR):
        divisors = np.rint(np.ldexp(known.astype(float), y.dtype.frac)).astype(np.int64)
        if divisors.all() and np.all(np.abs(divisors) < _SMALL_DIVISOR):
            n = primitives.mul(n, primitives.steps(np.sign(divisors), n.dtype), n.dtype)
            return relabel(_by_small_constants(n, np.asarray(np.abs(divisors)).astype(object)), n.dtype)
    d, flipped, defined = as_whole_number(y, 1), is_negative(y), y != 0
    n, d = broadcast_to(choose(flipped, -n, n), shape), choose(flipped, -d, d)
    # A divisor of 0 becomes 1, and its quotient is masked out.
    quotient = _long_division(primitives.assume(n, defined), d + primitives.inject(~defined, d.dtype), size)
    return primitives.mask(quotient, defined)


def remainder(x: Tensor, y: Tensor) -> Tensor:
    """Return x % y, which has the sign of y. It is 0 where y is 0."""
    quotient = floor_quotient(x, y)
    dtype = inner_fixed(magnitude_bits(x.dtype) + 2, 0, quotient.dtype.bits) if x.dtype.is_fixedpoint else x.dtype
    rest = relabel(x, dtype) - primitives.mul(relabel(quotient, dtype), relabel(y, dtype), dtype)
    return primitives.mask(relabel(rest, x.dtype), y != 0)


def repeated_product(x: Tensor, count: int) -> Tensor:
    """Return x^count, for a positive count. No partial product is further from 1 than the result."""
    if count == 1:
        return x
    half = 1 << ((count - 1).bit_length() - 1)  # the largest power of two below `count`
    lower = repeated_product(x, half)
    return lower * (lower if count == 2 * half else repeated_product(x, count - half))


def power(x: Tensor, y: Tensor) -> Tensor:
    """Return x^y for integers, by repeated squaring. On shares a negative exponent is read as unsigned."""
    x = primitives.require(x, ~is_negative(y), "An integer to a negative power.")
    shape, squares = common_shape(x.shape, y.shape), [x]
    for _ in range(x.dtype.bits - 1):
        squares.append(squares[-1] * squares[-1])
    factors = concatenate([broadcast_to(each, (1, *shape)) for each in squares])
    return fold(choose(_planes(y, x.dtype.bits, shape), factors, literal(1, x.dtype)), lambda a, b: a * b)
