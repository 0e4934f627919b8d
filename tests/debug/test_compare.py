import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import moose_py as pm
from tests.debug.faults import FIXED, ROWS, WEIGHTS, expected, is_line_of, planted
from tests.placements import EXACT, alice, bob, on, on_grid, rep
from tests.repeats import only


def error_of(result, true):
    return np.max(np.abs(result - true) / np.maximum(np.abs(true), 1))


@pytest.mark.parametrize(
    ("fault", "op"), [("overflow", "matmul"), ("precision", "mul"), ("domain", "log"), ("cancellation", "sub")]
)
def test_a_planted_fault_is_traced_to_its_line(fault, op):
    report = pm.debug.compare(planted(fault), {"x": ROWS})
    assert (report.fault.kind, report.fault.op) == (fault, op) and is_line_of(fault, report.fault.location)
    [row] = [row for row in report.rows if row.origin == report.fault.origin]
    assert (row.spare_bits < 0) == (fault == "overflow")
    if fault == "domain":
        assert report.recommendation is None and "NaN or infinite in floats too" in str(report)


@pytest.mark.parametrize("fault", only([None, "overflow", "precision", "cancellation"], "overflow", "cancellation"))
@pytest.mark.parametrize("tolerance", only([1e-2, 1e-4, 1e-7], 1e-4))
def test_the_recommended_dtype_meets_the_tolerance(local, fault, tolerance):
    found = pm.debug.compare(planted(fault), {"x": ROWS}, tolerance=tolerance).recommendation
    applied = planted(fault, found.dtype)
    for _ in range(10):
        result = local.run(applied, ROWS)
        assert error_of(result.outputs["output_0"], expected(fault)) <= tolerance
    assert (found.rounds, found.bytes_sent) == (result.stats.rounds, result.stats.bytes_sent)


def test_one_cancelling_element_among_many_is_found_if_it_matters(rng):
    x = rng.uniform(1, 2, 40)
    y = np.append(x[0] - 1e-5, x[1:] - 1)

    def fault(function):
        return pm.debug.compare(on(rep, function, [pm.fixed(20, 20)] * 2), {"x0": x, "x1": y}).fault

    assert fault(lambda x, y: (x - y) * 1e4 * ((x - y) < 0.5).astype(x.dtype)).kind == "cancellation"
    assert fault(lambda x, y: (x - y) + x * 1e-5 * 1e5).kind == "precision"


def test_nothing_cheaper_meets_it():
    found = pm.debug.compare(planted(), {"x": ROWS}, tolerance=1e-3, headroom=0, target=EXACT).recommendation.dtype
    runtime = pm.debug.HostRuntime(target=EXACT)
    errors = [
        error_of(runtime.run(planted(None, pm.fixed(found.integ, frac)), ROWS).outputs["output_0"], expected())
        for frac in (found.frac - 1, found.frac)
    ]
    assert errors[0] > 1e-3 >= errors[1]
    with pytest.raises(pm.RangeError):
        runtime.run(planted(None, pm.fixed(found.integ - 1, found.frac)), ROWS)


def test_made_and_inherited_errors_are_numpys():
    dtype, x = pm.fixed(8, 6), np.array([0.31, -0.52, 0.77])
    report = pm.debug.compare(on(rep, lambda x: x * x * 16, [dtype]), {"x0": x}, target=EXACT, tolerance=1)
    cast, square, scaled, _ = report.rows
    rounded = on_grid(x, dtype)
    product = on_grid(rounded**2, dtype)
    assert report.fault is None and [row.op for row in report.rows] == ["cast", "mul", "mul", "cast"]
    assert (cast.made, cast.inherited) == (error_of(rounded, x), 0)
    assert (square.made, square.inherited) == (error_of(product, rounded**2), error_of(rounded**2, x**2))
    assert scaled.made == 0 and scaled.inherited == scaled.error == scaled.secret_error == error_of(
        product * 16, x * x * 16
    )
    assert (scaled.low, scaled.high, scaled.spare_bits) == (0.31**2 * 16, 0.77**2 * 16, 4)


def test_storage_is_read_and_never_written(tmp_path):
    @pm.computation
    def job():
        w = pm.load("w", dtype=FIXED, placement=bob)
        with rep:
            y = pm.debug.watch("small", w * 1e-7) * 1e7
        return pm.save("w", y, placement=bob), pm.save("note", "text", placement=alice)

    np.save(tmp_path / "w.npy", [1.3, 2.6])
    report = pm.debug.compare(job, storage_mapping={bob: tmp_path})
    assert report.fault.kind == "precision" and list(report.errors) == ["bob's w"]
    assert np.load(tmp_path / "w.npy").tolist() == [1.3, 2.6]
    np.testing.assert_allclose(report.watched["small"].floats, [1.3e-7, 2.6e-7])
    assert report.watched["small"].fixed[0] in (2.0**-23, 2.0**-22)


def test_a_value_that_a_rewrite_removes_is_no_fault():
    report = pm.debug.compare(on(rep, lambda x: x / 1e-3 / 1e3 + pm.zeros((1,), FIXED), [FIXED]), {"x0": [3.0]})
    assert report.fault is None and "div" not in [row.op for row in report.rows]


def test_a_constant_that_does_not_fit_is_reported():
    report = pm.debug.compare(on(rep, lambda x: x * 2 + 1e6, [FIXED]), {"x0": [1.0]})
    assert report.fault.kind == "overflow" and report.inspection is None and report.recommendation.dtype.integ == 22
    assert "1e+06" in report.html()


def test_rows_that_only_rounding_selects():
    report = pm.debug.compare(on(rep, lambda x: pm.select(x, 0, x > 0), [FIXED]), {"x0": [1e-9, 2]})
    assert (report.fault.kind, report.fault.op) == ("precision", "counted") and "No fixed dtype" in str(report)


def test_an_onnx_node_is_named_and_a_mask_does_not_widen_the_advice():
    weights = {"a": WEIGHTS[0] * 100, "b": WEIGHTS[1] * 100, "mask": np.array([0, 0, 0, -np.inf])}
    nodes = [
        helper.make_node("MatMul", ["x", "a"], ["h"], "first"),
        helper.make_node("MatMul", ["h", "b"], ["z"], "middle"),
        helper.make_node("Add", ["z", "mask"], ["m"]),
        helper.make_node("ReduceMax", ["m"], ["y"], axes=[1]),
    ]
    x, y = (helper.make_tensor_value_info(name, TensorProto.DOUBLE, [None, n]) for name, n in (("x", 4), ("y", 1)))
    graph = helper.make_graph(nodes, "g", [x], [y], [numpy_helper.from_array(v, k) for k, v in weights.items()])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)])
    true = (ROWS @ weights["a"] @ weights["b"])[:, :3].max(1, keepdims=True)

    narrow = pm.predictors.from_onnx(model, FIXED, private=True)
    assert pm.debug.compare(narrow, ROWS).fault.location.text == "MatMul node 'middle'"
    with pytest.raises(pm.RangeError, match=r"MatMul node 'middle'\nIn `matmul`"):
        narrow.predict(np.full((1, 4), 3.0), pm.debug.HostRuntime())
    found = pm.debug.compare(pm.predictors.from_onnx(model), ROWS).recommendation.dtype
    computation, arguments = pm.predictors.from_onnx(model, found).computation(ROWS)
    result = pm.LocalMooseRuntime(["alice", "bob", "carole"]).run(computation, **arguments)
    assert found.integ < 24 and error_of(result.outputs["y"], true) <= 1e-4


def compared(function, *arrays, dtype=FIXED, **options):
    arguments = {f"x{number}": np.array(each, float) for number, each in enumerate(arrays)}
    return pm.debug.compare(on(rep, function, [dtype] * len(arrays)), arguments, target=EXACT, **options)


def module(*lines):
    """Of a vector %x of two, with %positive, %zero and %lowest at hand."""
    return pm.from_stablehlo(
        f"""func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {{
          %zero = stablehlo.constant dense<0.0> : tensor<2xf32>
          %lowest = stablehlo.constant dense<0xFF800000> : tensor<2xf32>
          %positive = stablehlo.compare GT, %x, %zero : (tensor<2xf32>, tensor<2xf32>) -> tensor<2xi1>
          {" ".join(lines)}
          return %y : tensor<2xf32>
        }}"""
    )


def test_a_modules_infinity_does_not_widen_the_advice():
    masked = module(
        "%m = stablehlo.select %positive, %x, %lowest : tensor<2xi1>, tensor<2xf32>",
        "%r = stablehlo.reverse %m, dims = [0] : tensor<2xf32>",
        "%y = stablehlo.maximum %m, %r : tensor<2xf32>",
    )
    found = compared(masked, [0.1, -0.3]).recommendation.dtype
    again = compared(masked, [0.1, -0.3], dtype=found)
    assert found.integ <= 3 and again.fault is None and again.recommendation.dtype == found


def test_elements_that_a_module_discards_are_not_compared():
    guarded = module(
        "%l = stablehlo.divide %x, %x : tensor<2xf32>",
        "%y = stablehlo.select %positive, %l, %zero : tensor<2xi1>, tensor<2xf32>",
    )
    rows = compared(guarded, [0, 2]).rows
    assert "assume" not in [row.op for row in rows] and max(row.secret_error for row in rows) < 1e-6


def test_a_result_below_the_tolerance_is_warned_of():
    report = compared(lambda x, y: x * y, [1e-5, 3e-5], [1e-4, 2e-4])
    assert report.fault is None and report.small_results == {"output_0": pytest.approx(6e-9)}
    assert all(
        "give a tolerance of 6e-13" in each and "On this sample" in each for each in (str(report), report.html())
    )
    assert compared(lambda x, y: x * y, [1e-5, 3e-5], [1e-4, 2e-4], tolerance=6e-13).fault.kind == "precision"


def test_a_value_on_a_step_is_called_that():
    report = compared(lambda x, y: pm.floor(x * y), [0.1, 0.3], [10, 10])
    assert "lies on a step of `floor`" in report.fault.message and "Move it off the step" in str(report)


def test_a_discarded_domain_error_gives_the_cure():
    assert "guard the operand" in compared(lambda x: pm.where(x > 0, x / x, x), [0, 3]).fault.message


def test_an_argument_that_overflows_is_named():
    assert compared(lambda x, y: x + y, [1], [1e6], headroom=np.int64(2)).fault.location.text == "argument `x1`"


def test_stored_shares_keep_a_dtype_that_is_cheapest(tmp_path):
    @pm.computation
    def store(x: pm.Argument(alice, FIXED)):
        return pm.save("z", x, placement=rep)

    @pm.computation
    def square():
        with rep:
            z = pm.load("z", dtype=FIXED)
            z = z * z
        return pm.identity(z, placement=bob)

    folders = {host: tmp_path / host for host in rep.hosts}
    for folder in folders.values():
        folder.mkdir()
    pm.LocalMooseRuntime(rep.hosts, folders).run(store, [0.3, 1.7])
    assert pm.debug.compare(square, {}, folders, target=EXACT).recommendation.dtype == FIXED


@pytest.mark.parametrize(
    ("arguments", "options", "error"),
    [
        ({"x": ROWS}, {"tolerance": 0}, pm.ConfigurationError),
        ({"x": ROWS}, {"tolerance": float("nan")}, pm.ConfigurationError),
        ({"x": ROWS}, {"tolerance": 5e-324}, pm.ConfigurationError),
        ({"x": ROWS}, {"tolerance": True}, pm.ConfigurationError),
        ({"x": ROWS}, {"rebuild": 3}, pm.ConfigurationError),
        ({"x": ROWS}, {"headroom": -1}, pm.ConfigurationError),
        ({"x": ROWS}, {"storage_mapping": []}, pm.ConfigurationError),
        ([ROWS], {}, pm.InputError),
        ({"y": ROWS}, {}, pm.InputError),
    ],
)
def test_wrong_arguments(arguments, options, error):
    with pytest.raises(error):
        pm.debug.compare(planted(), arguments, **options)
