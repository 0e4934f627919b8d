"""Runs the passes in order: rewrite, legalize, lower and schedule."""

from __future__ import annotations

from moose_py.compiler.compilation import Compilation
from moose_py.compiler.legalize import Legalizer
from moose_py.compiler.lower import lower
from moose_py.compiler.passes.algebra import PATTERNS
from moose_py.compiler.passes.folding import FOLDING
from moose_py.compiler.passes.rewriter import rewrite
from moose_py.compiler.schedule import schedule
from moose_py.compiler.target import Target
from moose_py.ir.graph import Graph
from moose_py.ir.limits import within_memory
from moose_py.ir.mapping import Rewritten
from moose_py.ir.verifier import verify
from moose_runtime.errors import DomainError, RangeError

# Raise this whenever some logical graph compiles to other bytes than before. Program files record it, so that a file
# of another lowering is compiled again and not taken for a damaged one. It is no part of a digest.
LOWERING_VERSION = 3


def simplify(graph: Graph) -> Rewritten:
    """Fold constants and apply the algebraic patterns, which is the pass `rewrite`."""
    simplified = rewrite(Rewritten.of(verify(graph)), [*FOLDING, *PATTERNS])
    verify(simplified.graph)
    return simplified


@within_memory()
def compile_graph(graph: Graph, target: Target, *, guard_outsiders: bool = True) -> Compilation:
    """Compile a logical graph. Only a deploy, whose owner may store any weights, leaves out the guards."""
    legalize = Legalizer(target)
    try:
        legal = legalize(simplify(graph))
        verify(legal.graph)
        plan = schedule(lower(legal, graph, target, guard_outsiders))
    except (RangeError, DomainError) as error:
        if error.origin is not None:  # only constants are computed with while compiling
            op = graph.nodes[error.origin].op
            blamed = "It is a constant." if op == "constant" else f"The op is `{op}`, with a constant."
            error.private = f"{blamed} {error.private}".strip()
        raise
    return Compilation(graph, target, plan.graphs, plan.rounds, plan.bytes_by_link, tuple(legalize.choices))
