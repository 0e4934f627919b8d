"""A replay gives every node's value, and the range check that stands on it fails where fixed point would."""

import numpy as np
import pytest

import moose_py as pm
from moose_py.analysis.ranges import RangeCheck
from moose_py.analysis.replay import ReplayFailure, RunData, replay, replay_until_fault
from moose_py.analysis.retarget import in_floats, on_hosts
from moose_py.fixedpoint import primitives
from moose_py.ir.mapping import Rewritten
from moose_runtime.storage import MemoryStorage
from tests.placements import alice, bob, rep

FIXED = pm.fixed(14, 23)
X = np.array([1.5, -2.25, 3.0])


@pm.computation
def polynomial(x: pm.Argument(alice, FIXED)):
    with rep:
        shifted = x + 1
        y = shifted * x
    return pm.identity(y, placement=bob)


def graph_of(computation, **arguments):
    return pm.compile(computation, arguments).logical


def by_op(values):
    return {node.op: value for node, value in values.items()}


@pytest.mark.parametrize("change", [in_floats, on_hosts, Rewritten.of])
def test_a_replay_gives_the_value_of_every_node(change):
    graph = graph_of(polynomial, x=X)
    values = replay(graph, graph.nodes, RunData({"x": X}), change)
    assert list(values) == list(graph.nodes)
    for op, expected in {"argument": X, "add": X + 1, "mul": (X + 1) * X, "output": (X + 1) * X}.items():
        np.testing.assert_allclose(by_op(values)[op], expected, atol=1e-6)


def test_a_replay_loads_and_saves_nothing():
    @pm.computation
    def job():
        with alice:
            return pm.save("y", -pm.load("x", dtype=pm.float64, shape=(3,)))

    graph, storage = graph_of(job), MemoryStorage({"x": X})
    values = replay(graph, graph.nodes, RunData({}, lambda host: storage))
    np.testing.assert_equal(by_op(values)["save"], -X)
    with pytest.raises(pm.StorageError):
        storage.load("y")


def test_a_fault_names_its_node_and_the_values_before_it_are_kept():
    graph, data = graph_of(polynomial, x=X), RunData({"x": 100 * X})
    with pytest.raises(ReplayFailure) as caught:
        replay(graph, graph.nodes, data, on_hosts)
    assert caught.value.node.op == "mul" and "shifted * x" in caught.value.error.where
    values, failure, _ = replay_until_fault(graph, graph.nodes, data, on_hosts)
    assert failure.node is caught.value.node and "mul" not in by_op(values)
    np.testing.assert_equal(by_op(values)["add"], 100 * X + 1)


def test_a_range_check_fails_at_the_line_that_would_overflow():
    graph = graph_of(polynomial, x=X)
    np.testing.assert_equal(RangeCheck(graph).run({"x": X}), {"output_0": (X + 1) * X})
    with pytest.raises(pm.RangeError, match=r"shifted \* x"):
        RangeCheck(graph).run({"x": 100 * X})
    assert RangeCheck(graph).passes({"x": X}) and not RangeCheck(graph).passes({"x": 100 * X})
    assert RangeCheck(graph, "plain").run({"x": 100 * X})["output_0"].max() == 301 * 300


def test_a_range_check_of_stored_weights_covers_the_rows_and_the_indices():
    @pm.computation
    def job(x: pm.Argument(alice, FIXED), index: pm.Argument(alice, pm.int64)):
        with rep:
            y = pm.take(pm.load("table", dtype=FIXED, shape=(5,)), index) * x
        return pm.identity(y, placement=bob)

    check = RangeCheck(graph_of(job, x=X, index=np.arange(3)))
    check.run({"x": X, "index": np.array([0, 4, 2])})
    with pytest.raises(pm.RangeError):
        check.run({"x": 1e4 * X, "index": np.arange(3)})
    with pytest.raises(pm.DomainError):
        check.run({"x": X, "index": np.array([0, 5, 2])})


@pytest.mark.parametrize("is_guarded", [False, True])
def test_a_range_check_sees_large_inputs_magnify_the_rounding_of_a_weight(is_guarded):
    @pm.computation
    def job(x: pm.Argument(alice, FIXED), matters: pm.Argument(alice, pm.bool_)):
        with rep:
            weights = pm.constant(np.full((3, 1), 5e-8), FIXED)
            y = x @ (primitives.assume(weights, matters) if is_guarded else weights)
        return pm.identity(y, placement=bob)

    check = RangeCheck(graph_of(job, x=X, matters=True))
    check.run({"x": X, "matters": True})
    with pytest.raises(pm.RangeError, match="Weights lose too many digits"):
        check.run({"x": np.full(3, 1e4), "matters": True})
