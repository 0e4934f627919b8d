"""Replaces every op by its definition, until only primitives and NumPy's own kernels are left."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from moose_py.compiler.passes.algebra import FUSION
from moose_py.compiler.passes.folding import FOLDING
from moose_py.compiler.passes.patterns import RewriteRule
from moose_py.compiler.passes.rewriter import rewrite
from moose_py.compiler.target import Target, protocols_for
from moose_py.dsl.tensor import Tensor, emit
from moose_py.dsl.tracer import current_tracer
from moose_py.errors import TraceError
from moose_py.fixedpoint.approximation import MOST_TABULATED_BITS, tabulate
from moose_py.fixedpoint.arithmetic import magnitude_bits
from moose_py.ir.costs import CostModel, Strategy
from moose_py.ir.dtypes import Type, float64
from moose_py.ir.graph import Graph, Location, Node, fingerprint
from moose_py.ir.mapping import Rewritten
from moose_py.ir.ops import OPS, Trait
from moose_py.protocols.registry import REFERENCE_PLACEMENT


class MethodChoice(NamedTuple):
    """The method by which one nonlinear op is computed."""

    op: str
    type: Type
    method: str
    location: Location

    def __str__(self) -> str:
        return f"{self.op} on {self.type}: {self.method}"


def _runs_natively(node: Node) -> bool:
    """Return whether a NumPy kernel computes the node, so that it needs no definition."""
    return (
        OPS[node.op].kernel is not None
        and not node.placement.is_secret
        and not any(each.type.dtype.is_fixedpoint for each in (node, *node.inputs))
    )


def _needs_method(node: Node) -> bool:
    """Return whether the node is approximated. A power of integers is exact."""
    return OPS[node.op].nonlinear and not (node.op == "power" and node.type.dtype.is_integer)


def _in_floats(node: Node) -> Tensor:
    """Compute a fixed-point node in float64, and cast the result back."""
    if node.placement.is_secret or not node.type.dtype.is_fixedpoint:
        raise TraceError(
            f'method="float" needs fixed-point values in the clear, and `{node.op}` is on {node.placement}.'
        )
    floats = [emit("cast", Tensor(each), dtype=float64) for each in node.inputs]
    return emit("cast", emit(node.op, *floats, **node.options), dtype=node.type.dtype)


def _by_definition(node: Node, method: str | None) -> Tensor | None:
    """Trace the op's definition, or return None if a NumPy kernel is to run in its place."""
    op = OPS[node.op]
    if _runs_natively(node):
        return None
    operands = [Tensor(each) for each in node.inputs]
    if method == "table" and op.exact and magnitude_bits(node.type.dtype) <= MOST_TABULATED_BITS:
        return tabulate(partial(op.exact, **node.options), *operands)
    definition: Any = op.floats if op.floats and node.type.dtype.is_float else op.definition
    result: Tensor = definition(*operands, **node.options)
    return result


def _awaited_inputs(node: Node) -> tuple[Node, ...]:
    """Return the inputs that the node waits for on shares, where the condition of `require` or `assume` is unused."""
    return node.inputs[:1] if node.has(Trait.PASSES_ON_SHARES) else node.inputs


def _nanoseconds(graph: Graph, costs: CostModel) -> int:
    """Estimate the time for the last value of a graph of primitives, whose arguments are all secret."""
    needed = {graph.nodes[-1]}
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(_awaited_inputs(node))
    ready: dict[Node, int] = {}  # the round after which each secret is there
    bits = work = 0
    for node in graph.nodes:
        is_secret = [each in ready for each in node.inputs]
        if node in needed and (node.op == "argument" or any(is_secret)):
            cost = costs.primitive(node, is_secret)
            ready[node] = max((ready.get(each, 0) for each in _awaited_inputs(node)), default=0) + cost.rounds
            bits, work = bits + cost.bits, work + cost.nanoseconds
    waiting = ready.get(graph.nodes[-1], 0) * costs.network.nanoseconds_per_round
    return waiting + bits * costs.network.nanoseconds_per_byte // 8 + work


class Legalizer:
    """The pass `legalize`. Call it on a graph; `choices` then lists the method of each nonlinear op."""

    def __init__(self, target: Target) -> None:
        self.choices: list[MethodChoice] = []
        self._target, self._protocols = target, protocols_for(target)
        self._quickest: dict[Hashable, str] = {}

    def __call__(self, source: Rewritten) -> Rewritten:
        return rewrite(rewrite(source, [*FOLDING, RewriteRule("_", self._expand)]), FUSION)

    def _expand(self, node: Node) -> Tensor | None:
        """Replace a node by its definition, which is traced under the costs of the node's protocol."""
        if OPS[node.op].definition is None:
            return None
        tracer = current_tracer()
        outer = tracer.strategy  # set if this node is part of another op's definition, whose method it inherits
        method = outer.method if outer else None
        chooses = method is None and _needs_method(node)
        if chooses:
            method = self._choose_method(node)
            self.choices.append(MethodChoice(node.op, node.type, method, node.location))
        tracer.strategy = Strategy(self._protocols.of(node.placement).costs, method)
        try:
            if chooses and method == "float" and not node.type.dtype.is_float:
                return _in_floats(node)
            return _by_definition(node, method)
        finally:
            tracer.strategy = outer

    def _choose_method(self, node: Node) -> str:
        """Return the method that the node or the target asks for, or else the one that is quickest on shares."""
        if node.type.dtype.is_float:
            return "float"
        asked: str | None = node.attributes.get("method") or self._target.methods.get(node.op)
        if asked:
            return asked
        if not node.placement.is_secret:  # a host chooses as shares would, so that both give the same results
            node = replace(node, placement=REFERENCE_PLACEMENT)
        constants = [fingerprint(each.attributes) if each.op == "constant" else None for each in node.inputs]
        types = [each.type for each in node.inputs]
        key = node.op, node.placement.kind, fingerprint(node.attributes), *types, *constants
        if key not in self._quickest:
            self._quickest[key] = min(("polynomial", "table"), key=partial(self._estimated_time, node))
        return self._quickest[key]

    def _estimated_time(self, node: Node, method: str) -> float:
        """Estimate the node's time under `method`, by legalizing a graph that has nothing else."""
        placement = node.placement
        inputs = [
            replace(each, placement=placement)
            if each.op == "constant"
            else Node("argument", (), {"name": str(number)}, each.type, placement, each.location)
            for number, each in enumerate(node.inputs)
        ]
        trial = replace(node, inputs=tuple(inputs), attributes={**node.attributes, "method": method})
        graph = Graph((*inputs, trial, Node("output", (trial,), {}, node.type, placement, node.location)))
        try:
            legal = Legalizer(self._target)(Rewritten.of(graph))
        except TraceError:  # if both methods fail, expanding the first raises the error again
            return math.inf
        return _nanoseconds(legal.graph, self._protocols.of(placement).costs)
