"""Constants are the public values that a graph holds."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from moose_py.dsl.tensor import Tensor, emit
from moose_py.errors import TraceError
from moose_py.ir.dtypes import DType, Type
from moose_py.ir.limits import check_public
from moose_py.ir.ops import Op, register_pure
from moose_runtime.errors import InputError
from moose_runtime.storage import describe, to_layout
from moose_runtime.values import Array, Layout


def _constant_type(*, value: Array, dtype: DType) -> Type:
    if not isinstance(value, np.ndarray) or value.dtype != dtype.numpy_dtype:
        raise TraceError(f"A {dtype} constant holds an array of {np.dtype(dtype.numpy_dtype)}.")
    return Type(dtype, value.shape)


register_pure(Op("constant", _constant_type))


def literal(value: Any, dtype: DType) -> Tensor:
    """Add a constant. One in fixed point keeps its float64 value, so that a product with it loses no precision."""
    try:
        layout = Layout(np.dtype(dtype.numpy_dtype).name, describe(value, "A constant").shape)
        check_public("A constant", math.prod(layout.shape))
        array = to_layout(value, layout, "A constant").copy()
    except InputError as error:
        raise TraceError(f"{error.message} {error.private}".strip()) from None
    array.flags.writeable = False
    return emit("constant", value=array, dtype=dtype)


def constant_value(x: Tensor) -> Array | None:
    """Return the value of a constant, wherever it has moved, or None if `x` is not a constant."""
    node = x.node
    while node.op == "move":
        node = node.inputs[0]
    return node.attributes["value"] if node.op == "constant" else None
