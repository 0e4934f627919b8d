"""Predictors from ONNX models. One importer serves them all; the classes say what kind of model it found."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from moose_py.client.runtime import Result, Runtime
from moose_py.dsl.tensor import Tensor
from moose_py.errors import ModelError
from moose_py.frontends.onnx import Labels, Model, Port
from moose_py.frontends.onnx.model import Source
from moose_py.frontends.onnx.table import Context
from moose_py.ir.dtypes import DType, as_dtype
from moose_py.predictors.base import Predictor
from moose_runtime.errors import InputError, RangeError, out_of_range
from moose_runtime.storage import describe, to_layout
from moose_runtime.values import Array, Layout, Shape


def _check_shape(port: Port, shape: Shape) -> None:
    if port.shape is None or (
        len(shape) == len(port.shape) and all(want in (None, got) for want, got in zip(port.shape, shape, strict=True))
    ):
        return
    if len(shape) == len(port.shape) == 2 and port.shape[1] not in (None, shape[1]):
        raise InputError(f"The model takes {port.shape[1]} features, and the input has {shape[1]}.")
    wanted = ", ".join("any" if size is None else str(size) for size in port.shape)
    raise InputError(f"The model's input {port.name!r} has shape ({wanted}), and what was given has {shape}.")


def _as_input(port: Port, value: Any, dtype: DType) -> Array:
    """Rounded to the model's own dtype, as onnxruntime would need it."""
    what = f"The input {port.name!r}"
    shape = describe(np.asarray(value) if isinstance(value, str) else value, what).shape
    _check_shape(port, shape)
    array = to_layout(value, Layout(np.dtype(port.dtype).name, shape), what)
    if array.dtype.kind == "f" and (unfit := ~(np.abs(array) < 2.0**dtype.integ)).any():
        error, index = out_of_range(float(np.max(np.abs(array))), dtype.integ, dtype.frac), np.argwhere(unfit)[0]
        place = f"row {index[0] + 1}, column {index[1] + 1}" if len(index) == 2 else f"index {tuple(index.tolist())}"
        raise RangeError(
            f"{what} holds a value that {dtype} cannot.", private=f"The first is at {place}. {error.private}"
        )
    return array


class OnnxPredictor(Predictor):
    def __init__(self, model: Source | Model, dtype: Any = None) -> None:
        self.model = model if isinstance(model, Model) else Model(model)
        self.dtype = self.dtype if dtype is None else as_dtype(dtype)
        if not self.dtype.is_fixedpoint:
            raise ModelError(f"Shares hold a dtype such as fixed(24, 40), not {self.dtype}.")
        self._names: dict[str, Array] = {}  # for each output that is revealed as an index into them

    @classmethod
    def from_onnx(cls, model: Source, dtype: Any = None) -> Self:
        return cls(model, dtype)

    def predictor_fn(self, x: Tensor, fixedpoint_dtype: DType) -> Tensor:
        if len(self.model.inputs) != 1:
            raise ModelError(f"The model has {len(self.model.inputs)} inputs; give `predict` a dict of them.")
        [port] = self.model.inputs
        _check_shape(port._replace(shape=port.shape and (None, *port.shape[1:])), x.shape)
        outputs = self.model.emit({port.name: x}, fixedpoint_dtype).values()
        scores = [each for each in outputs if isinstance(each, Tensor) and each.dtype == fixedpoint_dtype]
        if not scores:
            raise ModelError("The model has no output of scores; use `predict`.")
        return scores[0]

    def _input_dtypes(self) -> Sequence[DType]:
        return [Context(self.dtype, 0).dtype_for(port.dtype) for port in self.model.inputs]

    def _outputs(self, *inputs: Tensor) -> Mapping[str, Tensor]:
        named = {port.name: x for port, x in zip(self.model.inputs, inputs, strict=True)}
        values = self.model.emit(named, self.dtype)
        self._names.update({name: value.names for name, value in values.items() if isinstance(value, Labels)})
        context = Context(self.dtype, 0)
        return {name: each.index if isinstance(each, Labels) else context.tensor(each) for name, each in values.items()}

    def run(self, x: Any, runtime: Runtime | None = None) -> Result:
        """`x` is an array, or a dict or data frame for a model with several inputs."""
        ports = self.model.inputs
        if isinstance(x, Mapping) or len(ports) > 1:
            given = x.keys() if hasattr(x, "keys") else ()
            if missing := [port.name for port in ports if port.name not in given]:
                raise InputError(f"The model takes inputs by name, and {', '.join(map(repr, missing))} is missing.")
            inputs = [x[port.name] if isinstance(x, Mapping) else x[[port.name]] for port in ports]
        else:
            inputs = [x]
        result = self._run(
            [_as_input(port, value, self.dtype) for port, value in zip(ports, inputs, strict=True)], runtime
        )
        return replace(result, outputs={port.name: self._finished(port, result) for port in self.model.outputs})

    def _finished(self, port: Port, result: Result) -> Array:
        value: Array = result.outputs[port.name]
        if (names := self._names.get(port.name)) is not None:
            index = value.astype(np.int64)
            if ((index < -len(names)) | (index >= len(names))).any():
                raise InputError(f"An index for the output {port.name!r} lies outside its {len(names)} values.")
            value = np.asarray(names[index], names.dtype)
        return value.astype(port.dtype or value.dtype)


class LinearRegressor(OnnxPredictor):
    pass


class LinearClassifier(OnnxPredictor):
    pass


class MLPRegressor(OnnxPredictor):
    pass


class MLPClassifier(OnnxPredictor):
    pass


class NeuralNetwork(OnnxPredictor):
    pass


def from_onnx(model: Source, dtype: Any = None) -> OnnxPredictor:
    """From a path, bytes or a ModelProto. `dtype` is the fixed dtype that `predict` computes in."""
    parsed = Model(model)
    counts = parsed.op_counts
    classifies = counts["LinearClassifier"] or counts["ArgMax"] or counts["ZipMap"]
    if parsed.producer != "skl2onnx" and not counts["LinearClassifier"] and not counts["LinearRegressor"]:
        return NeuralNetwork(parsed, dtype)
    if counts["MatMul"] > 1:
        return (MLPClassifier if classifies else MLPRegressor)(parsed, dtype)
    return (LinearClassifier if classifies else LinearRegressor)(parsed, dtype)
