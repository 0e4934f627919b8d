"""Hosts that are gRPC workers, and one that may be the calling process."""

from __future__ import annotations

import copy
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, Self

from google.protobuf.message import Message

from moose_py.artifacts.program import Program
from moose_py.client.dry_runs import Answer
from moose_py.client.runtime import CLIENT, Runtime, as_timeout
from moose_py.compiler.target import Target
from moose_py.dsl.computation import Computation
from moose_py.ir.placements import Placement
from moose_runtime import __version__
from moose_runtime.errors import ConfigurationError, MooseError, UnreachableError
from moose_runtime.launch import Launcher, Outcome
from moose_runtime.protos import worker_pb2 as pb
from moose_runtime.protos.storage_pb2 import Holding, Repair, StoredItem
from moose_runtime.repair import RepairProgram
from moose_runtime.storage import FolderStorage, MemoryStorage, Storage, describe
from moose_runtime.transport.broker import Broker
from moose_runtime.transport.dialer import Dialer
from moose_runtime.transport.grpc import rpc
from moose_runtime.transport.tls.certificates import Credentials
from moose_runtime.values import Array, Layout

if TYPE_CHECKING:
    from moose_py.client.jobs import Board, Job


class GrpcMooseRuntime(Runtime):
    """`identities` maps each worker's host to its address, or to a list with one for each lane. Runs go to `lane`.

    `local` is the host that runs in this process, which only dials out; by default it is the one that the
    certificate names, or "client". `storage` is that host's: a dict of values, or the path of a folder.
    `timeout` is for each run, and `wait` is how many seconds to keep trying a worker that is not there. A worker
    that says it is starting gets up to ten minutes, unless `wait` is 0. Without `direct`, runs take gRPC alone.
    """

    def __init__(
        self,
        identities: Mapping[Any, str | Sequence[str]],
        *,
        local: str | Placement | None = None,
        certs: str | os.PathLike[str] | None = None,
        insecure: bool = False,
        target: Target | None = None,
        storage: Mapping[str, Any] | str | os.PathLike[str] | None = None,
        timeout: float | None = None,
        wait: float = 1,
        lane: int = 0,
        broker: Broker | None = None,
        direct: bool = True,
    ) -> None:
        if not isinstance(identities, Mapping):
            raise ConfigurationError('The workers are given as a dict, such as {"alice": "10.0.0.1:50000"}.')
        super().__init__(identities, local, target)
        if self.local in self.identities:
            raise ConfigurationError(f"{self.local} cannot both run in this process and have an address.")
        lists: list[Any] = [each if isinstance(each, list | tuple) else [each] for each in identities.values()]
        if len(set(map(len, lists))) > 1 or not all(lists):
            raise ConfigurationError("Every party needs the same number of addresses, one for each lane.")
        self.lanes = [dict(zip(self.identities, each, strict=True)) for each in zip(*lists, strict=True)] or [{}]
        self.lane, self.broker = self._checked_lane(lane), broker
        self.timeout, self.wait = as_timeout(timeout), as_timeout(wait or None) or 0
        self.credentials = credentials = None if certs is None else Credentials.reloading(certs, self.local)
        if (name := credentials().name if credentials else self.local or CLIENT) not in self.identities:
            self.local = name
        self._model: pb.ModelVersion | None = None
        self._reached: set[tuple[int, str]] = set()
        self._dialer = Dialer(credentials, insecure, direct)
        for host, address in (pair for each in self.lanes for pair in each.items()):
            if not isinstance(address, str):
                raise ConfigurationError(f"The worker {host} needs an address of the form HOST:PORT, not {address!r}.")
            self._dialer.check(address)
        self._storage: Storage = (
            MemoryStorage(storage) if isinstance(storage, Mapping | None) else FolderStorage(storage)
        )

    def _checked_lane(self, lane: int) -> int:
        if lane not in range(len(self.lanes)):
            raise ConfigurationError(
                f"The lanes are numbered from 0 to {len(self.lanes) - 1}, so there is no {lane!r}."
            )
        return lane

    @property
    def addresses(self) -> dict[str, str]:
        return self.lanes[self.lane]

    def on_lane(self, lane: int) -> Self:
        """The same connections and programs, for runs on another lane."""
        view = copy.copy(self)
        view.lane = self._checked_lane(lane)
        return view

    @property
    def board(self) -> Board:
        from moose_py.client.jobs import Board  # with MQTT, which most clients do without

        if not (self.broker and self.credentials):
            raise ConfigurationError("Jobs need a [broker] in the cluster file, and certificates to sign them with.")
        return Board(self.broker, self.credentials)

    def submit(
        self, computation: Computation | Program, *, expires: float = 86400, timeout: float | None = None
    ) -> Job:
        """Queue a job on stored values. It runs once all its hosts are up, if that is within `expires` seconds."""
        board, program = self.board, computation if isinstance(computation, Program) else self.compile(computation)
        if others := program.graphs.keys() - self.addresses.keys():
            raise ConfigurationError(f"A job runs on workers alone, and {min(others)} is not one.")
        return board.submit(program, self.lane, expires, as_timeout(self.timeout if timeout is None else timeout))

    def job(self, job_id: str) -> Job:
        from moose_py.client.jobs import Job

        return Job(self.board, job_id)

    def evaluate_computation(
        self, computation: Computation, arguments: Mapping[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, int]]:
        """The outputs, and each host's time in microseconds."""
        result = self.run(computation, **(arguments or {}))
        return result.outputs, dict(result.stats.microseconds_by_host)

    def ping(self, host: str) -> None:
        """Raises an error unless the worker answers under that name, and can take runs."""
        self._dialer.ping(host, self.addresses[host])

    @contextmanager
    def _reaching(self, host: str) -> Iterator[None]:
        """Waits for a worker first, and not by asking again, since a request may change something."""
        deadline = time.monotonic() + self.wait
        while (self.lane, host) not in self._reached:
            try:
                self._dialer.identify(host, self.addresses[host], self.timeout)
                self._reached.add((self.lane, host))
            except UnreachableError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.2)
        try:
            yield
        except UnreachableError:
            self._reached.discard((self.lane, host))
            raise

    def _ask(self, host: str, method: str, request: Message) -> bytes:
        with self._reaching(host):
            return self._dialer.ask(host, self.addresses[host], method, request, self.timeout)

    def ask_about_models(self, request: pb.ModelRequest) -> pb.ModelReply:
        host, request.release = request.host, __version__
        reply = pb.ModelReply.FromString(self._ask(host, rpc.MODELS, request))
        if reply.HasField("failure"):
            raise rpc.from_failure(reply.failure, host)
        return reply

    def ask_about_storage(self, request: pb.InventoryRequest) -> pb.InventoryReply:
        reply = pb.InventoryReply.FromString(self._ask(request.host, rpc.INVENTORY, request))
        if reply.HasField("failure"):
            raise rpc.from_failure(reply.failure, request.host)
        return reply

    def run_repair(self, repair: Repair) -> None:
        """Have the workers of this lane repair or refresh one stored item."""
        workers = {host: self.addresses[host] for host in repair.players}
        launcher = Launcher(self._dialer, workers, wait=self.wait, repair=repair)
        launcher.run(RepairProgram.of(repair), timeout=self.timeout)

    def for_model(self, name: str, version: str, latest: int = 0) -> GrpcMooseRuntime:
        """The same connections, for runs whose storage is a version's shares, and whose programs suit any caller.

        With `latest`, a worker takes a run only if the model's history ends with the version under that number.
        """
        view = copy.copy(self)
        view.local, view._model, view._storage = (
            rpc.CALLER,
            pb.ModelVersion(name=name, version=version, latest=latest),
            MemoryStorage(),
        )
        return view

    def _describe(self, host: str, key: str, query: str) -> Layout:
        if host == self.local:
            try:
                return describe(self._storage.load(key, query), f"Stored value {key!r}")
            except MooseError as error:
                error.party = host
                raise
        request = pb.DescribeRequest(key=key, query=query, host=host)
        reply = pb.DescribeReply.FromString(self._ask(host, rpc.DESCRIBE, request))
        if reply.HasField("failure"):
            raise rpc.from_failure(reply.failure, host)
        return Layout(reply.layout.dtype, tuple(reply.layout.shape))  # a secret's dtype may be a fixed one

    def _holding(self, host: str, key: str) -> Holding | None:
        with suppress(MooseError):
            if host == self.local:
                return self._storage.shares.read(key).holding(key, host)
            model = self._model or pb.ModelVersion()
            check = pb.InventoryRequest.Items(items=[StoredItem(model=model.name, version=model.version, key=key)])
            [state] = self.ask_about_storage(pb.InventoryRequest(host=host, check=check)).states
            return state.secret if state.HasField("secret") else None
        return None

    @property
    def _model_name(self) -> str:
        return self._model.name if self._model else ""

    def _own_storage(self, host: str) -> Storage | None:
        return self._storage if host == self.local else None

    def _examine(self, host: str, needs: pb.Needs, program: Program | None) -> Answer:
        if host == self.local:
            return super()._examine(host, needs, program)
        own = self.local if program and self.local and self.local in program.graphs else ""
        launcher = Launcher(self._dialer, self.addresses, model=self._model, wait=self.wait)
        with self._reaching(host):
            reply = launcher.dry_run(host, own, needs, program, self.timeout)
        problems = [rpc.from_failure(each, host) for each in reply.problems]
        return Answer(problems, reply.extent, reply.describes, reply.has_more)

    def _execute(
        self, program: Program, arguments: Mapping[str, Mapping[str, Array]], timeout: float | None
    ) -> Outcome:
        own = self._executor(program, self.local) if self.local and self.local in program.graphs else None
        workers = {host: self.addresses[host] for host in program.graphs if host != self.local}
        return Launcher(self._dialer, workers, own, self._storage, self._model, wait=self.wait).run(
            program, arguments, timeout
        )

    def close(self) -> None:
        super().close()
        self._dialer.close()
