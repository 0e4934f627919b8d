"""`map_graph` is the one way to make a graph from another, node by node."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from moose_py.ir.graph import Graph, Node

T = TypeVar("T")


@dataclass(frozen=True)
class Rewritten:
    """A graph that was made from the user's, with the position of the user's node that each of its nodes serves."""

    graph: Graph
    origins: Mapping[Node, int]

    @classmethod
    def of(cls, graph: Graph) -> Rewritten:
        """Wrap a graph that no pass has changed yet, so each node is its own origin."""
        return cls(graph, {node: position for position, node in enumerate(graph.nodes)})


def map_nodes(nodes: Iterable[Node], rule: Callable[[Node, tuple[T, ...]], T]) -> dict[Node, T]:
    """Call `rule` on each node in order, with what it returned for the node's inputs, and return all its results."""
    results: dict[Node, T] = {}
    for node in nodes:
        results[node] = rule(node, tuple(results[each] for each in node.inputs))
    return results


def map_graph(graph: Graph, rule: Callable[[Node, tuple[Node, ...]], Node]) -> Rewritten:
    """Return the graph in which each node is replaced by `rule(node, inputs)`.

    `inputs` are the replacements of the node's inputs. The rule may return one of them, or a new node whose inputs
    are new too. The new graph keeps the parameters, and keeps the nodes that nothing uses.
    """
    origins: dict[Node, int] = {}

    def add(node: Node, origin: int) -> None:
        if node not in origins:
            for operand in node.inputs:
                add(operand, origin)
            origins[node] = origin

    for position, replacement in enumerate(map_nodes(graph.nodes, rule).values()):
        add(replacement, position)
    return Rewritten(replace(graph, nodes=tuple(origins)), origins)
