"""These ops make tensors of a shape, or rearrange their elements."""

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
    """Return the shape of `x`, which is public and known while tracing.

    Args:
        x: A tensor.
        placement: Ignored, since every host knows a shape. PyMoose takes it.

    Example:
        >>> pm.evaluate(lambda x: pm.ones(pm.shape(x), x.dtype), [7, 8, 9])
        array([1, 1, 1])
    """
    if not isinstance(x, Tensor):
        raise TraceError(f"A tensor is needed here, not {type(x).__name__}.")
    return TensorShape(x.shape)


@op(accepts=ANY, reference=lambda x: x)
def identity(x: Tensor) -> Tensor:
    """Return `x`, moved to the op's placement.

    A move to a replicated placement shares a value, and a move from one reveals it.

    Args:
        x: A tensor.

    Example:
        >>> pm.evaluate(pm.identity, [1, 2])
        array([1, 2])
    """
    return x


@op(accepts=ANY, reference=lambda shape, dtype: np.zeros(shape, as_dtype(dtype).numpy_dtype))
def zeros(shape: Sequence[int], dtype: Any) -> Tensor:
    """Return a public tensor of zeros.

    Args:
        shape: Its shape.
        dtype: Its dtype.

    Example:
        >>> pm.evaluate(lambda: pm.zeros((3,), pm.int64))
        array([0, 0, 0])
    """
    return movement.broadcast_to(literal(0, as_dtype(dtype)), as_shape(shape))


@op(accepts=ANY, reference=lambda shape, dtype: np.ones(shape, as_dtype(dtype).numpy_dtype))
def ones(shape: Sequence[int], dtype: Any) -> Tensor:
    """Return a public tensor of ones.

    Args:
        shape: Its shape.
        dtype: Its dtype.

    Example:
        >>> pm.evaluate(lambda: pm.ones((3,), pm.int64))
        array([1, 1, 1])
    """
    return movement.broadcast_to(literal(1, as_dtype(dtype)), as_shape(shape))


@op(accepts=ANY, reference=np.reshape)
def reshape(x: Tensor, shape: int | Sequence[int]) -> Tensor:
    """Return the elements of `x` in another shape.

    Args:
        x: A tensor.
        shape: The new shape. One length may be -1, which stands for what is left.

    Example:
        >>> pm.evaluate(pm.reshape, [1, 2, 3, 4], shape=(2, -1))
        array([[1, 2],
               [3, 4]])
    """
    sizes = list(shape) if isinstance(shape, Sequence) else [shape]
    if sizes.count(-1) == 1:
        others = math.prod(as_shape([size for size in sizes if size != -1]))
        if not others or x.size % others:
            raise TraceError(f"A tensor of shape {x.shape} cannot be reshaped to {tuple(sizes)}.")
        sizes[sizes.index(-1)] = x.size // others
    return movement.reshape(x, as_shape(sizes))


@op(accepts=ANY, reference=np.transpose)
def transpose(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """Return `x` with its axes in another order.

    Args:
        x: A tensor.
        axes: The old axes in their new order; by default, reversed.

    Example:
        >>> pm.evaluate(pm.transpose, [[1, 2], [3, 4]])
        array([[1, 3],
               [2, 4]])
    """
    return movement.transpose(x, range(x.ndim)[::-1] if axes is None else [axis_of(axis, x.ndim) for axis in axes])


@op(accepts=ANY, reference=np.broadcast_to)
def broadcast_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Return `x` repeated to fill a shape.

    Args:
        x: A tensor.
        shape: A shape that `x` broadcasts to.

    Example:
        >>> pm.evaluate(pm.broadcast_to, [1, 2], shape=(2, 2))
        array([[1, 2],
               [1, 2]])
    """
    return movement.broadcast_to(x, as_shape(shape))


@op(accepts=ANY, reference=np.expand_dims)
def expand_dims(x: Tensor, axis: int | Sequence[int]) -> Tensor:
    """Return `x` with new axes of length 1.

    Args:
        x: A tensor.
        axis: The position of each new axis in the result.

    Example:
        >>> pm.evaluate(pm.expand_dims, [1, 2], axis=0)
        array([[1, 2]])
    """
    ndim, sizes = x.ndim + np.size(axis), iter(x.shape)
    return movement.reshape(x, [1 if each in axes_of(axis, ndim) else next(sizes) for each in range(ndim)])


@op(accepts=ANY, reference=np.squeeze)
def squeeze(x: Tensor, axis: Axes = None) -> Tensor:
    """Return `x` without axes of length 1.

    Args:
        x: A tensor.
        axis: The axis or axes to drop; by default, all of length 1.

    Example:
        >>> pm.evaluate(pm.squeeze, [[1, 2]])
        array([1, 2])
    """
    axes = axes_of(axis, x.ndim)
    if axis is not None and any(x.shape[each] != 1 for each in axes):
        raise TraceError(f"Axis {axis} of shape {x.shape} does not have length 1.")
    return movement.reshape(x, [size for each, size in enumerate(x.shape) if size != 1 or each not in axes])


@op(accepts=ANY, reference=np.atleast_2d)
def atleast_2d(x: Tensor, to_column_vector: bool = False) -> Tensor:
    """Return a scalar or a vector as a matrix, and any other tensor as it is.

    Args:
        x: A tensor.
        to_column_vector: Whether a vector becomes one column, and not one row.

    Example:
        >>> pm.evaluate(pm.atleast_2d, [1, 2])
        array([[1, 2]])
    """
    return x if x.ndim > 1 else movement.reshape(x, (x.size, 1) if to_column_vector else (1, x.size))


@op(accepts=ANY, reference=np.concatenate)
def concatenate(arrays: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Join tensors along an existing axis.

    Args:
        arrays: Tensors of one dtype, whose shapes differ only along `axis`.
        axis: The axis to join along.

    Example:
        >>> pm.evaluate(lambda x, y: pm.concatenate([x, y]), [1, 2], [3])
        array([1, 2, 3])
    """
    return movement.concatenate(arrays, axis_of(axis, arrays[0].ndim))


@op(accepts=ANY, reference=np.stack)
def stack(arrays: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Join tensors along a new axis.

    Args:
        arrays: Tensors of one dtype and shape.
        axis: The position of the new axis.

    Example:
        >>> pm.evaluate(lambda x, y: pm.stack([x, y]), [1, 2], [3, 4])
        array([[1, 2],
               [3, 4]])
    """
    return movement.stack(arrays, axis_of(axis, arrays[0].ndim + 1))


@op(accepts=ANY, reference=lambda x, key: x[key])
def getitem(x: Tensor, key: Any) -> Tensor:
    """Return `x[key]`, by NumPy's rules of indexing.

    Args:
        x: A tensor.
        key: Public integers, slices, arrays and the like, or else one tensor of integers, which may be secret.

    Example:
        >>> pm.evaluate(pm.getitem, [10, 20, 30], key=slice(None, None, -1))
        array([30, 20, 10])
    """
    return indexing.index(x, key)


@op(accepts=ANY, reference=lambda x, axis, index: np.take(x, index, axis))
def index_axis(x: Tensor, axis: int, index: int | slice) -> Tensor:
    """Return the slice of `x` at one position along an axis, without that axis.

    Args:
        x: A tensor.
        axis: The axis to index.
        index: The position, which is public. A slice keeps the axis.

    Example:
        >>> pm.evaluate(pm.index_axis, [[1, 2], [3, 4]], axis=1, index=0)
        array([1, 3])
    """
    return x[(*[slice(None)] * axis_of(axis, x.ndim), index)]


def sliced(x: Any, begin: int, end: int, placement: Placement | None = None) -> Any:
    """Return `x[begin:end]`.

    Args:
        x: A tensor or a shape.
        begin: The first position to keep.
        end: The position after the last to keep.
        placement: Where the op runs; by default, the placement of the innermost `with` block.

    Example:
        >>> pm.evaluate(pm.sliced, [10, 20, 30], begin=1, end=3)
        array([20, 30])
    """
    return x[begin:end] if isinstance(x, tuple) else getitem(x, slice(begin, end), placement=placement)


@op(accepts=ANY, reference=lambda x, slices: x[tuple(slices)])
def strided_slice(x: Tensor, slices: Sequence[slice]) -> Tensor:
    """Return `x[slices[0], slices[1], ...]`.

    Args:
        x: A tensor.
        slices: A slice for each of the first axes.

    Example:
        >>> pm.evaluate(pm.strided_slice, [10, 20, 30], slices=[slice(0, None, 2)])
        array([10, 30])
    """
    return x[slices]


@op(accepts=ANY, reference=np.moveaxis)
def moveaxis(x: Tensor, source: int, destination: int) -> Tensor:
    """Return `x` with one axis in another position.

    Args:
        x: A tensor.
        source: The axis to move.
        destination: Its position in the result.

    Example:
        >>> pm.evaluate(pm.moveaxis, np.zeros((2, 3, 4)), source=0, destination=-1).shape
        (3, 4, 2)
    """
    axes = list(range(x.ndim))
    axes.insert(axis_of(destination, x.ndim), axes.pop(axis_of(source, x.ndim)))
    return movement.transpose(x, axes)


@op(accepts=ANY, reference=np.flip)
def flip(x: Tensor, axis: Axes = None) -> Tensor:
    """Return `x` in reverse order along the given axes.

    Args:
        x: A tensor.
        axis: The axis or axes to reverse; by default, all.

    Example:
        >>> pm.evaluate(pm.flip, [1, 2, 3])
        array([3, 2, 1])
    """
    for each in axes_of(axis, x.ndim):
        x = movement.sliced(x, each, slice(None, None, -1))
    return x


@op(accepts=ANY, reference=np.tile)
def tile(x: Tensor, reps: int | Sequence[int]) -> Tensor:
    """Return `x` repeated along each axis.

    Args:
        x: A tensor.
        reps: The number of copies along each of the last axes.

    Example:
        >>> pm.evaluate(pm.tile, [1, 2], reps=2)
        array([1, 2, 1, 2])
    """
    ndim = max(x.ndim, len(counts := as_shape(reps)))
    pairs = list(zip((1,) * (ndim - len(counts)) + counts, (1,) * (ndim - x.ndim) + x.shape, strict=True))
    x = movement.reshape(x, [each for _, size in pairs for each in (1, size)])
    x = movement.broadcast_to(x, [each for pair in pairs for each in pair])
    return movement.reshape(x, [count * size for count, size in pairs])


@op(accepts=ANY, reference=np.split)
def split(x: Tensor, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """Split `x` along an axis into a list of tensors.

    Args:
        x: A tensor.
        indices_or_sections: The number of equal parts, or the positions to cut at.
        axis: The axis to split along.

    Example:
        >>> pm.evaluate(pm.split, [1, 2, 3, 4], indices_or_sections=[1])
        (array([1]), array([2, 3, 4]))
    """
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
    """Return `x` with more elements before and after it along each axis.

    Args:
        x: A tensor.
        pad_width: One width, one pair (before, after), or such a pair for each axis.
        mode: "constant", "edge", "reflect", "symmetric" or "wrap", as in NumPy.
        constant_values: The one value that the mode "constant" fills in.

    Example:
        >>> pm.evaluate(pm.pad, [1, 2, 3], pad_width=(1, 2), mode="edge")
        array([1, 1, 2, 3, 3, 3])
    """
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
            # Empty padding is left out. `x` stays even if it is empty, so that there is something to join.
            x = movement.concatenate([each for each in (before, x, after) if each.shape[axis] or each is x], axis)
        elif any(pair):
            check_public("The positions of the padded axis", x.shape[axis] + sum(pair))
            x = movement.gather(x, axis, np.pad(np.arange(x.shape[axis]), pair, mode))  # type: ignore[call-overload]
    return x
