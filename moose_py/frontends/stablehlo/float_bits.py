"""Finds the two uses of a float's bits that have a meaning in fixed point: its sign, and its leading digits.

JAX builds `signbit`, `copysign` and `modf` on the first. From 0.12 on, it builds `ndtr` and the gradient of the exact
GELU on the second. Each becomes one op here, so that no cast of a float's bits is left to refuse.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from moose_py import ops
from moose_py.compiler.passes.folding import known, public
from moose_py.dsl.tensor import Tensor
from moose_py.frontends.stablehlo.interpreter import OpCall, handles
from moose_py.frontends.stablehlo.rounding import last_place
from moose_py.frontends.stablehlo.syntax import MlirType, Operation, Region


@handles("sign_bit")
def sign_bit(op: OpCall, x: Tensor) -> Tensor:
    """Return -1 where the sign bit is set, and 0 elsewhere. Fixed point has no negative zero."""
    if (values := known(x)) is not None:
        return public(-np.signbit(values).astype(int), op.dtype())
    negative = ops.logical_or(x < 0, 1 / x < 0) if x.dtype.is_float else x < 0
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


class _Matcher:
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
            mantissa_bits = np.finfo(of.dtype).nmant - ((-mask).bit_length() - 1)
            if mask < 0 and (-mask).bit_count() == 1 and mantissa_bits >= 0 and operation.types == (of,):
                return _in_place_of(operation, "leading_digits", x, of, mantissa_bits=mantissa_bits)
        return operation


def without_float_bits(region: Region) -> Region:
    """Replace those two uses in a region, and drop the casts and masks that they leave unused."""
    if not any(each.name == "bitcast_convert" for each in region.operations):
        return region
    matcher, used_before, used, kept = _Matcher(region), set(region.values_used()), set(region.results), []
    for operation in map(matcher.rewritten, reversed(region.operations)):
        is_left_unused = used.isdisjoint(operation.results) and not used_before.isdisjoint(operation.results)
        if not (is_left_unused and operation.name in ("bitcast_convert", "and")):
            kept.append(operation)
            used.update(operation.operands, *(inner.values_used() for inner in operation.regions))
    return replace(region, operations=tuple(reversed(kept)))
