"""Moving placements to Host, with no change to the user's code."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, overload
from weakref import WeakKeyDictionary, WeakSet

from moose_py.analysis.retarget import on_hosts
from moose_py.artifacts.program import Program, compile_program
from moose_py.client.local import LocalMooseRuntime, LocalResult
from moose_py.client.runtime import CLIENT, as_computation
from moose_py.compiler.target import Target
from moose_py.dsl.computation import Computation, RoleMap
from moose_py.dsl.tracer import Count, Describe, is_tracing, nothing_counted, nothing_stored
from moose_py.dsl.watches import Watched
from moose_py.errors import TraceError
from moose_py.ir.graph import Graph
from moose_py.ir.placements import HostPlacement, Placement, stand_in
from moose_runtime.errors import ConfigurationError

Numbers = Literal["fixed", "float"]
Placements = str | Placement | Iterable[str | Placement] | None


@dataclass(frozen=True)
class _Move:
    in_floats: bool
    names: frozenset[str] | None

    @classmethod
    def of(cls, numbers: Numbers, placements: Placements) -> _Move:
        if numbers not in ("fixed", "float"):
            raise ConfigurationError(f'numbers is "fixed" or "float", not {numbers!r}.')
        if placements is None:
            return cls(numbers == "float", None)
        listed = [placements] if isinstance(placements, str) or not isinstance(placements, Iterable) else [*placements]
        if not listed or not all(isinstance(each, str | Placement) for each in listed):
            raise ConfigurationError(f"placements= takes some placements or their names, not {placements!r}.")
        return cls(numbers == "float", frozenset(each if isinstance(each, str) else each.name for each in listed))

    def changes(self, graph: Graph) -> bool:
        is_fixed = any(node.type.dtype.is_fixedpoint for node in graph.nodes)
        return (self.in_floats and is_fixed) or not all(isinstance(each, HostPlacement) for each in graph.placements)

    def part(self, graph: Graph) -> Graph:
        return on_hosts(graph, self.in_floats, self.names).graph

    def whole(self, graph: Graph) -> Graph:
        movable = [each.name for each in graph.placements if not isinstance(each, HostPlacement)]
        missing = (self.names or frozenset[str]()) - set(movable)
        if unknown := sorted(name for name in missing if stand_in(name) not in graph.placements):
            raise TraceError(
                f"The computation has no Replicated or Mirrored placement called {' or '.join(unknown)}. "
                f"It has {', '.join(movable) or 'none'}."
            )
        moved = self.part(graph)
        return Watched.of(moved, self.part(graph.watching)) if isinstance(graph, Watched) else moved

    def program(self, program: Program) -> Program:
        return compile_program(self.whole(program.logical), program.target)


class _HostedComputation(Computation):
    def __init__(self, source: Computation, move: _Move) -> None:
        vars(self).update(vars(source))  # and not `source` itself, which a runtime's cache refers to weakly
        self._moves: tuple[_Move, ...] = (*getattr(source, "_moves", ()), move)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        if is_tracing():
            raise TraceError("A moved computation cannot be part of another. Give the outer one to `on_host`.")
        return super().__call__(*arguments, **named)

    def with_role_map(self, role_map: RoleMap) -> Computation:
        moved = super().with_role_map(role_map)
        for move in self._moves:
            moved = _HostedComputation(moved, move)
        return moved

    def trace(
        self,
        abstract: Sequence[Any],
        describe: Describe = nothing_stored,
        count: Count = nothing_counted,
        caller: str = CLIENT,
    ) -> Graph:
        def counted(stage: Graph) -> int:
            for move in self._moves:
                stage = move.part(stage)
            return count(stage)

        graph = super().trace(abstract, describe, counted, caller)
        for move in self._moves:
            graph = move.whole(graph)
        return graph


@overload
def on_host(computation: Computation, numbers: Numbers = ..., placements: Placements = ...) -> Computation: ...
@overload
def on_host(computation: Program, numbers: Numbers = ..., placements: Placements = ...) -> Program: ...
def on_host(
    computation: Computation | Program, numbers: Numbers = "fixed", placements: Placements = None
) -> Computation | Program:
    """The same computation, with a host in the place of every Replicated and Mirrored placement, or of those named.

    With `numbers="fixed"` the host takes the steps that shares would, and checks each. With "float" it uses NumPy.
    Arguments, storage and outputs keep their owners. Only the local runtime runs the result.
    """
    move = _Move.of(numbers, placements)
    return (
        move.program(computation)
        if isinstance(computation, Program)
        else _HostedComputation(as_computation(computation), move)
    )


class HostRuntime(LocalMooseRuntime):
    """A local runtime that passes all that it runs through `on_host`: `predictor.predict(x, HostRuntime(...))`."""

    def __init__(
        self,
        identities: Iterable[str | Placement] = ("alice", "bob", "carole"),
        storage_mapping: Mapping[Any, Any] | None = None,
        *,
        numbers: Numbers = "fixed",
        placements: Placements = None,
        local: str | Placement | None = CLIENT,
        target: Target | None = None,
    ) -> None:
        super().__init__(identities, storage_mapping, local=local, target=target)
        self._move = _Move.of(numbers, placements)
        self._computations: WeakKeyDictionary[Computation, Computation] = WeakKeyDictionary()
        self._programs: WeakKeyDictionary[Program, Program] = WeakKeyDictionary()
        self._ready: WeakSet[Program] = WeakSet()  # which were moved while they were traced

    def compile(self, computation: Computation, /, *arguments: Any, **named: Any) -> Program:
        moved = self._computations.setdefault(as_computation(computation), _HostedComputation(computation, self._move))
        self._ready.add(program := super().compile(moved, *arguments, **named))
        return program

    def _count(self, stage: Program, values: Mapping[str, Any]) -> int:
        self._ready.add(stage)
        return super()._count(stage, values)

    def run(self, computation: Computation | Program, /, *arguments: Any, **named: Any) -> LocalResult:
        if isinstance(computation, Program) and computation not in self._ready:
            if computation not in self._programs and self._move.changes(computation.logical):
                self._programs[computation] = self._move.program(computation)
            computation = self._programs.get(computation, computation)
        return super().run(computation, *arguments, **named)
