"""Floats to and from fixed point, and the checks that a host makes on values in the clear."""

from __future__ import annotations

import math

import numpy as np
from numba import float64, int64

from moose_runtime.errors import DomainError, RangeError, out_of_range
from moose_runtime.kernels import ring, wide
from moose_runtime.kernels.jit import array, compiled
from moose_runtime.kernels.table import kernel
from moose_runtime.values import UINT128, Array, Layout


def _largest(x: Array) -> float:
    return float(np.maximum(np.max(x, initial=0).astype(float), -np.min(x, initial=0).astype(float)))


@compiled(array("float64"), float64, int64, array("int64", written=True))
def _round(x: Array, scale: float, largest: int, out: Array) -> None:
    for i in range(x.size):
        out[i] = min(max(int64(np.rint(x[i] * scale)), -largest), largest)


@kernel("fixed.encode")
def encode(x: Array, *, integ: int, frac: int, dtype: str) -> Array:
    """Round to the nearest step that fixed(integ, frac) holds."""
    flat = admit(np.ascontiguousarray(x, np.float64).reshape(-1), integ=integ, frac=frac)
    if integ + frac < 63:
        steps = np.empty(flat.size, np.int64)
        _round(flat, 2.0**frac, (1 << integ + frac) - 1, steps)
        return ring.resize(steps.view(np.uint64), dtype=dtype, signed=True).reshape(x.shape)
    high, low = np.divmod(np.rint(np.ldexp(np.abs(flat), frac)), 2.0**64)
    size = wide.from_halves(low.astype(np.uint64), high.astype(np.uint64))
    return ring.resize(np.where(flat < 0, ring.negate(size), size), dtype=dtype).reshape(x.shape)


@kernel("fixed.admit")
def admit(x: Array, *, integ: int, frac: int, dtype: str = "float64") -> Array:
    """Pass floats on if fixed(integ, frac) holds them."""
    if not (magnitude := _largest(x)) < 2.0**integ:
        raise out_of_range(magnitude, integ, frac)
    return x


@kernel("fixed.decode")
def decode(x: Array, *, frac: int, signed: bool = True) -> Array:
    if x.dtype != UINT128:
        return np.asarray((ring.as_signed(x) if signed else x) * 2.0**-frac)
    low, high = wide.halves(x)
    borrowed = high + (low >> np.uint64(63))  # reading the low word as signed keeps small negatives exact
    return np.asarray((ring.as_signed(np.asarray(borrowed)) * 2.0**64 + ring.as_signed(low)) * 2.0**-frac)


def _below(x: Array, limit: int, signed: bool) -> bool:
    """Whether |x| < limit everywhere, exactly."""
    if x.dtype != UINT128:
        steps = ring.as_signed(x) if signed else x
        return -limit < int(np.min(steps, initial=0)) and int(np.max(steps, initial=0)) < limit
    low, high = wide.halves(np.where(ring.as_signed(wide.halves(x)[1]) < 0, ring.negate(x), x))
    top = np.max(high, initial=0)
    return (int(top) << 64) + int(np.max(low, where=high == top, initial=0)) < limit


@kernel("fixed.check")
def check(
    x: Array,
    estimate: Array | None = None,
    *,
    integ: int,
    frac: int,
    nominal: tuple[int, int],
    signed: bool = True,
    leeway: int | None = None,
    revealed: bool = False,
) -> Array:
    """Pass `x` on if it stays below 2^integ. An error speaks of the user's own dtype, `nominal`.

    `estimate` is the same result computed in floats, which shows a value that went right round the ring.
    An approximation of a value in range may overshoot by the fraction 2^-leeway.
    """
    bits = integ + frac
    limit = (1 << max(bits, 0)) + (0 if leeway is None else 1 << max(bits - leeway, 0))
    wrapped = estimate is not None and _largest(estimate) > 0.75 * 2.0 ** (8 * x.itemsize)
    if wrapped or not _below(x, limit, signed):
        if revealed:  # the value has wrapped, so its magnitude would mislead
            raise RangeError(
                f"A revealed value lies outside fixed{nominal}, so an op on shares has overflowed. "
                "To find it, run the computation through pm.debug.on_host, or with --on-host."
            )
        steps = _largest(decode(x, frac=0, signed=signed) if estimate is None else estimate)
        raise out_of_range(math.ldexp(steps, -frac), *nominal)
    return x


@kernel("fixed.require")
def require(x: Array, condition: Array, *, message: str, overflow: bool) -> Array:
    """Pass `x` on if `condition` holds everywhere."""
    if not condition.all():
        first = np.unravel_index(np.argmin(condition), condition.shape)
        private = f"The first such value is at index {tuple(map(int, first))}." if first else ""
        raise (RangeError if overflow else DomainError)(message, private=private)
    return x


@kernel("fixed.to_integer")
def to_integer(x: Array, *, dtype: str) -> Array:
    """Round floats toward zero. NumPy leaves the result undefined if it does not fit, so that is refused."""
    whole, limits = np.trunc(x.astype(np.float64)), np.iinfo(dtype)
    if not np.all((whole >= limits.min) & (whole < float(limits.max + 1))):
        message = f"A {Layout.of(x).dtype} value lies outside {dtype}, which holds {limits.min} to {limits.max}."
        raise RangeError(message, private=f"The values run from {x.min():.6g} to {x.max():.6g}.")
    return np.asarray(whole.astype(dtype))
