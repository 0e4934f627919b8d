"""These ops slide a window over tensors of shape (batch, channels, *space): convolution and pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from moose_py.dsl.constants import literal
from moose_py.dsl.define import op
from moose_py.dsl.movement import gather, reshape, transpose
from moose_py.dsl.tensor import Tensor
from moose_py.errors import TraceError
from moose_py.ir.dtypes import NUMERIC, REAL
from moose_py.ir.limits import check_public
from moose_py.ops import reductions
from moose_py.ops.shapes import pad
from moose_runtime.values import Array, Shape

__all__ = ["avg_pool", "conv", "max_pool"]

Sizes = int | Sequence[int]
Padding = int | str | Sequence[Any]  # "valid", "same", one width, or for each axis a width or a pair


class _SlidingAxis(NamedTuple):
    """One axis of space, and the positions that the windows cover along it."""

    length: int
    padding: tuple[int, int]
    taps: Array  # for each position in the window and each output, a position in the padded axis

    @property
    def inside(self) -> Array:
        """Whether each of `taps` lies in the tensor, and not in its padding."""
        return (self.taps >= self.padding[0]) & (self.taps < self.padding[0] + self.length)


def _per_axis(value: Any, count: int, what: str) -> list[Any]:
    """Return an option as a list of `count` entries. A single value stands for all of them."""
    values = list(value) if isinstance(value, list | tuple) else [value] * count
    if len(values) != count:
        raise TraceError(f"{what}={value} does not have an entry for each of {count} axes.")
    return values


def _sliding_axes(shape: Shape, window: Sizes, stride: Sizes, padding: Padding, dilation: Sizes) -> list[_SlidingAxis]:
    """Check the options of a convolution or a pooling, and work out the windows along each axis of space."""
    if (count := len(shape) - 2) < 1:
        raise TraceError(f"The shape is {shape}, and (batch, channels, *space) is needed.")
    options = {"window": window, "stride": stride, "dilation": dilation, "padding": padding}
    axes = []
    for length, *sizes, widths in zip(shape[2:], *(_per_axis(v, count, k) for k, v in options.items()), strict=True):
        if not all(isinstance(each, int) and each > 0 for each in sizes):
            raise TraceError(f"A window, a stride and a dilation are positive integers, not {sizes}.")
        size, step, gap = sizes
        reach = (size - 1) * gap + 1
        if isinstance(widths, str) and widths.lower() in ("same", "valid"):
            # "same" pads just enough for length / step windows, rounded up.
            total = max((-(-length // step) - 1) * step + reach - length, 0) if widths.lower() == "same" else 0
            widths = total // 2, total - total // 2
        before, after = _per_axis(widths, 2, "padding")
        if not all(isinstance(each, int) and each >= 0 for each in (before, after)):
            raise TraceError(f'Padding is "valid", "same" or widths, not {widths!r}.')
        if (room := before + length + after - reach) < 0:
            raise TraceError(
                f"A window that spans {reach} does not fit a padded axis of length {before + length + after}."
            )
        check_public("The positions of the windows", size * (room // step + 1))
        axes.append(
            _SlidingAxis(length, (before, after), np.add.outer(np.arange(size) * gap, np.arange(0, room + 1, step)))
        )
    return axes


def _windows(x: Tensor, axes: Sequence[_SlidingAxis]) -> Tensor:
    """Return every window of `x`, in the shape (batch, channels, *window, *outputs), with zeros for padding."""
    x = pad(x, [(0, 0), (0, 0), *(axis.padding for axis in axes)])
    # Each gather turns one axis into two, for the window and the outputs. Going backwards keeps the others' numbers.
    for number, axis in reversed(list(enumerate(axes, 2))):
        x = gather(x, number, axis.taps)
    return transpose(x, [0, 1, *range(2, x.ndim, 2), *range(3, x.ndim, 2)])


def _window_views(x: Array, axes: Sequence[_SlidingAxis], fill: float) -> dict[Shape, Array]:
    """Return, for each position in the window, the elements of `x` that it covers. The references use this."""
    x = np.pad(x, [(0, 0), (0, 0), *(axis.padding for axis in axes)], constant_values=fill)
    offsets = np.ndindex(*(len(axis.taps) for axis in axes))
    return {at: x[(..., *np.ix_(*(axis.taps[i] for axis, i in zip(axes, at, strict=True))))] for at in offsets}


def _conv(x: Array, w: Array, stride: Sizes = 1, padding: Padding = 0, dilation: Sizes = 1, groups: int = 1) -> Array:
    """Convolve in NumPy, one position of the window at a time, as the reference for `conv`."""
    taps = _window_views(x, _sliding_axes(x.shape, w.shape[2:], stride, padding, dilation), 0)
    pairs = [
        zip(np.split(seen, groups, 1), np.split(w.transpose(*range(2, w.ndim), 0, 1)[at], groups), strict=True)
        for at, seen in taps.items()
    ]
    return np.sum([np.hstack([np.einsum("nc...,oc->no...", *pair) for pair in each]) for each in pairs], 0, x.dtype)


@op(accepts=NUMERIC, reference=_conv, departure="As PyTorch's `conv1d` to `conv3d`, without the bias.")
def conv(x: Tensor, w: Tensor, stride: Sizes = 1, padding: Padding = 0, dilation: Sizes = 1, groups: int = 1) -> Tensor:
    """Return the cross-correlation of `x` with filters, as PyTorch's `conv1d` to `conv3d` do without a bias.

    It is one matrix product, so in fixed point each element is rounded once.

    Args:
        x: A tensor of shape `(batch, channels, *space)`.
        w: The filters, of shape `(out channels, channels / groups, *window)`.
        stride: The distance between windows, as one number or one for each axis of space.
        padding: "valid", "same", one width, or for each axis of space a width or a pair (before, after).
        dilation: The distance between a window's elements, as one number or one for each axis.
        groups: The number of groups of channels, each with filters of its own.

    Example:
        >>> pm.evaluate(pm.conv, [[[1, 2, 3, 4]]], [[[10, 1]]])
        array([[[12, 23, 34]]])
    """
    if x.ndim != w.ndim or x.ndim < 3 or groups < 1 or x.shape[1] != w.shape[1] * groups or len(w) % groups:
        raise TraceError(f"Filters of shape {w.shape} in {groups} groups do not fit an input of shape {x.shape}.")
    axes = _sliding_axes(x.shape, w.shape[2:], stride, padding, dilation)
    outputs, depth = [axis.taps.shape[1] for axis in axes], math.prod(w.shape[1:])
    columns = reshape(_windows(x, axes), (len(x), groups, depth, math.prod(outputs)))
    return reshape(reshape(w, (groups, len(w) // groups, depth)) @ columns, (len(x), len(w), *outputs))


def _pooling_axes(
    shape: Shape, window: Sizes, stride: Sizes | None, padding: Padding, dilation: Sizes
) -> list[_SlidingAxis]:
    """Return the axes of a pooling, whose stride is the window unless given, and whose windows may not be empty."""
    axes = _sliding_axes(shape, window, window if stride is None else stride, padding, dilation)
    if not all(axis.inside.any(0).all() for axis in axes):
        raise TraceError("A window lies wholly in the padding.")
    return axes


def _max_pool(x: Array, window: Sizes, stride: Sizes | None = None, padding: Padding = 0, dilation: Sizes = 1) -> Array:
    axes = _pooling_axes(x.shape, window, stride, padding, dilation)
    return np.asarray(np.max([*_window_views(x, axes, x.min()).values()], 0))


@op(accepts=NUMERIC, reference=_max_pool, departure="As PyTorch's `max_pool1d` to `max_pool3d`.")
def max_pool(
    x: Tensor, window: Sizes, stride: Sizes | None = None, padding: Padding = 0, dilation: Sizes = 1
) -> Tensor:
    """Return the largest element of each window, as PyTorch's `max_pool1d` to `max_pool3d` do.

    Args:
        x: A tensor of shape `(batch, channels, *space)`.
        window: The window's length, as one number or one for each axis of space.
        stride: The distance between windows, likewise; by default, the window's length.
        padding: "valid", "same", one width, or for each axis of space a width or a pair (before, after).
        dilation: The distance between a window's elements, as one number or one for each axis.

    Example:
        >>> pm.evaluate(pm.max_pool, [[[1, 5, 4, 2]]], window=2)
        array([[[5, 4]]])
    """
    for number, axis in enumerate(_pooling_axes(x.shape, window, stride, padding, dilation), 2):
        substitute = np.where(axis.inside, axis.taps, 0).max(0)  # padding repeats an element of its own window
        x = reductions.max(gather(x, number, np.where(axis.inside, axis.taps, substitute) - axis.padding[0]), number)
    return x


def _avg_pool(
    x: Array,
    window: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    count_include_pad: bool = True,
) -> Array:
    axes = _pooling_axes(x.shape, window, stride, padding, dilation)
    return np.asarray(np.nanmean([*_window_views(x, axes, 0 if count_include_pad else np.nan).values()], 0))


@op(accepts=REAL, reference=_avg_pool, departure="As PyTorch's `avg_pool1d` to `avg_pool3d`.")
def avg_pool(
    x: Tensor,
    window: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    count_include_pad: bool = True,
) -> Tensor:
    """Return the mean of each window, as PyTorch's `avg_pool1d` to `avg_pool3d` do.

    Args:
        x: A tensor of shape `(batch, channels, *space)`.
        window: The window's length, as one number or one for each axis of space.
        stride: The distance between windows, likewise; by default, the window's length.
        padding: "valid", "same", one width, or for each axis of space a width or a pair (before, after).
        dilation: The distance between a window's elements, as one number or one for each axis.
        count_include_pad: Whether the zeros of the padding count among a window's elements.

    Example:
        >>> pm.evaluate(pm.avg_pool, [[[1.0, 4.0, 5.0, 2.0]]], window=2).round(3)
        array([[[2.5, 3.5]]])
    """
    axes = _pooling_axes(x.shape, window, stride, padding, dilation)
    result = reductions.mean(_windows(x, axes), range(2, x.ndim))
    if count_include_pad or all(axis.inside.all() for axis in axes):
        return result
    check_public("The sizes of the windows", math.prod(result.shape[2:]))
    # Divide by the fraction of each window that is inside, which is the outer product of those along each axis.
    return result * literal(1 / math.prod(np.ix_(*(axis.inside.mean(0) for axis in axes))), x.dtype)
