"""This module does arithmetic modulo 2^128, on arrays of `UINT128`."""

from __future__ import annotations

import numpy as np
from numba import boolean, int64, uint64

from moose_runtime.kernels.jit import Loop, array, compiled, inlined, multiply_high
from moose_runtime.kernels.rules import broadcast
from moose_runtime.values import UINT128, Array

_IN, _OUT = array("uint64"), array("uint64", written=True)


def words(x: Array) -> Array:
    """Return the elements of `x` as one row of 64-bit words, low word first."""
    return np.ascontiguousarray(x).reshape(-1).view(np.uint64)


def from_halves(low: Array, high: Array) -> Array:
    """Return the 128-bit elements that have these low and high words."""
    return np.stack([low, high], axis=-1).view(UINT128)[..., 0]


def halves(x: Array) -> tuple[Array, Array]:
    """Return the low words and the high words of `x`, each in its shape."""
    pairs = words(x)
    return pairs[0::2].reshape(x.shape), pairs[1::2].reshape(x.shape)


@inlined
def add_words(a_low: int, a_high: int, b_low: int, b_high: int) -> tuple[int, int]:
    low = a_low + b_low
    return low, a_high + b_high + uint64(low < a_low)


@inlined
def subtract_words(a_low: int, a_high: int, b_low: int, b_high: int) -> tuple[int, int]:
    return a_low - b_low, a_high - b_high - uint64(a_low < b_low)


@inlined
def multiply_words(a_low: int, a_high: int, b_low: int, b_high: int) -> tuple[int, int]:
    return a_low * b_low, multiply_high(a_low, b_low) + a_low * b_high + a_high * b_low


_ADD, _SUBTRACT, _MULTIPLY = range(3)


@compiled(int64, _IN, _IN, _OUT)
def _combine(operation: int, x: Array, y: Array, out: Array) -> None:
    """Add, subtract or multiply two rows of elements, each of two words."""
    x_step, y_step = uint64(x.size > 2), uint64(y.size > 2)  # a single element stands for all
    # Indices are unsigned throughout, so that Numba does not check for negative ones.
    one = uint64(1)
    for element in range(out.size // 2):
        at = uint64(2 * element)
        i, j = at * x_step, at * y_step
        if operation == _ADD:
            out[at], out[at + one] = add_words(x[i], x[i + one], y[j], y[j + one])
        elif operation == _SUBTRACT:
            out[at], out[at + one] = subtract_words(x[i], x[i + one], y[j], y[j + one])
        else:
            out[at], out[at + one] = multiply_words(x[i], x[i + one], y[j], y[j + one])


def _elementwise(operation: int) -> Loop:
    """Return the function that applies `operation` to two arrays, with broadcasting."""

    def apply(x: Array, y: Array) -> Array:
        if not x.dtype == y.dtype == UINT128:
            raise ValueError("the operands are of different rings")
        shape = x.shape
        if shape != y.shape:
            shape = broadcast(x.shape, y.shape)
            x, y = (z if z.size == 1 else np.broadcast_to(z, shape) for z in (x, y))
        out = np.empty(shape, UINT128)
        _combine(operation, words(x), words(y), words(out))
        return out

    return apply


add, subtract, multiply = _elementwise(_ADD), _elementwise(_SUBTRACT), _elementwise(_MULTIPLY)


@compiled(_IN, int64, boolean, _OUT)
def _shift(x: Array, left: int, signed: bool, out: Array) -> None:
    """Shift a row of elements, each of two words, as `shift` describes."""
    # The shift is by a whole word or none, and then by `part` bits more.
    whole, part = abs(left) >= 64, uint64(abs(left) % 64)
    rest, one, zero = uint64(63) - part, uint64(1), uint64(0)  # a shift by 64 - part takes two, as part may be 0
    for element in range(x.size // 2):
        at = uint64(2 * element)
        low, high = x[at], x[at + one]
        if left >= 0:
            if whole:
                low, high = zero, low
            out[at], out[at + one] = low << part, high << part | low >> rest >> one
        else:
            fill = uint64(int64(high) >> 63) if signed else zero
            if whole:
                low, high = high, fill
            out[at], out[at + one] = low >> part | high << rest << one, high >> part | fill << rest << one


def shift(x: Array, left: int, signed: bool = False) -> Array:
    """Shift by fewer than 128 bits: to the right if `left` is negative."""
    out = np.empty(x.shape, UINT128)
    _shift(words(x), left, signed, words(out))
    return out


def accumulate(x: Array, summation: Loop) -> Array:
    """Apply a NumPy sum over non-negative axes to each 32-bit limb, where no carry can be lost.

    The four sums have 64 bits each. Those of limbs 0 and 2 are the two words of one number, and those of limbs 1 and 3
    of another, which belongs 32 bits higher.
    """
    limbs = summation(words(x).view(np.uint32).reshape(*x.shape, 4), dtype="uint64")
    even = from_halves(limbs[..., 0], limbs[..., 2])
    odd = from_halves(limbs[..., 1], limbs[..., 3])
    total: Array = add(even, shift(odd, 32))
    return total
