"""The handlers of protos/moose_runtime/protos/worker.proto."""

from __future__ import annotations

import threading
from collections.abc import Generator, Iterator

import grpc
from google.protobuf.message import DecodeError

from moose_runtime.errors import BusyError, MooseError, ProgramError, RefusedError
from moose_runtime.executor import Executor
from moose_runtime.program import open_graph
from moose_runtime.protos import worker_pb2 as pb
from moose_runtime.storage import describe
from moose_runtime.transport import rpc
from moose_runtime.transport.streams import Inbox
from moose_runtime.values import Layout
from moose_runtime.worker.models import answer
from moose_runtime.worker.party import Party
from moose_runtime.worker.permit import Permit
from moose_runtime.worker.programs import ProgramCache
from moose_runtime.worker.run import Run, failure_message


class _CallerLeft(Exception):
    """Before the run started, as it does when another worker is busy or refuses."""


def _until_closed(requests: Iterator[bytes]) -> Iterator[bytes]:
    try:
        yield from requests
    except grpc.RpcError:
        return


def _expect(requests: Iterator[bytes], kind: str) -> pb.CallerMessage:
    try:
        message = pb.CallerMessage.FromString(next(requests))
    except StopIteration:
        raise _CallerLeft from None
    except DecodeError:
        message = pb.CallerMessage()
    if message.WhichOneof("kind") != kind:
        raise ProgramError(f"The caller did not send `{kind}`.")
    return message


class Service:
    def __init__(self, party: Party) -> None:
        self._party = party
        self._programs = ProgramCache()
        self._runs: dict[bytes, Run] = {}

    def identify(self, request: pb.IdentifyRequest, call: grpc.ServicerContext) -> pb.IdentifyReply:
        try:
            self._party.rights(self._party.identity(call))
            self._party.admission.check_open()
        except MooseError as error:
            return pb.IdentifyReply(failure=rpc.to_failure(error))
        return pb.IdentifyReply(host=self._party.name, protocol_version=rpc.PROTOCOL_VERSION)

    def describe(self, request: pb.DescribeRequest, call: grpc.ServicerContext) -> pb.DescribeReply:
        party, identity = self._party, None
        try:
            party.check_name(request.host)
            rights = party.rights(identity := party.identity(call))
            rights.check_acting(f"learn the shape of {request.key!r:.200}; give `load` a dtype and shape=")
            rights.check_key("load", request.key, party.folder)
            party.audit.record("shape given", vital=True, identity=identity, key=request.key[:200])
            value = party.storage.load(request.key, request.query)
            return pb.DescribeReply(layout=describe(value, f"Stored value {request.key!r}").to_proto())
        except MooseError as error:
            party.audit.record("shape refused", identity=identity, error=type(error).__name__, reason=error.message)
            return pb.DescribeReply(failure=rpc.to_failure(error))

    def models(self, request: pb.ModelRequest, call: grpc.ServicerContext) -> pb.ModelReply:
        party, identity = self._party, None
        try:
            party.check_name(request.host)
            return answer(party, party.rights(identity := party.identity(call)), request)
        except MooseError as error:
            about = {"identity": identity, "request": request.WhichOneof("kind"), "model": request.model.name[:64]}
            party.audit.record("model request refused", **about, error=type(error).__name__, reason=error.message)
            return pb.ModelReply(failure=rpc.to_failure(error))

    def pull(self, request: pb.PullRequest, call: grpc.ServicerContext) -> Iterator[bytes]:
        try:
            if self._party.identity(call) not in (None, request.receiver):
                raise RefusedError(f"The certificate is not that of {request.receiver[:128]}.")
        except MooseError as error:
            self._party.audit.record("peer refused", error=type(error).__name__, reason=error.message)
            call.abort(grpc.StatusCode.PERMISSION_DENIED, error.message)
        run = self._runs.get(request.run_id)
        outbox = run.claim(request.receiver, call) if run and run.launch.digest == request.digest else None
        if outbox is None:
            call.abort(grpc.StatusCode.NOT_FOUND, "it has no such run of this program")
        return outbox.messages()

    def run(self, requests: Iterator[bytes], call: grpc.ServicerContext) -> Iterator[bytes]:
        requests, permit = _until_closed(requests), Permit(self._party)
        try:
            permit.check_caller(self._party.identity(call))
            permit.check_launch(launch := _expect(requests, "launch").launch)
            caller = Inbox(launch.caller_host or "the caller", requests)
            executor = self._programs.get(launch.digest) or (yield from self._fetch(launch, requests, caller))
            permit.check_graph(executor)
            run = self._admit(Run(self._party, launch, executor, permit), call)
            yield pb.WorkerMessage(ready=pb.Signal()).SerializeToString()
            _expect(requests, "start")
            permit.start(executor)
        except _CallerLeft:
            return
        except MooseError as error:
            if not isinstance(error, BusyError) or launch.waits:  # or the caller will ask again, to wait
                permit.end(error)
            yield failure_message(error)
            return
        threading.Thread(target=run.execute, args=(caller,), name="moose-run", daemon=True).start()
        yield from run.to_caller.messages()

    def _fetch(self, launch: pb.Launch, requests: Iterator[bytes], caller: Inbox) -> Generator[bytes, None, Executor]:
        yield pb.WorkerMessage(need_program=pb.Signal()).SerializeToString()
        upload, most = _expect(requests, "upload").upload, self._party.settings.limits.program_mb
        if upload.graph_size > most << 20:
            raise RefusedError(f"The graph has {upload.graph_size} bytes, and the limit is {most} MB.")
        data = caller.receive(Layout("uint8", (upload.graph_size,))).tobytes()
        executor = Executor(open_graph(launch.digest, upload.manifest, self._party.name, data))
        self._programs.add(launch.digest, executor, len(data))
        return executor

    def _admit(self, run: Run, call: grpc.ServicerContext) -> Run:
        """Wait for a place, and let peers find the run for as long as the caller's stream is open."""
        self._runs[run.launch.run_id] = run

        def forget() -> None:
            self._runs.pop(run.launch.run_id).close()

        if not call.add_callback(forget):
            forget()
        self._party.admission.wait(run.ticket)
        return run
