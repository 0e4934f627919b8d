"""Real numbers that are still held as integers, until it is known whether they will be quantized again."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from moose_py import ops
from moose_py.dsl.constants import literal
from moose_py.dsl.tensor import Tensor
from moose_py.frontends import quantization
from moose_py.frontends.onnx.table import Context
from moose_py.frontends.quantization import Term
from moose_py.ir.dtypes import DType, as_dtype, int64, uint8
from moose_runtime.values import Array, Shape

_FACTOR_BITS = 22  # of the fraction of a looked-up factor


def quantized(x: Array, scale: Array, zero: Array, dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        steps = np.nan_to_num(np.rint(x.astype(scale.dtype) / scale))
    return np.asarray(np.clip(steps + zero, *quantization.limits_of(dtype))).astype(dtype.name)


class Deferred(ABC):
    @abstractmethod
    def real(self, context: Context) -> Tensor | Array: ...

    @abstractmethod
    def quantize(self, context: Context, scale: Array, zero: Array, dtype: DType) -> Tensor | Array: ...


@dataclass(frozen=True, eq=False)
class Sum(Deferred):
    """The terms' sum, clipped."""

    terms: list[Term]
    low: float = -np.inf
    high: float = np.inf

    def real(self, context: Context) -> Tensor:
        return ops.clip(quantization.dequantize(self.terms, context.dtype), self.low, self.high)

    def quantize(self, context: Context, scale: Array, zero: Array, dtype: DType) -> Tensor:
        ends = [np.unique(quantized(np.array(end), scale, zero, dtype)) for end in (self.low, self.high)]
        if max(map(len, ends)) > 1:
            return quantization.quantize(self.real(context), scale, zero, dtype)
        return quantization.requantize(self.terms, scale, zero, dtype, (ends[0].item(), ends[1].item()))


@dataclass(frozen=True, eq=False)
class Tabled(Deferred):
    """Any function of one 8-bit tensor: its value for each byte."""

    q: Tensor
    values: Array
    learned: bool = False  # whether weights went into them

    def looked_up(self, context: Context, table: Array, dtype: DType) -> Tensor:
        return ops.take((context.weight if self.learned else literal)(table, dtype), ops.cast(self.q, uint8))

    def real(self, context: Context) -> Tensor:
        end = 2.0 ** (context.dtype.integ - 1) if context.dtype.is_fixedpoint else np.inf
        return self.looked_up(context, np.clip(np.nan_to_num(self.values), -end, end), context.dtype)

    def quantize(self, context: Context, scale: Array, zero: Array, dtype: DType) -> Tensor:
        if scale.ndim:
            return quantization.quantize(self.real(context), scale, zero, dtype)
        table = quantized(self.values, scale, zero, dtype)
        if not self.learned and dtype == self.q.dtype and table.tobytes() == bytes(range(256)):
            return self.q
        return self.looked_up(context, table, dtype)


@dataclass(frozen=True, eq=False)
class Dequantized(Deferred):
    """(q - zero) * scale. Those two are scalars, or have as many axes as q."""

    q: Tensor | Array
    scale: Array
    zero: Array

    @property
    def shape(self) -> Shape:
        return self.q.shape

    @cached_property
    def tabled(self) -> Tabled | None:
        if not isinstance(self.q, Tensor) or self.q.dtype.bits != 8 or self.scale.ndim:
            return None
        return Tabled(self.q, replace(self, q=np.arange(256, dtype=np.uint8).view(self.q.dtype.name))._values())

    def _values(self) -> Array:
        return np.asarray((np.asarray(self.q, np.int64) - self.zero).astype(self.scale.dtype) * self.scale)

    def term(self, context: Context) -> Term:
        if isinstance(self.q, Tensor):
            return quantization.term(self.q, self.scale, self.zero)
        integers = context.weight(self.q.astype(np.int64) - self.zero, int64)
        return Term(integers, self.scale.astype(float), 1 << as_dtype(self.q.dtype).bits)

    def real(self, context: Context) -> Tensor | Array:
        return Sum([self.term(context)]).real(context) if isinstance(self.q, Tensor) else self._values()

    def quantize(self, context: Context, scale: Array, zero: Array, dtype: DType) -> Tensor | Array:
        if not isinstance(self.q, Tensor):
            return quantized(self._values(), scale, zero, dtype)
        whole = self.tabled if self.tabled and not scale.ndim else Sum([self.term(context)])
        return whole.quantize(context, scale, zero, dtype)


@dataclass(frozen=True, eq=False)
class Product(Deferred):
    """Of 8-bit values and a function of others, such as their reciprocals."""

    left: Dequantized
    right: Tabled

    def real(self, context: Context) -> Tensor:
        return context.tensor(self.left.real(context)) * self.right.real(context)

    def quantize(self, context: Context, scale: Array, zero: Array, dtype: DType) -> Tensor:
        if scale.ndim:
            return quantization.quantize(self.real(context), scale, zero, dtype)
        left, end = self.left.term(context), 1 << dtype.bits  # a larger factor would saturate just the same
        factors = np.clip(np.nan_to_num(self.right.values * (left.factor / scale)), -end, end)
        steps = self.right.looked_up(context, np.rint(np.ldexp(factors, _FACTOR_BITS)), int64)
        product = Term(left.integers * steps, np.array(2.0**-_FACTOR_BITS), left.largest * end << _FACTOR_BITS)
        return quantization.requantize([product], 1, zero, dtype)
