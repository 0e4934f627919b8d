"""Translates the ops that depend on the format of a float, as far as they have a meaning in fixed point.

A module rounds on purpose by `reduce_precision`, or by adding a large constant. And it reads two things from a float's
bits: the sign, on which JAX builds `signbit`, `copysign` and `modf`; and the leading digits, on which from 0.12 on it
builds `ndtr` and the gradient of the exact GELU. Each becomes one op here, so that no cast of bits is left to refuse.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from moose_py import ops
from moose_py.compiler.passes.folding import known, number, public
from moose_py.compiler.passes.patterns import Pattern
from moose_py.compiler.passes.scratch import is_in_range
from moose_py.dsl.movement import broadcast_to, reshape
from moose_py.dsl.tensor import Tensor
from moose_py.frontends.stablehlo.interpreter import OpCall, handles
from moose_py.frontends.stablehlo.syntax import MlirType, Operation, Region
from moose_py.ir.graph import Node

_LEAST_ROUNDING_CONSTANT = 1 << 10  # a float16 of this size is the first to hold only whole numbers


def _nearest_multiple(x: Tensor, unit: Tensor | float) -> Tensor:
    """Round to the nearest multiple of `unit`, and from a tie to the even one."""
    # x - rest is an even multiple. One unit is added if the rest is above half a unit, and another from 1.5 units on.
    rest = x % (unit + unit)
    zero = public(0, x.dtype)
    return x - rest + ops.where(rest + rest > unit, unit, zero) + ops.where(rest + rest >= 3 * unit, unit, zero)


def last_place(size: Tensor, exponent_bits: int, mantissa_bits: int) -> Tensor | None:
    """Return the gap between floats of that format at each size, or None if they hold every value of the dtype."""
    highest = (1 << (exponent_bits - 1)) - 1  # the format's largest exponent
    lowest = -highest
    if size.dtype.is_fixedpoint:  # below `lowest`, every step of the dtype is such a float
        lowest, highest = max(lowest, mantissa_bits - size.dtype.frac), min(highest, size.dtype.integ - 1)
    if lowest > highest:
        return None
    # The power of two at or below `size` is 2^lowest, plus 2^e for each exponent e with size >= 2^(e + 1).
    exponents = np.arange(lowest, highest).reshape(-1, *[1] * size.ndim)
    growth = ops.where(size >= public(2.0 ** (exponents + 1), size.dtype), public(2.0**exponents, size.dtype), 0)
    unit: Tensor = (ops.sum(growth, 0) + 2.0**lowest) * 2.0**-mantissa_bits
    return unit


@handles("reduce_precision", reads="exponent_bits mantissa_bits")
def reduce_precision(op: OpCall, x: Tensor) -> Tensor:
    """Round to the nearest float of that format, or the even one. As in XLA, it has no subnormal numbers."""
    own = np.finfo(op.type().dtype)
    exponent_bits, mantissa_bits = min(op["exponent_bits"], own.nexp), min(op["mantissa_bits"], own.nmant)
    if (exponent_bits, mantissa_bits) == (own.nexp, own.nmant):
        return x
    top, size = (1 << (exponent_bits - 1)) - 1, abs(x)  # `top` is the largest exponent
    if (unit := last_place(size, exponent_bits, mantissa_bits)) is not None:
        size = ops.where(size < np.inf, _nearest_multiple(size, unit), size)
    # What is below the format's smallest normal number becomes 0, and what is above its largest becomes infinite.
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
    left = added + constant if adds else added - constant  # what remains of the two constants, which all but cancel
    if not abs(left) < min(abs(constant) / _LEAST_ROUNDING_CONSTANT, 2.0 ** (dtype.integ - 1)):
        return None
    unit = math.ldexp(1, math.frexp(added)[1] - 1 - np.finfo(op.type().dtype).nmant)  # the last place of `added`
    if unit > 2.0 ** (dtype.integ - 3):  # the constant is a mask, which absorbs the term
        return None
    if unit > 2.0**-dtype.frac:
        odd = added % (2 * unit)  # a tie must round so that term + added is an even multiple, and not the term
        rounded = _nearest_multiple(term + odd, unit) - odd
        term = rounded if is_in_range(term) else ops.where(abs(term) < 2.0 ** (dtype.integ - 1), rounded, term)
    return broadcast_to(term + left, x.shape)


@handles("sign_bit")
def sign_bit(op: OpCall, x: Tensor) -> Tensor:
    """Return -1 where the sign bit is set, and 0 elsewhere. Fixed point has no negative zero."""
    if (values := known(x)) is not None:
        return public(np.where(np.signbit(values), -1, 0), op.dtype())
    negative = ops.logical_or(x < 0, 1 / x < 0) if x.dtype.is_float else x < 0  # 1 / -0.0 is -inf
    return ops.where(negative, public(-1, op.dtype()), 0)


@handles("leading_digits", reads="mantissa_bits")
def leading_digits(op: OpCall, x: Tensor) -> Tensor:
    """Round toward zero, to a float with fewer bits of mantissa."""
    size = abs(x)
    if (unit := last_place(size, np.finfo(op.type().dtype).nexp, op["mantissa_bits"])) is None:
        return x
    size = ops.where(size < np.inf, size - size % unit, size)
    return ops.where(x < 0, -size, size)


def _in_place_of(operation: Operation, name: str, x: int, of: MlirType, **attributes: int) -> Operation:
    """Return an op on x alone that has the results and the location of `operation`."""
    return replace(operation, name=name, operands=(x,), operand_types=(of,), attributes=attributes)


class _FloatBitsMatcher:
    """Looks back from the ops of a region to those that made their operands."""

    def __init__(self, region: Region) -> None:
        self.makers = {each.results[0]: each for each in region.operations if len(each.results) == 1}

    def made_by(self, value: int, name: str) -> Operation | None:
        """Return the op that made a value, if it has that name."""
        maker = self.makers.get(value)
        return maker if maker and maker.name == name else None

    def signed_constant(self, value: int) -> int | None:
        """Return the one integer that a constant repeats, read as signed."""
        if spread := self.made_by(value, "broadcast_in_dim"):
            value = spread.operands[0]
        constant = self.made_by(value, "constant")
        array = constant.attributes.get("value") if constant else None
        if not isinstance(array, np.ndarray) or not array.size or array.dtype.kind not in "iu":
            return None
        return int(array.flat[0].view(f"i{array.itemsize}")) if array.size == 1 or not any(array.strides) else None

    def float_and_constant(self, operation: Operation) -> tuple[int, MlirType, int] | None:
        """Match an op on the bits of a float and a constant. Return the float, its type and the constant."""
        if len(operation.operands) != 2 or not (cast := self.made_by(operation.operands[0], "bitcast_convert")):
            return None
        [source], [bits], constant = cast.operand_types, cast.types, self.signed_constant(operation.operands[1])
        if constant is None or not isinstance(source, MlirType) or not isinstance(bits, MlirType):
            return None
        is_whole_float = source.dtype.kind == "f" and source.dtype.itemsize == bits.dtype.itemsize
        return (cast.operands[0], source, constant) if is_whole_float and source.shape == bits.shape else None

    def rewritten(self, operation: Operation) -> Operation:
        """Return `sign_bit` or `leading_digits` for the last op of either use, and any other op as it is."""
        if operation.name == "shift_right_arithmetic" and (match := self.float_and_constant(operation)):
            x, of, shift = match
            if shift == 8 * of.dtype.itemsize - 1:
                return _in_place_of(operation, "sign_bit", x, of)
        masked = self.made_by(operation.operands[0], "and") if operation.name == "bitcast_convert" else None
        if masked and (match := self.float_and_constant(masked)):
            x, of, mask = match
            # A mask that clears the lowest k bits is -2^k, when it is read as signed.
            mantissa_bits = np.finfo(of.dtype).nmant - ((-mask).bit_length() - 1)
            if mask < 0 and (-mask).bit_count() == 1 and mantissa_bits >= 0 and operation.types == (of,):
                return _in_place_of(operation, "leading_digits", x, of, mantissa_bits=mantissa_bits)
        return operation


def without_float_bits(region: Region) -> Region:
    """Replace those two uses in a region, and drop the casts and masks that they leave unused."""
    if not any(each.name == "bitcast_convert" for each in region.operations):
        return region
    matcher, used_before, used, kept = _FloatBitsMatcher(region), set(region.values_used()), set(region.results), []
    for operation in map(matcher.rewritten, reversed(region.operations)):
        is_left_unused = used.isdisjoint(operation.results) and not used_before.isdisjoint(operation.results)
        if not (is_left_unused and operation.name in ("bitcast_convert", "and")):
            kept.append(operation)
            used.update(operation.operands, *(inner.values_used() for inner in operation.regions))
    return replace(region, operations=tuple(reversed(kept)))
