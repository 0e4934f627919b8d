"""Moving a forest's thresholds back through the steps before it, so that a client need not know those steps.

Scalers and imputers make each feature a rising function of one column. A test on the feature is then a test on that
column, at a float that bisection finds exactly. A test on a value that is looked up by category is one on the sum of
the one-hot columns of the categories that fail it.

A test is a `Test` of trees/forest.py. A float's code is an integer that sorts as the float does, from `code_of` there.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from moose_py.frontends.onnx.evaluation import evaluate, evaluate_step
from moose_py.frontends.onnx.steps import ML, Step
from moose_py.frontends.trees.forest import MovedTests, bound_codes, check_features, code_of, float_of
from moose_runtime.values import Array

_CHOOSING = ("ArrayFeatureExtractor", "Concat", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split")


def _rises(step: Step, x: Array, others: Sequence[Array | None]) -> bool:
    """Return whether a step is a non-decreasing function of each element of its first input x, NaN apart."""
    # Of the steps on integers, only these two round them to floats just as the client's own cast does.
    if x.dtype.kind != "f" and step.op not in ("Cast", "Scaler"):
        return False
    match step.op:
        case "Add" | "Sub" | "Clip" | "Binarizer":
            return True
        case "Mul" | "Div":
            return bool(np.all(np.asarray(others[0]) > 0))
        case "Scaler":
            return all(each > 0 for each in step.attributes.get("scale", ()))
        case "Imputer":
            return bool(np.isnan(step.replaced_value))
    return step.op == "Cast" and step.attributes["to"] in (TensorProto.FLOAT, TensorProto.DOUBLE)


def _passes(x: Array, values: Array, or_equal: Array, missing: Array) -> Array:
    """Return which elements of x pass their tests, each of which has the fields of a `Test`."""
    return np.where(np.isnan(x), missing, code_of(np.ascontiguousarray(x)) < bound_codes(values, or_equal, x.dtype))


def _as_source(x: Array, dtype: np.dtype[Any]) -> Array:
    """Convert trial values to a source's dtype, or to the nearest value that it holds."""
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return x.astype(dtype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    end = float(high) if high < 2**53 else np.nextafter(float(high), 0)
    return np.asarray(np.clip(np.nan_to_num(x.astype(float)), low, end)).astype(dtype)


@dataclass(frozen=True)
class MonotoneFeatures:
    """The steps from `sources` to a forest's features, of which some rise with a single column of those.

    The client lays the sources' columns side by side, and after them the one-hot forms of those in `categories`.
    """

    steps: Sequence[Step]
    opsets: Mapping[str, int]
    constants: Mapping[str, Array]
    sources: Mapping[str, Array]  # a row of each
    origins: Array  # for each feature, its column; or -1 if it is no such function of one
    categories: Mapping[str, int]  # how many, of each source that is an index into learned values

    @classmethod
    def of(
        cls,
        steps: Sequence[Step],
        opsets: Mapping[str, int],
        weights: Mapping[str, Array],
        sources: Mapping[str, Array],
        categories: Mapping[str, int],
    ) -> MonotoneFeatures | None:
        """Find the column of each feature, which the last step gives; or return None if no feature has one.

        The columns' numbers go through the steps in place of a row, and become -1 where a step does not rise with them.
        """
        if any(row.dtype.kind not in "biuf" or row.shape[:1] != (1,) for row in sources.values()):
            return None
        # `values` has each value for a real row, and `columns` has the number of the column that each element follows.
        values, columns, start = evaluate(steps, opsets, {**weights, **sources}), {}, 0
        for name, row in sources.items():
            columns[name], start = np.arange(start, start + row.size, dtype=float).reshape(row.shape), start + row.size
        for step in steps:
            traced = [name in columns for name in step.inputs]
            if not any(traced):
                continue
            inputs = [columns.get(name, values.get(name)) for name in step.inputs]
            x, y = step.inputs[0], step.outputs[0]
            first_alone = not any(traced[1:])  # whether the other inputs are all constants
            if step.op == "Gather" and step.inputs[1] in categories:
                columns[y] = columns[step.inputs[1]]
            elif step.op in _CHOOSING and (all(traced) if step.op == "Concat" else first_alone):
                columns.update(zip(step.outputs, evaluate_step(step, opsets, inputs), strict=True))
            elif first_alone and values[y].shape == columns[x].shape and _rises(step, values[x], inputs[1:]):
                columns[y] = columns[x]
            else:
                columns.update({name: np.full(values[name].shape, -1.0) for name in step.outputs if name})
        origins = columns[steps[-1].outputs[0]].astype(int).ravel()
        return cls(steps, opsets, weights, sources, origins, categories) if origins.max() >= 0 else None

    @property
    def dtype(self) -> np.dtype[np.floating]:
        """The float dtype in which the client lays out the columns, which loses nothing that the steps would keep."""
        doubles = any(step.op == "Cast" and step.attributes["to"] == TensorProto.DOUBLE for step in self.steps)
        wide = (row.dtype == np.float64 or (doubles and row.dtype.kind in "iu") for row in self.sources.values())
        return np.dtype(np.float64 if any(wide) else np.float32)

    def client_steps(self, forest: Step, name: str) -> Iterator[Step]:
        """Yield the steps by which the client lays out its columns for a forest, as the value `name`."""
        parts, element = list(self.sources), helper.np_dtype_to_tensor_dtype(self.dtype)
        for source, count in self.categories.items():
            parts.append(f"{name} {source} hot")
            yield forest.derived("OneHotEncoder", [source], parts[-1], ML, cats_int64s=list(range(count)))
        for part in parts:
            yield forest.derived("Flatten", [part], f"{name} {part} flat")
            yield forest.derived("Cast", [f"{name} {part} flat"], f"{name} {part}", to=element)
        yield forest.derived("Concat", [f"{name} {part}" for part in parts], name, axis=1)

    @property
    def _counts(self) -> Array:
        """The number of categories of each column of the sources, or 0 if it holds none."""
        return np.concatenate([np.full(x.size, self.categories.get(name, 0)) for name, x in self.sources.items()])

    def _features(self, rows: Array) -> Array:
        """Return the forest's features for rows of the sources' columns."""
        parts = np.split(rows, np.cumsum([each.size for each in self.sources.values()])[:-1], 1)
        given = {
            name: _as_source(part, row.dtype).reshape(-1, *row.shape[1:])
            for (name, row), part in zip(self.sources.items(), parts, strict=True)
        }
        return evaluate(self.steps, self.opsets, {**self.constants, **given})[self.steps[-1].outputs[0]]

    def __call__(self, *tests: Array) -> MovedTests:
        """Move a forest's tests to the client's columns. `tests` has an array for each field of a `Test`."""
        check_features(tests[0], len(self.origins))
        columns, counts = self.origins[tests[0]], self._counts  # the first field is the feature that is tested
        starts = len(counts) + np.cumsum(counts) - counts  # where the one-hot form of each column begins
        exact = columns >= 0  # which tests can be moved
        chosen, bounds = np.zeros((len(columns), len(counts) + counts.sum()), bool), np.zeros(len(columns), np.int64)
        missing = np.zeros(len(columns), bool)
        if (numeric := exact & (counts[columns] == 0)).any():
            chosen[numeric, columns[numeric]] = True
            bounds[numeric], missing[numeric] = self._bisected(*(each[numeric] for each in tests))
        for column in np.flatnonzero(counts):  # try every category, and choose those that fail
            own, rows = columns == column, np.zeros((counts[column], len(counts)))
            rows[:, column] = np.arange(len(rows))
            features, *rest = (each[own] for each in tests)
            fails = ~_passes(self._features(rows)[:, features], *rest)
            chosen[own, starts[column] : starts[column] + len(rows)], bounds[own] = fails.T, 1
        return MovedTests(chosen, bounds, missing, exact)

    def _bisected(self, features: Array, *tests: Array) -> tuple[Array, Array]:
        """Return for each test the least code of its column that fails, and whether NaN passes.

        All tests are bisected at once. Those on one column get different rows of a table of trial values.
        """
        columns, places = self.origins[features], np.empty(len(features), int)
        # A test's place is its row in the table: columns [4, 7, 4] give places [0, 0, 1].
        order = np.argsort(columns, kind="stable")
        places[order] = np.arange(len(order)) - np.searchsorted(columns[order], columns[order])
        rows = np.zeros((places.max() + 1, sum(each.size for each in self.sources.values())), self.dtype)

        def passes(trials: Array) -> Array:
            rows[places, columns] = trials
            return _passes(self._features(rows)[places, features], *tests)

        end = code_of(np.array(np.inf, self.dtype))
        low, high = np.full(len(features), -end), np.full(len(features), end + 1)
        while (open_ := low < high).any():
            middle = (low >> 1) + (high >> 1) + (low & high & 1)  # their sum could overflow
            passed = passes(float_of(np.minimum(middle, end), self.dtype))
            low, high = np.where(open_ & passed, middle + 1, low), np.where(open_ & ~passed, middle, high)
        return low, passes(np.array(np.nan))
