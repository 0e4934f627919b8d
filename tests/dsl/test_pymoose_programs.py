"""Programs in PyMoose's idiom: explicit ops, placement= arguments, string keys, and shapes as values."""

import numpy as np
from moose_py.computation import types
from moose_py.runtime import LocalMooseRuntime
from scipy import special

import moose_py as pm

FIXED = pm.fixed(8, 27)

x_owner, y_owner, model_owner = (pm.host_placement(name=name) for name in ("x-owner", "y-owner", "model-owner"))
replicated = pm.replicated_placement(name="replicated-plc", players=[x_owner, y_owner, model_owner])
mirrored = pm.mirrored_placement(name="mirrored-plc", players=[x_owner, y_owner, model_owner])
IDENTITIES = [each.name for each in (x_owner, y_owner, model_owner)]


def test_linear_regression(rng):
    @pm.computation
    def regress(
        x_uri: pm.Argument(placement=x_owner, vtype=pm.StringType()),
        y_uri: pm.Argument(placement=y_owner, vtype=pm.StringType()),
        w_uri: pm.Argument(placement=model_owner, vtype=pm.StringType()),
    ):
        with x_owner:
            x = pm.atleast_2d(pm.load(x_uri, dtype=pm.float64), to_column_vector=True)
            bias = pm.ones(pm.sliced(pm.shape(x), begin=0, end=1), dtype=pm.float64)
            x = pm.concatenate([pm.expand_dims(bias, 1), x], axis=1)
            solver = pm.cast(pm.dot(pm.inverse(pm.dot(pm.transpose(x), x)), pm.transpose(x)), dtype=FIXED)
            x = pm.cast(x, dtype=FIXED)
        with y_owner:
            y = pm.cast(pm.atleast_2d(pm.load(y_uri, dtype=pm.float64), to_column_vector=True), dtype=FIXED)
        with replicated:
            w = pm.dot(solver, y)
            mse = pm.mean(pm.square(pm.sub(pm.dot(x, w), y)), axis=0)
        with model_owner:
            return pm.save(w_uri, pm.cast(w, dtype=pm.float64)), pm.cast(mse, dtype=pm.float64)

    x = rng.normal(size=10)
    y = 3 * x + 10 + rng.normal(size=10)
    runtime = LocalMooseRuntime(IDENTITIES, storage_mapping={"x-owner": {"x": x}, "y-owner": {"y": y}})
    outputs = runtime.evaluate_computation(computation=regress, arguments={"x_uri": "x", "y_uri": "y", "w_uri": "w"})
    weights, [squares], *_ = np.polyfit(x, y, 1, full=True)
    np.testing.assert_allclose(runtime.read_value_from_storage("model-owner", "w")[::-1, 0], weights, atol=1e-5)
    np.testing.assert_allclose(outputs["output_1"], [squares / 10], atol=1e-5)


def test_the_other_ops(rng):
    values, keep = rng.uniform(0.5, 3, (3, 4)), np.array([True, False, True])

    @pm.computation
    def job(
        flags: pm.Argument(placement=y_owner, vtype=types.TensorType(pm.bool_)),
        factor: pm.Argument(placement=x_owner, vtype=pm.FloatType()),
    ):
        with x_owner:
            x = pm.cast(pm.mul(pm.constant(values, dtype=pm.float64), factor), dtype=FIXED)
            key = pm.constant("result", vtype=pm.StringType())
        two = pm.constant(2.0, dtype=FIXED, placement=mirrored)
        with replicated:
            inside = pm.logical_and(pm.greater(x, two), pm.logical_or(pm.less(x, pm.add(two, two)), pm.less(x, two)))
            total = pm.add_n([pm.log(x), pm.log2(x), pm.sqrt(x), pm.div(pm.exp(x), two)])
            total += pm.relu(pm.abs(pm.sigmoid(x)))
            results = [
                pm.mux(inside, total, pm.zeros(pm.shape(x), FIXED)),
                pm.softmax(x, axis=1, upmost_index=4),
                pm.argmax(x, axis=0, upmost_index=3),
                pm.maximum([pm.index_axis(x, axis=0, index=row) for row in range(3)]),
                pm.select(x, axis=0, index=flags),
                pm.squeeze(pm.strided_slice(pm.reshape(x, [4, 3]), [slice(1, 2), slice(None, None, 2)])),
                pm.inverse(x[:, :3]),
            ]
        with model_owner:
            return [*(pm.identity(each) for each in results), pm.save(key, pm.sum(pm.cast(x, np.float64), axis=[0, 1]))]

    with LocalMooseRuntime(IDENTITIES) as runtime:
        runtime.set_default()
        assert pm.get_current_runtime() is runtime
        outputs, x = job(keep, 1.5), values * 1.5
    total = np.log(x) + np.log2(x) + np.sqrt(x) + np.exp(x) / 2 + special.expit(x)
    expected = [
        total * ((x > 2) & (x < 4)),
        special.softmax(x, 1),
        x.argmax(0),
        x.max(0),
        x[keep],
        x.reshape(4, 3)[1, ::2],
        np.linalg.inv(x[:, :3]),
    ]
    for result, wanted in zip(outputs.values(), expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(runtime.read_value_from_storage("model-owner", "result"), x.sum())
