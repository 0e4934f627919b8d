"""Reductions along axes."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from moose_py.dsl.constants import literal
from moose_py.dsl.define import op
from moose_py.dsl.movement import broadcast_to, reshape, to_front
from moose_py.dsl.tensor import Tensor, emit
from moose_py.errors import TraceError
from moose_py.fixedpoint import primitives
from moose_py.fixedpoint.arithmetic import scale, wide_sum
from moose_py.fixedpoint.trees import Columns, fold, tournament
from moose_py.ir.dtypes import ANY, NUMERIC, REAL, uint64
from moose_py.ir.ops import Op, register
from moose_py.ir.rules import Axes, axes_of, nonempty_reduction, position, reduction
from moose_py.ops.logic import maximum, minimum, where


def _kept(result: Tensor, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    """`result` in the shape of a reduction of `x`."""
    return reshape(result, reduction(x.node.type, axis=axis, keepdims=keepdims).shape)


def _folded(x: Tensor, axis: Axes, keepdims: bool, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    return _kept(fold(to_front(x, axes_of(axis, x.ndim)), combine), x, axis, keepdims)


@op(reduction, accepts=NUMERIC, reference=np.sum, kernel="numpy.sum")
def sum(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The sum, in the dtype of `x`."""
    return _kept(primitives.total(x, axes_of(axis, x.ndim), x.dtype), x, axis, keepdims)


@op(nonempty_reduction, accepts=REAL, reference=np.mean, kernel="numpy.mean")
def mean(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The mean, even where the sum leaves the dtype's range."""
    axes = axes_of(axis, x.ndim)
    count = math.prod(x.shape[each] for each in axes)
    return _kept(scale(wide_sum(x, axes), 1 / count, x.dtype), x, axis, keepdims)


@op(nonempty_reduction, accepts=ANY, reference=np.max, kernel="numpy.max")
def max(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The largest element."""
    return _folded(x, axis, keepdims, maximum)


@op(nonempty_reduction, accepts=ANY, reference=np.min, kernel="numpy.min")
def min(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The smallest element."""
    return _folded(x, axis, keepdims, minimum)


def _search(name: str, beats: Callable[[Tensor, Tensor], Tensor]) -> None:
    def play(earlier: Columns, later: Columns) -> Columns:
        wins = beats(later[0], earlier[0])
        return tuple(where(wins, new, old) for new, old in zip(later, earlier, strict=True))

    def definition(x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
        rows = to_front(x, axes_of(axis, x.ndim))
        numbers = literal(np.arange(len(rows)).reshape(-1, *[1] * (rows.ndim - 1)), uint64)
        return _kept(tournament((rows, broadcast_to(numbers, rows.shape)), play)[1], x, axis, keepdims)

    register(Op(name, position, definition, f"numpy.{name}"))


_search("argmax", lambda a, b: a > b)
_search("argmin", lambda a, b: a < b)


def check_length(x: Tensor, axis: int | None, upmost_index: int | None) -> None:
    """PyMoose needed an axis's length spelled out."""
    if upmost_index not in (None, length := math.prod(x.shape[each] for each in axes_of(axis, x.ndim))):
        raise TraceError(f"upmost_index is {upmost_index}, but the axis has length {length}. Leave it out, or slice.")


@op(accepts=ANY, reference=np.argmax)
def argmax(x: Tensor, axis: int | None = None, upmost_index: int | None = None, keepdims: bool = False) -> Tensor:
    """The position of the first largest element, as uint64."""
    check_length(x, axis, upmost_index)
    return emit("argmax", x, axis=axis, keepdims=keepdims)


@op(accepts=ANY, reference=np.argmin)
def argmin(x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The position of the first smallest element, as uint64."""
    return emit("argmin", x, axis=axis, keepdims=keepdims)
