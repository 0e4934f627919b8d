"""Predictors from ONNX models. One importer serves them all; the classes say what kind of model it found."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np

from moose_py.client.runtime import Result, Runtime, Stats
from moose_py.dsl.tensor import Tensor
from moose_py.errors import ModelError
from moose_py.frontends.forest import CODE_DTYPE
from moose_py.frontends.onnx import Labels, Model, Port, Source
from moose_py.frontends.onnx.model import TREES, Feed
from moose_py.frontends.onnx.table import ML, Context
from moose_py.ir.dtypes import DType, as_dtype, fixed
from moose_py.predictors import calibration
from moose_py.predictors.base import Predictor
from moose_py.predictors.inputs import check_range, check_shape, model_inputs
from moose_runtime.errors import InputError
from moose_runtime.values import Array

_ELEMENTS_AT_ONCE = 1 << 22


def _forest_dtype(model: Model) -> DType | None:
    """A forest's leaves bound its scores whatever the rows are, so it can often use the 64-bit ring."""
    if not model.shared_steps:
        return None
    step, *rest = model.shared_steps
    if step.op not in TREES[1:] or any(each.op not in ("Cast", "Identity", "ZipMap") for each in rest):
        return None
    prefix, largest = "class" if step.op == "TreeEnsembleClassifier" else "target", Counter[int]()
    if "base_values_as_tensor" in step.attributes or f"{prefix}_weights" not in step.attributes:
        return None
    for tree, weight in zip(
        step.attributes.get(f"{prefix}_treeids", ()), step.attributes[f"{prefix}_weights"], strict=False
    ):
        largest[tree] = max(largest[tree], abs(weight))
    bound = sum(largest.values()) + max(map(abs, step.attributes.get("base_values", [0])), default=0)
    return next((fixed(integ, (62 - integ) // 2) for integ in (6, 12, 18) if bound + 32 < 2**integ), None)


def _is_tabular(model: Model) -> bool:
    """Whether the model treats each row by itself, as all that these exporters and ops describe do."""
    return model.producer in ("skl2onnx", "OnnxMLTools") or any(step.key[0] == ML for step in model.steps)


def _batch_rows(model: Model, count: int) -> int:
    """A model that was exported for a fixed number of rows takes that many; a table goes in parts of bounded memory."""
    if size := (model.inputs[0].shape or [None])[0]:
        if count % size and not _is_tabular(model):
            raise InputError(f"The model takes {size} rows at a time, and the input has {count}.")
        return size
    if not _is_tabular(model):
        return count
    lists = [
        value
        for step in model.shared_steps
        for name, value in step.attributes.items()
        if name in ("nodes_modes", "coefficients")
    ]
    width = max(
        [
            512,
            *map(len, lists),
            *(each.size // max(len(each), 1) if each.ndim == 2 else each.size for each in model.weights.values()),
        ]
    )
    return min(count, 1 << max(int(math.log2(_ELEMENTS_AT_ONCE / width)), 4))


class OnnxPredictor(Predictor):
    def __init__(self, model: Source | Model, dtype: Any = None, private: bool = False, sample: Any = None) -> None:
        self.model, self.private = model if isinstance(model, Model) else Model(model), private
        self.dtype = (_forest_dtype(self.model) or self.dtype) if dtype is None else as_dtype(dtype)
        if not self.dtype.is_fixedpoint:
            raise ModelError(f"Shares hold a dtype such as fixed(24, 40), not {self.dtype}.")
        self._names: dict[str, Array] = {}  # for each output that is revealed as an index into them
        self._limits: list[Array] = []  # for each feed, the largest magnitudes that are accepted
        if sample is not None:
            self.calibrate(sample, keep_dtype=dtype is not None)

    def calibrate(self, sample: Any, keep_dtype: bool = False) -> None:
        """From typical rows, choose the 64-bit ring if that is safe, and from now on refuse rows far beyond them."""
        inputs, self._limits = model_inputs(self.model, sample), []
        limits = [calibration.limits(array) for array in self.model.prepare(inputs)]

        def outputs(dtype: DType) -> dict[str, Array]:
            return OnnxPredictor(self.model, dtype, self.private).predict(calibration.some_rows(inputs))

        if not keep_dtype and self.dtype.bits > 64:
            self.dtype = calibration.narrower(outputs, self.dtype)
        self._limits = limits

    @classmethod
    def from_onnx(cls, model: Source, dtype: Any = None, *, sample: Any = None, private: bool = False) -> Self:
        return cls(model, dtype, private, sample)

    def predictor_fn(self, x: Tensor, fixedpoint_dtype: DType) -> Tensor:
        if len(self.model.inputs) != 1:
            raise ModelError(f"The model has {len(self.model.inputs)} inputs; give `predict` a dict of them.")
        [port] = self.model.inputs
        check_shape(port, x.shape)
        outputs = self.model.emit({Feed(port.name, False): x}, fixedpoint_dtype, self.private, whole=True).values()
        scores = [each for each in outputs if isinstance(each, Tensor) and each.dtype == fixedpoint_dtype]
        if not scores:
            raise ModelError("The model has no output of scores; use `predict`.")
        return scores[0]

    def _outputs(self, *inputs: Tensor) -> Mapping[str, Tensor]:
        values = self.model.emit(dict(zip(self.model.feeds, inputs, strict=True)), self.dtype, self.private)
        self._names.update({name: value.names for name, value in values.items() if isinstance(value, Labels)})
        context = Context(self.dtype, 0, private=self.private)
        return {name: each.index if isinstance(each, Labels) else context.tensor(each) for name, each in values.items()}

    def run(self, x: Any, runtime: Runtime | None = None) -> Result:
        """`x` is an array or a data frame, or a dict for a model with several inputs."""
        inputs = model_inputs(self.model, x)
        lengths = {len(each) if each.ndim else None for each in inputs.values()}
        count = lengths.pop() if len(lengths) == 1 else None
        if not count or (size := _batch_rows(self.model, count)) == count:
            return self._run_batch(inputs, runtime, 0)
        results = []
        for start in range(0, count, size):
            rows = np.minimum(np.arange(start, start + size), count - 1)  # padded, so that one program serves all
            results.append(self._run_batch({name: each[rows] for name, each in inputs.items()}, runtime, start))
        if any(each.shape[:1] != (size,) for each in results[0].outputs.values()):
            raise InputError(f"The model takes {size} rows, and its outputs for more cannot be put together.")
        outputs = {
            name: np.concatenate([each.outputs[name] for each in results])[:count] for name in results[0].outputs
        }
        return replace(results[0], outputs=outputs, stats=Stats.total([each.stats for each in results]))

    def _run_batch(self, inputs: Mapping[str, Array], runtime: Runtime | None, first_row: int) -> Result:
        arrays, dtypes = self.model.prepare(inputs), []
        for feed, array in zip(self.model.feeds, arrays, strict=True):
            dtypes.append(Context(CODE_DTYPE if feed.coded else self.dtype, 0).dtype_for(array.dtype))
            check_range(feed.name, array, dtypes[-1], first_row)
        for feed, array, limits in zip(self.model.feeds, arrays, self._limits, strict=False):
            if not feed.coded and array.dtype.kind == "f":
                calibration.check(feed.name, array, limits, first_row)
        result = self._run(arrays, dtypes, runtime)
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


class TreeEnsembleRegressor(OnnxPredictor):
    def post_transform(self, y: Tensor) -> Tensor:
        """As in PyMoose, one target gives a vector."""
        return y[:, 0] if y.shape[1:] == (1,) else y


class TreeEnsembleClassifier(OnnxPredictor):
    pass


def from_onnx(model: Source, dtype: Any = None, *, sample: Any = None, private: bool = False) -> OnnxPredictor:
    """From ONNX, as a path, bytes or a ModelProto, or from XGBoost's JSON.

    `dtype` is the fixed dtype that `predict` computes in; or it is chosen from a `sample` of rows.
    A `private` model's weights are kept from the workers.
    """
    parsed = Model(model)
    counts = Counter(step.op for step in parsed.steps)
    classifies = any(
        counts[op] for op in ("LinearClassifier", "SVMClassifier", "TreeEnsembleClassifier", "ArgMax", "ZipMap")
    )
    if any(counts[op] for op in TREES):
        return (TreeEnsembleClassifier if classifies else TreeEnsembleRegressor)(parsed, dtype, private, sample)
    if not _is_tabular(parsed):
        return NeuralNetwork(parsed, dtype, private, sample)
    if counts["MatMul"] > 1:
        return (MLPClassifier if classifies else MLPRegressor)(parsed, dtype, private, sample)
    return (LinearClassifier if classifies else LinearRegressor)(parsed, dtype, private, sample)
