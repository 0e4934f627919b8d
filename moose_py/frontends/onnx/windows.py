"""ONNX's convolution, pooling and padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from moose_py import ops
from moose_py.dsl.tensor import Tensor
from moose_py.errors import ModelError
from moose_py.frontends.onnx.table import Context, Value, handles, known

Sizes = Sequence[int]


def _geometry(
    x: Tensor, window: Sizes, auto_pad: str, pads: Sizes, strides: Sizes, dilations: Sizes, ceil_mode: int = 0
) -> dict[str, Any]:
    count = len(window)
    strides, dilations, pads = strides or [1] * count, dilations or [1] * count, pads or [0] * 2 * count
    padding = []
    for axis, (length, size, step, gap) in enumerate(zip(x.shape[2:], window, strides, dilations, strict=True)):
        reach, before, after = (size - 1) * gap + 1, pads[axis], pads[axis + count]
        if auto_pad.startswith("SAME"):
            total = max((-(-length // step) - 1) * step + reach - length, 0)
            before = (total + (auto_pad == "SAME_LOWER")) // 2
            after = total - before
        elif ceil_mode and (left_over := (before + length + after - reach) % step):
            start = before + length + after - reach - left_over + step
            after += step - left_over if start < before + length else 0  # no window starts in the padding
        padding.append((before, after))
    return {"stride": list(strides), "padding": padding, "dilation": list(dilations)}


@handles("Conv")
def conv(
    context: Context,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = (),
    group: int = 1,
    kernel_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Tensor:
    x = context.tensor(x)
    y = ops.conv(x, context.tensor(w), groups=group, **_geometry(x, w.shape[2:], auto_pad, pads, strides, dilations))
    return y if bias is None else y + ops.reshape(context.tensor(bias), (-1, *[1] * (y.ndim - 2)))


@handles("MaxPool")
def max_pool(
    context: Context,
    x: Tensor,
    *,
    kernel_shape: Sizes,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = (),
    pads: Sizes = (),
    storage_order: int = 0,
    strides: Sizes = (),
) -> Tensor:
    return ops.max_pool(x, kernel_shape, **_geometry(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode))


@handles("AveragePool")
def average_pool(
    context: Context,
    x: Tensor,
    *,
    kernel_shape: Sizes,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Tensor:
    stated, needed = (_geometry(x, kernel_shape, auto_pad, pads, strides, dilations, mode) for mode in (0, ceil_mode))
    if count_include_pad:  # the stated padding counts, and what the ceiling adds does not
        x = ops.pad(x, [(0, 0), (0, 0), *stated["padding"]])
        needed["padding"] = np.subtract(needed["padding"], stated["padding"]).tolist()
    return ops.avg_pool(x, kernel_shape, count_include_pad=False, **needed)


handles("GlobalAveragePool")(lambda context, x: ops.mean(x, range(2, x.ndim), keepdims=True))
handles("GlobalMaxPool")(lambda context, x: ops.max(x, range(2, x.ndim), keepdims=True))


@handles("Pad")
def pad(
    context: Context,
    x: Tensor,
    given: Any = None,
    fill: Any = None,
    axes: Any = None,
    /,
    *,
    mode: str = "constant",
    pads: Sizes = (),
    value: float = 0,
) -> Tensor:
    widths = np.zeros((x.ndim, 2), int)
    chosen = slice(None) if axes is None else known(axes, "axes")
    widths[chosen] = np.reshape(pads if given is None else known(given, "padding"), (2, -1)).T
    if (widths < 0).any():
        raise ModelError("Negative padding is not supported.")
    return ops.pad(x, widths.tolist(), mode, value if fill is None else ops.reshape(context.tensor(fill), ()))
