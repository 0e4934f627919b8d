"""ONNX's ops that work along axes: dense layers, softmax and reductions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from moose_py import ops
from moose_py.dsl.tensor import Tensor
from moose_py.frontends.onnx.table import Context, Value, handles, known
from moose_py.ir.dtypes import int64
from moose_py.ir.rules import axis_of


@handles("Gemm")
def gemm(
    context: Context,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    left, right = context.tensor(a), context.tensor(b)
    product = (left.T if transA else left) @ (right.T if transB else right)
    product = product if alpha == 1 else product * alpha
    return product if c is None else product + (context.tensor(c) if beta == 1 else context.tensor(c) * beta)


def _normalizing(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def handler(context: Context, x: Tensor, *, axis: int | None = None) -> Tensor:
        if context.opset >= 13:
            return function(x, -1 if axis is None else axis)
        axis = axis_of(1 if axis is None else axis, x.ndim)  # which then meant all axes from it on
        rows = ops.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))
        return ops.reshape(function(rows, 1), x.shape)

    return handler


def _reducing(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def handler(
        context: Context,
        x: Tensor,
        given: Any = None,
        /,
        *,
        axes: Any = (),
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        axes = tuple(axes if given is None else known(given, "axes").reshape(-1).tolist())
        return function(x, axes if axes or noop_with_empty_axes else None, keepdims=bool(keepdims))

    return handler


def _searching(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def handler(context: Context, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        axis = axis_of(axis, x.ndim)
        x = x[(*[slice(None)] * axis, slice(None, None, -1))] if select_last_index else x
        found = ops.cast(function(x, axis, keepdims=bool(keepdims)), int64)
        return x.shape[axis] - 1 - found if select_last_index else found

    return handler


handles("Softmax")(_normalizing(ops.softmax))
handles("LogSoftmax")(_normalizing(ops.log_softmax))
handles("ArgMax")(_searching(ops.argmax))
handles("ArgMin")(_searching(ops.argmin))
handles("ReduceSum")(_reducing(ops.sum))
handles("ReduceMean")(_reducing(ops.mean))
handles("ReduceMax")(_reducing(ops.max))
handles("ReduceMin")(_reducing(ops.min))
handles("ReduceL1")(_reducing(lambda x, *axes, **options: ops.sum(abs(x), *axes, **options)))
handles("ReduceSumSquare")(_reducing(lambda x, *axes, **options: ops.sum(x * x, *axes, **options)))
