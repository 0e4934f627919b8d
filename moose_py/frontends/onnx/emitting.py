"""Running a model's steps through their handlers, on the current placement."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from moose_py.dsl.tracer import current_tracer
from moose_py.errors import ModelError
from moose_py.frontends.forest import Codes
from moose_py.frontends.onnx.client import Feed, blaming, in_the_clear
from moose_py.frontends.onnx.dataflow import SHAPE_READERS, TREES, needed_for
from moose_py.frontends.onnx.deferred import Deferred
from moose_py.frontends.onnx.integer_rules import in_integers
from moose_py.frontends.onnx.reading import Step
from moose_py.frontends.onnx.split import NOT_CONSTANT, Split
from moose_py.frontends.onnx.table import HANDLERS, Context, Value
from moose_py.ir.dtypes import DType
from moose_py.ir.graph import Location

_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")


class _Emitter:
    def __init__(self, split: Split, given: Mapping[Feed, Any], context: Context) -> None:
        self._split, self._given, self._context = split, given, context
        self._values: dict[str, Any] = {
            **split.weights,
            **{feed.name: x for feed, x in given.items() if not feed.coded},
        }
        self._reals: dict[str, Value] = {}
        # The private weights, and what is computed from those alone.
        self._learned = {name for name, array in split.weights.items() if split.private and array.dtype.kind == "f"}

    def value(self, name: str) -> Any:
        if not isinstance(value := self._values.get(name), Deferred):
            return value
        if name not in self._reals:
            self._reals[name] = value.real(self._context)
            self._learned.update([name] if self._split.private else ())
        return self._reals[name]

    def run(self, step: Step) -> None:
        with current_tracer().at(Location(self._split.model.name, 0, step.label)):
            with blaming(ModelError, "The node's inputs and attributes do not fit together"):
                results = self._apply(replace(self._context, outputs=len(step.outputs)), step)
            results = results if isinstance(results, tuple | list) else [results]
            if any(step.outputs[len(results) :]):
                raise ModelError(f"Only {len(results)} of this node's outputs are supported.")
        self._values.update((name, result) for name, result in zip(step.outputs, results, strict=False) if name)

    def _apply(self, context: Context, step: Step) -> Any:
        handler, clear = HANDLERS.get(step.key), partial(in_the_clear, step, self._split.model.opsets)
        inputs: list[Any] = [self._values.get(name) for name in step.inputs]
        if handler and step.op in _QUANTIZERS:
            return handler(context, *inputs, **step.attributes)
        if handler and any(isinstance(each, Deferred) for each in inputs):
            arrays = [name for name in step.inputs if isinstance(self._values.get(name), np.ndarray)]
            if result := in_integers(context, step, inputs, not self._learned.isdisjoint(arrays), clear):
                return result
        inputs = list(map(self.value, step.inputs))
        if step.op in TREES and (feed := Feed(step.inputs[0], True)) in self._given:
            inputs = [Codes(self._given[feed], self._split.rising.get(feed.name))]
        constant = all(isinstance(each, np.ndarray | None) for each in inputs)
        if constant and not (handler and (step.key[0] or step.op.startswith((*NOT_CONSTANT, "Conv")))):
            from_weights = step.op not in SHAPE_READERS and not self._learned.isdisjoint(step.inputs)
            self._learned.update(step.outputs if from_weights else ())
            return clear(inputs)
        if handler is None:
            raise ModelError("This node works only on a client's own rows, through `predict`.")
        for position, (name, value) in enumerate(zip(step.inputs, inputs, strict=True)):
            is_weight = name in self._learned and isinstance(value, np.ndarray) and value.dtype.kind == "f"
            is_number = is_weight and (not value.ndim or step.op == "Clip")
            if is_number and not (position and step.op in ("Dropout", "Pow")):
                inputs[position] = context.tensor(value, learned=True)
        return handler(context, *inputs, **step.attributes)


def emit(
    split: Split, given: Mapping[Feed, Any], dtype: DType, padding: tuple[int, int] | None = None, whole: bool = False
) -> dict[str, Value]:
    """The outputs of the shared steps, or of the `whole` model, with its floats in `dtype`."""
    names = [port.name for port in split.model.outputs]
    emitter = _Emitter(split, given, Context(dtype, split.model.opsets[""], private=split.private, padding=padding))
    steps: Sequence[Step] = needed_for(split.model.steps, names) if whole else split.shared_steps
    for step in steps:
        emitter.run(step)
    return {name: emitter.value(name) for name in names}
