"""Adds, multiplies and rescales fixed-point and integer tensors, and finds the dtypes that hold the results."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from moose_py.dsl.constants import constant_value, literal
from moose_py.dsl.movement import broadcast_to
from moose_py.dsl.tensor import Tensor
from moose_py.fixedpoint import primitives
from moose_py.fixedpoint.primitives import ShiftRounding
from moose_py.ir.dtypes import DType, Kind, fixed, inner_fixed
from moose_py.ir.rules import common_shape
from moose_runtime.errors import out_of_range
from moose_runtime.values import Array, Shape

Product = Callable[[Tensor, Tensor, DType], Tensor]

_LEAST_ROOM = 8  # bits for a factor, without which a value moves to the larger ring


def spare_bits(dtype: DType) -> int:
    """Return how many more bits a value of `dtype` could take and still be truncated in its ring."""
    return dtype.bits - 2 - dtype.integ - dtype.frac  # one bit is the sign, and truncation needs one more


def magnitude_bits(dtype: DType) -> int:
    """Return the bits of the largest magnitude of `dtype`, counted in steps."""
    return dtype.integ + dtype.frac if dtype.is_fixedpoint else dtype.bits


def wider(dtype: DType, extra: int) -> DType:
    """Return `dtype` with `extra` more integer bits. An integer dtype stays as it is, and wraps instead."""
    return inner_fixed(dtype.integ + extra, dtype.frac, dtype.bits) if dtype.is_fixedpoint else dtype


def widest_dtype(dtype: DType) -> DType:
    """Return `dtype` with as much more range and precision as still lets a product fit the 128-bit ring.

    A product takes integ + 2 frac of the 126 bits that can be used. fixed(14, 23) gives fixed(32, 47).
    """
    integ = dtype.integ + min(dtype.integ + 4, (126 - dtype.integ - 2 * dtype.frac) // 3)
    return inner_fixed(integ, (126 - integ) // 2, 128)


def working_dtype(dtype: DType) -> DType:
    """Return the dtype in which to approximate a function of values near 1, for a result in `dtype`.

    It stays in the 64-bit ring while that leaves three guard bits, whatever the ring of `dtype`.
    """
    # 29 and 61 are the most fraction bits with which a product fits the 64-bit and the 128-bit ring.
    return fixed(3, min(max(dtype.frac + 4, 14), 29 if dtype.bits == 64 or dtype.frac <= 26 else 61))


def wrapping_dtype(dtype: DType) -> DType:
    """Return the integer dtype of the same ring, which wraps and so claims no range."""
    return DType(Kind.INTEGER, dtype.bits)


def rescale(x: Tensor, dtype: DType, rounding: ShiftRounding = "target", approximate: bool = False) -> Tensor:
    """Return the same number in another dtype, rounded if that has fewer fraction bits."""
    return primitives.shift(x, dtype.frac - x.dtype.frac, dtype, rounding, approximate)


def relabel(x: Tensor, dtype: DType) -> Tensor:
    """Return the same number of steps in another dtype, whose steps may be of another size."""
    return primitives.shift(x, 0, dtype)


def times_power_of_two(x: Tensor, exponent: int, dtype: DType, approximate: bool = False) -> Tensor:
    """Return x * 2^exponent in `dtype`, by one shift."""
    return primitives.shift(x, exponent + dtype.frac - x.dtype.frac, dtype, approximate=approximate)


def as_whole_number(x: Tensor, extra: int = 0) -> Tensor:
    """Return the steps of `x` as a whole number that is checked and does not wrap, with `extra` bits to spare."""
    if x.dtype.is_boolean:
        return primitives.inject(x, inner_fixed(1 + extra, 0))
    return relabel(x, inner_fixed(magnitude_bits(x.dtype) + extra, 0, x.dtype.bits))


def from_bits(planes: Tensor, dtype: DType, signed: bool = False) -> Tensor:
    """Return the number whose bits, lowest first, are the rows of `planes`. This undoes `primitives.bits`."""
    weights = [1 << bit for bit in range(len(planes))]
    if signed:
        weights[-1] *= -1
    return weighted_bits(planes, weights, dtype)


def weighted_bits(planes: Tensor, weights: Sequence[int], dtype: DType) -> Tensor:
    """Return the sum of the weights, in steps, of the rows that are set."""
    column = primitives.steps(np.array(weights, object).reshape(-1, *[1] * (planes.ndim - 1)), dtype)
    return primitives.total(primitives.mask(column, planes), (0,), dtype)


def in_ring(x: Tensor, bits: int) -> Tensor:
    """Return `x` in a ring of `bits`, or in a larger one if it does not fit there."""
    return rescale(x, inner_fixed(x.dtype.integ, x.dtype.frac, bits))


def with_room(x: Tensor) -> Tensor:
    """Return `x`, in the larger ring if its own leaves too few bits for a factor."""
    return x if spare_bits(x.dtype) >= _LEAST_ROOM else in_ring(x, 128)


def bits_for(count: int) -> int:
    """Return log2(count), rounded up, which is the number of integer bits that a sum of `count` terms adds."""
    return max(count - 1, 0).bit_length()


def zeros(shape: Shape, dtype: DType) -> Tensor:
    return broadcast_to(literal(0, dtype), shape)


def difference_dtype(dtype: DType) -> DType:
    """Return `dtype` with a bit for a difference. That takes no truncation, so it may use the ring's spare bit."""
    return replace(dtype, integ=dtype.integ + 1) if dtype.is_fixedpoint else dtype


def difference(x: Tensor, y: Tensor) -> Tensor:
    """Return x - y in a dtype that holds it.

    Rounding may take each operand just past its end of the range, so there is a second extra bit where one is left.
    """
    return primitives.sub(x, y, difference_dtype(difference_dtype(x.dtype) if spare_bits(x.dtype) > 0 else x.dtype))


def sum_of_products(
    pairs: Sequence[tuple[Tensor, Tensor]],
    dtype: DType,
    product: Product = primitives.mul,
    approximate: bool = False,
) -> Tensor:
    """Return the sum of the pairs' products, truncated once. All have one scale, and every partial sum fits `dtype`."""
    if not dtype.is_fixedpoint:
        exact = dtype
    else:
        ring = max(factor.dtype.bits for pair in pairs for factor in pair)
        integ = dtype.integ + 1 if approximate else dtype.integ
        exact = inner_fixed(integ, pairs[0][0].dtype.frac + pairs[0][1].dtype.frac, ring)
        pairs = [(in_ring(x, exact.bits), in_ring(y, exact.bits)) for x, y in pairs]
    total = primitives.add_all((product(x, y, exact) for x, y in pairs), exact)
    return rescale(total, dtype, approximate=approximate)


def without_fraction(x: Tensor) -> Tensor:
    """Drop the fraction bits of a constant of whole numbers, so that a product with it needs no truncation."""
    value = constant_value(x) if x.dtype.frac else None
    if value is None or not np.array_equal(value, np.rint(value)):
        return x
    return literal(value, inner_fixed(x.dtype.integ, 0, x.dtype.bits))


def multiply(x: Tensor, y: Tensor, dtype: DType, approximate: bool = False) -> Tensor:
    """Return x * y in `dtype`. A constant factor keeps its relative precision, by `scale`."""
    for tensor, other in ((x, y), (y, x)):
        if dtype.is_fixedpoint and (factors := constant_value(other)) is not None:
            return scale(tensor, factors, dtype)
    return sum_of_products([(x, y)], dtype, approximate=approximate)


def _exact_bits(values: Array) -> int:
    """Return the number of fraction bits that hold all of `values` exactly."""
    mantissas, exponents = np.frexp(values[values != 0])
    whole = np.ldexp(np.abs(mantissas), 53).astype(np.int64)
    trailing_zeros = np.bitwise_count((whole & -whole) - 1)
    return int(np.max(53 - exponents - trailing_zeros, initial=0))


def scale(x: Tensor, factors: Array | float, dtype: DType) -> Tensor:
    """Return `x` times public numbers, each kept to the relative precision of `dtype`, however small it is.

    The ring leaves only so many bits for a factor. Where the factors differ widely in size, what the first product
    rounds off goes into further ones.
    """
    rest = factors = np.asarray(factors, np.float64)
    if not np.isfinite(factors).all():
        raise out_of_range(math.inf, dtype.integ, dtype.frac)
    x, total, terms = with_room(x), wider(dtype, 1), []
    source = x.dtype
    enough = source.integ + dtype.frac + 1  # with these bits a factor errs by a quarter step
    negligible = np.maximum(np.ldexp(np.abs(factors), -1 - max(dtype.frac, 12)), 2.0**-enough)
    is_exact = True
    while (np.abs(rest) > 2.0**-enough).any():
        size = math.frexp(np.max(np.abs(rest)))[1]  # what is left of the factors is below 2^size
        if size > dtype.integ + source.frac:  # even the smallest step of `x` would overflow
            raise out_of_range(np.max(np.abs(rest)), dtype.integ, dtype.frac)
        integ = min(source.integ + size, dtype.integ) + 1
        # Take as many fraction bits as fit the ring and are of use, and at least the largest factor's leading bit.
        frac = max(min(source.bits - 2 - integ - source.frac, enough, _exact_bits(rest)), 1 - size)
        part = np.ldexp(np.rint(np.ldexp(rest, frac)), -frac)
        exact = inner_fixed(integ, source.frac + frac, source.bits)
        weight = literal(part, DType(exact.kind, exact.bits, integ=size + 1, frac=frac))
        terms.append(rescale(primitives.mul(in_ring(x, exact.bits), weight, exact), total))
        is_exact &= np.array_equal(part, rest)
        rest = np.where(np.abs(rest - part) <= negligible, 0, rest - part)
    if not terms:
        return zeros(common_shape(x.shape, factors.shape), dtype)
    return rescale(primitives.add_all(terms, total), dtype, approximate=not is_exact)


def wide_sum(x: Tensor, axes: Shape) -> Tensor:
    """Return the sum along `axes`, in a dtype that cannot overflow."""
    dtype = wider(x.dtype, bits_for(math.prod(x.shape[axis] for axis in axes)))
    return primitives.total(in_ring(x, dtype.bits), axes, dtype)
