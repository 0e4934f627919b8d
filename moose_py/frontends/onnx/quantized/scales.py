"""Quantized arithmetic whose scales and zero points are weights, and so are hidden if the model is private.

The owner then turns each ratio of scales into a secret integer multiplier. Its fraction bits are the same for all usual
scales, so the graph tells nothing of them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from moose_py import ops
from moose_py.dsl.tensor import Tensor, emit
from moose_py.errors import ModelError
from moose_py.frontends import quantization
from moose_py.frontends.onnx.handlers.context import HandlerContext
from moose_py.frontends.quantization import ScaledIntegers
from moose_py.ir.dtypes import DType, int32, int64
from moose_runtime.values import Array

_BITS = 61  # of a sum, whole part and fraction together
_WHOLE_STEPS, _WHOLE_REALS = 24, 20  # the usual bits of the whole part, for a quantized and for a real result
_WIDTH_STEP = 4  # any other width is rounded up to a multiple of this if it can be, so that it tells less
_GUARD_BITS = 8  # a multiplier's rounding then moves a quantized result by at most 2^-9 steps
_SIGNIFICANT_BITS = 16  # of the largest multiplier, for a real result
_TIE_BITS = 22  # a factor with more fraction bits all but never puts a sum midway between two steps


def _bound(terms: Sequence[ScaledIntegers], factors: Sequence[Array]) -> float:
    """Return the most that the magnitude of the terms' sum can be, with these factors."""
    sizes = (each.largest if each.stored is None else np.abs(each.stored) for each in terms)
    return float(sum(np.max(size * np.abs(factor), initial=0) for size, factor in zip(sizes, factors, strict=True)))


def _whole_bits(context: HandlerContext, usual: int, bound: float, wanted: int, needed: int) -> int:
    """Return how many bits the whole part of a sum up to `bound` gets. The rest of `_BITS` go to its fraction.

    That is `usual` if it holds the sum and leaves `wanted` bits. Any other width is public, and must leave `needed`.
    """
    if bound < 2.0**usual and _BITS - usual >= wanted:
        return usual
    least = max(math.frexp(bound)[1], 1)
    if not math.isfinite(bound) or _BITS - least < max(needed, 0):
        raise ModelError("The scales of this quantized op are zero, not finite, or too far apart.")
    coarse = -(-least // _WIDTH_STEP) * _WIDTH_STEP
    integ = coarse if _BITS - coarse >= max(needed, 0) else least
    context.publish("precision", f"its unusual scales give sums of up to {integ} bits")
    return integ


def _sum(context: HandlerContext, terms: Sequence[ScaledIntegers], factors: Sequence[Array], frac: int) -> Tensor:
    """Return the terms' integers times their factors, summed in steps of 2^-frac."""
    parts = []
    for term, factor in zip(terms, factors, strict=True):
        steps = np.ldexp(factor, frac)
        if term.stored is not None:
            parts.append(context.weight(np.rint(term.stored * steps), int64))
        elif term.times is not None:
            parts.append(term.times(np.rint(steps).astype(np.int64)))
        else:
            parts.append(term.integers * context.weight(np.rint(steps), int64))
    return reduce(ops.add, parts)


def requantize(
    context: HandlerContext, terms: Sequence[ScaledIntegers], scale: Array, zero: Array, dtype: DType
) -> Tensor:
    """Return the sum of the terms in steps of `scale`, as `quantization.requantize` does, with secret multipliers."""
    with np.errstate(all="ignore"):
        factors = [np.asarray(each.factor / np.asarray(scale, float)) for each in terms]
    span, (low, high) = 1 << dtype.bits, quantization.limits_of(dtype)
    # A multiplier's rounding grows with the integer that it multiplies, and `reach` is the largest such integer whose
    # result does not saturate. A stored term is multiplied in the clear, and only then rounded.
    rounded = [(term, np.abs(f)) for term, f in zip(terms, factors, strict=True) if term.stored is None]
    reach = max((min(term.largest, span / size[size > 0].min(initial=1)) for term, size in rounded), default=1)
    needed = math.frexp(reach)[1]
    integ = _whole_bits(context, _WHOLE_STEPS, _bound(terms, factors) + 2 * span, needed + _GUARD_BITS, needed)
    frac = _BITS - integ
    total, options = _sum(context, terms, factors, frac), {"integ": integ, "frac": frac, "zero": np.zeros((), np.int64)}
    are_whole = all(not (f % 1).any() for f in factors)
    if are_whole or any((np.ldexp(f, _TIE_BITS) % 1).any() for f in factors):  # either way, ties need no care
        total += context.weight(np.asarray(zero, np.int64) << frac, int64)
        return emit("requantize", total, even=False, low=low, high=high, dtype=dtype, **options)
    context.publish("form", "its scales are in a ratio that makes ties, which it rounds to even")
    ring = int32 if integ < int32.bits else int64  # an odd zero point would turn ties the other way, so it comes last
    steps = emit("requantize", total, even=True, low=-span, high=span, dtype=ring, **options)
    return ops.cast(ops.clip(steps + context.weight(zero, ring), low, high), dtype)


def dequantize(context: HandlerContext, terms: Sequence[ScaledIntegers]) -> Tensor:
    """Return the sum of the terms as real numbers."""
    if not context.private:
        return quantization.dequantize(terms, context.dtype)
    factors = [each.factor for each in terms]
    sizes = [np.abs(each.factor).max() for each in terms if each.stored is None]
    wanted = _SIGNIFICANT_BITS - math.frexp(min(sizes, default=1))[1]
    frac = _BITS - _whole_bits(context, _WHOLE_REALS, _bound(terms, factors), wanted, 0)
    total = _sum(context, terms, factors, frac)
    return emit("dequantize", total, factor=np.array(2.0**-frac), integ=_BITS, dtype=context.dtype)


def quantize(context: HandlerContext, x: Tensor, scale: Array, zero: Array, dtype: DType) -> Tensor:
    """Return real numbers in steps of `scale`."""
    if not context.private:
        return quantization.quantize(x, scale, zero, dtype)
    steps = ops.round(context.product(ops.mul, x, 1 / np.asarray(scale, float))) + context.weight(zero, x.dtype)
    return ops.cast(ops.clip(steps, *quantization.limits_of(dtype)), dtype)
