"""Run ONNX's own test cases for each supported op, on secret inputs. Exit 1 if any gives a wrong result."""

import sys
import warnings
from collections import Counter

import numpy as np
import onnx
import onnxruntime
from onnx.backend.test.case.node import collect_testcases

import moose_py as pm
from moose_py.frontends.onnx import SUPPORTED
from moose_py.frontends.onnx.steps import domain_of


def predict(model: onnx.ModelProto, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
    """Run the model with every input secret, or with the first alone if the others are shapes or axes."""
    try:
        return list(pm.predictors.from_onnx(model).predict(inputs).values())
    except pm.ModelError as error:
        if "must not depend" not in str(error) or len(inputs) == 1:
            raise
    first, *others = inputs
    fixed = onnx.ModelProto.FromString(model.SerializeToString())
    fixed.graph.initializer.extend(onnx.numpy_helper.from_array(inputs[name], name) for name in others)
    return predict(fixed, {first: inputs[first]})


def agree(results: list[np.ndarray], expected: list[np.ndarray]) -> bool:
    return all(
        (a.shape, a.dtype) == (b.shape, b.dtype)
        and (np.allclose(a, b, 1e-3, 1e-6) if b.dtype.kind == "f" else np.array_equal(a, b))
        for a, b in zip(results, expected, strict=True)
    )


def differ_at_ties(x: np.ndarray, results: list[np.ndarray], expected: list[np.ndarray]) -> bool:
    """Say whether quantized values differ by one step, and only where float32 cannot tell which step is nearer."""
    steps, at_tie = results[0].astype(int) - expected[0], np.abs(x / np.float64(expected[1]) % 1 - 0.5) < 1e-4
    return agree(results[1:], list(map(as_array, expected[1:]))) and bool(np.all(np.abs(steps) <= at_tie))


def as_array(value: object) -> np.ndarray:
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value, object if isinstance(value, list) else None)


def outcome(model: onnx.ModelProto, given: list, expected: list) -> str:
    """Run one test case, and return the verdict on it."""
    inputs = {port.name: as_array(value) for port, value in zip(model.graph.input, given, strict=True)}
    try:
        results = predict(model, inputs)
    except pm.MooseError:
        return "refused"
    if agree(results, list(map(as_array, expected))):
        return "passed"
    if model.graph.node[0].op_type == "DynamicQuantizeLinear" and differ_at_ties(*inputs.values(), results, expected):
        return "a step away at ties"
    model.ir_version = min(model.ir_version, 10)
    peer = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    return "as onnxruntime" if agree(results, peer) else "wrong"


def main() -> None:
    warnings.simplefilter("ignore")
    counts: Counter[str] = Counter()
    for case in collect_testcases(None):
        nodes = case.model.graph.node
        if len(nodes) == 1 and (domain_of(nodes[0].domain), nodes[0].op_type) in SUPPORTED:
            counts[result := outcome(case.model, *case.data_sets[0])] += 1
            if result != "passed":
                print(f"{case.name}: {result}", flush=True)
    print(f"ONNX {onnx.__version__}: {dict(counts)}")
    sys.exit(counts["wrong"] > 0)


if __name__ == "__main__":
    main()
