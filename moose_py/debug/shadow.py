"""A graph in floats, in which the result of any op can be replaced by the one that fixed point gave.

With none replaced it is Float@Host. With all replaced, each op works exactly on rounded operands, which separates the
error that it inherits from the error that it makes. With the first few replaced, it shows what harm they do.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from moose_py.analysis.replay import Replay, Values
from moose_py.client.faults import in_floats
from moose_py.ir.dtypes import bool_, float64
from moose_py.ir.graph import Graph, Node
from moose_py.ir.mapping import Rewritten
from moose_py.ir.placements import OBSERVER
from moose_py.ir.types import Type
from moose_runtime.values import Array


def distance(value: Array, other: Array, true: Array | None = None) -> float:
    """The largest difference, as a fraction of max(1, |true value|). A NaN is infinitely far from any number."""
    with np.errstate(all="ignore"):
        a, b = value.astype(np.float64), other.astype(np.float64)
        scale = np.fmax(np.abs(b if true is None else true.astype(np.float64)), 1)
        gaps = np.nan_to_num(np.abs(a - b) / scale, nan=np.inf, posinf=np.inf)
        return float(np.max(gaps, initial=0, where=(a != b) & ~(np.isnan(a) & np.isnan(b))))


class Shadow:
    def __init__(self, graph: Graph, nodes: Sequence[Node], trial: Replay) -> None:
        self._names = {node: f"{OBSERVER.name}/{number}" for number, node in enumerate(nodes)}
        unused = self._arguments({node: np.broadcast_to(False, node.type.shape) for node in nodes}, False)
        attempt = replace(trial, arguments={**trial.arguments, **unused}).as_far_as_possible(graph, nodes, self._change)
        self.values, self.failure, self._run = attempt

    def _arguments(self, given: Values, used: bool) -> dict[str, Array]:
        values = {self._names[node]: value for node, value in given.items()}
        return values | {f"{name} is used": np.array(used) for name in values}

    def after(self, given: Values) -> Values:
        """What each op gives, where its operands are those `given`, or follow from them."""
        return self._run(**self._arguments(given, True))

    def _switch(self, name: str, node: Node) -> list[Node]:
        def made(op: str, result: Type, *inputs: Node, **attributes: object) -> Node:
            return replace(node, op=op, inputs=inputs, attributes=attributes, type=result)

        outer = node.type._replace(dtype=float64) if node.type.dtype.is_fixedpoint else node.type
        used = made("argument", Type(bool_, ()), name=f"{name} is used", dtype=bool_, shape=())
        given = made("argument", outer, name=name, **outer._asdict())
        cast = made("cast", node.type, given, dtype=node.type.dtype)
        return [used, given, cast, made("where", node.type, used, cast, node)]

    def _change(self, graph: Graph) -> Rewritten:
        own, passed_on, positions = dict[Node, Node](), dict[Node, Node](), dict[Node, int]()
        for position, node in enumerate(graph.nodes):
            operands = own if node.placement == OBSERVER else passed_on
            own[node] = replace(node, inputs=tuple(operands[each] for each in node.inputs))
            added = [own[node], *(self._switch(self._names[node], own[node]) if node in self._names else ())]
            passed_on[node] = added[-1]
            positions.update(dict.fromkeys(added, position))
        floats, sources = in_floats(replace(graph, nodes=tuple(positions))), list(positions.values())
        return Rewritten(floats.graph, {node: sources[origin] for node, origin in floats.origins.items()})
