"""Small networks with the nodes that PyTorch's and Keras's exporters write, against onnxruntime."""

import numpy as np
import onnx
import pytest

import moose_py as pm
from tests.predictors.oracle import assert_agrees, plaintext

pytestmark = pytest.mark.parametrize("private", [False, True], ids=["public", "private"])


def model_of(text, rng, **shapes):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}')
    for name, shape in shapes.items():
        values = rng.uniform(0.5, 1.5, shape) if name.startswith("var") else rng.normal(0, 0.4, shape)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values.astype(np.float32), name))
    return model


def test_a_residual_network(private, rng):
    text = """g (float[N, 3, 9, 9] x) => (float[N, 5] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)
        b = BatchNormalization(a, scale, shift, mean, var)
        c = Relu(b)
        d = MaxPool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1>(c)
        e = Conv<auto_pad = "SAME_LOWER", group = 2>(d, w2)
        f = Add(e, d)
        g = BatchNormalization<epsilon = 0.01>(f, scale, shift, mean, var)
        h = HardSwish(g)
        i = AveragePool<kernel_shape = [3, 3], pads = [1, 0, 1, 0], strides = [2, 1]>(h)
        j = GlobalAveragePool(i)
        k = Flatten(j)
        y = Gemm<transB = 1>(k, w3, b3)
    }"""
    channels = dict.fromkeys(["b1", "scale", "shift", "mean", "var"], 4)
    model = model_of(text, rng, w1=(4, 3, 3, 3), w2=(4, 2, 2, 2), w3=(5, 4), b3=5, **channels)
    predictor, x = pm.predictors.from_onnx(model, private=private), rng.normal(size=(2, 3, 9, 9)).astype(np.float32)
    assert_agrees(predictor.predict(x), plaintext(model, x))
    assert [step.op for step in predictor.model.steps].count("BatchNormalization") == 1


def test_a_transformer_encoder(private, rng):
    text = """g (int64[N, 6] tokens, int64[N, 6] mask) => (float[N, 6, 8] y) {
        words = Gather(embeddings, tokens)
        sum = Add(words, positions)
        x = LayerNormalization(sum, scale, shift)
        q = MatMul(x, wq)
        k = MatMul(x, wk)
        kt = Transpose<perm = [0, 2, 1]>(k)
        scores = MatMul(q, kt)
        one = Constant<value = float {1}>()
        lowest = Constant<value = float {-3.4028234e38}>()
        axis = Constant<value = int64[1] {1}>()
        kept = Cast<to = 1>(mask)
        dropped = Sub(one, kept)
        penalty = Mul(dropped, lowest)
        columns = Unsqueeze(penalty, axis)
        masked = Add(scores, columns)
        weights = Softmax(masked)
        mixed = MatMul(weights, x)
        r = Add(mixed, x)
        m = ReduceMean<axes = [-1]>(r)
        d = Sub(r, m)
        two = Constant<value = float {2}>()
        squares = Pow(d, two)
        v = ReduceMean<axes = [-1]>(squares)
        epsilon = Constant<value = float {1e-12}>()
        w = Add(v, epsilon)
        root = Sqrt(w)
        n = Div(d, root)
        e = Erf(n)
        gate = Add(e, one)
        y = Mul(n, gate)
    }"""
    model = model_of(text, rng, embeddings=(1000, 8), positions=(6, 8), scale=8, shift=8, wq=(8, 8), wk=(8, 8))
    inputs = {"tokens": rng.integers(0, 1000, (2, 6)), "mask": np.array([[1] * 6, [1, 1, 1, 0, 0, 0]])}
    result = pm.predictors.from_onnx(model, private=private).run(inputs)
    assert_agrees(result.outputs, plaintext(model, inputs))
    assert [each.op for each in result.program.choices].count("layer_norm") == 2
