"""One run on one worker."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from time import perf_counter
from typing import Any

import grpc

from moose_runtime.errors import CancelledError, MooseError, RefusedError
from moose_runtime.executor import Context, Executor
from moose_runtime.protos.worker_pb2 import Done, Launch, PullRequest, WorkerMessage
from moose_runtime.transport import rpc
from moose_runtime.transport.streams import Bundle, Inbox, Outbox
from moose_runtime.worker.party import Party
from moose_runtime.worker.permit import Permit


def failure_message(error: MooseError) -> bytes:
    return WorkerMessage(failure=rpc.to_failure(error)).SerializeToString()


def _addresses(party: Party, launch: Launch, peers: set[str]) -> Mapping[str, str]:
    """A caller's word is taken only in plain text, where it is trusted with everything."""
    own = party.peers()
    addresses = own if own or party.credentials else {peer.host: peer.address for peer in launch.peers}
    for peer in sorted(peers):
        if peer not in addresses:
            raise RefusedError(f"The worker has no address for {peer[:128]}, which belongs in its [peers].")
        party.dialer.check(addresses[peer])
    return addresses


def _release(call: Any) -> None:
    """gRPC keeps a cancelled call until its last events are taken, and has no public way to take them."""
    with suppress(AttributeError):
        while call._state.due:
            call._consume_next_event()


class Run:
    def __init__(self, party: Party, launch: Launch, executor: Executor, permit: Permit) -> None:
        self.launch = launch
        self.to_caller = Outbox()
        self._party, self._dialer, self._executor, self._permit = party, party.dialer, executor, permit
        self._addresses = _addresses(party, launch, (executor.senders | executor.receivers) - {launch.caller_host})
        self._unclaimed = {peer: Outbox() for peer in executor.receivers - {launch.caller_host}}
        self._delivered = {peer: threading.Event() for peer in self._unclaimed}
        self._context = Context(permit.storage, outboxes={**self._unclaimed, launch.caller_host: self.to_caller})
        self._pulls: list[Any] = []
        self._is_executing, self._closed = False, threading.Event()
        self.ticket = party.admission.queue(executor.peak_bytes, launch.waits)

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
        self._closed.set()
        if not self._is_executing:  # or it keeps its place until its memory is free
            self._party.admission.leave(self.ticket)

    def execute(self, caller: Inbox) -> None:
        """After a failure the links to peers stay open, so that the caller hears the cause before its echoes."""
        self._is_executing, done, error = True, Done(), None
        try:
            done = self._execute(caller)
        except Exception as cause:
            error = cause if isinstance(cause, MooseError) else MooseError(f"{type(cause).__name__} in the worker.")
            error = (self._context.error or error).with_traceback(None)
        self._context.arguments, self._context.outputs = {}, {}
        with suppress(MooseError):  # a job that cannot be recorded as ended has been as started
            sent = sum(each.payload_bytes for each in self._context.outboxes.values())
            self._permit.end(error, done.microseconds / 1e6, sent)
        self._party.admission.leave(self.ticket)
        if error:
            self.to_caller.put(failure_message(error))
            self._closed.wait()
            for call in self._pulls:
                _release(call)
        else:
            self.to_caller.put(WorkerMessage(done=done).SerializeToString())
            self.to_caller.close()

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
        for peer in executor.senders - {self.launch.caller_host}:
            context.inboxes[peer].finish()  # gRPC frees a call only once it has been read to its end
        traffic = []
        for peer, delivered in self._delivered.items():
            delivered.wait()
            traffic.append(Done.Traffic(receiver=peer, payload_bytes=context.outboxes[peer].payload_bytes))
        self.to_caller.flush()
        return Done(microseconds=microseconds, sent=traffic)

    def _pull(self, peer: str) -> Iterator[bytes]:
        """Opens the stream at once, and reads it on demand."""
        address = self._addresses[peer]
        request = PullRequest(run_id=self.launch.run_id, digest=self.launch.digest, receiver=self.launch.host)
        method: Any = self._dialer.channel(peer, address).unary_stream(rpc.PULL)
        call = method(request.SerializeToString())
        self._pulls.append(call)
        if self._context.error:  # `close` has been through the list already
            call.cancel()

        def messages() -> Iterator[bytes]:
            try:
                yield from call
            except grpc.RpcError as failure:
                raise self._dialer.explain(peer, address, failure) from None

        return messages()
