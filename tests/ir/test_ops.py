"""The op table's traits, on which the checks of graphs rely, and the one way to map a graph."""

from dataclasses import replace
from importlib import import_module

import numpy as np

import moose_py as pm
from moose_py.ir.mapping import map_graph
from moose_py.ir.ops import OPS, Trait
from moose_py.ir.verifier import verify
from tests.placements import alice, on


def having(trait):
    import_module("moose_py.ops")  # which fills the table
    return {name for name, op in OPS.items() if trait in op.traits}


def test_no_op_that_moves_stores_or_discloses_a_value_is_pure():
    impure = {"argument", "output", "load", "save", "load_shares", "save_shares", "move", "counted", "watch"}
    assert having(Trait.PURE).isdisjoint(impure) and having(Trait.PURE) >= {"add", "constant", "reshape", "mask"}


def test_the_ops_that_policies_allow_on_labels_do_not_grow():
    assert having(Trait.KEEPS_LABELS) == {"cast", "negative", "abs", "add", "sub", "mul", "maximum", "minimum"}


def test_a_rule_may_drop_a_node_or_put_several_in_its_place():
    graph = pm.compile(on(alice, lambda x: abs(-x), [pm.int64], client=alice), {"x0": np.zeros(2, int)}).logical

    def rule(node, inputs):
        if node.op == "negative":
            return inputs[0]
        if node.op == "abs":
            inputs = (replace(node, op="sign", inputs=inputs),)
        return replace(node, inputs=inputs)

    mapped = map_graph(graph, rule)
    assert [node.op for node in verify(mapped.graph).nodes] == ["argument", "sign", "abs", "output"]
    assert [graph.nodes[origin].op for origin in mapped.origins.values()] == ["argument", "abs", "abs", "output"]
