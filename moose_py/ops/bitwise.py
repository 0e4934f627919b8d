"""Ops on the bits of integers. On booleans they are the logical ones."""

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
    return logical(lhs, rhs) if lhs.dtype.is_boolean else integers.bitwise(lhs, rhs, logical)


@op(elementwise, accepts=INTEGER | BOOLEAN, reference=np.bitwise_and, kernel="numpy.bitwise_and")
def bitwise_and(lhs: Operand, rhs: Operand) -> Tensor:
    """lhs & rhs."""
    return _on_bits(logical_and, lhs, rhs)


@op(elementwise, accepts=INTEGER | BOOLEAN, reference=np.bitwise_or, kernel="numpy.bitwise_or")
def bitwise_or(lhs: Operand, rhs: Operand) -> Tensor:
    """lhs | rhs."""
    return _on_bits(logical_or, lhs, rhs)


@op(elementwise, accepts=INTEGER | BOOLEAN, reference=np.bitwise_xor, kernel="numpy.bitwise_xor")
def bitwise_xor(lhs: Operand, rhs: Operand) -> Tensor:
    """lhs ^ rhs."""
    return _on_bits(logical_xor, lhs, rhs)


@op(elementwise, accepts=INTEGER | BOOLEAN, reference=np.invert)
def invert(x: Tensor) -> Tensor:
    """~x."""
    return logical_not(x) if x.dtype.is_boolean else primitives.steps(-1, x.dtype) - x


@op(elementwise, accepts=INTEGER, reference=np.left_shift, kernel="numpy.left_shift", traits=[Trait.TAKES_COUNT])
def left_shift(lhs: Operand, rhs: Operand) -> Tensor:
    """lhs << rhs."""
    return integers.shifted(lhs, rhs, left=True)


@op(elementwise, accepts=INTEGER, reference=np.right_shift, kernel="numpy.right_shift", traits=[Trait.TAKES_COUNT])
def right_shift(lhs: Operand, rhs: Operand) -> Tensor:
    """lhs >> rhs."""
    return integers.shifted(lhs, rhs, left=False)


bitwise_not = invert
