"""Replaces every op by its definition, until only primitives and NumPy's own kernels are left."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from moose_py.compiler.passes.folding import FOLDING
from moose_py.compiler.passes.rewriter import rewrite
from moose_py.compiler.passes.sums_of_products import FUSION
from moose_py.compiler.target import NETWORKS, Target
from moose_py.dsl.tensor import Tensor, emit
from moose_py.errors import TraceError
from moose_py.fixedpoint.approximation import MOST_TABULATED_BITS, current_method, tabulate, using
from moose_py.fixedpoint.arithmetic import size_of
from moose_py.fixedpoint.tournament import rounds_worth
from moose_py.ir.dtypes import float64
from moose_py.ir.graph import Graph, Location, Node, fingerprint
from moose_py.ir.mapping import Rewritten
from moose_py.ir.ops import OPS
from moose_py.ir.placements import HostPlacement, ReplicatedPlacement
from moose_py.ir.types import Type
from moose_py.protocols.replicated import costs

_SHARES = ReplicatedPlacement("shares", tuple(map(HostPlacement, "abc")))


class MethodChoice(NamedTuple):
    """How one nonlinear op is computed."""

    op: str
    type: Type
    method: str
    location: Location

    def __str__(self) -> str:
        return f"{self.op} on {self.type}: {self.method}"


def _runs_natively(node: Node) -> bool:
    return (
        OPS[node.op].kernel is not None
        and not node.placement.is_secret
        and not any(each.type.dtype.is_fixedpoint for each in (node, *node.inputs))
    )


def _in_floats(node: Node) -> Tensor:
    if node.placement.is_secret or not node.type.dtype.is_fixedpoint:
        raise TraceError(
            f'method="float" needs fixed-point values in the clear, and `{node.op}` is on {node.placement}.'
        )
    floats = [emit("cast", Tensor(each), dtype=float64) for each in node.inputs]
    return emit("cast", emit(node.op, *floats, **node.options), dtype=node.type.dtype)


def _expanded(node: Node, method: str | None) -> Tensor:
    op, operands = OPS[node.op], [Tensor(each) for each in node.inputs]
    definition: Any = op.floats if op.floats and node.type.dtype.is_float else op.definition
    with using(method):
        if method == "table" and op.exact and size_of(node.type.dtype) <= MOST_TABULATED_BITS:
            return tabulate(partial(op.exact, **node.options), *operands)
        result: Tensor = definition(*operands, **node.options)
        return result


class Legalizer:
    def __init__(self, target: Target) -> None:
        self.choices: list[MethodChoice] = []
        self._target = target
        self._cheapest: dict[Hashable, str] = {}

    def __call__(self, source: Rewritten) -> Rewritten:
        with rounds_worth(NETWORKS[self._target.network].bytes_per_round):
            return rewrite(rewrite(source, [*FOLDING, self._definition]), FUSION)

    def _definition(self, node: Node) -> Tensor | None:
        op, method = OPS[node.op], current_method()
        if op.nonlinear and method is None and not (node.op == "power" and node.type.dtype.is_integer):
            asked = node.attributes.get("method") or self._target.methods.get(node.op)
            method = "float" if node.type.dtype.is_float else asked or self._choose(node)
            self.choices.append(MethodChoice(node.op, node.type, method, node.location))
            if method == "float" and not node.type.dtype.is_float:
                with using(method):
                    return _in_floats(node)
        return None if op.definition is None or _runs_natively(node) else _expanded(node, method)

    def _choose(self, node: Node) -> str:
        """The method that is quickest on shares, wherever the node is, so that a host follows the same steps."""
        operands = [(each.type, each.op == "constant" and fingerprint(each.attributes)) for each in node.inputs]
        if (key := (node.op, fingerprint(node.attributes), *operands)) not in self._cheapest:
            self._cheapest[key] = min(("polynomial", "table"), key=partial(self._time, node))
        return self._cheapest[key]

    def _time(self, node: Node, method: str) -> float:
        inputs = [
            replace(each, placement=_SHARES)
            if each.op == "constant"
            else Node("argument", (), {"name": str(number)}, each.type, _SHARES, each.location)
            for number, each in enumerate(node.inputs)
        ]
        trial = replace(node, inputs=tuple(inputs), attributes={**node.attributes, "method": method}, placement=_SHARES)
        graph = Graph((*inputs, trial, Node("output", (trial,), {}, node.type, _SHARES, node.location)))
        try:
            return costs.nanoseconds(Legalizer(self._target)(Rewritten.of(graph)).graph, self._target)
        except TraceError:  # if both fail, expanding the first raises the error again
            return float("inf")
