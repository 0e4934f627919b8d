"""One run on one worker."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from contextlib import suppress
from time import perf_counter

import grpc

from moose_runtime.errors import CancelledError, MooseError, RefusedError
from moose_runtime.executor import Context, Executor
from moose_runtime.protos.worker_pb2 import Done, Launch, Links, PullRequest, WorkerMessage
from moose_runtime.transport import rpc
from moose_runtime.transport.lines import DialledLink
from moose_runtime.transport.links import Link
from moose_runtime.transport.streams import Conversation, Outbox
from moose_runtime.worker.listener import Listener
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


class Run:
    """One thread takes it from `admit` through `execute` to `end`."""

    def __init__(
        self, party: Party, listener: Listener, caller: Conversation, launch: Launch, executor: Executor, permit: Permit
    ) -> None:
        self.launch = launch
        self._party, self._listener, self._caller, self._executor, self._permit = (
            party,
            listener,
            caller,
            executor,
            permit,
        )
        self._senders = executor.senders - {launch.caller_host}
        self._receivers = executor.receivers - {launch.caller_host}
        self._addresses = _addresses(party, launch, self._senders | self._receivers)
        self._context = Context(permit.storage)
        self._lock = threading.Lock()  # so that `close` cannot reach a link that has gone on to another run
        self._offered: dict[str, DialledLink] = {}
        self._incoming: list[Conversation] = []
        self._outgoing: list[Link] = []
        self._unclaimed = set(self._receivers)
        self._pulled: dict[str, tuple[Outbox, threading.Event]] = {}  # over gRPC; the event is set on delivery
        self._closed: threading.Event | None = None
        self._is_executing = False
        self.ticket = party.admission.queue(executor.peak_bytes, launch.waits)

    def admit(self) -> bytes:
        """Wait for a place, and give the message that says so."""
        self._party.admission.wait(self.ticket)
        name, message = self.launch.host, WorkerMessage()
        self._offered = self._party.dialer.links({peer: self._addresses[peer] for peer in self._senders}, name)
        self._incoming += self._offered.values()
        message.ready.SetInParent()
        for peer, link in self._offered.items():
            message.ready.links.add(sender=peer, receiver=name, ticket=link.ticket)
        return message.SerializeToString()

    def claim(self, peer: str, call: grpc.ServicerContext) -> Outbox | None:
        """The messages for `peer`, which can be pulled once."""
        with self._lock:
            if peer not in self._unclaimed:
                return None
            self._unclaimed.remove(peer)
            outbox, delivered = self._for_pulling(peer)
        if not call.add_callback(delivered.set):
            delivered.set()
        return outbox

    def _for_pulling(self, peer: str) -> tuple[Outbox, threading.Event]:
        return self._pulled.setdefault(peer, (Outbox(), threading.Event()))

    def check(self) -> None:
        if self._caller.has_left():
            self.close()

    def close(self) -> None:
        """Stop whatever is still going on. Any thread may call this."""
        error = CancelledError("The caller closed the run.")
        with self._lock:
            self._context.abort(error)
            self._unclaimed.clear()
            for conversation in (*self._incoming, *self._outgoing):
                conversation.close(error)
            for outbox, delivered in self._pulled.values():
                outbox.close(error)
                delivered.set()
            if self._closed:
                self._closed.set()
        if not self._is_executing:  # or it keeps its place until its memory is free
            self._party.admission.leave(self.ticket)

    def end(self) -> None:
        """Let go of the place and the links. Those that have not been closed serve further runs."""
        self._party.admission.leave(self.ticket)
        with self._lock:
            self._context.outboxes = {}
            incoming, outgoing, self._incoming, self._outgoing = self._incoming, self._outgoing, [], []
        for link in outgoing:
            self._listener.release(link)
        for conversation in incoming:
            conversation.release()

    def execute(self, start: Links) -> bool:
        """Returns whether it succeeded.

        After a failure the links to peers stay open, so that the caller hears the cause before its echoes.
        """
        self._is_executing, message, error = True, WorkerMessage(), None
        try:
            self._connect(start)
            self._execute(message.done)
        except Exception as cause:
            self.check()  # since a peer may have noticed first that the caller has left
            error = cause if isinstance(cause, MooseError) else MooseError(f"{type(cause).__name__} in the worker.")
            error = (self._context.error or error).with_traceback(None)
        self._context.arguments, self._context.outputs = {}, {}
        with suppress(MooseError):  # a job that cannot be recorded as ended has been as started
            sent = sum(each.payload_bytes for each in self._context.outboxes.values())
            self._permit.end(error, message.done.microseconds / 1e6, sent)
        if error:
            self._party.admission.leave(self.ticket)
            self._closed = threading.Event()
            self._caller.outbox.say(failure_message(error))
            self._closed.wait()
        else:
            self.end()
            self._caller.outbox.say(message.SerializeToString())
        return error is None

    def _request(self, receiver: str) -> bytes:
        return PullRequest(run_id=self.launch.run_id, digest=self.launch.digest, receiver=receiver).SerializeToString()

    def _connect(self, start: Links) -> None:
        name, caller, party = self.launch.host, self.launch.caller_host, self._party
        tickets = {(each.sender, each.receiver): each.ticket for each in start.links}
        inboxes, outboxes, request = {caller: self._caller.inbox}, {caller: self._caller.outbox}, self._request(name)
        for peer in self._senders:
            if (offered := self._offered.get(peer)) and tickets.get((peer, name)) == offered.ticket:
                offered.ticket, offered.inbox.heading, inboxes[peer] = b"", request, offered.inbox
                continue
            if offered:  # by a caller that does not pass tickets on
                offered.close(CancelledError("The link is not needed."))
            self._incoming.append(call := party.dialer.pull(peer, self._addresses[peer], request))
            inboxes[peer] = call.inbox
        for peer in self._receivers:
            if ticket := tickets.get((name, peer)):
                self._unclaimed.discard(peer)
                self._outgoing.append(link := self._listener.claim(ticket, peer))
                party.check_receiver(link.certificate, peer)
                link.outbox.head(self._request(peer))
                outboxes[peer] = link.outbox
            else:
                with self._lock:
                    outboxes[peer] = self._for_pulling(peer)[0]
        self._context.inboxes, self._context.outboxes = inboxes, outboxes

    def _execute(self, done: Done) -> None:
        executor, context, caller, began = self._executor, self._context, self._caller, perf_counter()
        context.arguments = {name: caller.inbox.receive(layout) for name, layout in executor.arguments.items()}
        executor.run(context)
        done.microseconds = round((perf_counter() - began) * 1e6)

        if executor.outputs:
            caller.outbox.put([context.outputs[name] for name in executor.outputs])
        pulled = list(self._pulled.values())
        for outbox, _ in pulled:
            outbox.close()
        for peer in self._senders:
            context.inboxes[peer].finish()  # gRPC frees a call only once it has been read to its end
        for _, delivered in pulled:
            delivered.wait()
        for conversation in (*self._outgoing, caller):
            conversation.outbox.flush()
        for peer in self._receivers:
            done.sent.add(receiver=peer, payload_bytes=context.outboxes[peer].payload_bytes)
