"""These are the type rules that many ops share, and the checks of axes and shapes that rules are made of."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from moose_py.errors import TraceError
from moose_py.ir.dtypes import DType, Type, bool_, uint64
from moose_runtime.values import Shape

Axes = int | Sequence[int] | None


def axis_of(axis: int, ndim: int) -> int:
    """Return an axis, which may be counted from the end, as a number from 0 to `ndim` - 1."""
    try:
        return normalize_axis_index(axis, ndim)
    except (TypeError, ValueError):
        raise TraceError(f"A tensor with {ndim} axes has no axis {axis!r}.") from None


def axes_of(axis: Axes, ndim: int) -> Shape:
    """Return an axis or several as non-negative numbers in ascending order. None means all."""
    try:
        return tuple(range(ndim)) if axis is None else tuple(sorted(normalize_axis_tuple(axis, ndim)))
    except (TypeError, ValueError):
        raise TraceError(f"{axis!r} does not name distinct axes of a tensor whose `ndim` is {ndim}.") from None


def common_dtype(*types: Type) -> DType:
    """Return the one dtype that all operands must have, since tensors are never promoted."""
    dtypes = list(dict.fromkeys(each.dtype for each in types))
    if len(dtypes) != 1:
        raise TraceError(f"The operands are {' and '.join(map(str, dtypes))}. Cast them to one dtype.")
    return dtypes[0]


def common_shape(*shapes: Shape) -> Shape:
    """Return the shape that the shapes broadcast to."""
    if len(set(shapes)) == 1:
        return shapes[0]
    # `np.broadcast_shapes` would raise the same error for a mismatch as for a result that is too large.
    # Each set has the lengths other than 1 along one axis, starting from the last axis.
    lengths = [set(each) - {1} for each in zip_longest(*map(reversed, shapes), fillvalue=1)]
    if any(len(each) > 1 for each in lengths):
        raise TraceError(f"The shapes {' and '.join(map(str, shapes))} do not broadcast.")
    return tuple(operator.index(max(each, default=1)) for each in reversed(lengths))


def elementwise(*types: Type, **options: Any) -> Type:
    """Return the type of an op that keeps its operands' dtype and broadcasts their shapes."""
    return Type(common_dtype(*types), common_shape(*(each.shape for each in types)))


def predicate(*types: Type) -> Type:
    """Return the type of an elementwise op that gives booleans."""
    return Type(bool_, elementwise(*types).shape)


def reduction(x: Type, *, axis: Axes, keepdims: bool, **options: Any) -> Type:
    """Return the type of `x` without the reduced axes, or with length 1 along them."""
    axes = axes_of(axis, len(x.shape))
    if keepdims:
        return Type(x.dtype, tuple(1 if index in axes else size for index, size in enumerate(x.shape)))
    return Type(x.dtype, tuple(size for index, size in enumerate(x.shape) if index not in axes))


def nonempty_reduction(x: Type, *, axis: Axes, keepdims: bool, **options: Any) -> Type:
    """Return the type of a reduction, such as `max`, that has no result for an empty axis."""
    if any(x.shape[index] == 0 for index in axes_of(axis, len(x.shape))):
        raise TraceError(f"This has no result along an empty axis of shape {x.shape}.")
    return reduction(x, axis=axis, keepdims=keepdims)


def index_reduction(x: Type, *, axis: int | None, keepdims: bool) -> Type:
    """Return the type of a reduction to a position along one axis, such as `argmax`."""
    axis = None if axis is None else axis_of(axis, len(x.shape))
    return Type(uint64, nonempty_reduction(x, axis=axis, keepdims=keepdims).shape)


def matmul_shape(x: Shape, y: Shape) -> Shape:
    """Return the shape of a matrix product, by NumPy's rules for vectors and batches."""
    if not x or not y:
        raise TraceError("A matrix product takes no scalars; use `*`.")
    if x[-1] != (depth := y[-2 if len(y) > 1 else 0]):
        raise TraceError(f"Shape {x} has {x[-1]} columns, but shape {y} has {depth} rows.")
    rows = (x[-2],) if len(x) > 1 else ()
    columns = (y[-1],) if len(y) > 1 else ()
    return common_shape(x[:-2], y[:-2]) + rows + columns
