"""Looking into an overflow or a domain error: which op, what value, and a dtype in which that op succeeds.

A failed check knows only the inner step that it guards. The op's own operands say more, and the local runtime has them.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from moose_py.analysis.replay import Change, Replay, ReplayFailure
from moose_py.analysis.retarget import is_rigid, on_hosts, retyped
from moose_py.compiler.pipeline import simplify
from moose_py.ir import dtypes
from moose_py.ir.dtypes import DType, fixed, float64
from moose_py.ir.graph import Graph, Node
from moose_py.ir.mapping import Rewritten
from moose_py.ir.ops import Trait
from moose_py.ir.placements import OBSERVER, stand_in
from moose_runtime.errors import DomainError, MooseError, holds_it, wider_dtypes
from moose_runtime.values import Array

in_floats: Change = partial(on_hosts, in_floats=True)

_BENCH = stand_in("moose.bench")
_CHECKS = ("admit", "move", "require")  # which compute nothing, and so cannot be the cause
_UNCHECKED = {"argument", "assume", "constant", "load", "move"}
_MORE_BITS = (0, 1, 2, 4, 8, 16, 32)  # than the result needs, which are tried for the inner steps
_INTEGERS = (dtypes.int16, dtypes.int32, dtypes.int64, dtypes.uint64)


def largest(x: Array) -> float:
    """The largest magnitude, leaving out NaN."""
    return float(np.nanmax(np.abs(x.astype(np.float64)), initial=0))


def bits_to_hold(magnitude: float) -> int:
    return math.frexp(magnitude)[1]


def _index(where: Array) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(np.argmax(where), where.shape)))


def _at(index: tuple[int, ...]) -> str:
    return f" at index {index}" if index else ""


@dataclass(frozen=True)
class _FailedOp:
    """One op by itself, with the operands that it failed on."""

    node: Node
    operands: Sequence[Array]
    trial: Replay

    @property
    def dtype(self) -> DType:
        return next(each.type.dtype for each in (self.node, *self.node.inputs) if each.type.dtype.is_fixedpoint)

    def result(self, change: Change, operands: Sequence[Array] | None = None) -> Array:
        nodes, inputs = list[Node](), list[Node]()
        for number, each in enumerate(self.node.inputs):
            x = replace(each, placement=_BENCH)
            if each.op != "constant":
                given = each.type._replace(dtype=float64) if each.type.dtype.is_fixedpoint else each.type
                x = Node("argument", (), {"name": str(number), **given._asdict()}, given, _BENCH, each.location)
                if given != each.type:
                    nodes.append(x)
                    x = Node("cast", (x,), {"dtype": each.type.dtype}, each.type, _BENCH, each.location)
            nodes.append(x)
            inputs.append(x)
        alone = replace(self.node, inputs=tuple(inputs), placement=_BENCH)
        arguments = {str(number): each for number, each in enumerate(operands or self.operands)}
        return self.trial.prepare(Graph((*nodes, alone)), [alone], change)(**arguments)[alone]

    def advice(self, candidates: Iterable[tuple[int, int]], operands: Sequence[Array] | None = None) -> str | None:
        """The first of the dtypes in which the op is seen to succeed."""
        for integ, frac in candidates:
            with suppress(ReplayFailure, MooseError):
                self.result(partial(retyped, old=[self.dtype], new=fixed(integ, frac)), operands)
                return holds_it(integ, frac)
        return None


def _overflow(op: _FailedOp, name: str) -> str | None:
    dtype = op.node.type.dtype
    if dtype.is_integer and op.node.op == "cast":
        low, high = (int(each) for each in (op.operands[0].min(), op.operands[0].max()))
        holding = (each for each in _INTEGERS if np.iinfo(each.name).min <= low and high <= np.iinfo(each.name).max)
        return f"In `{name}`, the values run from {low} to {high}. {next(holding, 'No integer dtype')} holds them."
    result = op.result(in_floats)
    if not np.isfinite(result).all():
        return (
            f"In `{name}`, a value{_at(_index(~np.isfinite(result)))} is NaN or infinite, which no fixed dtype holds."
        )
    magnitude, integ = largest(result), op.dtype.integ
    least = max(bits_to_hold(magnitude), integ + 1)
    advice = op.advice(each for more in _MORE_BITS for each in wider_dtypes(least + more, op.dtype.frac))
    advice = advice or "No fixed dtype holds it, so scale it down first."
    if magnitude >= 2**integ:
        return f"In `{name}`, the largest magnitude is {magnitude:.6g}. {advice}"
    operands = max(map(largest, op.operands), default=0)
    return (
        f"In `{name}`, an inner step overflows: the operands reach {operands:.6g}, and the result only "
        f"{magnitude:.6g}. {advice}"
    )


def _undefined(op: _FailedOp, name: str, graph: Graph) -> str | None:
    undefined = ~np.isfinite(op.result(in_floats))
    if not undefined.any() or np.broadcast_shapes(*(each.shape for each in op.operands)) != undefined.shape:
        return None
    index = _index(undefined)

    def there(operands: Sequence[Array]) -> str:
        return " and ".join(f"{np.broadcast_to(each, undefined.shape)[index]:.6g}" for each in operands)

    found = f"`{name}` is given {there(op.operands)}{_at(index)}."
    true = _operands(op.node, graph, op.trial, in_floats)
    if not np.isfinite(result := op.result(in_floats, true)).all():
        return f"{found} The op is undefined in floats too, so no dtype helps."
    smallest = min(np.min(np.abs(each), initial=1, where=each != 0) for each in true)
    integ = max(bits_to_hold(largest(result)), op.dtype.integ)
    frac = max(8 - bits_to_hold(smallest), op.dtype.frac + 4)
    advice = op.advice(wider_dtypes(integ, frac)[-1:], true) or "No fixed dtype holds it, so scale it up first."
    return f"{found} In floats that is {there(true)}, so rounding is the cause. {advice}"


def _operands(node: Node, graph: Graph, trial: Replay, change: Change) -> list[Array]:
    values = trial.prepare(graph, [each for each in node.inputs if each.op != "constant"], change)()
    return [each.attributes["value"] if each.op == "constant" else values[each] for each in node.inputs]


def _remarks(node: Node, graph: Graph, error: MooseError) -> list[str]:
    """On a value that may never reach a result."""
    later, chosen = {node}, False
    for each in graph.nodes:
        if not later.isdisjoint(each.inputs):
            later.add(each)
            chosen |= each.op == "where" and not later.isdisjoint(each.inputs[1:])
    if not any(each.has(Trait.EFFECT) and each.placement != OBSERVER for each in later):
        return ["Only a watch needs this value, so without the watch it is not computed."]
    if chosen and isinstance(error, DomainError):
        return [
            "If a later `where` discards that element, shares are unharmed. To check the ops after it, guard the "
            "operand and not the result, as in `pm.log(pm.where(x > 0, x, 1))`."
        ]
    return []


def _last_before(simplified: Rewritten, origin: int) -> list[Node]:
    """Return as few values in the clear as it takes to run every check that comes before the user's node `origin`."""
    last, needed = list[Node](), set[Node]()
    for node in reversed(simplified.graph.nodes):
        is_checked = (
            node.op not in _UNCHECKED
            and not node.has(Trait.MOVEMENT)
            and not node.has(Trait.EFFECT)
            and not node.placement.is_secret
        )
        if is_checked and node not in needed and simplified.origins[node] < origin:
            last.append(node)
            needed.add(node)
        if node in needed:
            needed.update(node.inputs)
    return last


def first_error(error: MooseError, graph: Graph, trial: Replay) -> MooseError:
    """Return the error of the first op in `graph` that fails. A run meets faults in the order of its schedule."""
    with suppress(MooseError):
        simplified = simplify(graph)
        while error.origin is not None:
            try:
                trial.prepare(simplified.graph, _last_before(simplified, error.origin))()
                break
            except ReplayFailure as earlier:
                error = earlier.error
                error.origin = simplified.origins[earlier.node]
    return error


def explain(error: MooseError, graph: Graph, trial: Replay) -> None:
    """Add to the error of a run of `graph`, on the same data. What the data shows stays in its private part."""
    if error.origin is None or (node := graph.nodes[error.origin]).op in _CHECKS:
        return
    name, found, remarks = node.op, None, _remarks(node, graph, error)
    if not is_rigid(node) and any(each.type.dtype.is_fixedpoint for each in (node, *node.inputs)):
        with suppress(ReplayFailure, MooseError):
            simplified = simplify(graph)
            parts = [each for each in simplified.graph.nodes if simplified.origins[each] == error.origin]
            if len(parts) == 1:  # a rewrite may have done away with the operands that the user wrote
                node, graph = parts[0], simplified.graph
            op = _FailedOp(node, _operands(node, graph, trial, on_hosts), trial)
            found = _undefined(op, name, graph) if isinstance(error, DomainError) else _overflow(op, name)
    error.private = " ".join([found or f"The op is `{name}`. {error.private}".strip(), *remarks])
