"""These ops work on the bits of integers. On booleans they are the logical ones."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from moose_py.dsl.define import Operand, op
from moose_py.dsl.tensor import Tensor
from moose_py.fixedpoint import integers, primitives
from moose_py.ir.dtypes import BOOLEAN, INTEGER
from moose_py.ir.ops import Trait
from moose_py.ir.rules import elementwise
from moose_py.ops.logic import logical_and, logical_not, logical_or, logical_xor

__all__ = ["bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor", "invert", "left_shift", "right_shift"]


def _on_bits(logical: Callable[..., Tensor], lhs: Tensor, rhs: Tensor) -> Tensor:
    """Apply a logical op to two booleans, or to each pair of bits of two integers."""
    return logical(lhs, rhs) if lhs.dtype.is_boolean else integers.bitwise(lhs, rhs, logical)


@op(elementwise, accepts=INTEGER | BOOLEAN, reference=np.bitwise_and, kernel="numpy.bitwise_and")
def bitwise_and(lhs: Operand, rhs: Operand) -> Tensor:
    """Return `lhs & rhs`, bit by bit.

    Args:
        lhs: An integer or bool tensor, or a number.
        rhs: A tensor of the same dtype, which broadcasts with `lhs`, or a number.

    Example:
        >>> pm.evaluate(pm.bitwise_and, 0b1100, 0b1010)
        array(8)
    """
    return _on_bits(logical_and, lhs, rhs)


@op(elementwise, accepts=INTEGER | BOOLEAN, reference=np.bitwise_or, kernel="numpy.bitwise_or")
def bitwise_or(lhs: Operand, rhs: Operand) -> Tensor:
    """Return `lhs | rhs`, bit by bit.

    Args:
        lhs: An integer or bool tensor, or a number.
        rhs: A tensor of the same dtype, which broadcasts with `lhs`, or a number.

    Example:
        >>> pm.evaluate(pm.bitwise_or, 0b1100, 0b1010)
        array(14)
    """
    return _on_bits(logical_or, lhs, rhs)


@op(elementwise, accepts=INTEGER | BOOLEAN, reference=np.bitwise_xor, kernel="numpy.bitwise_xor")
def bitwise_xor(lhs: Operand, rhs: Operand) -> Tensor:
    """Return `lhs ^ rhs`, bit by bit.

    Args:
        lhs: An integer or bool tensor, or a number.
        rhs: A tensor of the same dtype, which broadcasts with `lhs`, or a number.

    Example:
        >>> pm.evaluate(pm.bitwise_xor, 0b1100, 0b1010)
        array(6)
    """
    return _on_bits(logical_xor, lhs, rhs)


@op(elementwise, accepts=INTEGER | BOOLEAN, reference=np.invert)
def invert(x: Tensor) -> Tensor:
    """Return `~x`, with every bit flipped.

    Args:
        x: An integer or bool tensor.

    Example:
        >>> pm.evaluate(pm.invert, np.array([0, 15], np.uint8))
        array([255, 240], dtype=uint8)
    """
    return logical_not(x) if x.dtype.is_boolean else primitives.steps(-1, x.dtype) - x


@op(elementwise, accepts=INTEGER, reference=np.left_shift, kernel="numpy.left_shift", traits=[Trait.TAKES_COUNT])
def left_shift(lhs: Operand, rhs: Operand) -> Tensor:
    """Return `lhs << rhs`, element by element.

    Args:
        lhs: An integer tensor, or a number.
        rhs: The number of bits, as a tensor of the same dtype or a number.

    Example:
        >>> pm.evaluate(lambda x: pm.left_shift(x, 2), [1, -3])
        array([  4, -12])
    """
    return integers.shifted(lhs, rhs, left=True)


@op(elementwise, accepts=INTEGER, reference=np.right_shift, kernel="numpy.right_shift", traits=[Trait.TAKES_COUNT])
def right_shift(lhs: Operand, rhs: Operand) -> Tensor:
    """Return `lhs >> rhs`, element by element, keeping the sign.

    Args:
        lhs: An integer tensor, or a number.
        rhs: The number of bits, as a tensor of the same dtype or a number.

    Example:
        >>> pm.evaluate(lambda x: pm.right_shift(x, 2), [13, -13])
        array([ 3, -4])
    """
    return integers.shifted(lhs, rhs, left=False)


bitwise_not = invert
