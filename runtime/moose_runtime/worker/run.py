"""One run on one worker."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import grpc

from moose_runtime.errors import CancelledError, MooseError, ProgramError
from moose_runtime.executor import Context, Executor
from moose_runtime.protos.worker_pb2 import Done, Launch, PullRequest, WorkerMessage
from moose_runtime.storage import Storage
from moose_runtime.transport import rpc
from moose_runtime.transport.dialer import Dialer
from moose_runtime.transport.streams import Bundle, Inbox, Outbox

log = logging.getLogger("moose")


def failure_message(error: MooseError, run_id: bytes) -> bytes:
    """Log an error, and serialize it for the caller. Neither gets its private part."""
    log.warning("run %s failed: %s: %r", run_id[:4].hex(), type(error).__name__, error.message)
    return WorkerMessage(failure=rpc.to_failure(error)).SerializeToString()


class Run:
    def __init__(self, launch: Launch, executor: Executor, storage: Storage, dialer: Dialer) -> None:
        self.launch = launch
        self.to_caller = Outbox()
        self._executor = executor
        self._dialer = dialer
        self._addresses = {peer.host: peer.address for peer in launch.peers}
        for peer in (executor.senders | executor.receivers) - {launch.caller_host}:
            if peer not in self._addresses:
                raise ProgramError(f"The launch gives no address for {peer}.")
            dialer.check(self._addresses[peer])
        self._unclaimed = {peer: Outbox() for peer in executor.receivers - {launch.caller_host}}
        self._delivered = {peer: threading.Event() for peer in self._unclaimed}
        self._context = Context(storage, outboxes={**self._unclaimed, launch.caller_host: self.to_caller})
        self._pulls: list[Any] = []

    def claim(self, peer: str, call: grpc.ServicerContext) -> Outbox | None:
        """The messages for `peer`, which can be pulled once."""
        outbox = self._unclaimed.pop(peer, None)
        if outbox is not None and not call.add_callback(self._delivered[peer].set):
            self._delivered[peer].set()
        return outbox

    def close(self) -> None:
        """Stop whatever is still going on. Any thread may call this."""
        self._context.abort(CancelledError("The caller closed the run."))
        for call in self._pulls:
            call.cancel()
        for event in self._delivered.values():
            event.set()

    def execute(self, caller: Inbox) -> None:
        """After a failure the links to peers stay open, so that the caller hears the cause before its echoes."""
        try:
            self.to_caller.put(WorkerMessage(done=self._execute(caller)).SerializeToString())
            self.to_caller.close()
        except Exception as cause:
            error = cause if isinstance(cause, MooseError) else MooseError(f"{type(cause).__name__} in the worker.")
            self.to_caller.put(failure_message(self._context.error or error, self.launch.run_id))

    def _execute(self, caller: Inbox) -> Done:
        executor, context, began = self._executor, self._context, perf_counter()
        for peer in executor.senders:
            context.inboxes[peer] = caller if peer == self.launch.caller_host else Inbox(peer, self._pull(peer))
        context.arguments = {name: caller.receive(layout) for name, layout in executor.arguments.items()}
        executor.run(context)
        microseconds = round((perf_counter() - began) * 1e6)

        self.to_caller.put(Bundle([context.outputs[name] for name in executor.outputs], payload=False))
        for peer in self._delivered:
            context.outboxes[peer].close()
        traffic = []
        for peer, delivered in self._delivered.items():
            delivered.wait()
            traffic.append(Done.Traffic(receiver=peer, payload_bytes=context.outboxes[peer].payload_bytes))
        log.info("run %s done in %.1f ms", self.launch.run_id[:4].hex(), microseconds / 1e3)
        return Done(microseconds=microseconds, sent=traffic)

    def _pull(self, peer: str) -> Iterator[bytes]:
        """Opens the stream at once, and reads it on demand."""
        address = self._addresses[peer]
        request = PullRequest(run_id=self.launch.run_id, digest=self.launch.digest, receiver=self.launch.host)
        method: Any = self._dialer.channel(peer, address).unary_stream(rpc.PULL)
        call = method(request.SerializeToString())
        self._pulls.append(call)

        def messages() -> Iterator[bytes]:
            try:
                yield from call
            except grpc.RpcError as failure:
                raise self._dialer.explain(peer, address, failure) from None

        return messages()
