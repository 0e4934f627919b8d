"""Graphs that hand inner values to the observer, a host that only the local runtime plays."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from moose_py.dsl.watches import needed_by
from moose_py.ir.dtypes import float64
from moose_py.ir.graph import Graph, Node
from moose_py.ir.ops import Trait
from moose_py.ir.placements import OBSERVER, HostPlacement


def _probe(name: str, node: Node) -> Iterator[Node]:
    yield (x := Node("move", (node,), {}, node.type, OBSERVER, node.location))
    if node.type.dtype.is_fixedpoint:
        yield (x := Node("cast", (x,), {"dtype": float64}, x.type._replace(dtype=float64), OBSERVER, x.location))
    yield Node("output", (x,), {"name": name}, x.type, OBSERVER, x.location)


def observing(graph: Graph, wanted: Mapping[str, Node], effects: Iterable[Node] = ()) -> Graph:
    """With an output for each `wanted` node. Of its own outputs and saves, it keeps only `effects`."""
    probes = [each for name, node in wanted.items() for each in _probe(name, node)]
    return Graph(needed_by([*effects, *probes], [*graph.nodes, *probes]), graph.parameters)


def watches(graph: Graph) -> dict[str, Node]:
    """By label. A name that is used again, as in a loop, gets a number."""
    found, counts = dict[str, Node](), Counter[str]()
    for node in graph.nodes:
        if node.op == "watch":
            label = name = node.attributes["name"]
            while label in found:
                counts[name] += 1
                label = f"{name} #{counts[name] + 1}"
            found[label] = node.inputs[0]
    return found


def showing_watches(graph: Graph) -> tuple[Graph, dict[str, str]]:
    """With an output for each value that is watched on a host; and the watches' labels, by the outputs' names."""
    shown = {label: node for label, node in watches(graph).items() if isinstance(node.placement, HostPlacement)}
    labels = {f"{OBSERVER.name}/{label}": label for label in shown}
    effects = [node for node in graph.nodes if node.has(Trait.EFFECT)]
    return observing(graph, {name: shown[label] for name, label in labels.items()}, effects), labels
