"""The handlers of ONNX's casts."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import TensorProto, helper

from moose_py import ops
from moose_py.dsl.constants import literal
from moose_py.dsl.tensor import Tensor
from moose_py.errors import ModelError
from moose_py.fixedpoint.primitives import require
from moose_py.frontends.onnx.exact import cast as cast_in_the_clear
from moose_py.frontends.onnx.table import HandlerContext, Labels, Value, handles
from moose_py.ir.dtypes import fixed, float64

_OF_FLOAT8 = "saturate round_mode"  # a cast to one of those is refused

_HALF = np.finfo(np.float16)
_HALF_OVERFLOW = 65520  # the least number that rounds to infinity
_STEPS = 2.0 ** np.arange(_HALF.minexp - _HALF.nmant, _HALF.maxexp - _HALF.nmant)  # between neighbouring values
_HOLDS_STEPS = fixed(26, 43)  # and their reciprocals


def _rounded_to_half(x: Tensor) -> Tensor:
    """Round to the nearest float16: to a whole number of steps, whose size follows from the power of two below x."""
    reached = abs(x)[..., None] >= literal(_STEPS[1:] * 2**_HALF.nmant, x.dtype)

    def chosen(values: Any) -> Tensor:
        return ops.sum(ops.where(reached, literal(np.diff(values), x.dtype), 0), -1) + float(values[0])

    return ops.round(x * chosen(1 / _STEPS)) * chosen(_STEPS)


def _to_half(x: Tensor) -> Tensor:
    """Round as a cast to float16 does. In fixed point a mask stays as it is, and any other overflow is refused."""

    def rounded(x: Tensor) -> Tensor:
        return ops.cast(_rounded_to_half(ops.cast(x, _HOLDS_STEPS if x.dtype.is_fixedpoint else float64)), x.dtype)

    overflows = abs(x) >= _HALF_OVERFLOW
    if not x.dtype.is_fixedpoint:
        return ops.where(overflows, x * np.inf, rounded(x))
    is_mask = abs(x) >= max(2.0 ** (x.dtype.integ - 3), _HALF_OVERFLOW)  # which stands for infinity already
    y = ops.where(overflows, x, rounded(ops.where(overflows, 0, x)))
    return require(y, is_mask | ~overflows, "A value is too large for float16, to which the model casts it.")


@handles("Cast", no_effect=_OF_FLOAT8)
def cast(context: HandlerContext, x: Value, *, to: int) -> Value:
    if isinstance(x, Labels):
        return Labels(x.index, cast_in_the_clear(x.names, to=to))
    if to == TensorProto.STRING or to > TensorProto.UINT64:
        raise ModelError(f"A cast to {TensorProto.DataType.Name(to)} is not supported on shares.")
    dtype = helper.tensor_dtype_to_np_dtype(to)
    x = context.tensor(x)
    y = ops.cast(x, context.dtype_for(dtype))
    return _to_half(y) if dtype == np.float16 and not x.dtype.is_boolean else y


@handles("CastLike", no_effect=_OF_FLOAT8)
def cast_like(context: HandlerContext, x: Value, like: Value) -> Tensor:
    """A cast to a narrow float does not come here: `name_narrow_casts` has made a Cast of it."""
    return ops.cast(context.tensor(x), context.tensor(like).dtype)
