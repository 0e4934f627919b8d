"""Writes the outline of a graph in Graphviz's DOT language."""

from __future__ import annotations

from collections.abc import Collection

from moose_py.debug.outline import OutlineStep, colours, outline
from moose_py.debug.tables import clipped
from moose_py.ir.graph import Graph


def _label(*lines: object) -> str:
    """Return a quoted label. Backslashes and ampersands are escaped, since Graphviz would expand them."""
    plain = (clipped(line, 80).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines)
    return '"' + "\\n".join(plain) + '"'


def _edge_style(source: OutlineStep, step: OutlineStep) -> str:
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
        label = _label(step.location, f"{step.ops} @{step.placement.name}", step.type)
        frame = ', color="#d11a2a", penwidth=5' if any(each in marked for each in step.nodes) else ""
        lines.append(f'  {name} [label={label}, fillcolor="{colour[step.placement]}"{frame}];')
        lines += [f"  {names[source]} -> {name}{_edge_style(source, step)};" for source in step.inputs]
    return "\n".join([*lines, "}", ""])
