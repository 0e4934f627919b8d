"""The passes, in order."""

from __future__ import annotations

import moose_py.ops  # noqa: F401 (fills the op table)
from moose_py.compiler.folding import FOLDING
from moose_py.compiler.legalize import legalize
from moose_py.compiler.lowering import lower
from moose_py.compiler.program import Program
from moose_py.compiler.rewriter import Rewritten, rewrite
from moose_py.compiler.schedule import schedule
from moose_py.compiler.target import Target
from moose_py.ir.graph import Graph
from moose_py.ir.verifier import verify


def compile_graph(graph: Graph, target: Target) -> Program:
    simplified = rewrite(Rewritten.of(verify(graph)), FOLDING)
    verify(simplified.graph)
    legal = legalize(simplified)
    verify(legal.graph)
    plan = schedule(lower(legal, graph, target))
    return Program(graph, target, plan.graphs, plan.rounds, plan.bytes_by_link)
