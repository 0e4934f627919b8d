"""Comparisons, boolean logic, and choices between values."""

from __future__ import annotations

from typing import Any

import numpy as np

from moose_py.dsl.constants import literal, value_of
from moose_py.dsl.define import Condition, as_tensors, op
from moose_py.dsl.tensor import Tensor, emit
from moose_py.errors import TraceError
from moose_py.fixedpoint import comparison, primitives
from moose_py.ir.dtypes import ANY, BOOLEAN, NUMERIC, bool_
from moose_py.ir.ops import Op, register
from moose_py.ir.rules import common_shape, elementwise, predicate
from moose_py.ir.types import Type


@op(predicate, accepts=ANY, reference=np.less, kernel="numpy.less")
def less(lhs: Tensor, rhs: Tensor) -> Tensor:
    """lhs < rhs."""
    return comparison.less(lhs, rhs)


@op(accepts=ANY, reference=np.greater)
def greater(lhs: Tensor, rhs: Tensor) -> Tensor:
    """lhs > rhs."""
    return rhs < lhs


@op(predicate, accepts=ANY, reference=np.less_equal, kernel="numpy.less_equal")
def less_equal(lhs: Tensor, rhs: Tensor) -> Tensor:
    """lhs <= rhs."""
    return ~(rhs < lhs)


@op(accepts=ANY, reference=np.greater_equal)
def greater_equal(lhs: Tensor, rhs: Tensor) -> Tensor:
    """lhs >= rhs."""
    return rhs <= lhs


@op(predicate, accepts=ANY, reference=np.equal, kernel="numpy.equal")
def equal(lhs: Tensor, rhs: Tensor) -> Tensor:
    """lhs == rhs."""
    return comparison.equal(lhs, rhs)


@op(accepts=ANY, reference=np.not_equal)
def not_equal(lhs: Tensor, rhs: Tensor) -> Tensor:
    """lhs != rhs."""
    return ~equal(lhs, rhs)


@op(elementwise, accepts=BOOLEAN, reference=np.logical_and)
def logical_and(lhs: Tensor, rhs: Tensor) -> Tensor:
    """lhs & rhs."""
    return primitives.mul(lhs, rhs, bool_)


@op(elementwise, accepts=BOOLEAN, reference=np.logical_xor)
def logical_xor(lhs: Tensor, rhs: Tensor) -> Tensor:
    """lhs ^ rhs."""
    return primitives.add(lhs, rhs, bool_)


@op(elementwise, accepts=BOOLEAN, reference=np.logical_or, kernel="numpy.logical_or")
def logical_or(lhs: Tensor, rhs: Tensor) -> Tensor:
    """lhs | rhs."""
    return lhs ^ rhs ^ (lhs & rhs)


@op(elementwise, accepts=BOOLEAN, reference=np.logical_not)
def logical_not(x: Tensor) -> Tensor:
    """~x."""
    return x ^ literal(True, bool_)


def _choice(condition: Type, x: Type, y: Type) -> Type:
    if condition.dtype != bool_:
        raise TraceError(f"A condition is bool, not {condition.dtype}.")
    return Type(elementwise(x, y).dtype, common_shape(condition.shape, x.shape, y.shape))


@op(_choice, accepts=ANY, reference=np.where, kernel="numpy.where")
def where(condition: Condition, x: Tensor, y: Tensor) -> Tensor:
    """`x` where the condition holds, and `y` elsewhere."""
    return comparison.choose(condition, x, y)


@op(accepts=ANY, reference=np.where)
def mux(selector: Condition, x: Tensor, y: Tensor) -> Tensor:
    """PyMoose's name for `where`."""
    return where(selector, x, y)


register(Op("maximum", elementwise, lambda x, y: where(x < y, y, x), "numpy.maximum"))
register(Op("minimum", elementwise, lambda x, y: where(y < x, y, x), "numpy.minimum"))


def _extreme(name: str, first: Any, second: Any) -> Tensor:
    if (second is None) != isinstance(first, list | tuple):
        raise TraceError(f"`{name}` takes a list of tensors, or two tensors.")
    tensors = as_tensors(first if second is None else [first, second])
    while len(tensors) > 1:  # in a balanced tree, so that comparisons share rounds
        tensors = [*tensors[2:], emit(name, *tensors[:2])]
    return tensors[0]


@op(accepts=ANY, reference=np.maximum, departure="Also takes one list of tensors.")
def maximum(arrays: Any, other: Any = None) -> Tensor:
    """The elementwise largest of two tensors, or of a list."""
    return _extreme("maximum", arrays, other)


@op(accepts=ANY, reference=np.minimum, departure="Also takes one list of tensors.")
def minimum(arrays: Any, other: Any = None) -> Tensor:
    """The elementwise smallest of two tensors, or of a list."""
    return _extreme("minimum", arrays, other)


@op(elementwise, accepts=NUMERIC, reference=np.abs, kernel="numpy.absolute")
def abs(x: Tensor) -> Tensor:
    """|x|."""
    return where(x < 0, -x, x)


@op(elementwise, accepts=NUMERIC, reference=lambda x: np.maximum(x, 0))
def relu(x: Tensor) -> Tensor:
    """max(x, 0)."""
    return maximum(x, 0) if x.dtype.is_float else primitives.mask(x, ~(x < 0))


@op(elementwise, accepts=NUMERIC, reference=np.sign, kernel="numpy.sign")
def sign(x: Tensor) -> Tensor:
    """-1, 0 or 1."""
    one = literal(1, x.dtype)
    return primitives.mask(one, x > 0) - primitives.mask(one, x < 0)


def _is_no_limit(limit: Any, x: Tensor, side: int) -> bool:
    """Whether a limit is left out, or lies beyond all values of the dtype."""
    if limit is None or x.dtype.is_float or (value := value_of(limit) if isinstance(limit, Tensor) else limit) is None:
        return limit is None
    end = (
        2**x.dtype.integ
        if x.dtype.is_fixedpoint
        else side * getattr(np.iinfo(x.dtype.name), "max" if side > 0 else "min")
    )
    return np.ndim(value) == 0 and side * np.asarray(value).item() >= end


@op(accepts=NUMERIC, reference=lambda x, min=None, max=None: np.clip(x, min, max))
def clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """`x`, but at least `min` and at most `max`."""
    x = x if _is_no_limit(min, x, -1) else maximum(x, min)
    return x if _is_no_limit(max, x, 1) else minimum(x, max)
