"""A dtype says what the elements of a tensor are, and a `Type` adds its shape, which is all that a graph knows."""

from __future__ import annotations

import math
import operator
import re
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from moose_py.errors import TraceError
from moose_runtime.values import Shape


class Kind(StrEnum):
    """A family of dtypes. An op states which kinds it accepts."""

    FLOAT = "float"
    FIXED = "fixed"
    INTEGER = "integer"
    BOOL = "bool"
    TEXT = "text"


REAL = frozenset({Kind.FLOAT, Kind.FIXED})
NUMERIC = REAL | {Kind.INTEGER}
BOOLEAN, INTEGER = frozenset({Kind.BOOL}), frozenset({Kind.INTEGER})
ANY = NUMERIC | BOOLEAN


@dataclass(frozen=True, slots=True, repr=False)
class DType:
    """The type of a tensor's elements.

    Do not build one directly. Use `fixed`, or one of `float32`, `float64`, `int8` to `int64`, `uint8` to `uint64` and
    `bool_`. All but floats can be shared.

    Args:
        kind: Whether the elements are floats, fixed-point numbers, integers, booleans or text.
        bits: The width of an element. For fixed point, that of the ring which holds it.
        is_signed: Whether elements may be negative.
        integ: For fixed point, the number of bits before the point, without the sign.
        frac: For fixed point, the number of bits after the point.

    Example:
        >>> dtype = pm.fixed(24, 40)
        >>> dtype.is_fixedpoint, dtype.bits, pm.uint8.is_signed
        (True, 128, False)
    """

    kind: Kind
    bits: int
    is_signed: bool = True
    integ: int = 0
    frac: int = 0

    @property
    def name(self) -> str:
        """The name of this dtype, such as "int32" or "fixed(14, 23)"."""
        if self.is_fixedpoint:
            # The name gives the ring, as in fixed128(14, 23), only if `fixed` would not choose that ring.
            ring = "" if self.bits == _ring_for(self.integ + 2 * self.frac) else self.bits
            return f"fixed{ring}({self.integ}, {self.frac})"
        if self.is_integer:
            return f"{'' if self.is_signed else 'u'}int{self.bits}"
        return f"float{self.bits}" if self.is_float else self.kind.value

    def __repr__(self) -> str:
        return self.name

    @property
    def is_fixedpoint(self) -> bool:
        """Whether this is a fixed-point dtype."""
        return self.kind is Kind.FIXED

    @property
    def is_float(self) -> bool:
        """Whether this is a floating-point dtype."""
        return self.kind is Kind.FLOAT

    @property
    def is_integer(self) -> bool:
        """Whether this is an integer dtype, signed or not."""
        return self.kind is Kind.INTEGER

    @property
    def is_boolean(self) -> bool:
        """Whether this is `bool_`."""
        return self.kind is Kind.BOOL

    @property
    def integral_precision(self) -> int | None:
        """The number of bits before the point, or None unless this is fixed point."""
        return self.integ if self.is_fixedpoint else None

    @property
    def fractional_precision(self) -> int | None:
        """The number of bits after the point, or None unless this is fixed point."""
        return self.frac if self.is_fixedpoint else None

    @property
    def numpy_dtype(self) -> type[np.generic]:
        """The NumPy type in which values are given and returned, which for fixed point is float64."""
        return np.dtype({Kind.FIXED: "float64", Kind.TEXT: "uint8"}.get(self.kind, self.name)).type

    @property
    def physical(self) -> str:
        """The name of the dtype of the arrays that hold such values in the clear while a program runs."""
        return f"uint{self.bits}" if self.is_fixedpoint or self.is_integer else self.name


float32, float64 = (DType(Kind.FLOAT, bits) for bits in (32, 64))
int8, int16, int32, int64 = (DType(Kind.INTEGER, bits) for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (DType(Kind.INTEGER, bits, is_signed=False) for bits in (8, 16, 32, 64))
bool_ = DType(Kind.BOOL, 1, is_signed=False)
text = DType(Kind.TEXT, 8, is_signed=False)  # the UTF-8 bytes of a string that is saved or returned

_PLAIN = float32, float64, int8, int16, int32, int64, uint8, uint16, uint32, uint64, bool_, text
_NAMED = {dtype.name: dtype for dtype in _PLAIN}
_FIXED = re.compile(r"fixed(64|128)?\((-?\d{1,3}), *(-?\d{1,3})\)")


def _ring_for(bits: int) -> int | None:
    """Return the width of the smallest ring that holds `bits` of magnitude, a sign, and a spare bit for truncation."""
    return next((ring for ring in (64, 128) if bits + 2 <= ring), None)


def fixed(integ: int, frac: int) -> DType:
    """Return the fixed-point dtype for numbers with `abs(x) < 2**integ`, in steps of `2**-frac`.

    Its values are held in the smallest ring with room for a product. That has 64 bits if `integ + 2 * frac` is at most
    62, and otherwise 128, which costs more.

    Args:
        integ: The number of bits before the point, without the sign.
        frac: The number of bits after the point.

    Raises:
        TraceError: A count is negative, both are 0, or `integ + 2 * frac` is above 126.

    Example:
        >>> pm.evaluate(pm.identity, [0.1, 3.0], dtype=pm.fixed(8, 4))
        array([0.125, 3.   ])
    """
    try:
        integ, frac = operator.index(integ), operator.index(frac)
    except TypeError:
        raise TraceError(f"fixed({integ!r}, {frac!r}) needs whole numbers of bits.") from None
    if integ < 0 or frac < 0 or integ + frac == 0:
        raise TraceError(f"fixed({integ}, {frac}) needs at least one bit, and no negative count.")
    if (ring := _ring_for(integ + 2 * frac)) is None:
        raise TraceError(
            f"fixed({integ}, {frac}) needs {integ} + 2*{frac} + 2 = {integ + 2 * frac + 2} bits for a product, "
            "and the largest ring has 128."
        )
    return DType(Kind.FIXED, ring, integ=integ, frac=frac)


def inner_fixed(integ: int, frac: int, ring: int = 64) -> DType:
    """Return a dtype for a value inside an algorithm, in a ring of at least `ring` bits. A product may not fit it."""
    if (smallest := _ring_for(integ + frac)) is None:
        raise TraceError(
            f"An inner step needs {integ + frac + 2} bits, and the largest ring has 128. Use a narrower dtype."
        )
    return DType(Kind.FIXED, max(ring, smallest), integ=integ, frac=frac)


def as_dtype(value: Any) -> DType:
    """Return the dtype that `value` stands for: a `DType`, its name, or anything that NumPy takes as a dtype."""
    if isinstance(value, DType):
        return value
    if isinstance(value, str) and (match := _FIXED.fullmatch(value)):
        integ, frac = int(match[2]), int(match[3])
        return inner_fixed(integ, frac, int(match[1])) if match[1] else fixed(integ, frac)
    if isinstance(value, str) and value in _NAMED:
        return _NAMED[value]
    if value is not None:  # which NumPy would take for float64
        with suppress(TypeError, ValueError, KeyError, SyntaxError):
            return _NAMED[np.dtype(value).name]
    raise TraceError(f"{value!r} is not a dtype. Use a float, an integer, bool_ or fixed(integ, frac).")


class Type(NamedTuple):
    """A dtype and a shape, both of which are public and known while tracing."""

    dtype: DType
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"
