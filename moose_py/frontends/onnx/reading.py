"""From a file, bytes or a message to a checked list of steps and their weights."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import external_data_helper, helper, numpy_helper

from moose_py.frontends.xgboost import is_json, xgboost_to_onnx
from moose_runtime.values import Array

Source = str | os.PathLike[str] | bytes | onnx.ModelProto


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


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if attribute.type == onnx.AttributeProto.STRINGS:
        return [each.decode() for each in value]
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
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


def read(source: Source) -> onnx.ModelProto:
    if isinstance(source, str | os.PathLike):
        with open(source, "rb") as file:
            source = Path(source).read_bytes() if is_json(file.read(64)) else source
    if isinstance(source, str | os.PathLike):
        model = onnx.load_model(Path(source), "protobuf")  # which keeps external data inside the model's folder
    elif isinstance(source, bytes):
        model = xgboost_to_onnx(source) if is_json(source[:64]) else onnx.load_model_from_string(source)
    elif isinstance(source, onnx.ModelProto):
        model = source
    else:
        raise ValueError(f"a path, bytes or a ModelProto is needed, not {type(source).__name__}")
    attributes = [attribute.t for node in model.graph.node for attribute in node.attribute]
    if any(map(external_data_helper.uses_external_data, [*model.graph.initializer, *attributes])):
        raise ValueError("it keeps its weights in other files, so give its path")
    onnx.checker.check_model(model)
    return model


def batch_norm_terms(scale: Array, bias: Array, mean: Array, variance: Array, epsilon: float) -> tuple[Array, Array]:
    """The factor and the offset of each channel."""
    factor = scale / np.sqrt(variance.astype(np.float64) + epsilon)
    return factor, bias - mean * factor


def fold_batch_norms(steps: Sequence[Step], weights: dict[str, Array], outputs: Iterable[str]) -> list[Step]:
    """A batch norm that alone follows a convolution goes into that one's weights."""
    uses = Counter([*outputs, *(name for step in steps for name in step.inputs)])
    folded: dict[int, Step] = {}
    makers: dict[str, int] = {}
    for position, step in enumerate(steps):
        folded[position] = step
        makers.update(dict.fromkeys(step.outputs, position))
        if step.key != ("", "BatchNormalization") or step.attributes.get("training_mode") or len(step.outputs) > 1:
            continue
        conv = folded.get(makers.get(step.inputs[0], -1))
        if conv is None or conv.key != ("", "Conv") or uses[step.inputs[0]] > 1:
            continue
        if not all(name in weights for name in (*step.inputs[1:], *filter(None, conv.inputs[1:]))):
            continue
        filters, *bias = (weights[name] for name in conv.inputs[1:] if name)
        scale, shift, mean, variance = (weights[name] for name in step.inputs[1:])
        factor, offset = batch_norm_terms(scale, shift, mean, variance, step.attributes.get("epsilon", 1e-5))
        names = [f"{step.outputs[0]}\0{part}" for part in ("filters", "bias")]
        weights.update(zip(names, ((filters.T * factor).T, offset + sum(bias) * factor), strict=True))
        del folded[makers[step.inputs[0]]]
        folded[position] = conv._replace(inputs=[conv.inputs[0], *names], outputs=step.outputs)
    return list(folded.values())


def scale_before_squaring(steps: Sequence[Step], weights: dict[str, Array]) -> Iterator[Step]:
    """d^2 / v, as naive Bayes has it, becomes (d / sqrt(v))^2: unscaled squares leave a fixed dtype at either end."""
    squares: dict[str, Step] = {}
    for step in steps:
        if step.key == ("", "Pow") and np.array_equal(weights.get(step.inputs[1], 0), 2):
            squares[step.outputs[0]] = step
        if step.key == ("", "Div") and (square := squares.get(step.inputs[0])):
            variance, [y] = weights.get(step.inputs[1]), step.outputs
            if variance is not None and variance.dtype.kind == "f" and (variance > 0).all():
                weights[f"{y}\0factor"] = np.asarray(variance.astype(float) ** -0.5, variance.dtype)
                yield step.derived("Mul", [square.inputs[0], f"{y}\0factor"], f"{y}\0scaled")
                step = step.derived("Pow", [f"{y}\0scaled", square.inputs[1]], y)
        yield step
