"""Every host in a thread of this process, with real shares and real messages."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from moose_py.analysis.probes import showing_watches
from moose_py.analysis.replay import Replay
from moose_py.artifacts.program import Program, compile_program
from moose_py.client.faults import explain, first_error
from moose_py.client.runtime import CLIENT, Result, Runtime, as_computation, timeout_among
from moose_py.compiler.target import Target
from moose_py.dsl.computation import Computation
from moose_py.dsl.watches import Watched
from moose_py.ir.placements import OBSERVER, Placement, host_name, is_stand_in
from moose_runtime.context import RunContext
from moose_runtime.errors import CancelledError, ConfigurationError, DomainError, MooseError, RangeError
from moose_runtime.launch import Outcome, holding_locks, timed_out
from moose_runtime.protos.storage_pb2 import Holding
from moose_runtime.storage import FolderStorage, MemoryStorage, Storage, describe
from moose_runtime.transport.channel import Inbox, Outbox
from moose_runtime.values import Array, Layout


@dataclass(frozen=True)
class LocalResult(Result):
    watched: dict[str, Array] = field(default_factory=dict)


def _show(watched: dict[str, Array]) -> dict[str, Array]:
    for label, value in watched.items():
        print(f"{label} = {np.array2string(value, prefix=f'{label} = ', threshold=100)}")
    return watched


class LocalMooseRuntime(Runtime):
    """For development: this process sees every host's data.

    `storage_mapping` gives each host a dict of values, or the path of a folder.
    """

    def __init__(
        self,
        identities: Iterable[str | Placement],
        storage_mapping: Mapping[Any, Any] | None = None,
        *,
        local: str | Placement | None = CLIENT,
        target: Target | None = None,
    ) -> None:
        super().__init__(identities, local, target)
        self._storages: dict[str, Storage] = {
            host: MemoryStorage() for host in (*self.identities, self.local) if host is not None
        }
        self._watched: WeakKeyDictionary[Program, tuple[Program, dict[str, str]] | None] = WeakKeyDictionary()
        for host, values in (storage_mapping or {}).items():
            self._storage(host)
            self._storages[host_name(host)] = (
                MemoryStorage(values) if isinstance(values, Mapping) else FolderStorage(values)
            )

    def _storage(self, host: str | Placement) -> Storage:
        if host_name(host) not in self._storages:
            raise ConfigurationError(f"{host_name(host)} is not among this runtime's identities, {self.identities}.")
        return self._storages[host_name(host)]

    def read_value_from_storage(self, identity: str | Placement, key: str) -> Any:
        return self._storage(identity).load(key)

    def write_value_to_storage(self, identity: str | Placement, key: str, value: Any) -> None:
        self._storage(identity).save(key, value)

    def evaluate_computation(
        self, computation: Computation, arguments: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        result: Result = self.run(computation, **(arguments or {}))
        return result.outputs

    def run(self, computation: Computation | Program, /, *arguments: Any, **named: Any) -> LocalResult:
        """This process holds all the data, so it also shows what is watched on a host, and looks into a fault."""
        if not isinstance(computation, Program):
            options = timeout_among(computation, named)
            named = as_computation(computation).bind(*arguments, **named)
            return self._run_traced(computation, named, lambda program: self.run(program, **named, **options))
        program = computation
        watching, labels = self._watching(program)
        try:
            result = super().run(watching, *arguments, **named)
        except (RangeError, DomainError) as error:
            trial = Replay(super().run, {**named, **program.logical.parameters}, program.target)
            _show(trial.watched_before(watching.logical, labels))
            first = first_error(error, watching.logical, trial)
            explain(first, watching.logical, trial)
            raise first from None
        watched = _show({label: result.outputs.pop(name) for name, label in labels.items()})
        traffic = {link: size for link, size in result.stats.bytes_by_link.items() if OBSERVER.name not in link}
        stats = replace(result.stats, rounds=program.rounds, bytes_by_link=traffic)
        return LocalResult(result.outputs, stats, program, result.caller, watched)

    def _watching(self, program: Program) -> tuple[Program, dict[str, str]]:
        """A program that also gives the values that are watched on a host, and the watches' labels by output."""
        if not isinstance(program.logical, Watched):
            return program, {}
        if program not in self._watched:
            graph, labels = showing_watches(program.logical.watching)
            self._watched[program] = (compile_program(graph, program.target), labels) if labels else None
        return self._watched[program] or (program, {})

    def _check_hosts(self, hosts: Iterable[str]) -> None:
        super()._check_hosts([host for host in hosts if not is_stand_in(host)])

    def _describe(self, host: str, key: str, query: str) -> Layout:
        try:
            return describe(self._storage(host).load(key, query), f"Stored value {key!r}")
        except MooseError as error:
            error.party = host
            raise

    def _holding(self, host: str, key: str) -> Holding | None:
        with suppress(MooseError):
            return self._storage(host).shares.read(key).holding(key, host)
        return None

    def _own_storage(self, host: str) -> Storage:
        return self._storages.get(host) or MemoryStorage()  # a stand-in has none

    def _execute(
        self, program: Program, arguments: Mapping[str, Mapping[str, Array]], timeout: float | None = None
    ) -> Outcome:
        contexts = {
            host: RunContext(MemoryStorage() if is_stand_in(host) else self._storages[host], arguments[host])
            for host in program.graphs
        }
        executors = {host: self._executor(program, host) for host in contexts}
        links = {(host, peer): Outbox() for host, executor in executors.items() for peer in executor.receivers}
        locks = {host: ExitStack() for host in contexts}  # which a host keeps until it ends, even past the timeout
        for (sender, receiver), outbox in links.items():
            contexts[sender].outboxes[receiver] = outbox
            contexts[receiver].inboxes[sender] = Inbox(sender, outbox.pieces())
        errors: list[MooseError] = []
        microseconds: dict[str, int] = {}

        def stop(error: MooseError) -> None:
            errors.append(error)
            for context in contexts.values():
                context.abort(CancelledError("Another host failed."))

        def play(host: str) -> None:
            began = perf_counter()
            try:
                executors[host].run(contexts[host])
            except MooseError as error:
                stop(error)
            finally:
                locks[host].close()
            microseconds[host] = round((perf_counter() - began) * 1e6)

        is_alone = len(contexts) == 1 and not timeout  # and so not worth a thread
        threads: dict[str, threading.Thread] = {}
        began = perf_counter()
        try:
            for host in sorted(contexts):
                locks[host].enter_context(holding_locks(executors[host], contexts[host].storage, began, timeout))
            if is_alone:
                play(*contexts)
            for host in () if is_alone else contexts:
                (thread := threading.Thread(target=play, args=(host,), name=f"moose-{host}", daemon=True)).start()
                threads[host] = thread
            deadline = began + (timeout or 0)
            for thread in threads.values():
                thread.join(timeout and max(deadline - perf_counter(), 0))
                if thread.is_alive():
                    raise timed_out(timeout or 0)
        finally:
            stop(CancelledError("The run is over."))
            for host in contexts.keys() - threads.keys():
                locks[host].close()
        if len(errors) > 1:
            raise errors[0]
        outputs = {name: value for context in contexts.values() for name, value in context.outputs.items()}
        return Outcome(outputs, {link: outbox.payload_bytes for link, outbox in links.items()}, microseconds)
