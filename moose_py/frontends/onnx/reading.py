"""From a file, bytes or a message to a checked list of steps and their weights."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import external_data_helper, helper, numpy_helper

from moose_py.frontends.onnx.fields import check_nesting, read_parts, refuse, unknown_fields
from moose_py.frontends.onnx.sizes import check_size
from moose_py.frontends.trees.xgboost import is_json, xgboost_to_onnx
from moose_runtime.values import Array

Source = str | os.PathLike[str] | bytes | onnx.ModelProto

_ONNX_START = b"\x08"  # the tag of ir_version, the first field of a model


class Port(NamedTuple):
    """An input or an output. None stands for a length, or a whole shape, that the model leaves open."""

    name: str
    dtype: np.dtype[Any] | None
    shape: tuple[int | None, ...] | None

    @property
    def fixed_rows(self) -> int | None:
        """The length of the first axis, if the model states it."""
        return self.shape[0] if self.shape else None

    @classmethod
    def of(cls, info: onnx.ValueInfoProto) -> Port:
        if info.type.sequence_type.elem_type.HasField("map_type"):  # from ZipMap
            return cls(info.name, np.dtype(np.float32), None)
        tensor = info.type.tensor_type
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else None
        shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
        return cls(info.name, dtype, shape if tensor.HasField("shape") else None)


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def dense(sparse: onnx.SparseTensorProto) -> Array:
    """A sparse tensor's indices are positions in the flattened tensor, or rows of coordinates."""
    values, shape = numpy_helper.to_array(sparse.values), tuple(sparse.dims)
    check_size(f"The sparse tensor {sparse.values.name!r}", shape)
    array = np.full(shape, "", object) if values.dtype == object else np.zeros(shape, values.dtype)
    if values.size:
        indices = numpy_helper.to_array(sparse.indices)
        array.put(indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape), values)
    return array


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if attribute.type == onnx.AttributeProto.STRINGS:
        return [each.decode() for each in value]
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    if isinstance(value, onnx.SparseTensorProto):
        return dense(value)
    return value.decode() if isinstance(value, bytes) else value


class Step(NamedTuple):
    node: onnx.NodeProto
    label: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: dict[str, Any]

    @classmethod
    def of(cls, number: int, node: onnx.NodeProto) -> Step:
        attributes = {each.name: _attribute(each) for each in node.attribute}
        return cls(
            node, f"{node.op_type} node {node.name or number!r}", list(node.input), list(node.output), attributes
        )

    def derived(self, op: str, inputs: Sequence[str], output: str, domain: str = "", **attributes: Any) -> Step:
        """A step that does a part of this one's work, under its label."""
        plain: Any = {k: numpy_helper.from_array(v) if isinstance(v, np.ndarray) else v for k, v in attributes.items()}
        return Step.of(0, helper.make_node(op, inputs, [output], domain=domain, **plain))._replace(label=self.label)

    @property
    def is_plain(self) -> bool:
        """Whether it is a standard op that holds no subgraph and reads no file, and so is safe to run in the clear."""
        nested = any(each.HasField("g") or each.graphs or each.t.external_data for each in self.node.attribute)
        return self.key[0] in ("", "ai.onnx.ml") and not nested

    @property
    def op(self) -> str:
        return self.node.op_type

    @property
    def key(self) -> tuple[str, str]:
        return domain_of(self.node.domain), self.op


def _parsed(source: Source) -> onnx.ModelProto:
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        source = path.read_bytes()
        if path.suffix.lower() in (".json", ".ubj") and not source.startswith(_ONNX_START):
            return xgboost_to_onnx(source)
    if isinstance(source, onnx.ModelProto):
        return source
    if not isinstance(source, bytes):
        raise ValueError(f"a path, bytes or a ModelProto is needed, not {type(source).__name__}")
    return xgboost_to_onnx(source) if is_json(source[:64]) else onnx.load_model_from_string(source)


def _calls(model: onnx.ModelProto) -> Iterator[str]:
    functions = {(domain_of(each.domain), each.name) for each in model.functions}
    for node in model.graph.node:
        if (domain_of(node.domain), node.op_type) in functions:
            yield f"the function {node.op_type} (inline it with onnx.inliner)"


def read(source: Source, name: str) -> onnx.ModelProto:
    """Return the checked model, with its external data loaded. Errors call it `name`."""
    model = _parsed(source)
    check_nesting(model)
    refuse(name, [*dict.fromkeys(unknown_fields(model)), *_calls(model)])
    for part in read_parts(model):
        if isinstance(part, onnx.TensorProto) and external_data_helper.uses_external_data(part):
            if not isinstance(source, str | os.PathLike):
                raise ValueError("it keeps its weights in other files, so give its path")
            # onnx refuses a location outside the model's folder.
            external_data_helper.load_external_data_for_tensor(part, str(Path(source).absolute().parent))
            part.data_location = onnx.TensorProto.DEFAULT
            part.ClearField("external_data")
    onnx.checker.check_model(model)
    return model
