"""Where the windows of a convolution or a pooling lie, and those ops in the clear."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from moose_py.frontends.onnx.limits import check_size
from moose_runtime.values import Array

Sizes = Sequence[int]


def geometry(
    shape: Sizes, window: Sizes, auto_pad: str, pads: Sizes, strides: Sizes, dilations: Sizes, ceil_mode: int = 0
) -> dict[str, Any]:
    """Return the stride, the padding and the dilation of each axis after the batch and the channels."""
    count = len(window)
    strides, dilations, pads = strides or [1] * count, dilations or [1] * count, pads or [0] * 2 * count
    padding = []
    for axis, (length, size, step, gap) in enumerate(zip(shape[2:], window, strides, dilations, strict=True)):
        reach, before, after = (size - 1) * gap + 1, pads[axis], pads[axis + count]
        if auto_pad.startswith("SAME"):
            total = max((-(-length // step) - 1) * step + reach - length, 0)
            before = (total + (auto_pad == "SAME_LOWER")) // 2
            after = total - before
        elif ceil_mode and (left_over := (before + length + after - reach) % step):
            start = before + length + after - reach - left_over + step
            after += step - left_over if start < before + length else 0  # no window starts in the padding
        padding.append((before, after))
    check_size("A padded channel", [length + sum(ends) for length, ends in zip(shape[2:], padding, strict=True)])
    return {"stride": list(strides), "padding": padding, "dilation": list(dilations)}


def _windows(x: Array, fill: float, window: Sizes, stride: Sizes, padding: Any, dilation: Sizes) -> Array:
    """A view with the axes of the result, and then those of a window."""
    widths = [(0, 0), (0, 0), *padding]
    reach = [(size - 1) * gap + 1 for size, gap in zip(window, dilation, strict=True)]
    views = sliding_window_view(np.pad(x, widths, constant_values=fill), reach, tuple(range(2, x.ndim)))
    return views[tuple(slice(None, None, step) for step in (1, 1, *stride, *dilation))]


def conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    auto_pad: str = "NOTSET",
    pads: Sizes = (),
    strides: Sizes = (),
    dilations: Sizes = (),
    group: int = 1,
    kernel_shape: Sizes = (),
) -> Array:
    window = kernel_shape or w.shape[2:]
    windows = _windows(x, 0, window, **geometry(x.shape, window, auto_pad, pads, strides, dilations))
    check_size("The table of a convolution's windows", windows.shape)
    summed = [1, *range(x.ndim, windows.ndim)], range(1, w.ndim)
    groups = zip(np.split(windows, group, 1), np.split(w, group), strict=True)
    y = np.concatenate([np.tensordot(part, filters, summed) for part, filters in groups], -1)
    return np.moveaxis(y if bias is None else y + bias, -1, 1)


def conv_integer(x: Array, w: Array, x_zero: Any = None, w_zero: Any = None, **attributes: Any) -> Array:
    def centred(q: Array, zero: Array | None) -> Array:
        return q.astype(np.int32) - (0 if zero is None else zero.reshape(-1, *[1] * (q.ndim - 1)))

    return conv(centred(x, x_zero), centred(w, w_zero), **attributes)


def max_pool(
    x: Array,
    kernel_shape: Sizes,
    auto_pad: str = "NOTSET",
    pads: Sizes = (),
    strides: Sizes = (),
    dilations: Sizes = (),
    ceil_mode: int = 0,
) -> Array:
    layout = geometry(x.shape, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    windows = _windows(x, -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min, kernel_shape, **layout)
    return np.asarray(windows.max(tuple(range(x.ndim, windows.ndim))))


def average_pool(
    x: Array,
    kernel_shape: Sizes,
    auto_pad: str = "NOTSET",
    pads: Sizes = (),
    strides: Sizes = (),
    dilations: Sizes = (),
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Array:
    stated, needed = (geometry(x.shape, kernel_shape, auto_pad, pads, strides, dilations, m) for m in (0, ceil_mode))
    windows, counted = _windows(x, 0, kernel_shape, **needed), np.ones_like(x[:1, :1])
    if count_include_pad:  # the stated padding counts, and what the ceiling adds does not
        counted = np.pad(counted, [(0, 0), (0, 0), *stated["padding"]], constant_values=1)
        needed["padding"] = np.subtract(needed["padding"], stated["padding"]).tolist()
    axes = tuple(range(x.ndim, windows.ndim))
    return np.asarray(windows.sum(axes) / _windows(counted, 0, kernel_shape, **needed).sum(axes))
