"""Running parts of a graph again on the same data, to see inside it. A trial saves nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from moose_py.analysis.probes import observing
from moose_py.artifacts.program import Program, compile_program
from moose_py.client.runtime import Result
from moose_py.compiler.target import Target
from moose_py.ir.graph import Graph, Node
from moose_py.ir.mapping import Rewritten
from moose_runtime.errors import DomainError, MooseError, RangeError
from moose_runtime.values import Array

Values = dict[Node, Array]  # floats, for a node in fixed point
Change = Callable[[Graph], Rewritten]


class ReplayFailure(Exception):
    """A value left its range or a function's domain, at this node of the graph that was tried."""

    def __init__(self, error: MooseError, node: Node) -> None:
        self.error, self.node = error, node


class PartialReplay(NamedTuple):
    values: Values
    failure: ReplayFailure | None
    again: Callable[..., Values]


@dataclass(frozen=True)
class Replay:
    run: Callable[..., Result]  # takes a program, and its arguments by name
    arguments: Mapping[str, Any]
    target: Target

    def prepare(self, graph: Graph, nodes: Iterable[Node], change: Change = Rewritten.of) -> Callable[..., Values]:
        """A function that gives the values of `nodes` once `graph` is changed. It takes further arguments by name."""
        wanted = {str(number): node for number, node in enumerate(dict.fromkeys(nodes))}
        observed = observing(graph, wanted)
        changed, programs = change(observed), list[Program]()

        def values(**more: Any) -> Values:
            if not wanted:
                return {}
            try:
                if not programs:
                    programs.append(compile_program(changed.graph, self.target))
                outputs = self.run(programs[0], **{**self.arguments, **more}).outputs
            except (RangeError, DomainError) as error:
                if error.origin is None:
                    raise
                node = observed.nodes[changed.origins[changed.graph.nodes[error.origin]]]
                while node not in graph.nodes:  # a probe
                    node = node.inputs[0]
                raise ReplayFailure(error, node) from None
            return {node: outputs[name] for name, node in wanted.items()}

        return values

    def as_far_as_possible(self, graph: Graph, nodes: Iterable[Node], change: Change = Rewritten.of) -> PartialReplay:
        """The values before the first node that fails. A run need not meet faults in the order of the graph."""
        nodes, failure = list(nodes), None
        while True:
            again = self.prepare(graph, nodes, change)
            try:
                return PartialReplay(again(), failure, again)
            except ReplayFailure as earlier:
                failure, before = earlier, set(graph.nodes[: graph.nodes.index(earlier.node)])
                nodes = [node for node in nodes if node in before]

    def watched_before(self, graph: Graph, labels: Mapping[str, str]) -> dict[str, Array]:
        """What the watches would have shown, had the run stopped just before its fault."""
        outputs, nodes = graph.named("output"), {}
        for name, label in labels.items():
            node = outputs[name]
            while node.placement == outputs[name].placement:
                node = node.inputs[0]
            nodes[label] = node
        with suppress(MooseError):
            values = self.as_far_as_possible(graph, nodes.values()).values
            return {label: values[node] for label, node in nodes.items() if node in values}
        return {}
