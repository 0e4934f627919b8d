"""Extended values: fixed-point tensors that can also be infinite, NaN or beyond the range.

Such values come only from constants, and are followed by flags beside the values. Where the flags are public, as for
the start of a maximum or a causal mask, they are worked out while tracing and cost nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import reduce
from typing import NamedTuple

import numpy as np

from moose_py import ops
from moose_py.compiler.passes.folding import number, public
from moose_py.dsl.tensor import Tensor
from moose_py.fixedpoint import primitives
from moose_py.ir.dtypes import DType, bool_
from moose_py.ir.graph import Node
from moose_py.ir.ops import Trait
from moose_runtime.values import Array

NO_NAN = "A NaN is used or returned, and fixed point has none."
NEGLIGIBLE = 64.0  # so far below the largest term, a term of a softmax has no weight in any dtype


def either(*flags: Tensor) -> Tensor:
    return reduce(ops.logical_or, flags)


def both(*flags: Tensor) -> Tensor:
    return reduce(ops.logical_and, flags)


def largest(dtype: DType) -> float:
    """Return the largest value of a fixed dtype that a float64 also holds."""
    return math.ldexp(1 - 2.0 ** -min(dtype.integ + dtype.frac, 52), dtype.integ)


class Extended(NamedTuple):
    """A tensor with flags for the elements that lie above the range (`high`), below it (`low`), or are NaN.

    There `value` is at the end of the range, and the true magnitude is from `least` to `most`.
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
        """The flags of the elements that lie beyond either end of the range."""
        return either(self.high, self.low)

    @property
    def finite(self) -> Tensor:
        """The value, with zeros for the elements beyond the range."""
        return ops.where(self.beyond, 0, self.value)


class ExtendedOp(NamedTuple):
    """A node that has an extended operand."""

    node: Node
    apply: Callable[..., Tensor]  # the node's op, on values within the range
    matters: Tensor  # false where a `where` will throw the result away

    def refuse_where(self, x: Tensor, flags: Tensor, message: str | None = None) -> Tensor:
        """Return x, with a check in the clear that no flag is set where the result matters."""
        text = message or f"An infinite value, or a constant beyond {x.dtype}, has no meaning in `{self.node.op}`."
        matters = self.matters if self.node.has(Trait.ELEMENTWISE) or not self.matters.ndim else ops.any(self.matters)
        return primitives.require(x, ops.logical_not(both(flags, matters)), text, overflow=message is None)


def as_extended(x: Tensor | Extended) -> Extended:
    """Give a plain tensor flags that are all false."""
    return x if isinstance(x, Extended) else Extended.of([x, *[ops.zeros(x.shape, bool_)] * 3])


def from_values(values: Array, dtype: DType) -> Extended:
    """Return public floats as an extended value, whose flags are public too."""
    end, nan = largest(dtype), np.isnan(values)
    high, low = values >= 2.0**dtype.integ, values <= -(2.0**dtype.integ)
    sizes, value = np.abs(values[high | low]), np.where(nan, 0, np.clip(values, -end, end))
    parts = [public(value, dtype), *(public(each, bool_) for each in (high, low, nan))]
    return Extended.of(parts, float(sizes.min(initial=math.inf)), float(sizes.max(initial=0)))


def without_beyond(step: ExtendedOp, x: Extended) -> Extended:
    """Refuse the elements beyond the range. Shares cannot refuse, so they get a value that still serves as a mask."""
    half = largest(x.value.dtype) / 2
    value = ops.where(x.high, half, ops.where(x.low, -half, x.value))
    return as_extended(step.refuse_where(value, x.beyond))._replace(nan=x.nan)


def with_flags(
    step: ExtendedOp, finite: Tensor, high: Tensor, low: Tensor, nan: Tensor, least: float, most: float
) -> Extended:
    """Return the result of an op from its finite part and its flags.

    What has come back into the range is a plain value if its magnitude is known, and is refused if it may be small.
    """
    end = largest(finite.dtype)
    if least == most <= end:
        return as_extended(ops.where(high, least, ops.where(low, -least, finite)))._replace(nan=nan)
    may_be_a_mask = least > NEGLIGIBLE and number(either(high, low)) is not True
    if not (least > end or may_be_a_mask):
        return without_beyond(step, Extended(finite, high, low, nan))
    return Extended(ops.where(high, end, ops.where(low, -end, finite)), high, low, nan, least, most)


def joint_magnitudes(*operands: Extended) -> tuple[float, float]:
    """Return the least and the most magnitude of all the operands' elements beyond the range."""
    return min(x.least for x in operands), max(x.most for x in operands)


def as_result(x: Tensor | Extended) -> Tensor:
    """Return infinity as the end of the range. In the clear a NaN is an error, as is a number beyond the range."""
    if isinstance(x, Tensor):
        return x
    value, dtype = primitives.require(x.value, ops.logical_not(x.nan), NO_NAN), x.value.dtype
    if x.least == math.inf:
        return value
    message = f"A value lies outside {dtype}, which ends at ±{2**dtype.integ}."
    return primitives.require(value, ops.logical_not(x.beyond), message, overflow=True)
