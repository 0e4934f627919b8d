"""Rounds as a float would, where a module means to: by `reduce_precision`, or by adding a large constant."""

from __future__ import annotations

import math

import numpy as np

from moose_py import ops
from moose_py.compiler.passes.folding import number, public
from moose_py.compiler.passes.patterns import Pattern
from moose_py.compiler.passes.scratch import is_in_range
from moose_py.dsl.movement import broadcast_to, reshape
from moose_py.dsl.tensor import Tensor
from moose_py.frontends.stablehlo.interpreter import OpCall, handles
from moose_py.ir.graph import Node

_LEAST_ROUNDING_CONSTANT = 1 << 10  # a float16 of this size is the first to hold only whole numbers


def _nearest_multiple(x: Tensor, unit: Tensor | float) -> Tensor:
    """Round to the nearest multiple of `unit`, and from a tie to the even one."""
    rest = x % (unit + unit)
    zero = public(0, x.dtype)
    return x - rest + ops.where(rest + rest > unit, unit, zero) + ops.where(rest + rest >= 3 * unit, unit, zero)


def last_place(size: Tensor, exponent_bits: int, mantissa_bits: int) -> Tensor | None:
    """Return the gap between floats of that format at each size, or None if they hold every value of the dtype."""
    highest = (1 << exponent_bits - 1) - 1
    lowest = -highest
    if size.dtype.is_fixedpoint:  # below `lowest`, every step of the dtype is such a float
        lowest, highest = max(lowest, mantissa_bits - size.dtype.frac), min(highest, size.dtype.integ - 1)
    if lowest > highest:
        return None
    binades = np.arange(lowest, highest).reshape(-1, *[1] * size.ndim)
    growth = ops.where(size >= public(2.0 ** (binades + 1), size.dtype), public(2.0**binades, size.dtype), 0)
    unit: Tensor = (ops.sum(growth, 0) + 2.0**lowest) * 2.0**-mantissa_bits
    return unit


@handles("reduce_precision", reads="exponent_bits mantissa_bits")
def reduce_precision(op: OpCall, x: Tensor) -> Tensor:
    """Round to the nearest float of that format, or the even one. As in XLA, it has no subnormal numbers."""
    own = np.finfo(op.type().dtype)
    exponent_bits, mantissa_bits = min(op["exponent_bits"], own.nexp), min(op["mantissa_bits"], own.nmant)
    if (exponent_bits, mantissa_bits) == (own.nexp, own.nmant):
        return x
    top, size = (1 << exponent_bits - 1) - 1, abs(x)
    if (unit := last_place(size, exponent_bits, mantissa_bits)) is not None:
        size = ops.where(size < np.inf, _nearest_multiple(size, unit), size)
    size = ops.where(size < 2.0 ** (1 - top), 0, ops.where(size > (2 - 2.0**-mantissa_bits) * 2.0**top, np.inf, size))
    return ops.where(x < 0, -size, size)


_SHIFTED = Pattern("term + number(constant) | term - number(constant)")


def _term_and_constant(node: Node) -> tuple[Tensor, float] | None:
    """Match x + constant, also under the reshapes and broadcasts that the rewriter puts off."""
    if node.op in ("reshape", "broadcast_to") and (inner := _term_and_constant(node.inputs[0])):
        x = broadcast_to(inner[0], node.inputs[0].type.shape)
        return (reshape if node.op == "reshape" else broadcast_to)(x, node.type.shape), inner[1]
    for found in _SHIFTED.matches(node):
        return found["term"], found["constant"] if node.op == "add" else -found["constant"]
    return None


def rounded_by_constant(op: OpCall, x: Tensor, y: Tensor) -> Tensor | None:
    """Return the result of an `add` or a `subtract` that takes off a large constant that was added. Otherwise None.

    In floats, `(x + 49152) - 49152` rounds x to the last place of 49152. The sum itself may lie beyond a fixed dtype.
    """
    adds = op.operation.name == "add"
    x, y = (y, x) if adds and number(y) is None else (x, y)
    if not x.dtype.is_fixedpoint or not _LEAST_ROUNDING_CONSTANT <= abs(constant := number(y) or 0) < math.inf:
        return None
    if (match := _term_and_constant(x.node)) is None:
        return None
    (term, added), dtype = match, x.dtype
    left = added + constant if adds else added - constant
    if not abs(left) < min(abs(constant) / _LEAST_ROUNDING_CONSTANT, 2.0 ** (dtype.integ - 1)):
        return None
    unit = math.ldexp(1, math.frexp(added)[1] - 1 - np.finfo(op.type().dtype).nmant)
    if unit > 2.0 ** (dtype.integ - 3):  # the constant is a mask, which absorbs the term
        return None
    if unit > 2.0**-dtype.frac:
        odd = added % (2 * unit)  # it is the sum whose ties go to the even multiple
        rounded = _nearest_multiple(term + odd, unit) - odd
        term = rounded if is_in_range(term) else ops.where(abs(term) < 2.0 ** (dtype.integ - 1), rounded, term)
    return broadcast_to(term + left, x.shape)
