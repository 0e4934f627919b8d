"""Reductions along axes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

import numpy as np

from moose_py.dsl.constants import literal
from moose_py.dsl.define import op
from moose_py.dsl.movement import broadcast_to, reshape, to_front
from moose_py.dsl.tensor import Tensor, emit
from moose_py.errors import TraceError
from moose_py.fixedpoint import moments, primitives
from moose_py.fixedpoint.arithmetic import rescale, scale, wide_sum, widest
from moose_py.fixedpoint.tournament import Beats, best, position_of_best
from moose_py.fixedpoint.trees import fold
from moose_py.ir.dtypes import ANY, BOOLEAN, NUMERIC, REAL
from moose_py.ir.ops import Op, Trait, register_pure
from moose_py.ir.rules import Axes, axes_of, axis_of, index_reduction, nonempty_reduction, reduction
from moose_py.ir.types import Type
from moose_runtime.values import Shape

__all__ = ["all", "any", "argmax", "argmin", "cumsum", "max", "mean", "min", "prod", "std", "sum", "var"]


def _in_reduced_shape(result: Tensor, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    """`result` in the shape of a reduction of `x`."""
    return reshape(result, reduction(x.node.type, axis=axis, keepdims=keepdims).shape)


def _fold_axes(
    x: Tensor, axis: Axes, keepdims: bool, combine: Callable[[Tensor, Tensor], Tensor], empty: int = 0
) -> Tensor:
    rows = to_front(x, axes_of(axis, x.ndim))
    result = fold(rows, combine) if len(rows) else broadcast_to(literal(empty, x.dtype), rows.shape[1:])
    return _in_reduced_shape(result, x, axis, keepdims)


_PARTIAL_PRODUCTS = "A partial product can overflow or vanish, though it has more bits than the dtype."
_SAME_DTYPE = "A narrow integer is not widened."


@op(reduction, accepts=NUMERIC, reference=np.sum, kernel="numpy.sum", departure=_SAME_DTYPE)
def sum(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The sum, in the dtype of `x`."""
    return _in_reduced_shape(primitives.total(x, axes_of(axis, x.ndim), x.dtype), x, axis, keepdims)


@op(nonempty_reduction, accepts=REAL, reference=np.mean, kernel="numpy.mean")
def mean(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The mean, even where the sum leaves the dtype's range."""
    axes = axes_of(axis, x.ndim)
    count = math.prod(x.shape[each] for each in axes)
    return _in_reduced_shape(scale(wide_sum(x, axes), 1 / count, x.dtype), x, axis, keepdims)


@op(reduction, accepts=NUMERIC, reference=np.prod, kernel="numpy.prod", departure=f"{_SAME_DTYPE} {_PARTIAL_PRODUCTS}")
def prod(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The product, taken in pairs, and in fixed point with all the bits that the 128-bit ring has."""
    wide = rescale(x, widest(x.dtype)) if x.dtype.is_fixedpoint else x
    return rescale(_fold_axes(wide, axis, keepdims, operator.mul, empty=1), x.dtype)


register_pure(
    Op("cumsum", lambda x, *, axis: x, lambda x, axis: emit("ring_cumsum", x, axis=axis, dtype=x.dtype), "numpy.cumsum")
)


@op(accepts=NUMERIC, reference=np.cumsum, departure=_SAME_DTYPE)
def cumsum(x: Tensor, axis: int | None = None) -> Tensor:
    """Running sums along an axis, or along the flattened tensor."""
    if axis is None:
        return emit("cumsum", reshape(x, (x.size,)), axis=0)
    return emit("cumsum", x, axis=axis_of(axis, x.ndim))


@op(reduction, accepts=BOOLEAN, reference=np.any)
def any(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether some element is true."""
    return ~all(~x, axis, keepdims)


@op(reduction, accepts=BOOLEAN, reference=np.all)
def all(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether every element is true."""
    return _fold_axes(x, axis, keepdims, operator.and_, empty=1)


def _variance_type(x: Type, *, axis: Axes, ddof: int, keepdims: bool) -> Type:
    if not 0 <= operator.index(ddof) < math.prod(x.shape[each] for each in axes_of(axis, len(x.shape))):
        raise TraceError(f"ddof={ddof} leaves no degrees of freedom along those axes of shape {x.shape}.")
    return reduction(x, axis=axis, keepdims=keepdims)


@op(_variance_type, accepts=REAL, reference=np.var, kernel="numpy.var")
def var(x: Tensor, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    """The variance, even where single squares leave the dtype's range."""
    return _in_reduced_shape(moments.variance(x, axes_of(axis, x.ndim), ddof), x, axis, keepdims)


@op(_variance_type, accepts=REAL, reference=np.std, kernel="numpy.std", nonlinear=True)
def std(x: Tensor, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    """The standard deviation, even where the variance leaves the dtype's range."""
    return _in_reduced_shape(moments.deviation(x, axes_of(axis, x.ndim), ddof), x, axis, keepdims)


def _tournament(x: Tensor, axis: Axes, keepdims: bool, beats: Beats) -> Tensor:
    return _in_reduced_shape(best((to_front(x, axes_of(axis, x.ndim)),), beats)[0], x, axis, keepdims)


@op(nonempty_reduction, accepts=ANY, reference=np.max, kernel="numpy.max")
def max(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The largest element."""
    return _tournament(x, axis, keepdims, operator.gt)


@op(nonempty_reduction, accepts=ANY, reference=np.min, kernel="numpy.min")
def min(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The smallest element."""
    return _tournament(x, axis, keepdims, operator.lt)


def _register_search(name: str, beats: Beats) -> None:
    def definition(x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
        return _in_reduced_shape(position_of_best(to_front(x, axes_of(axis, x.ndim)), beats), x, axis, keepdims)

    register_pure(Op(name, index_reduction, definition, f"numpy.{name}", traits=[Trait.RANKS]))


_register_search("argmax", operator.gt)
_register_search("argmin", operator.lt)


def check_length(shape: Shape, axis: Axes, upmost_index: int | None) -> None:
    """PyMoose needed an axis's length spelled out."""
    if upmost_index not in (None, length := math.prod(shape[each] for each in axes_of(axis, len(shape)))):
        raise TraceError(f"upmost_index is {upmost_index}, but the axis has length {length}. Leave it out, or slice.")


@op(accepts=ANY, reference=np.argmax, departure="Gives uint64.")
def argmax(x: Tensor, axis: int | None = None, upmost_index: int | None = None, keepdims: bool = False) -> Tensor:
    """The position of the first largest element, as uint64."""
    check_length(x.shape, axis, upmost_index)
    return emit("argmax", x, axis=axis, keepdims=keepdims)


@op(accepts=ANY, reference=np.argmin, departure="Gives uint64.")
def argmin(x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The position of the first smallest element, as uint64."""
    return emit("argmin", x, axis=axis, keepdims=keepdims)
