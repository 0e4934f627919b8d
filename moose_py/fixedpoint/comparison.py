"""Comparing and selecting, on only as many bits as the dtype needs."""

from __future__ import annotations

from moose_py.dsl.constants import literal, value_of
from moose_py.dsl.tensor import Tensor
from moose_py.fixedpoint import primitives
from moose_py.fixedpoint.arithmetic import difference, zeros
from moose_py.ir.dtypes import DType, bool_


def width(dtype: DType) -> int:
    """The bits, sign included, of a difference of two values; integers have none to spare."""
    return min(dtype.integ + dtype.frac + 2, dtype.bits) if dtype.is_fixedpoint else dtype.bits


def is_negative(x: Tensor) -> Tensor:
    return primitives.sign_bit(x, width(x.dtype)) if x.dtype.is_signed else zeros(x.shape, bool_)


def less(x: Tensor, y: Tensor) -> Tensor:
    if x.dtype.is_boolean:
        return ~x & y
    if y.shape == () and value_of(y) == 0:
        return is_negative(x)
    bits = width(x.dtype)
    below = primitives.sign_bit(difference(x, y), bits)
    if x.dtype.is_fixedpoint:
        return below
    # The difference of integers can wrap, but only if their top bits differ, and then those decide.
    x_top, y_top = primitives.sign_bit(x, bits), primitives.sign_bit(y, bits)
    return choose(x_top ^ y_top, x_top if x.dtype.is_signed else y_top, below)


def equal(x: Tensor, y: Tensor) -> Tensor:
    return ~(x ^ y) if x.dtype.is_boolean else primitives.is_zero(difference(x, y), width(x.dtype))


def choose(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    if x.dtype.is_boolean:
        return y ^ (condition & (x ^ y))
    return primitives.add(y, primitives.mask(difference(x, y), condition), x.dtype)


def negated(x: Tensor) -> Tensor:
    return primitives.sub(literal(0, x.dtype), x, x.dtype)
