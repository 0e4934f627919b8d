"""The direct links that others have dialled to this worker, and the lifelines on which they depend."""

from __future__ import annotations

import os
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import grpc

from moose_runtime.errors import CancelledError, ConfigurationError, MooseError, RefusedError, UnreachableError
from moose_runtime.protos.worker_pb2 import LifelineReply
from moose_runtime.transport.addresses import listen_on_all
from moose_runtime.transport.direct.links import SECRET_BYTES, Link
from moose_runtime.transport.direct.sockets import Socket, TlsSocket, tls_context
from moose_runtime.transport.grpc import rpc
from moose_runtime.transport.tls.certificates import Credentials
from moose_runtime.worker.party import Party

MOST_LIFELINES, _MOST_LINKS = 128, 256  # of callers, and as many again of peers. Past these, gRPC serves.
_MOST_GREETINGS = 64
_GREETING_SECONDS = 5
_BEAT_SECONDS = 60

_secret = partial(os.urandom, SECRET_BYTES)


@dataclass(eq=False)
class _Lifeline:
    identity: str | None
    receiver: str
    call: grpc.ServicerContext
    proof: bytes = field(default_factory=_secret)
    links: set[Link] = field(default_factory=set)
    ended: threading.Event = field(default_factory=threading.Event)


def _listen(address: str, port: int) -> tuple[socket.socket, int]:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    server = socket.create_server((address, port), family=family, dualstack_ipv6=address == "::")
    return server, server.getsockname()[1]


class LinkListener:
    """A caller's link has a thread, which serves its runs. A peer's has none, and waits for a run to claim it."""

    def __init__(self, party: Party, converse: Callable[[Link], bool]) -> None:
        """`converse` serves one run, and says whether the link can serve another."""
        self._party, self._converse = party, converse
        self._lock = threading.Lock()
        self._lifelines: dict[bytes, _Lifeline] = {}  # by token
        self._parked: dict[bytes, tuple[Link, _Lifeline]] = {}  # by ticket
        self._claimed: dict[Link, _Lifeline] = {}
        self._greetings = threading.Semaphore(_MOST_GREETINGS)
        self._tls: tuple[Credentials, ssl.SSLContext] | None = None
        self._sockets: list[socket.socket] = []
        self.port: int | None = None

    def start(self) -> None:
        host, port = rpc.split_address(self._party.settings.listen)[0], self._party.settings.direct
        if port is None:
            return
        try:
            self._sockets, self.port = listen_on_all(host, port, _listen)
        except (OSError, ValueError):
            address = f"{host}:{port}" if port else self._party.settings.listen
            raise ConfigurationError(f"Cannot listen on {address}: it is in use, or not on this machine.") from None
        for server in self._sockets:
            threading.Thread(target=self._accept, args=[server], name="moose-accept", daemon=True).start()

    def stop(self) -> None:
        with self._lock:
            self.port, lifelines = None, list(self._lifelines.values())
        for server in self._sockets:
            with server, suppress(OSError):
                server.shutdown(socket.SHUT_RDWR)
        for lifeline in lifelines:
            lifeline.ended.set()

    @property
    def is_sending(self) -> bool:
        """What the system still holds would be lost if this worker's container went."""
        with self._lock:
            links = [link for lifeline in self._lifelines.values() for link in lifeline.links]
        return any(link.wire.has_unsent() and not link.has_left() for link in links)

    def _alike(self, receiver: str) -> list[_Lifeline]:
        return [each for each in self._lifelines.values() if bool(each.receiver) == bool(receiver)]

    def hold(self, identity: str | None, receiver: str, call: grpc.ServicerContext) -> Iterator[bytes]:
        """The messages of a lifeline."""
        token, lifeline = _secret(), _Lifeline(identity, receiver, call)
        with self._lock:
            if (port := self.port) is None or len(self._alike(receiver)) >= MOST_LIFELINES:
                return
            if not call.add_callback(partial(self._end, token, lifeline)):
                return
            self._lifelines[token] = lifeline
        yield LifelineReply(port=port, token=token, proof=lifeline.proof).SerializeToString()
        while not lifeline.ended.wait(_BEAT_SECONDS):
            self._sweep()
            yield b""

    def _end(self, token: bytes, lifeline: _Lifeline) -> None:
        with self._lock:
            self._lifelines.pop(token, None)
            self._parked = {ticket: each for ticket, each in self._parked.items() if each[1] is not lifeline}
            links = list(lifeline.links)
        lifeline.ended.set()
        for link in links:
            link.close(CancelledError("The caller closed the run."))

    def _accept(self, listener: socket.socket) -> None:
        while self.port is not None:
            try:
                connection, _ = listener.accept()
            except OSError:  # such as a lack of descriptors, which may pass
                time.sleep(0.1)
                continue
            if self._greetings.acquire(blocking=False):
                threading.Thread(target=self._serve, args=[connection], name="moose-link", daemon=True).start()
            else:
                connection.close()

    def _wire(self, connection: socket.socket) -> Socket:
        if not self._party.credentials:
            return Socket(connection)
        own, tls = self._party.credentials(), self._tls
        if tls is None or tls[0] is not own:
            tls = self._tls = own, tls_context(own, None)
        return TlsSocket(connection, tls[1])

    def _serve(self, connection: socket.socket) -> None:
        try:
            link = Link("the caller", self._wire(connection))
            lifeline = self._greet(link)
        except (OSError, ValueError, MooseError):
            return connection.close()
        finally:
            self._greetings.release()
        if lifeline.receiver:
            return self._park(link, lifeline, lifeline.proof)
        try:
            link.outbox.say(lifeline.proof)
            while link.inbox.wait():  # so that the caller's rights are checked as each launch comes
                link.outbox.payload_bytes = 0
                if not self._converse(link):
                    with suppress(OSError):  # closing before the caller does could destroy the last message
                        while link.wire.read(wait=True):
                            pass
                    break
        finally:
            self._drop(link, lifeline)
            if isinstance(link.inbox.ending, TimeoutError):  # a caller with bytes in flight would wait much longer
                lifeline.call.cancel()

    def _greet(self, link: Link) -> _Lifeline:
        deadline = time.monotonic() + _GREETING_SECONDS

        def check() -> None:
            if time.monotonic() > deadline:
                link.close(CancelledError("The greeting took too long."))

        self._party.watch.add(check)
        try:
            link.open()
            identity, token = self._party.identify(link.certificate), link.inbox.hear()
        finally:
            self._party.watch.remove(check)
        self._sweep()
        with self._lock:
            lifeline = self._lifelines.get(token)
            if lifeline is None or lifeline.identity != identity:
                raise RefusedError("The link has no lifeline.")
            if sum(len(each.links) for each in self._alike(lifeline.receiver)) >= _MOST_LINKS:
                raise RefusedError("The worker has links enough.")
            lifeline.links.add(link)
        return lifeline

    def _drop(self, link: Link, lifeline: _Lifeline) -> None:
        link.close(CancelledError("The run is over."))
        with self._lock:
            lifeline.links.discard(link)

    def _sweep(self) -> None:
        """No thread reads a parked link, and so none sees it close."""
        with self._lock:
            left = [self._parked.pop(ticket) for ticket, (link, _) in list(self._parked.items()) if link.has_left()]
        for link, lifeline in left:
            self._drop(link, lifeline)

    def _park(self, link: Link, lifeline: _Lifeline, before: bytes = b"") -> None:
        """The ticket is written under the lock, so that no run can write on the link before it is."""
        with self._lock:
            if not lifeline.ended.is_set():
                self._parked[ticket := _secret()] = link, lifeline
                link.outbox.say(before + ticket)

    def claim(self, ticket: bytes, receiver: str) -> Link:
        """The link on which `receiver` waits for one run's messages. It goes to `release` afterwards."""
        with self._lock:
            link, lifeline = self._parked.get(ticket, (None, None))
            if link is None or lifeline is None or lifeline.receiver != receiver:
                raise UnreachableError("The direct link to this party is gone.", party=receiver)
            del self._parked[ticket]
            self._claimed[link] = lifeline
        link.outbox.payload_bytes = 0
        return link

    def release(self, link: Link) -> None:
        """A link that has not been closed waits for another run."""
        lifeline = self._claimed.pop(link)
        if link.inbox.error:
            self._drop(link, lifeline)
        else:
            self._park(link, lifeline)
