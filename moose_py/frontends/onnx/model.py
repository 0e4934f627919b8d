"""A model: which of its steps the client does, whether the rest are supported, and emitting those."""

from __future__ import annotations

import inspect
import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from moose_py.dsl.tracer import current_tracer
from moose_py.errors import ModelError
from moose_py.frontends.forest import Codes, order_codes
from moose_py.frontends.onnx.reading import Port, Source, Step, domain_of, fold_batch_norms, read
from moose_py.frontends.onnx.table import HANDLERS, ML, Context, Value
from moose_py.frontends.xgboost import COLUMNS
from moose_py.ir.dtypes import DType
from moose_py.ir.graph import Location
from moose_runtime.errors import InputError, MooseError
from moose_runtime.values import Array

OLDEST_OPSET = 7  # before it, broadcasting had other rules

TREES = ("TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor")

_SHAPE_READERS = ("Shape", "Size")
_NOT_CONSTANT = ("Random", "Bernoulli", "Multinomial", "Dropout", "If", "Loop", "Scan")
_ENCODERS = ("Imputer", "IsInf", "IsNaN", "LabelEncoder", "OneHotEncoder")  # of what shares cannot hold


class Feed(NamedTuple):
    """A value that the client shares. For trees, it shares codes that keep the order of its floats."""

    name: str
    coded: bool


@contextmanager
def _blaming(error_class: type[MooseError], message: str) -> Iterator[None]:
    try:
        yield
    except MooseError:
        raise
    except (ValueError, TypeError, IndexError, KeyError, RuntimeError, ArithmeticError) as error:
        raise error_class(f"{message}: {error.__cause__ or error}") from None


class Model:
    def __init__(self, source: Source) -> None:
        self.name = Path(source).name if isinstance(source, str | os.PathLike) else "model"
        try:
            model = read(source)
            self.weights = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
            self.inputs = [Port.of(each) for each in model.graph.input if each.name not in self.weights]
            self.outputs = [Port.of(each) for each in model.graph.output]
            steps = [Step.of(number, node) for number, node in enumerate(model.graph.node)]
            self.steps = fold_batch_norms(steps, self.weights, (port.name for port in self.outputs))
            names = [json.loads(each.value) for each in model.metadata_props if each.key == COLUMNS]
            self.columns = [str(name) for name in names[0]] if names else None
        except OSError as error:
            raise ModelError(f"{source!s}: {error.strerror}.") from None
        except (DecodeError, onnx.checker.ValidationError, ValueError, TypeError, KeyError) as error:
            reason = "it does not parse" if isinstance(error, DecodeError) else str(error).strip().split("\n")[0]
            raise ModelError(f"{self.name} is not a valid ONNX model: {reason.rstrip('.')}.") from None
        self._opsets = {domain_of(each.domain): each.version for each in model.opset_import}
        self.producer = model.producer_name
        self._partition()
        self._check()

    def _partition(self) -> None:
        """The client encodes its own columns, and does all that comes before a forest, to round as the model does."""
        self._varying = {port.name for port in self.inputs}
        for step in self.steps:
            varies = not self._varying.isdisjoint(step.inputs) and step.op not in _SHAPE_READERS
            self._varying.update(step.outputs if varies else ())
        after_trees: set[str] = set()
        for step in self.steps:
            after_trees.update(step.outputs if step.op in TREES or not after_trees.isdisjoint(step.inputs) else ())
        wanted = {step.inputs[0] for step in self.steps if step.op in TREES}
        self.client_steps: list[Step] = []
        for step in reversed(self.steps):
            encodes = step.op in _ENCODERS and step.outputs[0] in self._varying
            if (encodes or not wanted.isdisjoint(step.outputs)) and after_trees.isdisjoint(step.outputs):
                self.client_steps.insert(0, step)
                wanted.update(step.inputs)
        clear = {*(port.name for port in self.inputs), *(name for step in self.client_steps for name in step.outputs)}
        clear &= self._varying
        self.shared_steps = [step for step in self.steps if clear.isdisjoint(step.outputs)]
        uses = [Feed(name, step.op in TREES) for step in self.shared_steps for name in step.inputs]
        uses += [Feed(port.name, False) for port in self.outputs]
        self.feeds = list(dict.fromkeys(feed for feed in uses if feed.name in clear))

    def _check(self) -> None:
        shared = {feed.name for feed in self.feeds}
        problems = Counter(
            f"input {port.name!r}, which is not a tensor of numbers"
            for port in self.inputs
            if port.dtype is None or port.dtype.kind not in ("biuf" if port.name in shared else "biufO")
        )
        if self._opsets.get("", OLDEST_OPSET) < OLDEST_OPSET:
            problems[f"opset {self._opsets['']}, older than {OLDEST_OPSET}"] += 1
        if not self.inputs or not self.outputs:
            problems["a graph without inputs or without outputs"] += 1
        for step in self.shared_steps:
            varies = not self._varying.isdisjoint(step.outputs)
            if handler := HANDLERS.get(step.key):
                parameters = inspect.signature(handler).parameters
                unknown = set(step.attributes) - set(parameters) if varies and "attributes" not in parameters else ()
                problems.update(f"{step.op} with attribute {name}" for name in sorted(unknown))
            elif varies or step.key[0] not in ("", ML) or step.op.startswith(_NOT_CONSTANT):
                problems[step.op] += 1
        problems.update(step.op for step in self.client_steps if step.key[0] not in ("", ML))
        if problems:
            listed = ", ".join(name if count == 1 else f"{name} ({count} nodes)" for name, count in problems.items())
            raise ModelError(f"{self.name} uses what is not supported: {listed}.")

    def _in_the_clear(self, step: Step, inputs: Sequence[Any]) -> list[Array]:
        from onnx.reference import ReferenceEvaluator  # slow to import, and most models do without

        feeds = {name: value for name, value in zip(step.node.input, inputs, strict=True) if name}
        with np.errstate(all="ignore"):
            return [np.asarray(each) for each in ReferenceEvaluator(step.node, opsets=self._opsets).run(None, feeds)]

    def prepare(self, inputs: Mapping[str, Array]) -> list[Array]:
        """The client's part: an array for each feed."""
        values = {**self.weights, **inputs}
        for step in self.client_steps:
            with _blaming(InputError, f"The input does not suit the model's {step.label}"):
                results = self._in_the_clear(step, [values.get(name) for name in step.inputs])
            values.update(zip(step.outputs, results, strict=False))
        return [order_codes(values[name]) if coded else values[name] for name, coded in self.feeds]

    def emit(self, given: Mapping[Feed, Any], dtype: DType, private: bool, whole: bool = False) -> dict[str, Value]:
        """Run the shared steps, or the `whole` model, on the current placement, with its floats in `dtype`."""
        values: dict[str, Value] = {**self.weights, **{feed.name: x for feed, x in given.items() if not feed.coded}}
        learned = {name for name, array in self.weights.items() if private and array.dtype.kind == "f"}
        for step in self.steps if whole else self.shared_steps:
            context = Context(dtype, self._opsets.get("", 0), len(step.outputs), private)
            inputs: list[Any] = [values.get(name) for name in step.inputs]
            if step.op in TREES and (feed := Feed(step.inputs[0], True)) in given:
                inputs = [Codes(given[feed])]
            with current_tracer().at(Location(self.name, 0, step.label)):
                with _blaming(ModelError, "The node's inputs and attributes do not fit together"):
                    results = self._apply(context, step, inputs, learned)
                if any(step.outputs[len(results) :]):
                    raise ModelError(f"Only {len(results)} of this node's outputs are supported.")
            values.update((name, result) for name, result in zip(step.outputs, results, strict=False) if name)
        return {port.name: values[port.name] for port in self.outputs}

    def _apply(self, context: Context, step: Step, inputs: list[Any], learned: set[str]) -> Sequence[Value]:
        """`learned` names the private weights, and gains what is computed from those alone."""
        handler, constant = HANDLERS.get(step.key), all(isinstance(each, np.ndarray | None) for each in inputs)
        if constant and not (handler and (step.key[0] or step.op.startswith((*_NOT_CONSTANT, "Conv")))):
            from_weights = step.op not in _SHAPE_READERS and not learned.isdisjoint(step.inputs)
            learned.update(step.outputs if from_weights else ())
            return self._in_the_clear(step, inputs)
        if handler is None:
            raise ModelError("This node works only on a client's own rows, through `predict`.")
        for position, (name, value) in enumerate(zip(step.inputs, inputs, strict=True)):
            is_weight = name in learned and isinstance(value, np.ndarray) and value.dtype.kind == "f"
            is_number = is_weight and (not value.ndim or step.op == "Clip")
            if is_number and not (position and step.op in ("Dropout", "Pow")):
                inputs[position] = context.tensor(value, learned=True)
        results = handler(context, *inputs, **step.attributes)
        return results if isinstance(results, tuple) else [results]
