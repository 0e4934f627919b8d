"""Outlines a graph as a person reads it: one step for each source line, or node of a model, on each placement."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import cycle

from moose_py.ir.dtypes import Type
from moose_py.ir.graph import Graph, Location, Node
from moose_py.ir.ops import Trait
from moose_py.ir.placements import Placement

# Dark enough for white text. Placements of one kind take related colours.
_COLOURS = {
    "host": ("#1b7f5a", "#5b6270", "#6f7a0c", "#0e7490"),
    "mirrored": ("#b26a00", "#8c4a1d"),
    "replicated": ("#5a4fcf", "#a03fa8", "#2563c9"),
}


@dataclass(eq=False)
class OutlineStep:
    """Consecutive nodes that have one source line and one placement."""

    location: Location
    placement: Placement
    nodes: dict[int, Node] = field(default_factory=dict)  # by position in the graph
    inputs: dict[OutlineStep, Type] = field(default_factory=dict)

    @property
    def ops(self) -> str:
        """The names of its ops. Those that only move values are left out, unless it has no others."""
        computing = [node for node in self.nodes.values() if node.op != "move" and not node.has(Trait.MOVEMENT)]
        return ", ".join(dict.fromkeys(node.op for node in computing or self.nodes.values()))

    @property
    def type(self) -> Type:
        """The type of its last value."""
        return next(reversed(self.nodes.values())).type


def _in_reading_order(graph: Graph) -> Iterator[Node]:
    """Yield the nodes without constants. Each input and move comes just before its first use, so few edges are long."""
    public, waiting = set[Node](), set[Node]()

    def release(node: Node) -> list[Node]:
        """Return the waiting nodes that lead to `node`, in order, and stop them waiting."""
        chain = []
        while node in waiting:
            waiting.remove(node)
            chain.append(node)
            node = next(iter(node.inputs), node)
        return chain[::-1]

    for node in graph.nodes:
        operands = [each for each in node.inputs if each not in public]
        if not operands and not node.has(Trait.INPUT) and not node.has(Trait.EFFECT):
            public.add(node)
        elif node.has(Trait.INPUT) or node.op == "move" or (node.op == "cast" and operands[0] in waiting):
            waiting.add(node)
        else:
            links = [link for each in operands for link in release(each)]
            needed = {source for link in links for source in link.inputs}
            # An operand's last move goes with the op, unless another operand is made from it.
            yield from sorted(links, key=lambda link: link.op == "move" and link not in needed)
            yield node


def outline(graph: Graph) -> list[OutlineStep]:
    """Return the steps of a graph, each after its inputs."""
    positions = {node: position for position, node in enumerate(graph.nodes)}
    steps, made_by = list[OutlineStep](), dict[Node, OutlineStep]()
    for node in _in_reading_order(graph):
        if not steps or (steps[-1].location, steps[-1].placement) != (node.location, node.placement):
            steps.append(OutlineStep(node.location, node.placement))
        step = made_by[node] = steps[-1]
        step.nodes[positions[node]] = node
        step.inputs.update((made_by[each], each.type) for each in node.inputs if made_by.get(each, step) is not step)
    return steps


def colours(graph: Graph) -> dict[Placement, str]:
    """Return the colour in which to draw each placement."""
    palettes = {kind: cycle(each) for kind, each in _COLOURS.items()}
    return {placement: next(palettes[placement.kind]) for placement in graph.placements}
