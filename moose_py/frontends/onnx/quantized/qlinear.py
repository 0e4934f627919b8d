"""The QLinear ops, spelt out as DequantizeLinear, an ordinary op and QuantizeLinear."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from moose_py.frontends.onnx.fields import KnownNames
from moose_py.frontends.onnx.steps import Step

_CONTRIB = "com.microsoft"  # the domain of the ops that onnxruntime's quantizer writes


class QLinear(NamedTuple):
    """The ordinary op that a QLinear op applies to real numbers, and the form that its node may have."""

    op: str
    inputs: Collection[int]  # how many it may have; onnx's checker knows nothing of onnxruntime's own ops
    attributes: KnownNames = KnownNames()


QLINEAR = {
    ("", "QLinearConv"): QLinear("Conv", (8, 9), KnownNames("auto_pad dilations group kernel_shape pads strides")),
    ("", "QLinearMatMul"): QLinear("MatMul", (8,)),
    (_CONTRIB, "QGemm"): QLinear("Gemm", (6, 7, 8, 9), KnownNames("alpha transA transB")),
    (_CONTRIB, "QLinearAdd"): QLinear("Add", (7, 8)),
    (_CONTRIB, "QLinearAveragePool"): QLinear(
        "AveragePool",
        (4, 5),
        KnownNames("auto_pad ceil_mode channels_last count_include_pad kernel_shape pads strides"),
    ),
    (_CONTRIB, "QLinearConcat"): QLinear("Concat", range(5, 1 << 31, 3), KnownNames("axis")),
    (_CONTRIB, "QLinearGlobalAveragePool"): QLinear("GlobalAveragePool", (5,), KnownNames("channels_last")),
    (_CONTRIB, "QLinearLeakyRelu"): QLinear("LeakyRelu", (4, 5), KnownNames("alpha")),
    (_CONTRIB, "QLinearMul"): QLinear("Mul", (7, 8)),
    (_CONTRIB, "QLinearSigmoid"): QLinear("Sigmoid", (4, 5)),
    (_CONTRIB, "QLinearSoftmax"): QLinear("Softmax", (5,), KnownNames("axis opset")),
}


def unsupported_qlinear(steps: Iterable[Step]) -> Iterator[str]:
    """Name each part of a QLinear step that is not understood."""
    for step in steps:
        if not (form := QLINEAR.get(step.key)):
            continue
        yield from (f"{step.op} with attribute {name}" for name in form.attributes.unknown(step.attributes))
        if step.attributes.get("channels_last"):
            yield f"{step.op} with channels_last = 1"
        if len(step.inputs) not in form.inputs or len(step.outputs) != 1:
            yield f"{step.op} with {len(step.inputs)} inputs and {len(step.outputs)} outputs"
        elif form.op != "Concat" and not step.inputs[2] and not any(step.inputs[max(form.inputs) - 1 :]):
            # The result takes its type from its own zero point, or else from the first operand's, which is input 2.
            yield f"{step.op} with no zero point for its input or its output"


def _expanded(step: Step, op: str) -> Iterator[Step]:
    """Yield the steps that do a QLinear step's work with the ordinary `op`.

    Its inputs are a triple of values, scale and zero point for each operand, and the scale and zero point of the
    result, which come first in a Concat. A Conv's bias follows those, and a Gemm's comes before them.
    """
    inputs, result, attributes = list(step.inputs), step.outputs[0], dict(step.attributes)
    bias = ""
    if op in ("Conv", "Gemm"):
        inputs += [""] * (9 - len(inputs))
        bias = inputs.pop(8 if op == "Conv" else 6)
    count = len(inputs) // 3 * 3  # of the inputs that make whole triples
    operands, quantizer = (inputs[2:], inputs[:2]) if op == "Concat" else (inputs[:count], inputs[count:])
    axis = 0 if op == "Conv" or attributes.get("transB") else -1  # of the weights' channels
    names = [f"{result}\0operand {start}" for start in range(0, len(operands), 3)]
    for number, name in enumerate(names):  # the first operand's scales, if it has several, are by row
        yield step.derived("DequantizeLinear", operands[3 * number : 3 * number + 3], name, axis=axis if number else -2)
    if bias:  # whose scale is the product of the two operands' scales
        names.append(f"{result}\0bias")
        yield step.derived("Mul", [operands[1], operands[4]], f"{result}\0bias scale")
        yield step.derived("DequantizeLinear", [bias, f"{result}\0bias scale"], names[-1], axis=-1)
    attributes.pop("channels_last", None)
    if "alpha" in attributes and op == "Gemm":  # QGemm adds its bias before it scales
        attributes["beta"] = attributes["alpha"]
    if op == "Softmax":  # whose `opset` says which meaning it has, whatever the model's opset is
        attributes.setdefault("axis", -1)
    yield step.derived(op, names, f"{result}\0real" if any(quantizer) else result, **attributes)
    if any(quantizer):
        if not any(quantizer[1:]):  # a zero point that is left out is a zero of the first operand's type
            quantizer = [quantizer[0], f"{result}\0zero"]
            yield step.derived("Sub", [operands[2], operands[2]], quantizer[1])
        yield step.derived("QuantizeLinear", [f"{result}\0real", *quantizer], result)


def expand_qlinear(steps: Iterable[Step]) -> Iterator[Step]:
    """Yield the steps, with each QLinear one spelt out."""
    for step in steps:
        yield from _expanded(step, QLINEAR[step.key].op) if step.key in QLINEAR else [step]
