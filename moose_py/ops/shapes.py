"""Ops that make tensors of a shape, or rearrange one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from moose_py.dsl import indexing, movement
from moose_py.dsl.boundary import as_shape
from moose_py.dsl.constants import literal
from moose_py.dsl.define import exported, op
from moose_py.dsl.tensor import Tensor
from moose_py.dsl.vtypes import TensorShape
from moose_py.errors import TraceError
from moose_py.ir.dtypes import ANY, as_dtype
from moose_py.ir.placements import Placement
from moose_py.ir.rules import Axes, axes_of, axis_of


def shape(x: Tensor, placement: Placement | None = None) -> TensorShape:
    """The shape, which is public and known while tracing."""
    if not isinstance(x, Tensor):
        raise TraceError(f"A tensor is needed here, not {type(x).__name__}.")
    return TensorShape(x.shape)


@op(accepts=ANY, reference=lambda x: x)
def identity(x: Tensor) -> Tensor:
    """`x`, moved to this placement."""
    return x


@op(accepts=ANY, reference=lambda shape, dtype: np.zeros(shape, as_dtype(dtype).numpy_dtype))
def zeros(shape: Sequence[int], dtype: Any) -> Tensor:
    """A public tensor of zeros."""
    return movement.broadcast_to(literal(0, as_dtype(dtype)), as_shape(shape))


@op(accepts=ANY, reference=lambda shape, dtype: np.ones(shape, as_dtype(dtype).numpy_dtype))
def ones(shape: Sequence[int], dtype: Any) -> Tensor:
    """A public tensor of ones."""
    return movement.broadcast_to(literal(1, as_dtype(dtype)), as_shape(shape))


@op(accepts=ANY, reference=np.reshape)
def reshape(x: Tensor, shape: int | Sequence[int]) -> Tensor:
    """The same elements in another shape, of which one length may be -1."""
    sizes = list(shape) if isinstance(shape, Sequence) else [shape]
    if sizes.count(-1) == 1:
        others = math.prod(as_shape([size for size in sizes if size != -1]))
        if not others or x.size % others:
            raise TraceError(f"A tensor of shape {x.shape} cannot be reshaped to {tuple(sizes)}.")
        sizes[sizes.index(-1)] = x.size // others
    return movement.reshape(x, as_shape(sizes))


@op(accepts=ANY, reference=np.transpose)
def transpose(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """The axes in the given order, or reversed."""
    return movement.transpose(x, range(x.ndim)[::-1] if axes is None else [axis_of(axis, x.ndim) for axis in axes])


@op(accepts=ANY, reference=np.broadcast_to)
def broadcast_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    """`x` repeated to fill `shape`."""
    return movement.broadcast_to(x, as_shape(shape))


@op(accepts=ANY, reference=np.expand_dims)
def expand_dims(x: Tensor, axis: int | Sequence[int]) -> Tensor:
    """`x` with new axes of length 1."""
    ndim, sizes = x.ndim + np.size(axis), iter(x.shape)
    return movement.reshape(x, [1 if each in axes_of(axis, ndim) else next(sizes) for each in range(ndim)])


@op(accepts=ANY, reference=np.squeeze)
def squeeze(x: Tensor, axis: Axes = None) -> Tensor:
    """`x` without the given axes of length 1, or without all such."""
    axes = axes_of(axis, x.ndim)
    if axis is not None and any(x.shape[each] != 1 for each in axes):
        raise TraceError(f"Axis {axis} of shape {x.shape} does not have length 1.")
    return movement.reshape(x, [size for each, size in enumerate(x.shape) if size != 1 or each not in axes])


@op(accepts=ANY, reference=np.atleast_2d)
def atleast_2d(x: Tensor, to_column_vector: bool = False) -> Tensor:
    """A scalar or a vector as a matrix of one row, or of one column."""
    return x if x.ndim > 1 else movement.reshape(x, (x.size, 1) if to_column_vector else (1, x.size))


@op(accepts=ANY, reference=np.concatenate)
def concatenate(arrays: Sequence[Tensor], axis: int = 0) -> Tensor:
    """The tensors joined along an existing axis."""
    return movement.concatenate(arrays, axis_of(axis, arrays[0].ndim))


@op(accepts=ANY, reference=np.stack)
def stack(arrays: Sequence[Tensor], axis: int = 0) -> Tensor:
    """The tensors joined along a new axis."""
    return movement.stack(arrays, axis_of(axis, arrays[0].ndim + 1))


@op(accepts=ANY, reference=lambda x, key: x[key])
def getitem(x: Tensor, key: Any) -> Tensor:
    """x[key]."""
    return indexing.index(x, key)


@op(accepts=ANY, reference=lambda x, axis, index: np.take(x, index, axis))
def index_axis(x: Tensor, axis: int, index: int) -> Tensor:
    """The slice at `index` along `axis`, without that axis."""
    return x[(*[slice(None)] * axis_of(axis, x.ndim), index)]


def sliced(x: Any, begin: int, end: int, placement: Placement | None = None) -> Any:
    """x[begin:end], of a tensor or a shape."""
    return x[begin:end] if isinstance(x, tuple) else getitem(x, slice(begin, end), placement=placement)


@op(accepts=ANY, reference=lambda x, slices: x[tuple(slices)])
def strided_slice(x: Tensor, slices: Sequence[slice]) -> Tensor:
    """x[slices[0], slices[1], ...]."""
    return x[slices]


exported("shape", shape)
exported("sliced", sliced)
