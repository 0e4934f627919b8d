"""These primitives rearrange elements, which costs no communication on any placement.

The functions here take axes that are not negative, and most add no node where nothing would change. The public ops
in `moose_py.ops.shapes` are built on them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from moose_py.dsl.tensor import Tensor, emit
from moose_py.errors import TraceError
from moose_py.ir.dtypes import Type
from moose_py.ir.limits import MOST_ELEMENTS
from moose_py.ir.ops import Op, Trait, TypeRule, register_pure
from moose_py.ir.rules import axis_of, common_dtype, common_shape
from moose_runtime.values import Array, Shape


def _movement(rule: TypeRule) -> TypeRule:
    """Register the decorated type rule as a primitive of the same name, without the underscore."""
    register_pure(Op(rule.__name__.lstrip("_"), rule, traits=[Trait.MOVEMENT]))
    return rule


def _with_axis_replaced(x: Type, axis: int, sizes: Shape) -> Type:
    """Return the type of `x` with axes of the lengths `sizes` in the place of `axis`."""
    if axis != axis_of(axis, len(x.shape)):
        raise TraceError("A primitive's axis is not negative.")
    return Type(x.dtype, x.shape[:axis] + sizes + x.shape[axis + 1 :])


@_movement
def _reshape(x: Type, *, shape: Shape) -> Type:
    if math.prod(shape) != x.size or any(size < 0 for size in shape):
        raise TraceError(f"A tensor of shape {x.shape} cannot be reshaped to {shape}.")
    return Type(x.dtype, shape)


@_movement
def _transpose(x: Type, *, axes: Shape) -> Type:
    if sorted(axes) != list(range(len(x.shape))):
        raise TraceError(f"{axes} is not an order of {len(x.shape)} axes.")
    return Type(x.dtype, tuple(x.shape[axis] for axis in axes))


@_movement
def _broadcast_to(x: Type, *, shape: Shape) -> Type:
    if common_shape(x.shape, shape) != shape:
        raise TraceError(f"Shape {x.shape} does not broadcast to {shape}.")
    return Type(x.dtype, shape)


@_movement
def _slice(x: Type, *, axis: int, start: int, count: int, step: int) -> Type:
    if count < 0 or not step or (count and not all(0 <= start + i * step < x.shape[axis] for i in (0, count - 1))):
        raise TraceError(f"The slice leaves axis {axis} of shape {x.shape}.")
    return _with_axis_replaced(x, axis, (count,))


@_movement
def _gather(x: Type, *, axis: int, indices: Array) -> Type:
    if (outside := (indices < -x.shape[axis]) | (indices >= x.shape[axis])).any():
        raise TraceError(f"Index {indices[outside][0]} is outside axis {axis}, of length {x.shape[axis]}.")
    return _with_axis_replaced(x, axis, indices.shape)


@_movement
def _concatenate(*types: Type, axis: int) -> Type:
    if len({_with_axis_replaced(each, axis, ()).shape for each in types}) != 1:
        raise TraceError(f"The shapes {[each.shape for each in types]} differ in more than axis {axis}.")
    first = Type(common_dtype(*types), types[0].shape)
    return _with_axis_replaced(first, axis, (sum(each.shape[axis] for each in types),))


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x if x.shape == tuple(shape) else emit("reshape", x, shape=tuple(shape))


def transpose(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x if list(axes) == list(range(x.ndim)) else emit("transpose", x, axes=tuple(axes))


def broadcast_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x if x.shape == tuple(shape) else emit("broadcast_to", x, shape=tuple(shape))


def sliced(x: Tensor, axis: int, part: slice) -> Tensor:
    """Return the part of `x` that a Python slice picks along one axis."""
    kept = range(x.shape[axis])[part]
    if kept == range(x.shape[axis]):
        return x
    step = max(min(kept.step, MOST_ELEMENTS), -MOST_ELEMENTS)  # a longer one means the same, and may not fit 64 bits
    return emit("slice", x, axis=axis, start=kept.start if kept else 0, count=len(kept), step=step)


def gather(x: Tensor, axis: int, indices: Any) -> Tensor:
    """Return the slices at public indices along an axis, as `np.take` does."""
    return emit("gather", x, axis=axis, indices=np.array(indices, np.int64))


def concatenate(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    return tensors[0] if len(tensors) == 1 else emit("concatenate", *tensors, axis=axis)


def stack(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Join tensors along a new axis."""
    return concatenate([reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in tensors], axis)


def grouped(x: Tensor, groups: Sequence[Sequence[int]]) -> Tensor:
    """Return `x` with one axis for each group of its axes, in that order. Each axis is in exactly one group."""
    ordered = transpose(x, [axis for group in groups for axis in group])
    return reshape(ordered, [math.prod(x.shape[axis] for axis in group) for group in groups])


def to_front(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Return `x` with `axes` moved to the front and merged into one, so that each row is one element along them."""
    return grouped(x, [axes, *([axis] for axis in range(x.ndim) if axis not in axes)])


def with_rows(x: Tensor, rows: Array, new: Tensor) -> Tensor:
    """Return `x` with the rows of `new` at the public positions `rows`. Of several for one position, the last stays."""
    sources = np.arange(len(x))
    np.maximum.at(sources, rows, len(x) + np.arange(len(rows)))
    return gather(concatenate([x, new]), 0, sources)
