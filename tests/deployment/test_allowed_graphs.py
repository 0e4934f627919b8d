"""The check that clients and approving parties make of the graph of a model, whose deployer they do not trust."""

import numpy as np
import pytest

import moose_py as pm
from moose_py.client.processes import PARTIES
from moose_py.deployment.allowed_graphs import check_graph
from moose_py.dsl.boundary import CALLER
from moose_py.ir.ops import OPS, Op, Trait
from moose_py.predictors import Predictor

alice, rep = Predictor.alice, Predictor.replicated


def graph_of(body, owner=CALLER):
    @pm.computation
    def model(x: pm.Argument(owner, pm.int64)):
        with rep:
            y = body(x + x)
        return pm.output("y", y, CALLER)

    return model.trace(model.abstract({"x": np.zeros(2, int)}), count=lambda stage: 1, caller=CALLER.name)


def saving(placement):
    return lambda x: (pm.save("rows", x, placement), x)[1]


def test_a_model_may_compute_on_shares_and_load_its_weights():
    graph = graph_of(lambda x: x * pm.load("weights", dtype=pm.int64, shape=(2,)))
    assert check_graph(graph, PARTIES) is graph


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (saving(rep), "cannot use `save_shares`"),
        (saving(CALLER), "cannot use `save`"),
        (lambda x: x + pm.load("own", dtype=pm.int64, shape=(2,), placement=CALLER), "cannot use `load`"),
        (lambda x: pm.select(x, 0, x > 0), "cannot use `counted`"),
        (lambda x: pm.identity(x, placement=pm.host_placement("dave")), "cannot use `move` on host dave"),
        (
            lambda x: pm.identity(x, placement=pm.replicated_placement("r", [CALLER, *rep.players[1:]])),
            "its client one",
        ),
        (lambda x: pm.identity(pm.identity(x, placement=alice)), "alice learns"),
        (lambda x: (pm.output("copy", x, alice), x)[1], "has no output on host alice"),
    ],
)
def test_rows_stay_shared_among_the_parties(body, message):
    with pytest.raises(pm.ModelError, match=message):
        check_graph(graph_of(body), PARTIES)


def test_only_the_client_gives_arguments():
    with pytest.raises(pm.ModelError, match="has no argument on host alice"):
        check_graph(graph_of(pm.abs, owner=alice), PARTIES)


def test_an_op_is_refused_unless_it_is_known_to_be_pure(monkeypatch):
    graph = graph_of(pm.abs)
    assert Trait.PURE in OPS["abs"].traits and check_graph(graph, PARTIES)
    monkeypatch.setitem(OPS, "abs", Op("abs", OPS["abs"].rule))
    with pytest.raises(pm.ModelError, match="cannot use `abs`"):
        check_graph(graph, PARTIES)
