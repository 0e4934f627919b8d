"""Replays a graph in floats, in fixed point on Host, and on shares, and measures each op's range and error."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from moose_py.analysis.faults import bits_to_hold, computes
from moose_py.analysis.replay import ReplayFailure, Values, replay_until_fault
from moose_py.analysis.retarget import on_hosts
from moose_py.compiler.pipeline import simplify
from moose_py.debug.shadow import Shadow, distance
from moose_py.debug.subject import Subject, labelled_results
from moose_py.ir.dtypes import Type, text
from moose_py.ir.graph import Graph, Location, Node
from moose_py.ir.mapping import Rewritten, map_graph
from moose_py.ir.placements import Placement
from moose_runtime.errors import RefusedError
from moose_runtime.memory import memory_bytes

_LEAST_COPIES = 3  # of each result: in floats, on Host and on shares


@dataclass(frozen=True)
class OpMeasurement:
    """The range and the errors of one op.

    Errors are against Float@Host, as a fraction of max(1, |true value|). Past a fault they are None.
    """

    op: str
    type: Type
    placement: Placement
    location: Location
    origin: int  # the position in the logical graph of the op that the user wrote
    low: float | None  # the least of its values in floats
    high: float | None
    spare_bits: int | None  # of integer bits that the values leave unused; negative if they overflow
    error: float | None  # of Fixed@Host
    made: float | None  # by the op itself: against the op in floats, on the same rounded operands
    inherited: float | None  # from its operands: of the op in floats on the rounded operands
    secret_error: float | None  # of Fixed@Replicated


def _with_masks(graph: Graph) -> Rewritten:
    """Return the graph with the elements that an importer says do not matter set to zero, as a host sets them.

    An `assume` zeroes them in the clear and leaves them on shares, where they would look like errors. A `mask` zeroes
    them on both.
    """
    return map_graph(
        graph, lambda node, inputs: replace(node, op="mask" if node.op == "assume" else node.op, inputs=inputs)
    )


def _check_memory(nodes: Sequence[Node]) -> None:
    """Refuse at once if the values of these nodes cannot all be held."""
    needed = _LEAST_COPIES * sum(node.type.size * np.dtype(node.type.dtype.numpy_dtype).itemsize for node in nodes)
    if needed > (most := memory_bytes()):
        error = RefusedError(
            f"Comparing every op's result needs at least {needed >> 20:,} MB, and the limit is the {most >> 20:,} MB "
            "that this process can have. Give it a smaller sample."
        )
        error.where = str(max(nodes, key=lambda node: node.type.size).location)
        raise error


class Measurements:
    """The value of each op in `floats`, `on_host` and `on_shares`, and the `rows` that compare them.

    They are of the graph after the compiler's rewrites, since those decide which values exist.
    """

    def __init__(self, subject: Subject) -> None:
        simplified, data = simplify(subject.graph), subject.data
        self.graph, self.origins = simplified.graph, simplified.origins
        self.results = labelled_results(self.graph)
        ops = {node for node in self.graph.nodes if computes(node) and node.type.dtype != text}
        wanted = {*ops, *self.results.values()}
        self.nodes = [node for node in self.graph.nodes if node in wanted]
        _check_memory(self.nodes)

        self.shadow = Shadow(self.graph, self.nodes, data)  # a replay in floats, whose values can be replaced
        self.floats = self.shadow.values
        self.on_host, on_host_failure, _ = replay_until_fault(self.graph, self.nodes, data, on_hosts)
        # Shares cannot notice an overflow, so they compute only the nodes that Host has reached without one.
        self.on_shares, on_shares_failure, _ = replay_until_fault(self.graph, self.on_host, data)
        self.failure = on_host_failure or on_shares_failure
        # The values on shares, with zeros where Host has them for an `assume`. The results stay the true program's.
        self._comparable = self.on_shares
        if any(node.op == "assume" for node in self.graph.nodes):
            inner = [node for node in self.on_shares if node not in self.results.values()]
            self._comparable = self.on_shares | replay_until_fault(self.graph, inner, data, _with_masks).values
        from_rounded: Values = {}
        with suppress(ReplayFailure):  # floats may refuse what rounding let through, such as a singular matrix
            shadow = Shadow(self.graph, list(self.on_host), data) if self.failure else self.shadow
            from_rounded = shadow.after(self.on_host)
        self.rows = {node: self._row(node, from_rounded) for node in self.nodes if node in ops}

    def errors(self, values: Values) -> dict[str, float]:
        """Return the error in `values` of each result that both they and the floats have reached."""
        reached = {label: node for label, node in self.results.items() if node in values and node in self.floats}
        return {label: distance(values[node], self.floats[node]) for label, node in reached.items()}

    def _row(self, node: Node, from_rounded: Values) -> OpMeasurement:
        """Measure one op. `from_rounded` has what each op gives in floats, on the operands that fixed point gave."""
        true, dtype = self.floats.get(node), node.type.dtype
        low = high = spare = None
        if true is not None and (numbers := true[~np.isnan(true)]).size:
            low, high = float(numbers.min()), float(numbers.max())
            if dtype.is_fixedpoint and math.isfinite(magnitude := max(-low, high)):
                spare = dtype.integ - bits_to_hold(max(magnitude, 0.5))

        def between(a: Values, b: Values) -> float | None:
            reached = true is not None and node in self.on_host and node in a and node in b
            return distance(a[node], b[node], true) if reached else None

        error, secret_error = between(self.on_host, self.floats), between(self._comparable, self.floats)
        made, inherited = between(self.on_host, from_rounded), between(from_rounded, self.floats)
        which_op = node.op, node.type, node.placement, node.location, self.origins[node]
        return OpMeasurement(*which_op, low, high, spare, error, made, inherited, secret_error)
