"""Reading a model, checking all of it before any work, and emitting its nodes."""

from __future__ import annotations

import inspect
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, helper, numpy_helper

from moose_py.dsl.tensor import Tensor
from moose_py.dsl.tracer import current_tracer
from moose_py.errors import ModelError
from moose_py.frontends.onnx.table import HANDLERS, Context, Value
from moose_py.ir.dtypes import DType
from moose_py.ir.graph import Location
from moose_runtime.errors import MooseError

Source = str | os.PathLike[str] | bytes | onnx.ModelProto

OLDEST_OPSET = 7  # before it, broadcasting had other rules

_SHAPE_READERS = ("Shape", "Size")
_NOT_CONSTANT = ("Random", "Bernoulli", "Multinomial", "Dropout", "If", "Loop", "Scan")


class Port(NamedTuple):
    """An input or an output. None stands for a length, or a whole shape, that the model leaves open."""

    name: str
    dtype: np.dtype[Any] | None
    shape: tuple[int | None, ...] | None

    @classmethod
    def of(cls, info: onnx.ValueInfoProto) -> Port:
        if info.type.sequence_type.elem_type.HasField("map_type"):  # from ZipMap
            return cls(info.name, np.dtype(np.float32), None)
        tensor = info.type.tensor_type
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else None
        shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
        return cls(info.name, dtype, shape if tensor.HasField("shape") else None)


def _read(source: Source) -> onnx.ModelProto:
    if isinstance(source, str | os.PathLike):
        model = onnx.load_model(Path(source), "protobuf")  # which keeps external data inside the model's folder
    elif isinstance(source, bytes | onnx.ModelProto):
        model = onnx.load_model_from_string(source) if isinstance(source, bytes) else source
    else:
        raise ValueError(f"a path, bytes or a ModelProto is needed, not {type(source).__name__}")
    attributes = [attribute.t for node in model.graph.node for attribute in node.attribute]
    if any(map(external_data_helper.uses_external_data, [*model.graph.initializer, *attributes])):
        raise ValueError("it keeps its weights in other files, so give its path")
    onnx.checker.check_model(model)
    return model


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if attribute.type == onnx.AttributeProto.STRINGS:
        return [each.decode() for each in value]
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return value.decode() if isinstance(value, bytes) else value


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


class Model:
    def __init__(self, source: Source) -> None:
        self.name = Path(source).name if isinstance(source, str | os.PathLike) else "model"
        try:
            model = _read(source)
            self._weights = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
            self._nodes = [
                (node, {each.name: _attribute(each) for each in node.attribute}) for node in model.graph.node
            ]
            self.inputs = [Port.of(each) for each in model.graph.input if each.name not in self._weights]
            self.outputs = [Port.of(each) for each in model.graph.output]
        except OSError as error:
            raise ModelError(f"{source!s}: {error.strerror}.") from None
        except (DecodeError, onnx.checker.ValidationError, ValueError, TypeError, KeyError) as error:
            reason = "it does not parse" if isinstance(error, DecodeError) else str(error).strip().split("\n")[0]
            raise ModelError(f"{self.name} is not a valid ONNX model: {reason.rstrip('.')}.") from None
        self._opsets = {_domain(each.domain): each.version for each in model.opset_import}
        self.producer = model.producer_name
        self.op_counts = Counter(node.op_type for node, _ in self._nodes)
        self._check()

    def _check(self) -> None:
        problems = Counter(
            f"input {port.name!r}, which is not a tensor of numbers"
            for port in self.inputs
            if port.dtype is None or port.dtype.kind not in "biuf"
        )
        if self._opsets.get("", OLDEST_OPSET) < OLDEST_OPSET:
            problems[f"opset {self._opsets['']}, older than {OLDEST_OPSET}"] += 1
        if not self.inputs or not self.outputs:
            problems["a graph without inputs or without outputs"] += 1
        varying = {port.name for port in self.inputs}
        for node, attributes in self._nodes:
            varies = not varying.isdisjoint(node.input) and node.op_type not in _SHAPE_READERS
            varying.update(node.output if varies else ())
            if handler := HANDLERS.get((_domain(node.domain), node.op_type)):
                unknown = set(attributes) - set(inspect.signature(handler).parameters) if varies else ()
                problems.update(f"{node.op_type} with attribute {name}" for name in sorted(unknown))
            elif varies or _domain(node.domain) or node.op_type.startswith(_NOT_CONSTANT):
                problems[node.op_type] += 1
        if problems:
            listed = ", ".join(name if count == 1 else f"{name} ({count} nodes)" for name, count in problems.items())
            raise ModelError(f"{self.name} uses what is not supported: {listed}.")

    def emit(self, inputs: Mapping[str, Tensor], dtype: DType) -> dict[str, Value]:
        """Run the model on the current placement, with its floats in `dtype`."""
        values: dict[str, Value] = {**self._weights, **inputs}
        for number, (node, attributes) in enumerate(self._nodes):
            context = Context(dtype, self._opsets.get("", 0), len(node.output))
            with current_tracer().at(Location(self.name, 0, f"{node.op_type} node {node.name or number!r}")):
                try:
                    results = self._apply(context, node, [values.get(name) for name in node.input], attributes)
                except MooseError:
                    raise
                except (ValueError, TypeError, IndexError, KeyError, RuntimeError) as error:
                    raise ModelError(f"The node's inputs and attributes do not fit together: {error}") from None
                if any(node.output[len(results) :]):
                    raise ModelError(f"Only {len(results)} of this node's outputs are supported.")
            values.update((name, result) for name, result in zip(node.output, results, strict=False) if name)
        return {port.name: values[port.name] for port in self.outputs}

    def _apply(
        self, context: Context, node: onnx.NodeProto, inputs: list[Any], attributes: dict[str, Any]
    ) -> Sequence[Value]:
        handler = HANDLERS.get((_domain(node.domain), node.op_type))
        constant = all(isinstance(each, np.ndarray | None) for each in inputs)
        if handler and (not constant or _domain(node.domain) or node.op_type.startswith(_NOT_CONSTANT)):
            results = handler(context, *inputs, **attributes)
            return results if isinstance(results, tuple) else [results]
        from onnx.reference import ReferenceEvaluator  # slow to import, and most models do without

        feeds = {name: value for name, value in zip(node.input, inputs, strict=True) if name}
        return [np.asarray(each) for each in ReferenceEvaluator(node, opsets=self._opsets).run(None, feeds)]
