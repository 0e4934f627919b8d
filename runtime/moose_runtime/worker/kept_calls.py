"""The gRPC calls that a worker keeps open between runs."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue

import grpc

from moose_runtime.errors import MooseError, UnreachableError
from moose_runtime.protos.worker_pb2 import PullRequest, WorkerMessage
from moose_runtime.transport.channel import Outbox
from moose_runtime.transport.direct.links import SECRET_BYTES
from moose_runtime.transport.grpc.calls import certificate_of
from moose_runtime.worker.party import Party

MOST_IDLE_CALLS = 128  # of callers, and as many again of peers


class IdleCalls:
    """Calls that wait for another run. Each holds a thread, so past a limit the longest idle is ended."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._endings: dict[Hashable, Callable[[], object]] = {}
        self._is_closed = False

    def add(self, key: Hashable, end: Callable[[], object]) -> None:
        with self._lock:
            self._endings[key] = end
        self._trim()

    def remove(self, key: Hashable) -> bool:
        """Take a call for a run. Returns false if it has been ended."""
        with self._lock:
            return self._endings.pop(key, None) is not None

    def close(self) -> None:
        """End the calls that wait, and any that would."""
        self._is_closed = True
        self._trim()

    def _trim(self) -> None:
        with self._lock:
            while len(self._endings) > (0 if self._is_closed else MOST_IDLE_CALLS):
                self._endings.pop(next(iter(self._endings)))()


@dataclass
class Delivery:
    """One run's messages to one peer, over gRPC."""

    request: PullRequest
    outbox: Outbox = field(default_factory=Outbox)
    done: threading.Event = field(default_factory=threading.Event)  # once gRPC has taken them all, or never will

    def abandon(self, error: MooseError) -> None:
        self.outbox.close(error)
        self.done.set()


@dataclass
class _Pull:
    receiver: str
    certificate: bytes | None
    delivery: Delivery
    further: SimpleQueue[Delivery | None] = field(default_factory=SimpleQueue)
    ticket: bytes = b""  # while it waits for another run
    is_over: bool = False

    def end(self) -> None:
        self.is_over = True
        self.delivery.abandon(UnreachableError("The receiver has left."))
        self.further.put(None)


class Pulls:
    """A sender's ends of Pull. After a run's messages a call gets a ticket, by which a later run finds it."""

    def __init__(self, party: Party) -> None:
        self._party = party
        self._idle = IdleCalls()
        self._by_ticket: dict[bytes, _Pull] = {}

    def serve(self, delivery: Delivery, call: grpc.ServicerContext) -> Iterator[bytes]:
        """Return the messages of a new call, which begins with `delivery`."""
        pull = _Pull(delivery.request.receiver, certificate_of(call), delivery)
        if not call.add_callback(pull.end):
            pull.end()
        return self._messages(pull)

    def _messages(self, pull: _Pull) -> Iterator[bytes]:
        delivery: Delivery | None = pull.delivery
        heading = b""
        while delivery:
            try:
                yield from delivery.outbox.messages(heading, partial(self._park, pull))
                delivery.done.set()
                delivery = pull.further.get() if pull.ticket else None
            finally:
                self._idle.remove(pull.ticket)
                self._by_ticket.pop(pull.ticket, None)
                pull.ticket = b""
            heading = WorkerMessage(heading=delivery.request).SerializeToString() if delivery else b""

    def _park(self, pull: _Pull) -> bytes:
        """Let a later run find this call, and return the message that tells the receiver how."""
        pull.ticket = os.urandom(SECRET_BYTES)
        self._by_ticket[pull.ticket] = pull
        self._idle.add(pull.ticket, partial(pull.further.put, None))
        return WorkerMessage(ticket=pull.ticket).SerializeToString()

    def resume(self, ticket: bytes, delivery: Delivery) -> bool:
        """Send `delivery` in the call that has this ticket. Returns false if that call has ended."""
        pull = self._by_ticket.get(ticket)
        if pull is None or pull.is_over or pull.receiver != delivery.request.receiver:
            return False
        self._party.check_receiver(pull.certificate, pull.receiver)
        if not self._idle.remove(ticket):
            return False
        pull.delivery = delivery
        pull.further.put(delivery)
        if pull.is_over:  # just now, and perhaps before `end` could see this delivery
            pull.end()
        return True

    def stop(self) -> None:
        self._idle.close()
