"""The handlers of the ops that quantize and dequantize, and of those that work on the integers themselves."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import TensorProto, helper

from moose_py import ops
from moose_py.dsl.tensor import Tensor
from moose_py.errors import ModelError
from moose_py.frontends import quantization
from moose_py.frontends.onnx.handlers.context import HANDLERS, HandlerContext, handles, known
from moose_py.frontends.onnx.handlers.layers import conv
from moose_py.frontends.onnx.quantized import scales
from moose_py.frontends.onnx.quantized.values import Deferred, Dequantized, quantize_array
from moose_py.ir.dtypes import as_dtype, int32, uint8
from moose_py.ir.rules import axis_of
from moose_runtime.values import Array


def _scale_and_zero(scale: Any, zero: Any, axis: int, ndim: int, block_size: int) -> tuple[Array, Array]:
    """Return the checked scale and zero point: as scalars, or with all `ndim` axes of their tensor."""
    scale = known(scale, "scale")
    if block_size or scale.ndim > 1 or scale.dtype.kind != "f" or not (scale > 0).all():
        raise ModelError("A scale is a positive float, for a whole tensor or for each slice along one axis.")
    shape = () if scale.size == 1 else [-1 if each == axis_of(axis, ndim) else 1 for each in range(ndim)]
    zero = np.zeros(scale.shape) if zero is None else known(zero, "zero point")
    return scale.reshape(shape), np.broadcast_to(zero.astype(np.int64).ravel(), scale.size).reshape(shape)


def _integer_dtype(dtype: Any) -> Any:
    """Return the dtype of quantized values, or refuse one that is no integer."""
    if np.dtype(dtype).kind not in "iu":
        raise ModelError(f"Quantized values are integers of 8 bits or more, not {dtype}.")
    return as_dtype(dtype)


@handles("QuantizeLinear", no_effect="saturate")  # which is for float8
def quantize(
    context: HandlerContext,
    x: Any,
    scale: Any,
    zero: Any = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
) -> Any:
    """Quantize an array, a tensor, or deferred numbers, which then need never be made real."""
    stated = helper.tensor_dtype_to_np_dtype(output_dtype) if output_dtype else np.uint8
    dtype = _integer_dtype(stated if zero is None else known(zero, "zero point").dtype)
    if precision and helper.tensor_dtype_to_np_dtype(precision) != known(scale, "scale").dtype:
        raise ModelError("A `precision` other than the scale's is not supported.")
    x = x.real(context) if isinstance(x, Deferred) and known(scale, "scale").size > 1 else x
    scale, zero = _scale_and_zero(scale, zero, axis, getattr(x, "ndim", 0), block_size)
    if isinstance(x, Deferred):
        return x.quantize(context, scale, zero, dtype)
    if isinstance(x, np.ndarray):
        return quantize_array(x, scale, zero, dtype)
    return scales.quantize(context, ops.cast(x, context.dtype), scale, zero, dtype)


@handles("DequantizeLinear")
def dequantize(
    context: HandlerContext,
    x: Any,
    scale: Any,
    zero: Any = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Dequantized:
    """Return the real numbers in deferred form, so that the next step can work on the integers."""
    _integer_dtype(x.dtype.name)
    if output_dtype not in (0, TensorProto.FLOAT) and helper.tensor_dtype_to_np_dtype(output_dtype) != scale.dtype:
        raise ModelError("An `output_dtype` other than float32 or the scale's is not supported.")
    scale = known(scale, "scale").astype(np.float32) if output_dtype == TensorProto.FLOAT else scale
    return Dequantized(x, *_scale_and_zero(scale, zero, axis, x.ndim, block_size))


@handles("DynamicQuantizeLinear")
def quantize_dynamically(context: HandlerContext, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Quantize to the tensor's own range, and return its scale and zero point too."""
    low = ops.minimum(ops.min(x), 0)
    span = ops.relu(ops.max(x)) - low
    scale = ops.where(span == 0, 1, span / 255)
    zero = ops.round(-low / scale)
    return quantization.quantize(x, scale, zero, uint8), scale, ops.cast(zero, uint8)


def _centred(context: HandlerContext, q: Any, zero: Any, trailing: int = 0) -> Tensor:
    """Return q - zero in the 32-bit ring. A vector of zero points lies along the axis that `trailing` axes follow."""
    zero = np.zeros((), np.int32) if zero is None else zero
    if zero.ndim == 1:
        zero = zero.reshape(() if zero.shape == (1,) else (-1, *[1] * trailing))
    if isinstance(q, np.ndarray):
        return context.weight(q.astype(np.int32) - known(zero, "weights' zero point"), int32)
    return ops.cast(q, int32) - (ops.cast(zero, int32) if isinstance(zero, Tensor) else context.weight(zero, int32))


@handles("MatMulInteger")
def matmul_integer(context: HandlerContext, a: Any, b: Any, a_zero: Any = None, b_zero: Any = None) -> Tensor:
    """Multiply quantized matrices, where a may have a zero point for each row, and b one for each column."""
    return _centred(context, a, a_zero, trailing=1) @ _centred(context, b, b_zero)


@handles("ConvInteger", reads=HANDLERS["", "Conv"].attributes.read)
def conv_integer(
    context: HandlerContext, x: Any, w: Any, x_zero: Any = None, w_zero: Any = None, **attributes: Any
) -> Any:
    return conv(context, _centred(context, x, x_zero), _centred(context, w, w_zero, w.ndim - 1), **attributes)
