"""onnxruntime as the oracle."""

import numpy as np
import onnx
import onnxruntime


def plaintext(model, x):
    session = onnxruntime.InferenceSession(model.SerializeToString() if hasattr(model, "graph") else str(model))
    values = session.run(None, x if isinstance(x, dict) else {session.get_inputs()[0].name: x})
    tables = [np.float32([list(row.values()) for row in each]) if isinstance(each, list) else each for each in values]
    return dict(zip([each.name for each in session.get_outputs()], tables, strict=True))


def assert_agrees(outputs, expected, tolerance=1e-4):
    assert list(outputs) == list(expected)
    for name, value in expected.items():
        assert (outputs[name].dtype, outputs[name].shape) == (value.dtype, value.shape), name
        if value.dtype.kind == "f":
            assert np.all(np.abs(outputs[name] - value) <= tolerance * np.maximum(1, np.abs(value))), name
        else:
            assert outputs[name].tolist() == value.tolist(), name


def parsed(signature, body, **weights):
    header = '<ir_version: 9, opset_import: ["" : 17, "ai.onnx.ml" : 3]>'
    model = onnx.parser.parse_model(f"{header} g {signature} {{ {body} }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), name) for name, v in weights.items())
    return model
