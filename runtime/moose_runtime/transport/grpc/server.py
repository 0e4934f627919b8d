"""A worker's gRPC server, and its ends of the calls that carry runs, which it keeps open between runs."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from queue import SimpleQueue
from typing import Any

import grpc

from moose_runtime.errors import CancelledError, MooseError, UnreachableError
from moose_runtime.protos.worker_pb2 import PullRequest, WorkerMessage
from moose_runtime.transport.addresses import cannot_listen, split_address
from moose_runtime.transport.channel import (
    SECRET_BYTES,
    IdleChannels,
    Inbox,
    Outbox,
    SenderEnd,
    ServingParty,
    WorkerEnd,
)
from moose_runtime.transport.grpc.framing import pack, shared_options, unpack
from moose_runtime.transport.tls.certificates import Credentials


def bind_server(
    listen: str, handlers: dict[str, Any], most_calls: int, credentials: Callable[[], Credentials] | None
) -> tuple[grpc.Server, str]:
    """Return a server that is still to be started, and its address. `handlers` are by the path of their method."""
    options = [*shared_options(), ("grpc.so_reuseport", 0)]
    threads = ThreadPoolExecutor(most_calls, "moose-call")
    server = grpc.server(threads, options=options, maximum_concurrent_rpcs=most_calls)
    for path, handler in handlers.items():
        _, service, method = path.split("/")
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, {method: handler})])
    host = split_address(listen)[0]
    try:
        port = server.add_secure_port(listen, _tls(credentials)) if credentials else server.add_insecure_port(listen)
    except RuntimeError:
        raise cannot_listen(listen) from None
    return server, f"{host}:{port}"


def _tls(credentials: Callable[[], Credentials]) -> grpc.ServerCredentials:
    """Return settings for mutual TLS under which gRPC asks, at each new connection, for the current certificates."""
    served: Credentials | None = None

    def changed() -> Any:
        """Return gRPC's form of the certificates if they are new, or None to have it keep those that it has."""
        nonlocal served
        if (own := credentials()) is served:
            return None
        served = own
        return grpc.ssl_server_certificate_configuration([(own.key, own.certificate)], own.authorities)

    return grpc.dynamic_ssl_server_credentials(changed(), changed, require_client_authentication=True)


def certificate_of(call: grpc.ServicerContext) -> bytes | None:
    """Return the PEM certificate of whoever made the call, or None in plain text."""
    properties: Any = call.auth_context()
    certificate: bytes | None = properties.get("x509_pem_cert", [None])[0]
    return certificate


class AnsweredRun(WorkerEnd):
    """A worker's end of the method Run."""

    def __init__(self, requests: Iterator[bytes], call: grpc.ServicerContext) -> None:
        def until_closed() -> Iterator[memoryview | bytes]:
            with suppress(grpc.RpcError):
                yield from unpack(requests)

        self._items = until_closed()
        self.inbox, self.outbox = Inbox("the caller", self._items), Outbox()
        self._call, self.certificate = call, certificate_of(call)

    def wait(self) -> bool:
        """Wait for the caller to begin another run. Returns false if the call ends first."""
        try:
            first = next(self._items)
        except (StopIteration, MooseError):
            return False
        self.inbox, self.outbox.payload_bytes = Inbox("the caller", chain([first], self._items)), 0
        return True

    def has_left(self) -> bool:
        return not self._call.is_active()

    def hang_up(self) -> None:
        self.outbox.close()


class Delivery(SenderEnd):
    """One run's messages to one peer, which the peer fetches in a call of Pull."""

    def __init__(self, request: PullRequest) -> None:
        self.request, self.outbox = request, Outbox()
        self.done = threading.Event()  # once gRPC has taken them all, or never will

    def end_messages(self) -> None:
        self.outbox.close()

    def wait_until_sent(self) -> None:
        self.done.wait()

    def close(self, error: MooseError) -> None:
        self.outbox.close(error)
        self.done.set()

    def release(self) -> None:
        if not self.done.is_set():  # the peer has pulled for a run that never started
            self.close(CancelledError("The run is over."))


@dataclass
class AnsweredPull:
    """A sender's end of the method Pull, which carries one delivery after another."""

    receiver: str
    certificate: bytes | None
    delivery: Delivery
    further: SimpleQueue[Delivery | None] = field(default_factory=SimpleQueue)  # of later runs; None ends the call
    ticket: bytes = b""  # while it waits for another run
    is_over: bool = False

    def end(self) -> None:
        """Note that the call is over, and free a run that waits for its delivery to be taken."""
        self.is_over = True
        self.delivery.close(UnreachableError("The receiver has left."))
        self.hang_up()

    def hang_up(self) -> None:
        self.further.put(None)


class CallServer:
    """The server of Run and Pull. After a run's messages a pull gets a ticket, by which a later run finds it."""

    def __init__(self, party: ServingParty, serve_run: Callable[[WorkerEnd], bool]) -> None:
        self._party, self._serve_run = party, serve_run
        self._idle_runs = IdleChannels[AnsweredRun](party.tuning.most_idle_calls)  # each holds a thread
        self.parked = IdleChannels[AnsweredPull](party.tuning.most_idle_calls)  # by ticket

    def answer_run(self, requests: Iterator[bytes], call: grpc.ServicerContext) -> Iterator[bytes]:
        """Serve a new call of Run on a thread of its own, and return the messages to the caller."""
        caller = AnsweredRun(requests, call)
        threading.Thread(target=self._serve_runs, args=[caller], name="moose-run", daemon=True).start()
        return pack(caller.outbox)

    def _serve_runs(self, caller: AnsweredRun) -> None:
        """Serve one run after another, until one fails or either end gives up the call."""
        try:
            while self._serve_run(caller):
                self._idle_runs.add(caller, caller)
                has_new_run = caller.wait()
                if not (self._idle_runs.remove(caller) and has_new_run):
                    break
        finally:
            caller.outbox.close()

    def answer_pull(self, delivery: Delivery, call: grpc.ServicerContext) -> Iterator[bytes]:
        """Return the messages of a new call of Pull, which begins with `delivery`."""
        pull = AnsweredPull(delivery.request.receiver, certificate_of(call), delivery)
        if not call.add_callback(pull.end):
            pull.end()
        return self._deliver(pull)

    def _deliver(self, pull: AnsweredPull) -> Iterator[bytes]:
        """Yield the messages of one delivery after another, each of which ends in a ticket for the next.

        All but the first begin with a heading, which names their run. The first run is named by the call's own request.
        """
        delivery: Delivery | None = pull.delivery
        heading = b""
        while delivery:
            try:
                yield from pack(delivery.outbox, heading, partial(self._park, pull))
                delivery.done.set()
                delivery = pull.further.get() if pull.ticket else None
            finally:
                self.parked.remove(pull.ticket)
                pull.ticket = b""
            heading = WorkerMessage(heading=delivery.request).SerializeToString() if delivery else b""

    def _park(self, pull: AnsweredPull) -> bytes:
        """Let a later run find this call, and return the message that tells the receiver how."""
        pull.ticket = os.urandom(SECRET_BYTES)
        self.parked.add(pull.ticket, pull)
        return WorkerMessage(ticket=pull.ticket).SerializeToString()

    def resume(self, ticket: bytes, delivery: Delivery) -> bool:
        """Send `delivery` in the call that has this ticket. Returns false if that call has ended."""
        pull = self.parked.channels.get(ticket)
        if pull is None or pull.is_over or pull.receiver != delivery.request.receiver:
            return False
        self._party.check_receiver(pull.certificate, pull.receiver)
        if not self.parked.remove(ticket):
            return False
        pull.delivery = delivery
        pull.further.put(delivery)
        if pull.is_over:  # just now, and perhaps before `end` could see this delivery
            pull.end()
        return True

    def stop(self) -> None:
        """End the calls that wait for another run."""
        self._idle_runs.close()
        self.parked.close()
