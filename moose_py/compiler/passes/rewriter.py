"""The machinery of a pass: trace a graph again, and offer each new node to a list of patterns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from moose_py.dsl.tensor import Tensor
from moose_py.dsl.tracer import Tracer, current_tracer
from moose_py.ir.graph import Graph, Node, fingerprint
from moose_py.ir.mapping import Rewritten
from moose_py.ir.placements import OBSERVER
from moose_runtime.errors import DomainError, RangeError

# Returns a tensor to stand for the node, or None if it does not match. It runs on the node's placement.
Pattern = Callable[[Node], Tensor | None]


class _Rewriter(Tracer):
    def __init__(self, patterns: Sequence[Pattern]) -> None:
        super().__init__()
        self.origin = 0
        self.origins: dict[Node, int] = {}
        self.uses: Counter[Node] = Counter()  # of the nodes that stand for the source's
        self._patterns = patterns
        self._seen: dict[Hashable, Node] = {}

    def record(self, node: Node) -> Node:
        key = node.op, node.inputs, fingerprint(node.attributes), node.placement
        if key not in self._seen:
            self._seen[key] = self._rewrite(node)
        return self._seen[key]

    def _rewrite(self, node: Node) -> Node:
        with node.placement:
            for pattern in self._patterns:
                if (result := pattern(node)) is not None:
                    if result.node.type != node.type:
                        raise AssertionError(f"{pattern.__name__} turned {node} into {result.node}")
                    return result.node
        self.origins[node] = self.origin
        return super().record(node)


def used_once(node: Node) -> bool:
    """Whether the node being rewritten is the only one that needs this operand."""
    rewriter = current_tracer()
    return isinstance(rewriter, _Rewriter) and rewriter.uses[node] == 1


@contextmanager
def blaming(origin: int) -> Iterator[None]:
    """A constant that fails a check while compiling names its node, as a value does in a run."""
    try:
        yield
    except (RangeError, DomainError) as error:
        error.origin = origin
        raise


def rewrite(source: Rewritten, patterns: Sequence[Pattern]) -> Rewritten:
    """Apply the patterns, to what they emit too. Equal nodes are merged, and dead ones dropped."""
    rewriter = _Rewriter(patterns)
    new: dict[Node, Node] = {}
    # Looking at a value must not change how the others are computed.
    uses = Counter(operand for node in source.graph.nodes if node.placement != OBSERVER for operand in node.inputs)
    with rewriter.active():
        for node in source.graph.nodes:
            rewriter.origin = source.origins[node]
            with rewriter.at(node.location), blaming(rewriter.origin):
                new[node] = rewriter.record(replace(node, inputs=tuple(new[each] for each in node.inputs)))
            rewriter.uses[new[node]] += uses[node]
    return Rewritten(Graph.live(rewriter.nodes), rewriter.origins)
