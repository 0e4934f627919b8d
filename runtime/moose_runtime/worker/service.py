"""The handlers of protos/moose_runtime/protos/worker.proto, and who may call them."""

from __future__ import annotations

import threading
from collections.abc import Generator, Iterator

import grpc
from google.protobuf.message import DecodeError

from moose_runtime.errors import InputError, MooseError, ProgramError, RefusedError
from moose_runtime.executor import Executor
from moose_runtime.program import MOST_GRAPH_BYTES, open_graph
from moose_runtime.protos import worker_pb2 as pb
from moose_runtime.storage import FolderStorage, Storage, describe
from moose_runtime.storage.models import ModelStore
from moose_runtime.transport import rpc
from moose_runtime.transport.dialer import Dialer
from moose_runtime.transport.streams import Inbox
from moose_runtime.values import Layout
from moose_runtime.worker.models import answer
from moose_runtime.worker.programs import ProgramCache
from moose_runtime.worker.run import Run, failure_message

_RUN_ID_BYTES = 16


def _until_closed(requests: Iterator[bytes]) -> Iterator[bytes]:
    try:
        yield from requests
    except grpc.RpcError:
        return


def _expect(requests: Iterator[bytes], kind: str) -> pb.CallerMessage:
    try:
        message = pb.CallerMessage.FromString(next(requests, b""))
    except DecodeError:
        message = pb.CallerMessage()
    if message.WhichOneof("kind") != kind:
        raise ProgramError(f"The caller did not send `{kind}`.")
    return message


class Service:
    def __init__(self, name: str, storage: Storage, dialer: Dialer) -> None:
        self._name = name
        self._storage = storage
        self._model_store = ModelStore(storage) if isinstance(storage, FolderStorage) else None
        self._dialer = dialer
        self._authenticates = dialer.credentials is not None
        self._programs = ProgramCache()
        self._runs: dict[bytes, Run] = {}

    def _may_act_as(self, host: str, call: grpc.ServicerContext) -> bool:
        return not self._authenticates or list(call.peer_identities() or ()) == [host.encode()]

    def _check_name(self, host: str) -> None:
        if host != self._name:
            raise RefusedError(f"The worker at this address is {self._name}, not {host}.")

    def _models(self) -> ModelStore:
        if self._model_store is None:
            raise RefusedError("The worker has no folder to keep models in. Start it with --storage DIR.")
        return self._model_store

    def identify(self, request: pb.IdentifyRequest, call: grpc.ServicerContext) -> pb.IdentifyReply:
        return pb.IdentifyReply(host=self._name, protocol_version=rpc.PROTOCOL_VERSION)

    def describe(self, request: pb.DescribeRequest, call: grpc.ServicerContext) -> pb.DescribeReply:
        try:
            self._check_name(request.host)
            if self._authenticates:
                raise RefusedError(f"A worker under TLS keeps the shape of {request.key!r} to itself; pass shape=.")
            value = self._storage.load(request.key, request.query)
            return pb.DescribeReply(layout=describe(value, f"Stored value {request.key!r}").to_proto())
        except MooseError as error:
            return pb.DescribeReply(failure=rpc.to_failure(error))

    def models(self, request: pb.ModelRequest, call: grpc.ServicerContext) -> pb.ModelReply:
        try:
            self._check_name(request.host)
            return answer(self._models(), request)
        except MooseError as error:
            return pb.ModelReply(failure=rpc.to_failure(error))

    def pull(self, request: pb.PullRequest, call: grpc.ServicerContext) -> Iterator[bytes]:
        if not self._may_act_as(request.receiver, call):
            call.abort(grpc.StatusCode.PERMISSION_DENIED, f"the certificate is not that of {request.receiver}")
        run = self._runs.get(request.run_id)
        outbox = run.claim(request.receiver, call) if run and run.launch.digest == request.digest else None
        if outbox is None:
            call.abort(grpc.StatusCode.NOT_FOUND, "it has no such run of this program")
        return outbox.messages()

    def run(self, requests: Iterator[bytes], call: grpc.ServicerContext) -> Iterator[bytes]:
        requests, launch = _until_closed(requests), pb.Launch()
        try:
            launch = _expect(requests, "launch").launch
            self._admit(launch, call)
            caller = Inbox(launch.caller_host or "the caller", requests)
            executor = self._programs.get(launch.digest) or (yield from self._fetch(launch, requests, caller))
            if self._authenticates and (executor.arguments or executor.outputs):
                raise RefusedError(
                    "A worker under TLS neither takes its arguments from the caller nor hands over its outputs. "
                    "Place those on the caller's own host (local=), or use `load` and `save`."
                )
            run = self._register(launch, executor, call)
            yield pb.WorkerMessage(ready=pb.Signal()).SerializeToString()
            _expect(requests, "start")
        except MooseError as error:
            yield failure_message(error, launch.run_id)
            return
        threading.Thread(target=run.execute, args=(caller,), name="moose-run", daemon=True).start()
        yield from run.to_caller.messages()

    def _admit(self, launch: pb.Launch, call: grpc.ServicerContext) -> None:
        if launch.protocol_version != rpc.PROTOCOL_VERSION:
            versions = f"{rpc.PROTOCOL_VERSION}, and the caller {launch.protocol_version}"
            raise RefusedError(f"The worker speaks protocol version {versions}.")
        self._check_name(launch.host)
        if launch.caller_host not in ("", rpc.CALLER) and not self._may_act_as(launch.caller_host, call):
            raise RefusedError(f"The caller's certificate is not that of {launch.caller_host}.")
        if len(launch.run_id) != _RUN_ID_BYTES:
            raise InputError(f"A run's id has {_RUN_ID_BYTES} bytes.")

    def _fetch(self, launch: pb.Launch, requests: Iterator[bytes], caller: Inbox) -> Generator[bytes, None, Executor]:
        yield pb.WorkerMessage(need_program=pb.Signal()).SerializeToString()
        upload = _expect(requests, "upload").upload
        if upload.graph_size > MOST_GRAPH_BYTES:
            raise RefusedError(f"The graph has {upload.graph_size} bytes, and the limit is {MOST_GRAPH_BYTES}.")
        data = caller.receive(Layout("uint8", (upload.graph_size,))).tobytes()
        executor = Executor(open_graph(launch.digest, upload.manifest, self._name, data))
        self._programs.add(launch.digest, executor, len(data))
        return executor

    def _register(self, launch: pb.Launch, executor: Executor, call: grpc.ServicerContext) -> Run:
        """Let peers find the run for as long as the caller's stream is open."""
        model = launch.model
        storage = self._models().storage(model.name, model.version) if model.name else self._storage
        run = Run(launch, executor, storage, self._dialer)
        if self._runs.setdefault(launch.run_id, run) is not run:
            raise RefusedError("A run with this id is under way.")

        def forget() -> None:
            self._runs.pop(launch.run_id).close()

        if not call.add_callback(forget):
            forget()
        return run
