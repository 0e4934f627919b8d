"""The QLinear ops, spelt out as DequantizeLinear, an ordinary op and QuantizeLinear."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from moose_py.frontends.onnx.reading import Step

_CONTRIB = ("Add", "AveragePool", "Concat", "GlobalAveragePool", "LeakyRelu", "Mul", "Sigmoid", "Softmax")

QLINEAR = {
    ("", "QLinearConv"): "Conv",
    ("", "QLinearMatMul"): "MatMul",
    ("com.microsoft", "QGemm"): "Gemm",
    **{("com.microsoft", f"QLinear{op}"): op for op in _CONTRIB},  # which onnxruntime's quantizer writes
}


def _expanded(step: Step, op: str) -> Iterator[Step]:
    inputs, result, attributes = list(step.inputs), step.outputs[0], dict(step.attributes)
    if op in ("Conv", "Gemm"):
        inputs += [""] * (9 - len(inputs))
    bias = inputs.pop(8) if op == "Conv" else inputs.pop(6) if op == "Gemm" else ""
    count = len(inputs) // 3 * 3 if len(inputs) % 3 else len(inputs) - 3
    operands, quantizer = (inputs[2:], inputs[:2]) if op == "Concat" else (inputs[:count], inputs[count:])
    axis = 0 if op == "Conv" or attributes.get("transB") else -1  # of the weights' channels
    names = [f"{result}\0operand {start}" for start in range(0, len(operands), 3)]
    for number, name in enumerate(names):
        yield step.derived("DequantizeLinear", operands[3 * number : 3 * number + 3], name, axis=axis if number else -2)
    if bias:
        names.append(f"{result}\0bias")
        yield step.derived("Mul", [operands[1], operands[4]], f"{result}\0bias scale")
        yield step.derived("DequantizeLinear", [bias, f"{result}\0bias scale"], names[-1], axis=-1)
    attributes = {name: value for name, value in attributes.items() if name not in ("channels_last", "opset")}
    yield step.derived(op, names, f"{result}\0real" if any(quantizer) else result, **attributes)
    if any(quantizer):
        yield step.derived("QuantizeLinear", [f"{result}\0real", *quantizer], result)


def expand_qlinear(steps: Iterable[Step]) -> Iterator[Step]:
    for step in steps:
        op = None if step.attributes.get("channels_last") else QLINEAR.get(step.key)
        yield from _expanded(step, op) if op else [step]
