"""Keeps the checks of a host away from values that a `where` throws away.

JAX computes both sides of `where(x > 0, log(x), 0)` and counts on a NaN doing no harm. On shares it does none. In the
clear the logarithm would be an error, so there its operand is replaced wherever the result will not be chosen.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from moose_py import ops
from moose_py.dsl.movement import concatenate, reshape
from moose_py.dsl.tensor import Tensor
from moose_py.dsl.tracer import current_tracer
from moose_py.fixedpoint import primitives
from moose_py.frontends.stablehlo import infinities
from moose_py.frontends.stablehlo.extended import Extended, ExtendedOp, of_constant, returned
from moose_py.frontends.stablehlo.simplification import again, is_elementwise
from moose_py.frontends.stablehlo.sketch import in_order, is_factor, is_ordinary, known, public
from moose_py.ir.dtypes import bool_
from moose_py.ir.graph import Node
from moose_runtime.values import Shape

# Ops that can fail, with the operand for which 1 is harmless and 0 is not.
_FALLIBLE = {"div": 1, "remainder": 1, "log": 0, "log2": 0, "sqrt": 0, "rsqrt": 0, "power": 0}
_FALLIBLE |= dict.fromkeys(["add", "sub", "mul", "matmul", "sum", "cumsum", "prod", "var"], -1)
_FALLIBLE |= dict.fromkeys(["exp", "exp2", "expm1", "log1p", "cast"], -1)
_COMPARISONS = ("less", "less_equal", "equal")


@dataclass(frozen=True, eq=False)
class _Guard:
    """A value matters only where `condition` is `wanted`, and the guard around this one holds."""

    outer: _Guard | None
    condition: Node
    wanted: bool

    @cached_property
    def depth(self) -> int:
        return 1 + (self.outer.depth if self.outer else 0)

    @cached_property
    def is_scalar(self) -> bool:
        return self.condition.type.size == 1 and (self.outer is None or self.outer.is_scalar)


def _covers(shape: Shape, inner: Shape) -> bool:
    return len(inner) <= len(shape) and all(n in (1, full) for n, full in zip(inner[::-1], shape[::-1], strict=False))


class _Guards:
    def __init__(self, nodes: Sequence[Node], roots: Sequence[Node]) -> None:
        self._made: dict[tuple[_Guard | None, Node, bool], _Guard] = {}
        self.of: dict[Node, _Guard | None] = dict.fromkeys(roots)
        for node in reversed(nodes):
            for position, operand in enumerate(node.inputs):
                guard = self.on(node, position)
                self.of[operand] = self._common(self.of.get(operand, guard), guard)

    def _within(self, outer: _Guard | None, condition: Node, wanted: bool) -> _Guard:
        guard = self._made.setdefault((outer, condition, wanted), _Guard(outer, condition, wanted))
        _ = guard.depth, guard.is_scalar  # now, while the outer one's are known and no recursion is needed
        return guard

    def _chained(self, outer: _Guard | None, innermost_first: list[_Guard]) -> _Guard | None:
        for each in reversed(innermost_first):
            outer = self._within(outer, each.condition, each.wanted)
        return outer

    def _common(self, a: _Guard | None, b: _Guard | None) -> _Guard | None:
        """The conditions that both have."""
        of_a, of_b = [], set()
        while a is not b:
            if a is not None and (b is None or a.depth >= b.depth):
                of_a.append(a)
                a = a.outer
            elif b is not None:
                of_b.add((b.condition, b.wanted))
                b = b.outer
        return self._chained(a, [each for each in of_a if (each.condition, each.wanted) in of_b])

    def on(self, node: Node, position: int) -> _Guard | None:
        """Under which an operand matters to this node. Only its conditions that line up with the operand count."""
        guard, operand = self.of[node], node.inputs[position]
        if node.op == "where" and position:
            guard = self._within(guard, node.inputs[0], position == 1)
        lined_up, kept = is_elementwise(node), []
        while guard is not None and not guard.is_scalar:
            of = guard.condition.type
            kept += [guard] if of.size == 1 or (lined_up and _covers(operand.type.shape, of.shape)) else []
            guard = guard.outer
        return self._chained(guard, kept)


class _Pass:
    def __init__(self, roots: Sequence[Node]) -> None:
        self.nodes = in_order(roots)
        self.guards = _Guards(self.nodes, roots)
        self.values: dict[Node, Tensor | Extended] = {}
        self._flags: dict[_Guard | None, Tensor] = {None: public(True, bool_)}

    def matters(self, guard: _Guard | None) -> Tensor:
        pending, outer = [], guard
        while outer is not None and outer not in self._flags:
            pending.append(outer)
            outer = outer.outer
        for each in reversed(pending):
            flag = self.values[each.condition]
            flag = reshape(flag, ()) if isinstance(flag, Tensor) and flag.size == 1 else flag
            self._flags[each] = ops.logical_and(self._flags[each.outer], flag if each.wanted else ops.logical_not(flag))
        return self._flags[guard]

    def _harmless(self, node: Node, position: int, x: Tensor) -> Tensor:
        guard, source, needs_one = self.guards.on(node, position), node.inputs[position], _FALLIBLE[node.op] == position
        if guard is None or not x.dtype.is_fixedpoint or known(x) is not None:
            return x
        if self.guards.of[source] is guard and source.op in _FALLIBLE and (not needs_one or source.op == "sqrt"):
            return x  # its own operands have been replaced
        matters = self.matters(guard)
        if known(matters) is not None:
            return ops.where(matters, x, int(needs_one))
        return primitives.assume(x - 1, matters) + 1 if needs_one else primitives.assume(x, matters)

    def value(self, node: Node) -> Tensor | Extended:
        if not node.inputs:
            return Tensor(node) if is_ordinary(node) or node.type.dtype.is_float else of_constant(node)
        operands = [Tensor(each) if is_factor(node, at) else self.values[each] for at, each in enumerate(node.inputs)]

        def ordinary(*inputs: Tensor) -> Tensor:
            if node.op == "require":
                return again(node, inputs[0], ops.logical_or(inputs[1], ops.logical_not(self.matters(guard))))
            if node.op in _FALLIBLE:
                inputs = tuple(self._harmless(node, position, x) for position, x in enumerate(inputs))
            return again(node, *inputs)

        guard = self.guards.of[node]
        if all(isinstance(x, Tensor) for x in operands):
            return ordinary(*operands)  # type: ignore[arg-type]
        return infinities.applied(ExtendedOp(node, ordinary, self.matters(guard)), operands)


def _checks(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if node.op == "require"]


def passes_checks(results: Sequence[Tensor]) -> Tensor:
    """Whether a host would let these results through, as far as the importer's own checks go."""
    conditions = dict.fromkeys(check.inputs[1] for check in _checks(in_order(x.node for x in results)))
    flags = [reshape(Tensor(each), (each.type.size,)) for each in conditions]
    return ops.all(concatenate(flags)) if flags else public(True, bool_)


def made_finite(results: Sequence[Tensor]) -> list[Tensor]:
    """The same results of the current sketch, from no value that fixed point cannot hold."""
    roots, sketch = [x.node for x in results], current_tracer()
    work = _Pass(roots)
    for node in work.nodes:
        with sketch.at(node.location):
            work.values[node] = work.value(node)
    finished = []
    for node in roots:
        with sketch.at(node.location):
            finished.append(returned(work.values[node]))
    # A test such as `isinf` reads the flags alone, and would drop the check that they were not lost on the way.
    kept = set(in_order(x.node for x in finished))
    tested = [work.values[x] for node in work.nodes if node.op in _COMPARISONS for x in node.inputs]
    for check in _checks(in_order((x if isinstance(x, Tensor) else x.value).node for x in tested)):
        if check not in kept and check.attributes["overflow"]:
            with sketch.at(check.location):
                finished[0] = again(check, finished[0], ops.all(Tensor(check.inputs[1])))
    return finished
