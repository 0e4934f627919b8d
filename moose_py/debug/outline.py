"""Outlines a graph as a person reads it: one step for each source line, or node of a model, on each placement.

`to_dot` writes the outline for Graphviz, and `chart.py` lays it out for a page.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import cycle

from moose_py.debug.tables import clipped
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
    inputs: dict[OutlineStep, Type] = field(default_factory=dict)  # the steps that it takes a value from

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
    constants, waiting = set[Node](), set[Node]()

    def release(node: Node) -> list[Node]:
        """Return the waiting nodes that lead to `node`, in order, and stop them waiting."""
        chain = []
        while node in waiting:
            waiting.remove(node)
            chain.append(node)
            node = node.inputs[0] if node.inputs else node  # an input ends the chain, since it is waiting no longer
        return chain[::-1]

    for node in graph.nodes:
        operands = [each for each in node.inputs if each not in constants]
        if not operands and not node.has(Trait.INPUT) and not node.has(Trait.EFFECT):
            constants.add(node)
        elif node.has(Trait.INPUT) or node.op == "move" or (node.op == "cast" and operands[0] in waiting):
            waiting.add(node)
        else:
            released = [earlier for each in operands for earlier in release(each)]
            needed = {source for each in released for source in each.inputs}
            # An operand's last move goes with the op, unless another operand is made from it.
            yield from sorted(released, key=lambda each: each.op == "move" and each not in needed)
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


def _dot_label(*lines: object) -> str:
    """Return a quoted label. Backslashes and ampersands are escaped, since Graphviz would expand them."""
    plain = (clipped(line, 80).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines)
    return '"' + "\\n".join(plain) + '"'


def _edge_style(source: OutlineStep, step: OutlineStep) -> str:
    """Return the DOT attributes that say how a value gets from one step to another."""
    if source.placement == step.placement:
        return ""
    if step.placement.is_secret:
        return " [label=share]"
    return ' [label=reveal, color="#d11a2a"]' if source.placement.is_secret else " [label=send]"


def to_dot(graph: Graph, marked: Collection[int | None] = ()) -> str:
    """Return the graph as DOT. The steps that hold the `marked` positions get a red frame, and a reveal a red edge."""
    colour, names = colours(graph), {step: f"n{number}" for number, step in enumerate(outline(graph))}
    lines = [
        "digraph moose {",
        '  node [shape=box, style="filled,rounded", penwidth=0, fontcolor=white, fontname=Helvetica, fontsize=11];',
        "  edge [fontname=Helvetica, fontsize=9];",
    ]
    for step, name in names.items():
        label = _dot_label(step.location, f"{step.ops} @{step.placement.name}", step.type)
        frame = ', color="#d11a2a", penwidth=5' if any(each in marked for each in step.nodes) else ""
        lines.append(f'  {name} [label={label}, fillcolor="{colour[step.placement]}"{frame}];')
        lines += [f"  {names[source]} -> {name}{_edge_style(source, step)};" for source in step.inputs]
    return "\n".join([*lines, "}", ""])
