"""Moving a forest's thresholds back through the steps before it, so that a client need not know those steps.

Scalers and imputers make each feature a rising function of one column. A test on the feature is then a test on that
column, at a float that bisection finds exactly.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from moose_py.frontends.forest import code_of, float_of
from moose_py.frontends.onnx.client import evaluate, in_the_clear
from moose_py.frontends.onnx.reading import Step
from moose_runtime.values import Array

_CHOOSING = ("ArrayFeatureExtractor", "Concat", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split")


def _rises(step: Step, others: Sequence[Array | None]) -> bool:
    """Whether the step is a non-decreasing function of each element of its first input, NaN apart."""
    match step.op:
        case "Add" | "Sub" | "Clip" | "Binarizer":
            return True
        case "Mul" | "Div":
            return bool(np.all(np.asarray(others[0]) > 0))
        case "Scaler":
            return all(each > 0 for each in step.attributes.get("scale", ()))
        case "Imputer":
            return bool(np.isnan(step.attributes.get("replaced_value_float", 0)))
    return step.op == "Cast" and step.attributes["to"] in (TensorProto.FLOAT, TensorProto.DOUBLE)


@dataclass(frozen=True)
class Rising:
    """Steps from `sources`, whose columns the client lays side by side, to a forest's features."""

    steps: Sequence[Step]
    opsets: Mapping[str, int]
    constants: Mapping[str, Array]
    sources: Mapping[str, Array]  # a row of each
    origins: Array  # for each feature, its column

    @classmethod
    def of(
        cls,
        steps: Sequence[Step],
        opsets: Mapping[str, int],
        weights: Mapping[str, Array],
        sources: Mapping[str, Array],
    ) -> Rising | None:
        """None unless every step only chooses columns or rises with them. The last step gives the features."""
        if any(row.dtype not in (np.float32, np.float64) or row.shape[:1] != (1,) for row in sources.values()):
            return None
        values, columns, start = evaluate(steps, opsets, {**weights, **sources}), {}, 0
        for name, row in sources.items():
            columns[name], start = np.arange(start, start + row.size, dtype=float).reshape(row.shape), start + row.size
        for step in steps:
            traced = [name in columns for name in step.inputs]
            if not any(traced):
                continue
            inputs = [columns.get(name, values.get(name)) for name in step.inputs]
            if not (all(traced) if step.op == "Concat" else traced[0] and not any(traced[1:])):
                return None
            if step.op in _CHOOSING:
                columns.update(zip(step.outputs, in_the_clear(step, opsets, inputs), strict=True))
            elif _rises(step, inputs[1:]) and values[step.outputs[0]].shape == columns[step.inputs[0]].shape:
                columns[step.outputs[0]] = columns[step.inputs[0]]
            else:
                return None
        return cls(steps, opsets, weights, sources, columns[steps[-1].outputs[0]].astype(int).ravel())

    @property
    def dtype(self) -> np.dtype[np.floating]:
        return np.result_type(*self.sources.values())

    def _features(self, rows: Array) -> Array:
        parts = np.split(rows, np.cumsum([each.size for each in self.sources.values()])[:-1], 1)
        with np.errstate(over="ignore"):
            given = {
                name: part.astype(row.dtype).reshape(-1, *row.shape[1:])
                for (name, row), part in zip(self.sources.items(), parts, strict=True)
            }
        return evaluate(self.steps, self.opsets, {**self.constants, **given})[self.steps[-1].outputs[0]]

    def __call__(self, features: Array, values: Array, above: Array, missing: Array) -> tuple[Array, Array, Array]:
        """For tests as `Forest` has them: the column, the least code that fails, and whether NaN passes."""
        columns, places = self.origins[features], np.empty(len(features), int)
        order = np.argsort(columns, kind="stable")
        places[order] = np.arange(len(order)) - np.searchsorted(columns[order], columns[order])
        rows = np.zeros((places.max() + 1, sum(each.size for each in self.sources.values())), self.dtype)

        def passes(trials: Array) -> Array:
            rows[places, columns] = trials
            x = self._features(rows)[places, features]
            with np.errstate(over="ignore"):
                return np.where(np.isnan(x), missing, code_of(x) < code_of(values.astype(x.dtype)) + above)

        end = code_of(np.array(np.inf, self.dtype))
        low, high = np.full(len(features), -end), np.full(len(features), end + 1)
        while (open_ := low < high).any():
            middle = (low >> 1) + (high >> 1) + (low & high & 1)
            passed = passes(float_of(np.minimum(middle, end), self.dtype))
            low, high = np.where(open_ & passed, middle + 1, low), np.where(open_ & ~passed, middle, high)
        return columns, low, passes(np.array(np.nan))
