"""ONNX's convolution, pooling and padding."""

from __future__ import annotations

from typing import Any

import numpy as np

from moose_py import ops
from moose_py.dsl.tensor import Tensor
from moose_py.errors import ModelError
from moose_py.frontends.onnx.pooling import Sizes, geometry
from moose_py.frontends.onnx.table import HandlerContext, Value, handles, known


@handles("Conv")
def conv(
    context: HandlerContext,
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
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise ValueError(f"kernel_shape is {list(kernel_shape)}, and the filters have shape {list(w.shape[2:])}")
    x = context.tensor(x)
    y = ops.conv(
        x, context.tensor(w), groups=group, **geometry(x.shape, w.shape[2:], auto_pad, pads, strides, dilations)
    )
    return y if bias is None else y + ops.reshape(context.tensor(bias), (-1, *[1] * (y.ndim - 2)))


@handles("MaxPool", no_effect="storage_order")  # which is of the indices, an output that is refused
def max_pool(
    context: HandlerContext,
    x: Tensor,
    *,
    kernel_shape: Sizes,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Tensor:
    return ops.max_pool(
        x, kernel_shape, **geometry(x.shape, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    )


@handles("AveragePool")
def average_pool(
    context: HandlerContext,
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
    stated, needed = (
        geometry(x.shape, kernel_shape, auto_pad, pads, strides, dilations, mode) for mode in (0, ceil_mode)
    )
    if count_include_pad:  # the stated padding counts, and what the ceiling adds does not
        x = ops.pad(x, [(0, 0), (0, 0), *stated["padding"]])
        needed["padding"] = np.subtract(needed["padding"], stated["padding"]).tolist()
    return ops.avg_pool(x, kernel_shape, count_include_pad=False, **needed)


handles("GlobalAveragePool")(lambda context, x: ops.mean(x, range(2, x.ndim), keepdims=True))
handles("GlobalMaxPool")(lambda context, x: ops.max(x, range(2, x.ndim), keepdims=True))


@handles("Pad")
def pad(
    context: HandlerContext,
    x: Tensor,
    given: Any = None,
    fill: Any = None,
    axes: Any = None,
    /,
    *,
    mode: str = "constant",
    pads: Sizes = (),
    value: float | None = None,
) -> Tensor:
    widths = np.zeros((x.ndim, 2), int)
    chosen = slice(None) if axes is None else known(axes, "axes")
    widths[chosen] = np.reshape(pads if given is None else known(given, "padding"), (2, -1)).T
    if (widths < 0).any():
        raise ModelError("Negative padding is not supported.")
    if fill is None and value is not None and context.private:
        fill = np.array(value)
    return ops.pad(x, widths.tolist(), mode, (value or 0) if fill is None else ops.reshape(context.tensor(fill), ()))
