"""Adds probes to a graph: outputs that hand inner values to the observer, a host that exists only in this process."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

from moose_py.ir.dtypes import Type, float64
from moose_py.ir.graph import Graph, Node, needed_by
from moose_py.ir.ops import Trait
from moose_py.ir.placements import OBSERVER


def decoded(of: Type) -> Type:
    """Return the type in which a person gives or sees a value: float64 for fixed point, and otherwise its own."""
    return of._replace(dtype=float64) if of.dtype.is_fixedpoint else of


def _probe(name: str, node: Node) -> list[Node]:
    """Return the nodes that output the value of `node`. For an output or a save, that is the value of its operand."""
    if node.op == "output":  # its own host will do, so that a graph on one host needs no second thread
        return [replace(node, attributes={"name": name})]
    if node.has(Trait.EFFECT):
        node = node.inputs[0]
    chain, shown = [Node("move", (node,), {}, node.type, OBSERVER, node.location)], decoded(node.type)
    if shown != node.type:
        chain.append(Node("cast", (chain[-1],), {"dtype": float64}, shown, OBSERVER, node.location))
    return [*chain, Node("output", (chain[-1],), {"name": name}, shown, OBSERVER, node.location)]


def with_probes(graph: Graph, wanted: Mapping[str, Node], effects: Iterable[Node] = ()) -> Graph:
    """Return the graph with an output for each node in `wanted`, under the name that it has there.

    Of the graph's own outputs and saves, only those in `effects` are kept. Nodes that nothing needs are dropped.
    """
    probes = [each for name, node in wanted.items() for each in _probe(name, node)]
    return Graph(needed_by([*effects, *probes], [*graph.nodes, *probes]), graph.parameters)


def watches(graph: Graph) -> dict[str, Node]:
    """Return the watched values by label. A name that is used again, as in a loop, gets a number."""
    found, counts = dict[str, Node](), Counter[str]()
    for node in graph.nodes:
        if node.op == "watch":
            label = name = node.attributes["name"]
            while label in found:
                counts[name] += 1
                label = f"{name} #{counts[name] + 1}"
            found[label] = node.inputs[0]
    return found
