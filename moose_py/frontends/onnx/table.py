"""The table of ONNX ops, and the values that their handlers pass around."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from moose_py import ops
from moose_py.dsl.boundary import parameter
from moose_py.dsl.constants import literal
from moose_py.dsl.tensor import Tensor
from moose_py.errors import ModelError
from moose_py.ir.dtypes import DType, as_dtype, int64
from moose_runtime.values import Array, Shape

ML = "ai.onnx.ml"

_HUGE = np.float64(1e37)


@dataclass(frozen=True)
class Labels:
    """`names[index]`. Whoever learns the index looks the name up, so names may be strings."""

    index: Tensor
    names: Array

    @property
    def shape(self) -> Shape:
        return self.index.shape


# An array is a weight, or something else that does not depend on the inputs' values.
Value = Tensor | Labels | Array


@dataclass(frozen=True)
class Context:
    dtype: DType  # of every float in the model
    opset: int
    outputs: int = 1  # of the node at hand
    private: bool = False  # whether weights are kept out of the graph
    padding: tuple[int, int] | None = None  # the trees, and the nodes of each, that a forest is to seem to have

    def dtype_for(self, numpy_dtype: Any) -> DType:
        return self.dtype if np.dtype(numpy_dtype).kind == "f" else as_dtype(numpy_dtype)

    def tensor(self, value: Any, learned: bool = False) -> Tensor:
        """Floats are weights if they have an axis or are `learned`. All else belongs to the architecture."""
        if isinstance(value, Tensor):
            return value
        if isinstance(value, Labels):
            if value.names.dtype == object:
                raise ModelError("Strings can be reshaped, cast and returned, but not computed with.")
            return ops.take(self.tensor(value.names), ops.cast(value.index, int64))
        array = np.asarray(value)
        if array.dtype.kind != "f":
            return literal(array, self.dtype_for(array.dtype))
        if self.dtype.is_fixedpoint:  # a mask's "minus infinity" keeps its meaning, and leaves room for a sum
            array = np.where(np.abs(array) >= _HUGE, np.sign(array) * 2.0 ** (self.dtype.integ - 2), array)
        return self.weight(array, self.dtype) if array.ndim or learned else literal(array, self.dtype)

    def weight(self, array: Array, dtype: DType) -> Tensor:
        return parameter(array, dtype) if self.private else literal(array, dtype)


def known(value: Any, what: str) -> Array:
    if isinstance(value, Tensor | Labels):
        raise ModelError(f"The {what} must not depend on the values of the inputs.")
    return np.asarray(value)


# Takes a Context, the node's inputs by position (None where left out), and its attributes by name.
Handler = TypeVar("Handler", bound=Callable[..., Any])

HANDLERS: dict[tuple[str, str], Callable[..., Any]] = {}


def handles(*op_types: str, domain: str = "") -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update({(domain, op_type): handler for op_type in op_types})
        return handler

    return register
