"""The outline of a graph in Graphviz's DOT language."""

from __future__ import annotations

from collections.abc import Collection

from moose_py.debug.outline import colours, outline
from moose_py.debug.tables import clipped
from moose_py.ir.graph import Graph


def _label(*lines: object) -> str:
    """Graphviz expands backslash escapes and HTML entities in a quoted label."""
    plain = (clipped(line, 80).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines)
    return '"' + "\\n".join(plain) + '"'


def to_dot(graph: Graph, marked: Collection[int | None] = ()) -> str:
    """The steps that hold the `marked` positions get a red frame, and a reveal gets a red edge."""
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
        for source in step.inputs:
            was, now = (each.placement.is_secret for each in (source, step))
            how = " [label=share]" if now else ' [label=reveal, color="#d11a2a"]' if was else " [label=send]"
            lines.append(f"  {names[source]} -> {name}{how if source.placement != step.placement else ''};")
    return "\n".join([*lines, "}", ""])
