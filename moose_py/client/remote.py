"""Hosts that are gRPC workers, and one that may be the calling process."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping
from typing import Any

from moose_py.client.launch import Launch
from moose_py.client.runtime import CLIENT, Outcome, Runtime
from moose_py.compiler.program import Program
from moose_py.compiler.target import Target
from moose_py.dsl.computation import Computation
from moose_py.ir.placements import Placement
from moose_runtime.errors import ConfigurationError, MooseError
from moose_runtime.executor import Context
from moose_runtime.protos import worker_pb2 as pb
from moose_runtime.storage import FolderStorage, MemoryStorage, Storage, describe
from moose_runtime.transport import rpc
from moose_runtime.transport.certificates import Credentials
from moose_runtime.transport.dialer import Dialer
from moose_runtime.values import Array, Layout


class GrpcMooseRuntime(Runtime):
    """`identities` maps each worker's host to its address, as its peers reach it too.

    `local` is the host that runs in this process, which only dials out; by default it is the one that the
    certificate names, or "client". `storage` is that host's: a dict of values, or the path of a folder.
    """

    def __init__(
        self,
        identities: Mapping[Any, str],
        *,
        local: str | Placement | None = None,
        certs: str | os.PathLike[str] | None = None,
        insecure: bool = False,
        target: Target | None = None,
        storage: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(identities, Mapping):
            raise ConfigurationError('The workers are given as a dict, such as {"alice": "10.0.0.1:50000"}.')
        super().__init__(identities, local, target)
        if self.local in self.identities:
            raise ConfigurationError(f"{self.local} cannot both run in this process and have an address.")
        self.addresses = dict(zip(self.identities, identities.values(), strict=True))
        credentials = None if certs is None else Credentials.load(certs, self.local)
        if (name := credentials.name if credentials else self.local or CLIENT) not in self.identities:
            self.local = name
        self._model: pb.ModelVersion | None = None
        self._dialer = Dialer(credentials, insecure)
        for address in self.addresses.values():
            self._dialer.check(address)
        self._storage: Storage = (
            MemoryStorage(storage) if isinstance(storage, Mapping | None) else FolderStorage(storage)
        )

    def evaluate_computation(
        self, computation: Computation, arguments: Mapping[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, int]]:
        """The outputs, and each host's time in microseconds."""
        result = self.run(computation, **(arguments or {}))
        return result.outputs, dict(result.stats.microseconds_by_host)

    def ping(self, host: str) -> None:
        """Raises an error unless the worker answers under that name, and can take runs."""
        self._dialer.ping(host, self.addresses[host])

    def ask_about_models(self, request: pb.ModelRequest) -> pb.ModelReply:
        host = request.host
        reply = pb.ModelReply.FromString(self._dialer.ask(host, self.addresses[host], rpc.MODELS, request))
        if reply.HasField("failure"):
            raise rpc.from_failure(reply.failure, host)
        return reply

    def for_model(self, name: str, version: str) -> GrpcMooseRuntime:
        """The same connections, for runs whose storage is a version's shares, and whose programs suit any caller."""
        view = copy.copy(self)
        view.local, view._model, view._storage = (
            rpc.CALLER,
            pb.ModelVersion(name=name, version=version),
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
        reply = pb.DescribeReply.FromString(self._dialer.ask(host, self.addresses[host], rpc.DESCRIBE, request))
        if reply.HasField("failure"):
            raise rpc.from_failure(reply.failure, host)
        return Layout(reply.layout.dtype, tuple(reply.layout.shape))  # a secret's dtype may be a fixed one

    def _execute(self, program: Program, arguments: Mapping[str, Mapping[str, Array]]) -> Outcome:
        own = self._executor(program, self.local) if self.local and self.local in program.graphs else None
        context = Context(self._storage, arguments.get(self.local or "", {}))
        workers = {host: self.addresses[host] for host in program.graphs if host != self.local}
        return Launch(program, self._dialer, workers, own, context, self._model).run(arguments)

    def close(self) -> None:
        super().close()
        self._dialer.close()
