"""One run as its caller sees it: a stream to each worker, as protos/moose_runtime/protos/worker.proto lays out."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from time import perf_counter, sleep, time
from typing import Any, NamedTuple, Protocol

import grpc
import numpy as np
from google.protobuf.message import DecodeError

from moose_runtime.errors import BusyError, CancelledError, MooseError, ProgramError, UnreachableError
from moose_runtime.executor import Context, Executor
from moose_runtime.graph import Boundary
from moose_runtime.protos import worker_pb2 as pb
from moose_runtime.storage import MemoryStorage, Storage
from moose_runtime.transport import rpc
from moose_runtime.transport.dialer import Dialer
from moose_runtime.transport.streams import Bundle, Inbox, Outbox, Pipe, data_of
from moose_runtime.values import Array

Arguments = Mapping[str, Mapping[str, Array]]  # by host

_RETRY_SECONDS = 0.2


class Program(Protocol):
    @property
    def digest(self) -> bytes: ...
    @property
    def manifest(self) -> bytes: ...
    @property
    def encoded_graphs(self) -> Mapping[str, bytes]: ...
    @property
    def layouts(self) -> Mapping[str, Boundary]: ...


class Outcome(NamedTuple):
    outputs: dict[str, Array]
    bytes_by_link: dict[tuple[str, str], int]
    microseconds_by_host: dict[str, int]


def timed_out(seconds: float) -> CancelledError:
    return CancelledError(f"The run took longer than its timeout of {seconds:g} s.")


@dataclass
class Launcher:
    """Starts one run, and tries again if that fails before any data has moved."""

    dialer: Dialer
    workers: Mapping[str, str]  # addresses by host
    own: Executor | None = None  # for the host that runs in this process
    storage: Storage | None = None  # of that host
    model: pb.ModelVersion | None = None
    job: bytes = b""
    wait: float = 0  # how long to keep trying a worker that is not there
    deadline: float | None = None  # for the start, as a time of day
    has_started: bool = False

    def run(self, program: Program, arguments: Arguments | None = None, timeout: float | None = None) -> Outcome:
        began, waits, arguments = perf_counter(), False, arguments or {}
        while True:
            own = arguments.get(self.own.graph.host, {}) if self.own else {}
            attempt = _Attempt(program, self, Context(self.storage or MemoryStorage(), own), waits)
            timer = timeout and threading.Timer(began + timeout - perf_counter(), attempt.stop, [timed_out(timeout)])
            try:
                if timer:
                    timer.start()
                return attempt.run(arguments)
            except BusyError:
                if waits or self.has_started:
                    raise
                waits = True
            except UnreachableError:
                if self.has_started or perf_counter() + _RETRY_SECONDS > began + min(self.wait, timeout or self.wait):
                    raise
                sleep(_RETRY_SECONDS)
            finally:
                if timer:
                    timer.cancel()


class _Stream:
    def __init__(self, host: str, address: str) -> None:
        self.host, self.address = host, address
        self.outbox, self.data = Outbox(), Pipe[bytes]()
        self.inbox = Inbox(host, self.data)
        self.ready, self.ended = threading.Event(), threading.Event()
        self.done: pb.Done | None = None
        self.call: Any = None

    def say(self, **message: Any) -> None:
        self.outbox.put(pb.CallerMessage(**message).SerializeToString())


class _Attempt:
    def __init__(self, program: Program, launcher: Launcher, context: Context, waits: bool) -> None:
        self._program, self._launcher, self._context, self._waits = program, launcher, context, waits
        self._dialer, self._own = launcher.dialer, launcher.own
        self._name = launcher.own.graph.host if launcher.own else ""
        self._streams = [_Stream(host, address) for host, address in sorted(launcher.workers.items())]
        for stream in self._streams:
            context.inboxes[stream.host], context.outboxes[stream.host] = stream.inbox, stream.outbox

    def run(self, arguments: Arguments) -> Outcome:
        try:
            self._start(arguments)
            return self._finish()
        finally:  # which also cancels the run on every worker that is still at it
            self.stop(CancelledError("The run is over."))
            for stream in self._streams:
                if stream.call is not None:
                    stream.call.cancel()

    def stop(self, error: MooseError) -> None:
        """The first error is the cause; those that follow are its echoes."""
        self._context.abort(error)
        for stream in self._streams:
            stream.data.close(self._context.error)
            stream.ready.set()
            stream.ended.set()

    def _wait(self, events: list[threading.Event]) -> None:
        for event in events:
            deadline = None if self._launcher.has_started else self._launcher.deadline
            if not event.wait(deadline and deadline - time()):
                raise CancelledError("The run did not get a place in time.")
        if self._context.error:
            raise self._context.error

    def _start(self, arguments: Arguments) -> None:
        """No data moves until every worker has checked the program."""
        launch = pb.Launch(
            protocol_version=rpc.PROTOCOL_VERSION,
            run_id=os.urandom(16),
            digest=self._program.digest,
            caller_host=self._name,
            model=self._launcher.model,
            job=self._launcher.job,
            waits=self._waits,
            peers=[pb.Launch.Address(host=each.host, address=each.address) for each in self._streams],
        )
        for stream in self._streams:
            launch.host = stream.host
            stream.say(launch=launch)
            method: Any = self._dialer.channel(stream.host, stream.address).stream_stream(rpc.RUN)
            stream.call = method(stream.outbox.messages())
            threading.Thread(target=self._listen, args=(stream,), name="moose-listen", daemon=True).start()
            self._wait([stream.ready] if self._waits else [])  # worker/admission.py says why
        self._wait([stream.ready for stream in self._streams])
        self._launcher.has_started = True
        for stream in self._streams:
            stream.say(start=pb.Signal())
            if names := self._program.layouts[stream.host].arguments:
                stream.outbox.put(Bundle([arguments[stream.host][name] for name in names], payload=False))

    def _finish(self) -> Outcome:
        outcome, began = Outcome(self._context.outputs, {}, {}), perf_counter()
        if self._own:
            self._own.run(self._context)
            outcome.microseconds_by_host[self._name] = round((perf_counter() - began) * 1e6)
        for stream in self._streams:
            outcome.bytes_by_link[stream.host, self._name] = stream.inbox.bytes_read
            for name, layout in self._program.layouts[stream.host].outputs.items():
                outcome.outputs[name] = stream.inbox.receive(layout)
        self._wait([stream.ended for stream in self._streams])
        for stream in self._streams:
            done = stream.done or pb.Done()
            outcome.microseconds_by_host[stream.host] = done.microseconds
            outcome.bytes_by_link[self._name, stream.host] = stream.outbox.payload_bytes
            outcome.bytes_by_link.update({(stream.host, each.receiver): each.payload_bytes for each in done.sent})
        return outcome

    def _listen(self, stream: _Stream) -> None:
        try:
            for message in stream.call:
                if data_of(message) is not None:
                    stream.data.put(message)
                elif self._obey(stream, pb.WorkerMessage.FromString(message)):
                    return
            self.stop(UnreachableError("This party left before the run was over.", party=stream.host))
        except grpc.RpcError as failure:
            self.stop(self._dialer.explain(stream.host, stream.address, failure))
        except DecodeError:
            self.stop(ProgramError("The worker sent a malformed message.", party=stream.host))
        except MooseError as error:
            self.stop(error)

    def _obey(self, stream: _Stream, message: pb.WorkerMessage) -> bool:
        """Returns whether the worker is done."""
        match message.WhichOneof("kind"):
            case "need_program":
                graph = self._program.encoded_graphs[stream.host]
                stream.say(upload=pb.Upload(manifest=self._program.manifest, graph_size=len(graph)))
                stream.outbox.put(Bundle([np.frombuffer(graph, np.uint8)], payload=False))
            case "ready":
                stream.ready.set()
            case "failure":
                raise rpc.from_failure(message.failure, stream.host)
            case "done" if stream.ready.is_set():
                stream.done = message.done
                stream.data.close()
                stream.ended.set()
            case _:
                raise ProgramError("The worker sent a message out of turn.", party=stream.host)
        return stream.done is not None
