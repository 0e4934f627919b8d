"""Kernels that move elements of any dtype about, and never look at them."""

from __future__ import annotations

import numpy as np

from moose_runtime.kernels.table import kernel
from moose_runtime.values import DTYPES, Array, Shape


@kernel("zeros")
def zeros(*, dtype: str, shape: Shape) -> Array:
    return np.broadcast_to(np.zeros((), DTYPES[dtype]), shape)


@kernel("constant")
def constant(*, value: Array) -> Array:
    return value


@kernel("view")
def view(x: Array, *, dtype: str) -> Array:
    return x.view(DTYPES[dtype])


@kernel("reshape")
def reshape(x: Array, *, shape: Shape) -> Array:
    return x.reshape(shape)


@kernel("transpose")
def transpose(x: Array, *, axes: Shape) -> Array:
    return x.transpose(axes)


@kernel("broadcast_to")
def broadcast_to(x: Array, *, shape: Shape) -> Array:
    return np.broadcast_to(x, shape)


@kernel("slice")
def slice_axis(x: Array, *, axis: int, start: int, count: int, step: int) -> Array:
    before = (slice(None),) * axis
    return x[(*before, slice(start, None, step))][(*before, slice(count))]


@kernel("gather")
def gather(x: Array, *, axis: int, indices: Array) -> Array:
    return np.asarray(np.take(x, indices, axis))


@kernel("concatenate")
def concatenate(*arrays: Array, axis: int) -> Array:
    return np.concatenate(arrays, axis)


@kernel("where")
def where(condition: Array, x: Array, y: Array) -> Array:
    return np.where(condition, x, y)
