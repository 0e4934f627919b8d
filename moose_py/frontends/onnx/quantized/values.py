"""Real numbers that are still held as integers, until it is known whether they will be quantized again."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from moose_py import ops
from moose_py.dsl.tensor import Tensor
from moose_py.frontends import quantization
from moose_py.frontends.onnx.handlers.context import HandlerContext
from moose_py.frontends.onnx.quantized import scales
from moose_py.frontends.quantization import ScaledIntegers
from moose_py.ir.dtypes import DType, as_dtype, int64, uint8
from moose_runtime.values import Array, Shape

_FACTOR_BITS = 22  # of the fraction of a looked-up factor


def quantize_array(x: Array, scale: Array, zero: Array, dtype: DType) -> Array:
    """Quantize an array in the clear, as QuantizeLinear does."""
    with np.errstate(all="ignore"):
        steps = np.nan_to_num(np.rint(x.astype(scale.dtype) / scale))
    return np.asarray(np.clip(steps + zero, *quantization.limits_of(dtype))).astype(dtype.name)


class Deferred(ABC):
    """Real numbers that are not computed until a step needs them, since a quantizer can do without."""

    @abstractmethod
    def real(self, context: HandlerContext) -> Tensor | Array:
        """Return the numbers in the context's dtype."""

    @abstractmethod
    def quantize(self, context: HandlerContext, scale: Array, zero: Array, dtype: DType) -> Tensor | Array:
        """Return the numbers as integers of `dtype`, in steps of `scale` from `zero`."""


@dataclass(frozen=True, eq=False)
class DeferredSum(Deferred):
    """A sum of scaled integers, such as a layer's result, which is then clipped from `low` to `high`."""

    terms: list[ScaledIntegers]
    low: float = -np.inf
    high: float = np.inf

    def real(self, context: HandlerContext) -> Tensor:
        ends = (None if np.isinf(end) else context.limit(end, context.dtype) for end in (self.low, self.high))
        return ops.clip(scales.dequantize(context, self.terms), *ends)

    def quantize(self, context: HandlerContext, scale: Array, zero: Array, dtype: DType) -> Tensor:
        ends = [quantize_array(np.array(end), scale, zero, dtype) for end in (self.low, self.high)]
        if context.private:
            pairs = zip((self.low, self.high), ends, strict=True)
            limits = [None if np.isinf(real) else context.weight(end, dtype) for real, end in pairs]
            return ops.clip(scales.requantize(context, self.terms, scale, zero, dtype), *limits)
        low, high = map(np.unique, ends)
        if max(len(low), len(high)) > 1:  # the bounds differ by channel, and `requantize` takes only one pair
            return quantization.quantize(self.real(context), scale, zero, dtype)
        return quantization.requantize(self.terms, scale, zero, dtype, (low.item(), high.item()))


@dataclass(frozen=True, eq=False)
class ByteTable(Deferred):
    """Any function of one 8-bit tensor `q`, given by its value for each of the 256 bytes."""

    q: Tensor
    values: Array

    def looked_up(self, context: HandlerContext, table: Array, dtype: DType) -> Tensor:
        """Return the entry of a table of 256 for each element of `q`."""
        return ops.take(context.weight(table, dtype), ops.cast(self.q, uint8))

    def real(self, context: HandlerContext) -> Tensor:
        end = 2.0 ** (context.dtype.integ - 1) if context.dtype.is_fixedpoint else np.inf
        return self.looked_up(context, np.clip(np.nan_to_num(self.values), -end, end), context.dtype)

    def quantize(self, context: HandlerContext, scale: Array, zero: Array, dtype: DType) -> Tensor:
        if scale.ndim:
            return scales.quantize(context, self.real(context), scale, zero, dtype)
        table = quantize_array(self.values, scale, zero, dtype)
        if not context.private and dtype == self.q.dtype and table.tobytes() == bytes(range(256)):  # the identity
            return self.q
        return self.looked_up(context, table, dtype)


@dataclass(frozen=True, eq=False)
class Dequantized(Deferred):
    """The numbers (q - zero) * scale, where `scale` and `zero` are scalars or have as many axes as `q`."""

    q: Tensor | Array
    scale: Array
    zero: Array

    @property
    def shape(self) -> Shape:
        return self.q.shape

    @cached_property
    def table(self) -> ByteTable | None:
        """The same numbers as a table, if they are a tensor of 8 bits with one scale."""
        if not isinstance(self.q, Tensor) or self.q.dtype.bits != 8 or self.scale.ndim:
            return None
        every_byte = np.arange(256, dtype=np.uint8).view(self.q.dtype.name)
        return ByteTable(self.q, replace(self, q=every_byte)._values())

    def _values(self) -> Array:
        """Return the real numbers of a `q` that is an array."""
        return np.asarray((np.asarray(self.q, np.int64) - self.zero).astype(self.scale.dtype) * self.scale)

    def term(self, context: HandlerContext) -> ScaledIntegers:
        """Return the numbers as a term of a sum."""
        scale = self.scale.astype(float)
        if isinstance(self.q, Tensor):
            centred = quantization.widened(self.q) - context.weight(self.zero, int64)
            return ScaledIntegers(centred, scale, 1 << self.q.dtype.bits)
        stored = np.asarray(self.q.astype(np.int64) - self.zero)
        return ScaledIntegers(context.weight(stored, int64), scale, 1 << as_dtype(self.q.dtype).bits, stored)

    def real(self, context: HandlerContext) -> Tensor | Array:
        return DeferredSum([self.term(context)]).real(context) if isinstance(self.q, Tensor) else self._values()

    def quantize(self, context: HandlerContext, scale: Array, zero: Array, dtype: DType) -> Tensor | Array:
        if not isinstance(self.q, Tensor):
            return quantize_array(self._values(), scale, zero, dtype)
        is_kept = self.q.dtype == dtype and np.array_equal(self.scale, scale) and np.array_equal(self.zero, zero)
        if context.private and is_kept:  # a table or a product would cost far more
            context.publish("form", "it keeps the scale and the zero point of its input")
            return self.q
        deferred = self.table if self.table and not scale.ndim else DeferredSum([self.term(context)])
        return deferred.quantize(context, scale, zero, dtype)


@dataclass(frozen=True, eq=False)
class TableProduct(Deferred):
    """The product of 8-bit values and a function of others, such as their reciprocals."""

    left: Dequantized
    right: ByteTable

    def real(self, context: HandlerContext) -> Tensor:
        return context.tensor(self.left.real(context)) * self.right.real(context)

    def quantize(self, context: HandlerContext, scale: Array, zero: Array, dtype: DType) -> Tensor:
        if scale.ndim:
            return scales.quantize(context, self.real(context), scale, zero, dtype)
        left, end = self.left.term(context), 1 << dtype.bits  # a larger factor would saturate just the same
        # Both scales go into the table, so that a lookup and one product of integers give the result in its steps.
        factors = np.clip(np.nan_to_num(self.right.values * (left.factor / scale)), -end, end)
        steps = self.right.looked_up(context, np.rint(np.ldexp(factors, _FACTOR_BITS)), int64)
        largest = (left.largest * end) << _FACTOR_BITS
        product = ScaledIntegers(left.integers * steps, np.array(2.0**-_FACTOR_BITS), largest)
        return DeferredSum([product]).quantize(context, np.array(1.0), zero, dtype)
