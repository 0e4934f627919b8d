"""Quantized arithmetic for any front end: sums of integers times public scales, rounded once."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from moose_py import ops
from moose_py.dsl.constants import literal
from moose_py.dsl.tensor import Tensor, emit
from moose_py.errors import ModelError
from moose_py.ir.dtypes import DType, int64
from moose_py.ir.placements import HostPlacement
from moose_runtime.values import Array

Limits = tuple[int, int]

_GUARD_BITS = 14  # a factor's rounding moves a result by 2^-15 steps, about as float32's own does


class ScaledIntegers(NamedTuple):
    """The real numbers `integers * factor`, kept as integers so that sums of them are exact."""

    integers: Tensor  # int64
    factor: Array  # which broadcasts to them
    largest: int  # of their magnitudes, as their dtypes and shapes bound it
    stored: Array | None = None  # the integers, if they are a weight
    # For a layer's result: returns `integers` times multipliers shaped as `factor`, by putting those into the weights.
    times: Callable[[Array], Tensor] | None = None


def widened(q: Tensor) -> Tensor:
    """Cast to int64, on a host if one still has the value, since there it is free."""
    return ops.cast(q, int64, placement=q.placement if isinstance(q.placement, HostPlacement) else None)


def limits_of(dtype: DType) -> Limits:
    """Return the least and the largest value of an integer dtype."""
    return int(np.iinfo(dtype.name).min), int(np.iinfo(dtype.name).max)


def requantize(
    terms: Sequence[ScaledIntegers], scale: Any, zero: Any, dtype: DType, limits: Limits | None = None
) -> Tensor:
    """Quantize the sum of the terms: to the nearest step of `scale`, from a tie to the even one, and saturated."""
    with np.errstate(all="ignore"):
        factors = [np.asarray(each.factor / np.asarray(scale, float)) for each in terms]
    span, sizes = 2.0**dtype.bits, [np.abs(each) for each in factors]
    bound = sum(each.largest * size.max() for each, size in zip(terms, sizes, strict=True)) + span
    # The largest integers whose results do not saturate are those that magnify a factor's rounding most.
    reach = max(min(t.largest, span / size[size > 0].min(initial=1)) for t, size in zip(terms, sizes, strict=True))
    # The sum is taken in int64, with `integ` whole bits and up to `wanted` fraction bits. frexp gives a bit length.
    integ, wanted = math.frexp(bound)[1], math.frexp(reach)[1] + _GUARD_BITS
    if not math.isfinite(bound) or 62 - integ < wanted - _GUARD_BITS:
        raise ModelError("The scales of this quantized op are zero, not finite, or too far apart.")
    most = min(wanted, 62 - integ)
    # These are the fewest fraction bits that hold every factor exactly, if any below `most` do.
    exact = next((bits for bits in range(most) if not any((np.ldexp(f, bits) % 1).any() for f in factors)), None)
    frac = most if exact is None else exact  # only exact factors make ties
    parts = [t.integers * literal(np.rint(np.ldexp(f, frac)), int64) for t, f in zip(terms, factors, strict=True)]
    low, high = limits or limits_of(dtype)
    options = {"integ": integ, "frac": frac, "even": exact is not None, "low": low, "high": high, "dtype": dtype}
    return emit("requantize", reduce(ops.add, parts), zero=np.asarray(zero, np.int64), **options)


def dequantize(terms: Sequence[ScaledIntegers], dtype: DType) -> Tensor:
    """Return the sum of the terms as real numbers of `dtype`."""
    parts = [emit("dequantize", t.integers, factor=t.factor, integ=t.largest.bit_length(), dtype=dtype) for t in terms]
    return reduce(ops.add, parts)


def quantize(x: Tensor, scale: Any, zero: Any, dtype: DType) -> Tensor:
    """Quantize real numbers. `scale` and `zero` may be tensors."""
    scale, zero = (ops.cast(v, x.dtype) if isinstance(v, Tensor) else literal(v, x.dtype) for v in (scale, zero))
    return ops.cast(ops.clip(ops.round(x / scale) + zero, *limits_of(dtype)), dtype)
