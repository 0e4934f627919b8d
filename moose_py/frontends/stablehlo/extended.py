"""Infinity, NaN and numbers beyond the range, for a dtype that has none of them.

They come only from constants, and are followed by flags beside the values. Where the flags are public, as for the
start of a maximum or a causal mask, they are worked out while tracing and cost nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import reduce
from typing import NamedTuple

import numpy as np

from moose_py import ops
from moose_py.dsl.tensor import Tensor
from moose_py.fixedpoint import primitives
from moose_py.frontends.stablehlo.simplification import is_elementwise
from moose_py.frontends.stablehlo.sketch import number, public
from moose_py.ir.dtypes import DType, bool_
from moose_py.ir.graph import Node
from moose_runtime.values import Array

NO_NAN = "A NaN is used or returned, and fixed point has none."
NEGLIGIBLE = 64.0  # so far below the largest term, a term of a softmax has no weight in any dtype


def either(*flags: Tensor) -> Tensor:
    return reduce(ops.logical_or, flags)


def both(*flags: Tensor) -> Tensor:
    return reduce(ops.logical_and, flags)


def largest(dtype: DType) -> float:
    return math.ldexp(1 - 2.0 ** -min(dtype.integ + dtype.frac, 52), dtype.integ)


class Extended(NamedTuple):
    """`value` is at the end of the range where it is `high` or `low`, and those are from `least` to `most` in size.

    `least` may lie within the range, as for a mask of -1e5 that was scaled. Such values cannot be put in order.
    """

    value: Tensor
    high: Tensor
    low: Tensor
    nan: Tensor
    least: float = math.inf
    most: float = 0

    @classmethod
    def of(cls, parts: Iterable[Tensor], least: float = math.inf, most: float = 0) -> Extended:
        value, high, low, nan = parts
        return cls(value, high, low, nan, least, most)

    @property
    def beyond(self) -> Tensor:
        return either(self.high, self.low)

    @property
    def finite(self) -> Tensor:
        return ops.where(self.beyond, 0, self.value)


class ExtendedOp(NamedTuple):
    node: Node
    ordinary: Callable[..., Tensor]  # the node's op, on values within the range
    matters: Tensor

    def refusing(self, x: Tensor, flags: Tensor, message: str | None = None) -> Tensor:
        """In the clear, an error if a flag is set where it matters."""
        text = message or f"An infinite value, or a constant beyond {x.dtype}, has no meaning in `{self.node.op}`."
        matters = self.matters if is_elementwise(self.node) or not self.matters.ndim else ops.any(self.matters)
        return primitives.require(x, ops.logical_not(both(flags, matters)), text, overflow=message is None)


def lifted(x: Tensor | Extended) -> Extended:
    return x if isinstance(x, Extended) else Extended.of([x, *[ops.zeros(x.shape, bool_)] * 3])


def of_values(values: Array, dtype: DType) -> Extended:
    end, nan = largest(dtype), np.isnan(values)
    high, low = values >= 2.0**dtype.integ, values <= -(2.0**dtype.integ)
    sizes, value = np.abs(values[high | low]), np.where(nan, 0, np.clip(values, -end, end))
    parts = [public(value, dtype), *(public(each, bool_) for each in (high, low, nan))]
    return Extended.of(parts, float(sizes.min(initial=math.inf)), float(sizes.max(initial=0)))


def of_constant(node: Node) -> Extended:
    return of_values(node.attributes["value"], node.type.dtype)


def lost(step: ExtendedOp, x: Extended) -> Extended:
    """Shares cannot refuse, so they get a value that still serves as a mask."""
    half = largest(x.value.dtype) / 2
    value = ops.where(x.high, half, ops.where(x.low, -half, x.value))
    return lifted(step.refusing(value, x.beyond))._replace(nan=x.nan)


def made(
    step: ExtendedOp, finite: Tensor, high: Tensor, low: Tensor, nan: Tensor, least: float, most: float
) -> Extended:
    """What has come back into the range is an ordinary value if its size is known, and is lost if it may be small."""
    end = largest(finite.dtype)
    if least == most <= end:
        return lifted(ops.where(high, least, ops.where(low, -least, finite)))._replace(nan=nan)
    may_be_a_mask = least > NEGLIGIBLE and number(either(high, low)) is not True
    if not (least > end or may_be_a_mask):
        return lost(step, Extended(finite, high, low, nan))
    return Extended(ops.where(high, end, ops.where(low, -end, finite)), high, low, nan, least, most)


def joint_sizes(*operands: Extended) -> tuple[float, float]:
    return min(x.least for x in operands), max(x.most for x in operands)


def returned(x: Tensor | Extended) -> Tensor:
    """Infinity leaves as the end of the range. In the clear a NaN is an error, as is a number beyond the range."""
    if isinstance(x, Tensor):
        return x
    value, dtype = primitives.require(x.value, ops.logical_not(x.nan), NO_NAN), x.value.dtype
    message = f"A value lies outside {dtype}, which ends at ±{2**dtype.integ}."
    return (
        value if x.least == math.inf else primitives.require(value, ops.logical_not(x.beyond), message, overflow=True)
    )
