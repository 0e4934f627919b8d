"""Convolution and pooling, and the layout of their windows, which the handlers use too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from moose_py.frontends.onnx.limits import check_size
from moose_runtime.values import Array

Sizes = Sequence[int]


def geometry(
    shape: Sizes,
    window: Sizes,
    auto_pad: str = "NOTSET",
    pads: Sizes = (),
    strides: Sizes = (),
    dilations: Sizes = (),
    ceil_mode: int = 0,
) -> dict[str, Any]:
    """Turn a node's attributes into the stride, padding and dilation of each axis after the batch and the channels."""
    count = len(window)
    strides, dilations, pads = strides or [1] * count, dilations or [1] * count, pads or [0] * 2 * count
    padding = []
    for axis, (length, size, step, gap) in enumerate(zip(shape[2:], window, strides, dilations, strict=True)):
        reach = (size - 1) * gap + 1  # how many elements a dilated window spans
        before, after = pads[axis], pads[axis + count]
        if auto_pad.startswith("SAME"):  # pad so that there are length / step windows, rounded up
            total = max((-(-length // step) - 1) * step + reach - length, 0)
            before = (total + 1) // 2 if auto_pad == "SAME_LOWER" else total // 2
            after = total - before
        elif ceil_mode and (left_over := (before + length + after - reach) % step):
            # One more window covers the elements that are left over, and the padding grows to hold it.
            start = before + length + after - reach - left_over + step
            after += step - left_over if start < before + length else 0  # no window starts in the padding
        padding.append((before, after))
    check_size("A padded channel", [length + sum(ends) for length, ends in zip(shape[2:], padding, strict=True)])
    return {"stride": list(strides), "padding": padding, "dilation": list(dilations)}


def counted_padding(shape: Sizes, window: Sizes, ceil_mode: int = 0, **layout: Any) -> tuple[Any, dict[str, Any]]:
    """Split the padding of an average that counts it: the stated widths count, and what `ceil_mode` adds does not.

    Return those widths for every axis, and the geometry of the windows over a tensor that is padded by them.
    """
    stated, rest = geometry(shape, window, **layout)["padding"], geometry(shape, window, ceil_mode=ceil_mode, **layout)
    return [(0, 0), (0, 0), *stated], rest | {"padding": np.subtract(rest["padding"], stated).tolist()}


def _windows(x: Array, fill: float, window: Sizes, stride: Sizes, padding: Any, dilation: Sizes) -> Array:
    """Return a view of x, padded with `fill`, that has the axes of the result and then those of a window."""
    widths = [(0, 0), (0, 0), *padding]
    reach = [(size - 1) * gap + 1 for size, gap in zip(window, dilation, strict=True)]
    views = sliding_window_view(np.pad(x, widths, constant_values=fill), reach, tuple(range(2, x.ndim)))
    return views[tuple(slice(None, None, step) for step in (1, 1, *stride, *dilation))]


def conv(
    x: Array, w: Array, bias: Array | None = None, group: int = 1, kernel_shape: Sizes = (), **layout: Any
) -> Array:
    """Convolve, by a product of the windows with the filters of each group."""
    window = kernel_shape or w.shape[2:]
    windows = _windows(x, 0, window, **geometry(x.shape, window, **layout))
    check_size("The table of a convolution's windows", windows.shape)
    summed = [1, *range(x.ndim, windows.ndim)], range(1, w.ndim)
    groups = zip(np.split(windows, group, 1), np.split(w, group), strict=True)
    y = np.concatenate([np.tensordot(part, filters, summed) for part, filters in groups], -1)
    return np.moveaxis(y if bias is None else y + bias, -1, 1)


def conv_integer(x: Array, w: Array, x_zero: Any = None, w_zero: Any = None, **attributes: Any) -> Array:
    """Convolve quantized values, less their zero points, in int32."""

    def centred(q: Array, zero: Array | None) -> Array:
        return q.astype(np.int32) - (0 if zero is None else zero.reshape(-1, *[1] * (q.ndim - 1)))

    return conv(centred(x, x_zero), centred(w, w_zero), **attributes)


def max_pool(x: Array, kernel_shape: Sizes, **layout: Any) -> Array:
    """Return the maximum of each window."""
    lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    windows = _windows(x, lowest, kernel_shape, **geometry(x.shape, kernel_shape, **layout))
    return np.asarray(windows.max(tuple(range(x.ndim, windows.ndim))))


def average_pool(x: Array, kernel_shape: Sizes, count_include_pad: int = 0, **layout: Any) -> Array:
    """Return the sum of each window, over the number of its elements that count."""
    window_geometry = geometry(x.shape, kernel_shape, **layout)
    windows = _windows(x, 0, kernel_shape, **window_geometry)
    counted = np.ones_like(x[:1, :1])  # one channel with a 1 for each element that counts, pooled to give the divisors
    if count_include_pad:
        widths, window_geometry = counted_padding(x.shape, kernel_shape, **layout)
        counted = np.pad(counted, widths, constant_values=1)
    axes = tuple(range(x.ndim, windows.ndim))
    return np.asarray(windows.sum(axes) / _windows(counted, 0, kernel_shape, **window_geometry).sum(axes))
