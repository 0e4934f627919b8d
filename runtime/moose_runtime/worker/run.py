"""One run on one worker."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from contextlib import suppress
from time import perf_counter

from moose_runtime.context import RunContext
from moose_runtime.errors import BusyError, CancelledError, MooseError, RefusedError
from moose_runtime.executor import Executor
from moose_runtime.protos.worker_pb2 import Done, Launch, Links, PullRequest, WorkerMessage
from moose_runtime.transport.channel import Channel, Inbox, Outbox
from moose_runtime.transport.direct.links import Link
from moose_runtime.transport.direct.pool import DialledLink
from moose_runtime.transport.grpc import rpc
from moose_runtime.transport.grpc.calls import PullingCall
from moose_runtime.worker.admission import Ticket
from moose_runtime.worker.kept_calls import Delivery, Pulls
from moose_runtime.worker.listener import LinkListener
from moose_runtime.worker.party import Party
from moose_runtime.worker.permit import Permit


def failure_message(error: MooseError) -> bytes:
    return WorkerMessage(failure=rpc.to_failure(error)).SerializeToString()


def peer_addresses(party: Party, launch: Launch, peers: set[str]) -> Mapping[str, str]:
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
        self,
        party: Party,
        listener: LinkListener,
        pulls: Pulls,
        caller: Channel,
        launch: Launch,
        executor: Executor,
        permit: Permit,
    ) -> None:
        self.launch = launch
        self._party, self._listener, self._pulls = party, listener, pulls
        self._caller, self._executor, self._permit = caller, executor, permit
        self._senders = executor.senders - {launch.caller_host}
        self._receivers = executor.receivers - {launch.caller_host}
        self._addresses = peer_addresses(party, launch, self._senders | self._receivers)
        self._context = RunContext(permit.storage)
        self._lock = threading.Lock()  # so that `close` cannot reach a link that has gone on to another run
        self._offered: dict[str, DialledLink | PullingCall] = {}
        self._incoming: list[Channel] = []
        self._outgoing: list[Link] = []
        self._unclaimed = set(self._receivers)
        self._deliveries: dict[str, Delivery] = {}
        self._closed: threading.Event | None = None
        self._is_executing = False
        self._claim = executor.claim(permit.storage)
        self.ticket = Ticket(0)  # until the run has its place in the queue

    def admit(self) -> bytes:
        """Wait for the locks on stored secrets and then for a place, and give the message that says so."""
        try:
            if self._claim:
                self._party.locks.acquire(self._claim, self._check_may_wait)
            self.ticket = self._party.admission.queue(self._executor.peak_bytes, self.launch.waits)
            self._party.admission.wait(self.ticket)
        except MooseError:
            self._leave()
            raise
        name, dialer, message = self.launch.host, self._party.dialer, WorkerMessage()
        links = dialer.links({peer: self._addresses[peer] for peer in self._senders}, name)
        self._incoming += links.values()
        message.ready.SetInParent()
        for peer in self._senders:
            offered = self._offered[peer] = links.get(peer) or self._pull(peer)
            if offered.ticket:
                message.ready.links.add(sender=peer, receiver=name, ticket=offered.ticket, is_pull=peer not in links)
        return message.SerializeToString()

    def _pull(self, peer: str) -> PullingCall:
        call = self._party.dialer.pull(peer, self._addresses[peer])
        self._incoming.append(call)
        return call

    def _check_may_wait(self) -> None:
        self._context.check()
        self._party.admission.check_open()
        if not self.launch.waits or self._party.locks.waiting > self._party.settings.limits.queue:
            raise BusyError("The worker is busy with other runs on the same stored secrets.")

    def _leave(self) -> None:
        """Give up the place and the locks. Only the run's own thread does, once it has done with the storage."""
        self._party.admission.leave(self.ticket)
        if self._claim:
            self._party.locks.release(self._claim)

    def claim(self, peer: str) -> Delivery | None:
        """Return the messages for `peer`, which can be pulled once."""
        with self._lock:
            if peer not in self._unclaimed:
                return None
            self._unclaimed.remove(peer)
            return self._delivery(peer)

    def _delivery(self, peer: str) -> Delivery:
        if peer not in self._deliveries:
            self._deliveries[peer] = Delivery(self._request(peer))
        return self._deliveries[peer]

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
            for delivery in self._deliveries.values():
                delivery.abandon(error)
            if self._closed:
                self._closed.set()
        if not self._is_executing:  # or it keeps its place until its memory is free
            self._party.admission.leave(self.ticket)

    def end(self) -> None:
        """Let go of the place and the links. Those that have not been closed serve further runs."""
        self._leave()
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
            self._leave()
            self._closed = threading.Event()
            self._caller.outbox.say(failure_message(error))
            self._closed.wait()
        else:
            self.end()
            self._caller.outbox.say(message.SerializeToString())
        return error is None

    def _request(self, receiver: str) -> PullRequest:
        return PullRequest(run_id=self.launch.run_id, digest=self.launch.digest, receiver=receiver)

    def _connect(self, start: Links) -> None:
        name, caller = self.launch.host, self.launch.caller_host
        links = {(each.sender, each.receiver): each for each in start.links}
        inboxes = {peer: self._inbox(peer, links.get((peer, name), Links.Link())) for peer in self._senders}
        outboxes = {peer: self._outbox(peer, links.get((name, peer), Links.Link())) for peer in self._receivers}
        self._context.inboxes = inboxes | {caller: self._caller.inbox}
        self._context.outboxes = outboxes | {caller: self._caller.outbox}

    def _inbox(self, peer: str, named: Links.Link) -> Inbox:
        offered, request = self._offered[peer], self._request(self.launch.host)
        while offered.ticket not in (named.ticket, b""):  # as with a caller that does not pass tickets on
            offered.close(CancelledError("The link is not needed."))
            offered = self._pull(peer)
        if isinstance(offered, PullingCall):
            offered.begin(request)
        else:
            offered.ticket, offered.inbox.heading = b"", request.SerializeToString()
        return offered.inbox

    def _outbox(self, peer: str, named: Links.Link) -> Outbox:
        if named.ticket and not named.is_pull:
            self._unclaimed.discard(peer)
            self._outgoing.append(link := self._listener.claim(named.ticket, peer))
            self._party.check_receiver(link.certificate, peer)
            link.outbox.head(self._request(peer).SerializeToString())
            return link.outbox
        with self._lock:
            self._context.check()  # since `close` has not seen this delivery
            delivery = self._delivery(peer)
            if peer in self._unclaimed and self._pulls.resume(named.ticket, delivery):
                self._unclaimed.remove(peer)
        return delivery.outbox

    def _execute(self, done: Done) -> None:
        executor, context, caller, began = self._executor, self._context, self._caller, perf_counter()
        context.arguments = {name: caller.inbox.receive(layout) for name, layout in executor.arguments.items()}
        deliveries = list(self._deliveries.values())
        with executor.corking(context):
            executor.run(context)
            done.microseconds = round((perf_counter() - began) * 1e6)
            if executor.outputs:
                caller.outbox.put([context.outputs[name] for name in executor.outputs])
            for delivery in deliveries:
                delivery.outbox.close()
        for peer in self._senders:
            context.inboxes[peer].finish()
        for delivery in deliveries:
            delivery.done.wait()
        for conversation in (*self._outgoing, caller):
            conversation.outbox.flush()
        for peer in self._receivers:
            done.sent.add(receiver=peer, payload_bytes=context.outboxes[peer].payload_bytes)
