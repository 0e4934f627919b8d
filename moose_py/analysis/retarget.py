"""The same graph on other placements, or in other dtypes."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import numpy as np

from moose_py.ir.dtypes import DType, float64
from moose_py.ir.graph import Graph, Node
from moose_py.ir.mapping import Rewritten
from moose_py.ir.ops import OPS, Trait
from moose_py.ir.placements import HostPlacement, Placement, stand_in
from moose_runtime.values import Array, Attributes

Place = Callable[[Placement], Placement]
Retype = Callable[[DType, Placement], DType]  # of a fixed dtype, on a placement of the source

# These work on the bits of a dtype, so their operands are cast back to it.
_ON_BITS = ("bits", "convert", "decrypt", "inject", "is_zero", "shift", "sign_bit")
_FEWEST_TELLING_BITS = 4  # of a fraction; with fewer, the last value of a range is a number that people write


def _end(dtype: DType) -> float:
    return math.ldexp(1 - 2.0 ** -min(dtype.integ + dtype.frac, 52), dtype.integ)


def infinities(node: Node) -> Array:
    """Where a constant is the last value of its range, which is how an imported module holds an infinity."""
    dtype = node.type.dtype
    if node.op != "constant" or not dtype.is_fixedpoint or dtype.frac < _FEWEST_TELLING_BITS:
        return np.array(False)
    return np.asarray(np.abs(node.attributes["value"]) == _end(dtype))


def is_rigid(node: Node, in_floats: bool = False) -> bool:
    """Whether the op has a meaning only in the dtype that it was traced in."""
    if node.op == "piecewise":  # which was fitted for that dtype
        return not in_floats or node.attributes["pieces"] is None
    return node.has(Trait.ON_SHARES) or node.op in _ON_BITS or node.op.startswith("ring_")


class _Retargeter:
    def __init__(self, graph: Graph, place: Place, retype: Retype) -> None:
        self.origins: dict[Node, int] = {}
        self._place, self._retype = place, retype
        self._new: dict[Node, Node] = {}
        self._brought: dict[tuple[Node, DType, Placement], Node] = {}
        for self._origin, self._source in enumerate(graph.nodes):
            self._new[self._source] = self._rebuilt(self._source)

    def _add(self, op: str, inputs: Sequence[Node], attributes: Attributes, placement: Placement) -> Node:
        result = OPS[op].infer([each.type for each in inputs], attributes, placement)
        node = Node(op, tuple(inputs), attributes, result, placement, self._source.location)
        self.origins[node] = self._origin
        return node

    def _cast(self, x: Node, dtype: DType) -> Node:
        return x if x.type.dtype == dtype else self._add("cast", [x], {"dtype": dtype}, x.placement)

    def _bring(self, x: Node, dtype: DType, placement: Placement) -> Node:
        """Floats cannot be shared, so they are encoded before a move and decoded after it."""
        if (key := (x, dtype, placement)) not in self._brought:
            x = self._cast(x, dtype) if x.type.dtype.is_float else x
            x = x if x.placement == placement else self._add("move", [x], {}, placement)
            self._brought[key] = self._cast(x, dtype)
        return self._brought[key]

    def _rebuilt(self, node: Node) -> Node:
        def wanted(dtype: DType) -> DType:
            new = self._retype(dtype, node.placement) if dtype.is_fixedpoint else dtype
            return dtype if is_rigid(node, new.is_float) else new

        # The players' storage holds shares, wherever the rest of their placement goes.
        placement = node.placement if node.has(Trait.ON_SHARES) else self._place(node.placement)
        inputs = [self._bring(self._new[each], wanted(each.type.dtype), placement) for each in node.inputs]
        if node.op == "move":
            return inputs[0]
        if node.op == "cast":
            return self._cast(inputs[0], wanted(node.type.dtype))
        attributes = {key: wanted(each) if isinstance(each, DType) else each for key, each in node.attributes.items()}
        if (dtype := wanted(node.type.dtype)).is_fixedpoint and (ends := infinities(node)).any():
            value = node.attributes["value"]
            attributes["value"] = np.where(ends, np.copysign(_end(dtype), value), value)
        return self._add(node.op, inputs, attributes, placement)


def _rebuilt(graph: Graph, place: Place, retype: Retype) -> Rewritten:
    origins = _Retargeter(graph, place, retype).origins
    return Rewritten(replace(graph, nodes=tuple(origins)), origins)


def on_hosts(graph: Graph, in_floats: bool = False, names: Collection[str] | None = None) -> Rewritten:
    """With a host in the place of each Replicated and Mirrored placement, or of those with these `names`.

    Each gets a host of its own, so the moves stay where they were, and the compiler makes the same rewrites.
    """

    def is_chosen(placement: Placement) -> bool:
        return names is None or placement.name in names

    return _rebuilt(
        graph,
        lambda each: stand_in(each.name) if is_chosen(each) and not isinstance(each, HostPlacement) else each,
        lambda dtype, placement: float64 if in_floats and is_chosen(placement) else dtype,
    )


def retyped(graph: Graph, old: Collection[DType], new: DType) -> Rewritten:
    return _rebuilt(graph, lambda each: each, lambda dtype, _: new if dtype in old else dtype)
