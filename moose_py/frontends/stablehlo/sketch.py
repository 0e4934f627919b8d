"""A graph of DSL ops apart from the user's, in which public values are worked out as soon as they arise.

Loops need that to know when they end. And since equal nodes are merged, a pattern can compare them by identity.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from moose_py.dsl.movement import broadcast_to
from moose_py.dsl.tensor import Tensor, emit, here
from moose_py.dsl.tracer import Tracer, current_tracer
from moose_py.frontends.stablehlo.syntax import MOST_ELEMENTS, check_size
from moose_py.ir.dtypes import DType
from moose_py.ir.graph import Location, Node, fingerprint
from moose_py.ir.placements import get_current_placement
from moose_py.ir.types import Type
from moose_runtime.values import Array

# Returns a tensor that broadcasts to stand for the node, or None if it does not match.
Pattern = Callable[[Node], Tensor | None]

# A product with a constant beyond the range makes a mask, if that is as large as masks are.
_LEAST_MASK, _LEAST_MASK_IN_AN_ARRAY = 1e4, 1e9


class Sketch(Tracer):
    def __init__(self, patterns: Sequence[Pattern]) -> None:
        super().__init__()
        self.unbounded: set[Node] = set()  # in fixed point, but perhaps infinite, NaN or beyond the range
        self._patterns = patterns
        self._seen: dict[Hashable, Node] = {}

    def record(self, node: Node) -> Node:
        if (key := (node.op, node.inputs, fingerprint(node.attributes))) not in self._seen:
            self._seen[key] = self._rewritten(node)
        return self._seen[key]

    def _rewritten(self, node: Node) -> Node:
        check_size("A step of this op", node.type.shape, MOST_ELEMENTS)
        for pattern in self._patterns:
            if (result := pattern(node)) is not None:
                return broadcast_to(result, node.type.shape).node
        if node.type.dtype.is_fixedpoint and self._is_unbounded(node):
            self.unbounded.add(node)
        return super().record(node)

    def _is_unbounded(self, node: Node) -> bool:
        if node.op == "constant":
            return not (np.abs(node.attributes["value"]) < 2.0**node.type.dtype.integ).all()
        sources = (each for at, each in enumerate(node.inputs) if each in self.unbounded and not is_factor(node, at))
        return node.op != "softmax" and any(sources)


def is_factor(node: Node, position: int) -> bool:
    """Whether an operand is a constant that a product or a quotient takes as it is, even from beyond the range."""
    if (node.op != "mul" and (node.op, position) != ("div", 1)) or (value := known(node.inputs[position])) is None:
        return False
    limit = _LEAST_MASK_IN_AN_ARRAY if node.op == "mul" else math.inf
    if node.op == "mul" and node.type.dtype.is_fixedpoint and number(node.inputs[position]) is not None:
        limit = min(limit, max(_LEAST_MASK, 2.0**node.type.dtype.integ))
    return bool((np.abs(value) < limit).all())


def is_ordinary(x: Tensor | Node) -> bool:
    """Whether all its values are numbers within the range of its dtype."""
    node, sketch = x.node if isinstance(x, Tensor) else x, current_tracer()
    return not node.type.dtype.is_float and isinstance(sketch, Sketch) and node not in sketch.unbounded


def unbroadcast(node: Node) -> Node:
    return node.inputs[0] if node.op == "broadcast_to" else node


def known(x: Tensor | Node) -> Array | None:
    """The values, if they are public."""
    node = x.node if isinstance(x, Tensor) else x
    source = unbroadcast(node)
    return np.broadcast_to(source.attributes["value"], node.type.shape) if source.op == "constant" else None


def number(x: Tensor | Node) -> Any:
    """The value of all elements, if they have the same public one."""
    source = unbroadcast(x.node if isinstance(x, Tensor) else x)
    return source.attributes["value"].item() if source.op == "constant" and source.type.size == 1 else None


def public(value: Any, dtype: DType) -> Tensor:
    """A constant, which may be infinite, and takes no memory along the axes that it is broadcast over."""
    value = np.asarray(value)
    distinct = value[(*(slice(None) if stride else slice(1) for stride in value.strides), ...)]
    with np.errstate(all="ignore"):
        array = np.array(distinct, dtype.numpy_dtype, order="C")
    array.flags.writeable = False
    return broadcast_to(emit("constant", value=array, dtype=dtype), value.shape)


def placeholder(of: Type) -> Tensor:
    """A value that is equal to no other."""
    sketch = current_tracer()
    attributes = {"name": str(len(sketch.nodes))}
    return Tensor(sketch.record(Node("argument", (), attributes, of, get_current_placement(), Location())))


def in_order(roots: Iterable[Node]) -> list[Node]:
    """What the roots depend on, depth first: so the condition of a `where` comes before all of its branches."""
    done: dict[Node, None] = {}
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        node, ready = pending.pop()
        if ready:
            done[node] = None
        elif node not in done:
            pending += [(node, True), *((each, False) for each in reversed(node.inputs))]
    return list(done)


def copied(results: Sequence[Tensor], arguments: Mapping[Node, Tensor]) -> list[Tensor]:
    """Emit a sketch's results in the user's graph."""
    nodes, tracer, new = in_order(x.node for x in results), current_tracer(), dict(arguments)
    uses = Counter([*(each for node in nodes for each in node.inputs), *(x.node for x in results)])
    # A loop that stacks its results joins them one by one, which would copy the first n times.
    spliced = {
        each
        for node in nodes
        for each in node.inputs
        if node.op == each.op == "concatenate" and node.attributes == each.attributes and uses[each] == 1
    }
    for node in nodes:
        if node not in new and node not in spliced:
            operands, pending = [], list(reversed(node.inputs))
            while pending:
                if (each := pending.pop()) in spliced:
                    pending += reversed(each.inputs)
                else:
                    operands.append(new[each])
            with tracer.at(node.location):
                new[node] = emit(node.op, *operands, **node.attributes)
    return [here(new[x.node]) for x in results]
