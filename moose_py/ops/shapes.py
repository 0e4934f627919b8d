"""Ops that make tensors of a shape, or rearrange one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from moose_py.dsl import indexing, movement
from moose_py.dsl.boundary import as_shape
from moose_py.dsl.constants import literal
from moose_py.dsl.define import as_tensors, op
from moose_py.dsl.tensor import Tensor
from moose_py.dsl.vtypes import TensorShape
from moose_py.errors import TraceError
from moose_py.ir.dtypes import ANY, as_dtype
from moose_py.ir.limits import check_nodes, check_public
from moose_py.ir.placements import Placement
from moose_py.ir.rules import Axes, axes_of, axis_of

__all__ = [
    "atleast_2d", "broadcast_to", "concatenate", "expand_dims", "flip", "getitem", "identity", "index_axis", "moveaxis",
    "ones", "pad", "reshape", "shape", "sliced", "split", "squeeze", "stack", "strided_slice", "tile", "transpose",
    "zeros",
]  # fmt: skip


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
def index_axis(x: Tensor, axis: int, index: int | slice) -> Tensor:
    """The slice at `index` along `axis`, without that axis."""
    return x[(*[slice(None)] * axis_of(axis, x.ndim), index)]


def sliced(x: Any, begin: int, end: int, placement: Placement | None = None) -> Any:
    """x[begin:end], of a tensor or a shape."""
    return x[begin:end] if isinstance(x, tuple) else getitem(x, slice(begin, end), placement=placement)


@op(accepts=ANY, reference=lambda x, slices: x[tuple(slices)])
def strided_slice(x: Tensor, slices: Sequence[slice]) -> Tensor:
    """x[slices[0], slices[1], ...]."""
    return x[slices]


@op(accepts=ANY, reference=np.moveaxis)
def moveaxis(x: Tensor, source: int, destination: int) -> Tensor:
    """One axis in another position."""
    axes = list(range(x.ndim))
    axes.insert(axis_of(destination, x.ndim), axes.pop(axis_of(source, x.ndim)))
    return movement.transpose(x, axes)


@op(accepts=ANY, reference=np.flip)
def flip(x: Tensor, axis: Axes = None) -> Tensor:
    """The elements in reverse order along the given axes, or along all."""
    for each in axes_of(axis, x.ndim):
        x = movement.sliced(x, each, slice(None, None, -1))
    return x


@op(accepts=ANY, reference=np.tile)
def tile(x: Tensor, reps: int | Sequence[int]) -> Tensor:
    """`x` repeated along each axis."""
    ndim = max(x.ndim, len(counts := as_shape(reps)))
    pairs = list(zip((1,) * (ndim - len(counts)) + counts, (1,) * (ndim - x.ndim) + x.shape, strict=True))
    x = movement.reshape(x, [each for _, size in pairs for each in (1, size)])
    x = movement.broadcast_to(x, [each for pair in pairs for each in pair])
    return movement.reshape(x, [count * size for count, size in pairs])


@op(accepts=ANY, reference=np.split)
def split(x: Tensor, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """Into so many equal parts, or at the given positions."""
    axis, cuts = axis_of(axis, x.ndim), indices_or_sections
    if isinstance(cuts, int):
        if cuts < 1 or x.shape[axis] % cuts:
            raise TraceError(f"An axis of length {x.shape[axis]} has no {cuts} equal parts.")
        check_nodes(f"A split into {cuts:,} parts", cuts)
        cuts = [x.shape[axis] // cuts * part for part in range(1, cuts)]
    return [index_axis(x, axis, slice(start, end)) for start, end in pairwise([0, *cuts, None])]


_PAD_DEPARTURE = "Has the modes constant (with one value), edge, reflect, symmetric and wrap."


@op(accepts=ANY, reference=np.pad, departure=_PAD_DEPARTURE)
def pad(x: Tensor, pad_width: int | Sequence[Any], mode: str = "constant", constant_values: Any = 0) -> Tensor:
    """More elements before and after, along each axis."""
    try:
        widths = [as_shape(pair) for pair in np.broadcast_to(np.asarray(pad_width), (x.ndim, 2)).tolist()]
    except ValueError:
        raise TraceError(f"{pad_width} does not give two widths for each of {x.ndim} axes.") from None
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap") or (mode != "constant" and not x.size):
        raise TraceError(f"A tensor of shape {x.shape} cannot be padded in the mode {mode!r}.")
    value = as_tensors([x, constant_values])[1]
    for axis, pair in enumerate(widths):
        if mode == "constant":
            before, after = (movement.broadcast_to(value, (*x.shape[:axis], n, *x.shape[axis + 1 :])) for n in pair)
            x = movement.concatenate([each for each in (before, x, after) if each.shape[axis] or each is x], axis)
        elif any(pair):
            check_public("The positions of the padded axis", x.shape[axis] + sum(pair))
            x = movement.gather(x, axis, np.pad(np.arange(x.shape[axis]), pair, mode))  # type: ignore[call-overload]
    return x
