"""What both runtimes share: compiling on demand, checking arguments, and presenting results."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple, Self, TypeVar
from weakref import WeakKeyDictionary

from moose_py.analysis.disclosures.listing import Disclosure
from moose_py.artifacts.program import Program, compile_program, compile_stage
from moose_py.client.dry_runs import Answer, Checklist, DryRun, Hosts
from moose_py.client.ports import Ports
from moose_py.compiler.schedule import Link
from moose_py.compiler.target import Target
from moose_py.dsl.computation import Computation
from moose_py.dsl.current import get_current_runtime, set_current_runtime
from moose_py.errors import TraceError
from moose_py.ir.graph import Graph
from moose_py.ir.placements import Placement, host_name, is_stand_in
from moose_runtime.config import SECONDS
from moose_runtime.errors import ConfigurationError, InputError, MooseError, RefusedError, SecretTypeError, StorageError
from moose_runtime.executor import Executor
from moose_runtime.launch import Outcome
from moose_runtime.protos.storage_pb2 import Holding
from moose_runtime.protos.worker_pb2 import Needs
from moose_runtime.storage import Storage, shares
from moose_runtime.storage.agreement import last_committed, secret_faults
from moose_runtime.storage_checks import storage_faults
from moose_runtime.values import Array, Layout

CLIENT = "client"

_PROGRAMS_KEPT = 32  # for each computation
_MOST_RETRACES = 16


@dataclass(frozen=True)
class Stats:
    """`seconds` leaves out compiling. The bytes are payload, as counted by the transport."""

    seconds: float
    rounds: int
    bytes_by_link: Mapping[Link, int]
    microseconds_by_host: Mapping[str, int]

    @property
    def bytes_sent(self) -> int:
        return sum(self.bytes_by_link.values())

    @classmethod
    def total(cls, runs: Sequence[Stats]) -> Stats:
        traffic = sum((Counter(each.bytes_by_link) for each in runs), Counter[Link]())
        times = sum((Counter(each.microseconds_by_host) for each in runs), Counter[str]())
        return cls(sum(each.seconds for each in runs), sum(each.rounds for each in runs), dict(traffic), dict(times))


@dataclass(frozen=True)
class Result:
    outputs: dict[str, Any]
    stats: Stats
    program: Program
    caller: str | None  # the host that ran in the calling process

    @property
    def disclosures(self) -> list[Disclosure]:
        """The program's, and the other hosts' arguments and outputs, which the caller has handled."""
        nodes = [node for node in self.program.logical.nodes if node.op in ("argument", "output")]
        foreign = [node for node in nodes if node.placement.name != self.caller]
        handled = [
            Disclosure(self.caller or "the caller", each.type, each.placement, each.location) for each in foreign
        ]
        return [*self.program.disclosures, *handled]


Ran = TypeVar("Ran", bound=Result)


class _Compiled(NamedTuple):
    program: Program
    stored: dict[tuple[str, str, str], Layout]  # what tracing was told of stored values
    counts: dict[Program, int]  # and what the earlier stages gave


def as_computation(computation: Any) -> Computation:
    if not isinstance(computation, Computation):
        raise TraceError(f"A function decorated with @pm.computation is needed here, not {type(computation).__name__}.")
    return computation


def as_timeout(seconds: Any) -> float | None:
    if seconds is not None and not (SECONDS.accepts(seconds) and seconds):
        raise ConfigurationError(f"A timeout is a positive number of seconds, not {seconds!r}.")
    return None if seconds is None else float(seconds)


def timeout_among(computation: Computation | Program, named: dict[str, Any]) -> dict[str, Any]:
    """Takes `timeout=` out of the named arguments, unless the computation has one of that name."""
    if "timeout" not in named:
        return {}
    own = (
        computation.logical.named("argument")
        if isinstance(computation, Program)
        else as_computation(computation).arguments
    )
    return {} if "timeout" in own else {"timeout": named.pop("timeout")}


class Runtime(ABC):
    """Any number of threads may use one."""

    timeout: float | None = None  # in seconds, for each run that states none

    def __init__(self, identities: Iterable[str | Placement], local: str | Placement | None, target: Target | None):
        self.identities = [host_name(each) for each in identities]
        if len(set(self.identities)) != len(self.identities):
            raise ConfigurationError(f"A host is named twice in {self.identities}.")
        if not isinstance(target, Target | None):
            raise ConfigurationError(f"target= takes a pm.Target, not {target!r}.")
        self.local = None if local is None else host_name(local)
        self.target = target or Target()
        self._compiled: WeakKeyDictionary[Computation, dict[Hashable, _Compiled]] = WeakKeyDictionary()
        self._executors: WeakKeyDictionary[Program, dict[str, Executor]] = WeakKeyDictionary()
        self._ports: WeakKeyDictionary[Program, Ports] = WeakKeyDictionary()
        self._lock = threading.Lock()

    @abstractmethod
    def _describe(self, host: str, key: str, query: str) -> Layout: ...

    @abstractmethod
    def _holding(self, host: str, key: str) -> Holding | None:
        """Return what a host has of a stored secret, or None if it does not say."""

    @abstractmethod
    def _own_storage(self, host: str) -> Storage | None:
        """Return a host's storage if this process holds it."""

    def _examine(self, host: str, needs: Needs, program: Program | None) -> Answer:
        """Ask a host what would stop its part of a run; or without a program, which of these rights it denies.

        A host in this process has no policy, so only its storage is looked at.
        """
        storage = self._own_storage(host)
        return Answer(list(storage_faults(program.graphs[host], storage)) if program and storage else [])

    @abstractmethod
    def _execute(
        self, program: Program, arguments: Mapping[str, Mapping[str, Array]], timeout: float | None
    ) -> Outcome:
        """`arguments` are by host."""

    def compile(self, computation: Computation, /, *arguments: Any, **named: Any) -> Program:
        """The program for these arguments' shapes. The function is traced once for each set of them.

        If it uses `select` by a mask that depends on data, this runs the stage that counts the mask.
        """
        values = as_computation(computation).bind(*arguments, **named)
        abstract = computation.abstract(values)
        with self._lock:
            programs = self._compiled.setdefault(computation, {})
            entry = programs.get(abstract)
        if entry is None or not self._still_holds(entry, values):
            entry = self._trace(computation, abstract, values)
        with self._lock:
            programs.pop(abstract, None)
            programs[abstract] = entry
            if len(programs) > _PROGRAMS_KEPT:
                del programs[next(iter(programs))]
        return entry.program

    def _trace(self, computation: Computation, abstract: Sequence[Any], values: Mapping[str, Any]) -> _Compiled:
        stored: dict[tuple[str, str, str], Layout] = {}
        counts: dict[Program, int] = {}
        secrets: list[str] = []

        def describe(host: str, key: str, query: str) -> Layout:
            self._check_hosts([host])
            if query == shares.QUERY:
                secrets.append(key)
            return stored.setdefault((host, key, query), self._describe(host, key, query))

        def count(graph: Graph) -> int:
            stage = compile_stage(graph, next(reversed(counts)).target if counts else self.target, self.local)
            return counts.setdefault(stage, self._count(stage, values))

        try:
            graph = computation.trace(abstract, describe, count, self.local or CLIENT)
        except (TraceError, StorageError) as error:
            if fault := self._storage_fault(secrets, error.where):
                raise fault from None
            raise
        return _Compiled(
            compile_program(graph, next(reversed(counts)).target if counts else self.target), stored, counts
        )

    def _storage_fault(self, keys: Sequence[str], where: str) -> StorageError | None:
        """Tracing asks one player for a secret's type. If it then fails, that player's share may be old or gone."""
        for key in dict.fromkeys(keys):
            asked = {host: self._holding(host, key) for host in (*self.identities, self.local) if host}
            holdings = {host: holding for host, holding in asked.items() if holding is not None}
            if (last := last_committed(holdings)) and set(last.players) <= holdings.keys():
                for fault in secret_faults(repr(key), {host: holdings[host] for host in last.players}):
                    (error := fault.error()).where = where
                    return error
        return None

    def _count(self, stage: Program, values: Mapping[str, Any]) -> int:
        [total] = self.run(stage, **values).outputs.values()
        return int(total)

    def _still_holds(self, entry: _Compiled, values: Mapping[str, Any]) -> bool:
        try:
            return all(self._describe(*where) == layout for where, layout in entry.stored.items()) and all(
                self._count(stage, values) == count for stage, count in entry.counts.items()
            )
        except MooseError:  # tracing again raises it with the user's line
            return False

    def run(self, computation: Computation | Program, /, *arguments: Any, **named: Any) -> Result:
        """Run a computation, or a compiled program, whose arguments then go by name. `timeout=` is in seconds."""
        timeout = as_timeout(timeout_among(computation, named).get("timeout", self.timeout))
        if isinstance(computation, Program):
            if arguments:
                raise InputError("A compiled program takes its arguments by name.")
            return self._run_program(computation, named, timeout)
        named = as_computation(computation).bind(*arguments, **named)
        return self._run_traced(computation, named, lambda program: self._run_program(program, named, timeout))

    def dry_run(self, computation: Computation | Program, /, *arguments: Any, **named: Any) -> DryRun:
        """Find all that would stop `run` with these arguments, without running anything or spending any budget.

        Every host is asked, so the result lists each missing right, approval, argument, stored value and column, each
        wrong shape, each save that would fail, and each of the caller's own values that is out of range. It has
        `.problems`, `.unchecked` and `.passed`, and prints as a report.
        """
        checklist = self.checklist()
        if isinstance(computation, Program):
            if arguments:
                raise InputError("A compiled program takes its arguments by name.")
            checklist.check_program(computation, named)
        else:
            timeout_among(computation, named)  # which is no argument
            checklist.check_computation(as_computation(computation), arguments, named)
        return checklist.result()

    def checklist(self) -> Checklist:
        """Begin a dry run that may have several programs, as a prediction has."""
        hosts = Hosts(
            self.identities,
            self.local,
            self._check_hosts,
            self._describe,
            self._holding,
            self._examine,
            self._own_storage,
        )
        return Checklist(hosts, self.target, self.local or CLIENT, self._model_name)

    @property
    def _model_name(self) -> str:
        """The deployed model whose shares this runtime's programs load, if any."""
        return ""

    def _run_traced(self, computation: Computation, named: Mapping[str, Any], run: Callable[[Program], Ran]) -> Ran:
        """Another run may save a secret in a new shape after it was traced here. It is then traced and run again.

        That is safe only if the failed run has saved nothing, so only if every save needed the party whose load failed.
        """
        program = self.compile(computation, **named)
        for _ in range(_MOST_RETRACES):
            try:
                return run(program)
            except SecretTypeError as error:
                saves, failed = [node for node in program.logical.nodes if node.op in ("save", "save_shares")], program
                if any(node.op == "save" or error.party not in node.placement.hosts for node in saves):
                    raise
                with suppress(MooseError):
                    program = self.compile(computation, **named)
                if program.digest == failed.digest:
                    raise
        return run(program)

    def _run_program(self, program: Program, named: Mapping[str, Any], timeout: float | None) -> Result:
        self._check_hosts(program.graphs)
        if (ports := self._ports.get(program)) is None:
            ports = self._ports[program] = Ports(program)
        began = perf_counter()
        try:
            outcome = self._execute(program, ports.arguments({**named, **program.logical.parameters}), timeout)
        except MooseError as error:
            if error.origin is not None and error.origin < len(program.logical.nodes):
                error.where = str(program.logical.nodes[error.origin].location)
            raise error from None
        outputs = ports.outputs(outcome.outputs)
        traffic = {link: size for link, size in sorted(outcome.bytes_by_link.items()) if size}
        stats = Stats(perf_counter() - began, program.rounds, traffic, outcome.microseconds_by_host)
        return Result(outputs, stats, program, self.local)

    def _check_hosts(self, hosts: Iterable[str]) -> None:
        if any(map(is_stand_in, hosts := list(hosts))):
            raise RefusedError(
                "A computation that was moved to Host runs only on LocalMooseRuntime, on data that you hold."
            )
        if missing := [host for host in hosts if host not in self.identities and host != self.local]:
            known = dict.fromkeys([*self.identities, *([self.local] if self.local else [])])
            raise ConfigurationError(
                f"The computation needs {', '.join(missing)}, and this runtime has {', '.join(known)}."
            )

    def _executor(self, program: Program, host: str) -> Executor:
        with self._lock:
            executors = self._executors.setdefault(program, {})
            if host not in executors:
                executors[host] = Executor(program.graphs[host])
            return executors[host]

    def set_default(self) -> None:
        """Make calling a computation evaluate it here."""
        set_current_runtime(self)

    def close(self) -> None:
        if get_current_runtime() is self:
            set_current_runtime(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
