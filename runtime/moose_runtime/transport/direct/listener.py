"""The direct links that others have dialled to this worker, and the lifelines on which they depend.

A lifeline is a gRPC call that stays open (see pool.py). It gives the dialling end a token to send on each new link, and
a proof to expect in answer. Its links are closed when it ends.
"""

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

from moose_runtime.errors import CancelledError, MooseError, RefusedError, UnreachableError
from moose_runtime.protos.worker_pb2 import LifelineReply, PullRequest
from moose_runtime.transport.addresses import cannot_listen, listen_on_all, split_address
from moose_runtime.transport.channel import SECRET_BYTES, Outbox, SenderEnd, ServingParty, WorkerEnd
from moose_runtime.transport.direct.links import Link, LinkInbox, LinkOutbox
from moose_runtime.transport.direct.sockets import Socket, TlsSocket, tls_context
from moose_runtime.transport.tls.certificates import Credentials

_MOST_HANDSHAKES = 64  # under way at once

_secret = partial(os.urandom, SECRET_BYTES)


@dataclass(eq=False)
class _Lifeline:
    """One call of the method Lifeline, and the links that have been dialled with its token."""

    identity: str | None
    receiver: str  # the peer to which its links carry messages, or "" if they carry a caller's runs
    call: grpc.ServicerContext
    proof: bytes = field(default_factory=_secret)
    links: set[AcceptedLink] = field(default_factory=set)
    ended: threading.Event = field(default_factory=threading.Event)


def open_listener(address: str, port: int) -> tuple[socket.socket, int]:
    """Return a listening socket and its port."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    server = socket.create_server((address, port), family=family, dualstack_ipv6=address == "::")
    return server, server.getsockname()[1]


class AcceptedLink(Link, WorkerEnd, SenderEnd):
    """The listening end of a direct link: a worker's end for a caller, or a sender's for a peer."""

    inbox: LinkInbox
    outbox: LinkOutbox
    lifeline: _Lifeline  # once the handshake is over

    def __init__(self, listener: LinkListener, socket: Socket) -> None:
        super().__init__("the caller", socket)
        self._listener = listener

    def begin(self, request: PullRequest) -> Outbox:
        """Return the outbox for the run that `request` names, if the link's certificate is still the receiver's."""
        self._listener.party.check_receiver(self.certificate, request.receiver)
        self.outbox.payload_bytes = 0
        self.outbox.set_heading(request.SerializeToString())
        return self.outbox

    def end_messages(self) -> None:
        """Do nothing, since a link outlasts the run, and its receiver waits for no end."""

    def wait_until_sent(self) -> None:
        self.outbox.flush()

    def release(self) -> None:
        if self.inbox.error:
            self._listener.drop(self)
        else:
            self._listener.park(self)


class LinkListener:
    """The server of direct links.

    A caller's link has a thread, which serves its runs. A peer's has none, and is parked until a run claims it.
    """

    def __init__(self, party: ServingParty, serve_run: Callable[[WorkerEnd], bool]) -> None:
        self.party, self._serve_run = party, serve_run
        self._lock = threading.Lock()
        self.lifelines: dict[bytes, _Lifeline] = {}  # by token
        self.parked: dict[bytes, AcceptedLink] = {}  # by ticket
        self._handshakes = threading.Semaphore(_MOST_HANDSHAKES)
        self._tls: tuple[Credentials, ssl.SSLContext] | None = None
        self._sockets: list[socket.socket] = []
        self.port: int | None = None

    def start(self, listen: str, port: int) -> None:
        """Listen on `port`, or with 0 on any free one, of the host that the address `listen` names."""
        host = split_address(listen)[0]
        try:
            self._sockets, self.port = listen_on_all(host, port, open_listener)
        except (OSError, ValueError):
            raise cannot_listen(f"{host}:{port}" if port else listen) from None
        for server in self._sockets:
            threading.Thread(target=self._accept, args=[server], name="moose-accept", daemon=True).start()

    def stop(self) -> None:
        """Stop accepting links, and end the lifelines."""
        with self._lock:
            self.port, lifelines = None, list(self.lifelines.values())
        for server in self._sockets:
            with server, suppress(OSError):
                server.shutdown(socket.SHUT_RDWR)
        for lifeline in lifelines:
            lifeline.ended.set()

    @property
    def is_sending(self) -> bool:
        """Say whether the system holds unacknowledged bytes, which would be lost if this worker's container went."""
        with self._lock:
            links = [link for lifeline in self.lifelines.values() for link in lifeline.links]
        return any(link.socket.has_unsent() and not link.has_left() for link in links)

    def _lifelines_like(self, receiver: str) -> list[_Lifeline]:
        """Return the lifelines of all peers if there is a `receiver`, and else of all callers. Each kind has limits."""
        return [each for each in self.lifelines.values() if bool(each.receiver) == bool(receiver)]

    def hold(self, identity: str | None, receiver: str, call: grpc.ServicerContext) -> Iterator[bytes]:
        """Yield the messages of a new lifeline: its port, token and proof, and then an empty one at each beat.

        Past the limit on lifelines there are none, and gRPC carries the runs.
        """
        token, lifeline = _secret(), _Lifeline(identity, receiver, call)
        with self._lock:
            if (port := self.port) is None or len(self._lifelines_like(receiver)) >= self.party.tuning.most_lifelines:
                return
            if not call.add_callback(partial(self._end, token, lifeline)):
                return
            self.lifelines[token] = lifeline
        yield LifelineReply(port=port, token=token, proof=lifeline.proof).SerializeToString()
        while not lifeline.ended.wait(self.party.tuning.lifeline_beat_seconds):
            self._sweep()
            yield b""

    def _end(self, token: bytes, lifeline: _Lifeline) -> None:
        """Forget a lifeline whose call has ended, and close its links."""
        with self._lock:
            self.lifelines.pop(token, None)
            self.parked = {ticket: link for ticket, link in self.parked.items() if link.lifeline is not lifeline}
            links = list(lifeline.links)
        lifeline.ended.set()
        for link in links:
            link.close(CancelledError("The caller closed the run."))

    def _accept(self, listener: socket.socket) -> None:
        """Give each new connection a thread, or close it if too many handshakes are under way."""
        while self.port is not None:
            try:
                connection, _ = listener.accept()
            except OSError:  # such as a lack of descriptors, which may pass
                time.sleep(0.1)
                continue
            if self._handshakes.acquire(blocking=False):
                threading.Thread(target=self._serve, args=[connection], name="moose-link", daemon=True).start()
            else:
                connection.close()

    def _wrap(self, connection: socket.socket) -> Socket:
        """Put an accepted connection under TLS with the current certificates, if the worker has any."""
        if not self.party.credentials:
            return Socket(connection)
        own, tls = self.party.credentials(), self._tls
        if tls is None or tls[0] is not own:
            tls = self._tls = own, tls_context(own, None)
        return TlsSocket(connection, tls[1])

    def _serve(self, connection: socket.socket) -> None:
        """Check a new connection. Then park it if it is a peer's, or serve a caller's runs on it until one fails."""
        try:
            link = AcceptedLink(self, self._wrap(connection))
            lifeline = self._handshake(link)
        except (OSError, ValueError, MooseError):
            return connection.close()
        finally:
            self._handshakes.release()
        if lifeline.receiver:
            return self.park(link, lifeline.proof)
        try:
            link.outbox.send_control(lifeline.proof)
            while link.inbox.wait():  # so that the caller's rights are checked as each launch comes
                link.outbox.payload_bytes = 0
                if not self._serve_run(link):
                    with suppress(OSError):  # closing before the caller does could destroy the last message
                        while link.socket.read(wait=True):
                            pass
                    break
        finally:
            self.drop(link)
            if isinstance(link.inbox.failure, TimeoutError):  # a caller with bytes in flight would wait much longer
                lifeline.call.cancel()

    def _handshake(self, link: AcceptedLink) -> _Lifeline:
        """Read the token on a new link, and return the lifeline that gave this token to the same identity."""
        with link.handshake(self.party.tuning.dial_seconds):
            identity, token = self.party.identify(link.certificate), link.inbox.receive_control()
        self._sweep()
        with self._lock:
            lifeline = self.lifelines.get(token)
            if lifeline is None or lifeline.identity != identity:
                raise RefusedError("The link has no lifeline.")
            if sum(len(each.links) for each in self._lifelines_like(lifeline.receiver)) >= self.party.tuning.most_links:
                raise RefusedError("The worker has links enough.")
            link.lifeline = lifeline
            lifeline.links.add(link)
        return lifeline

    def drop(self, link: AcceptedLink) -> None:
        """Close a link, and stop counting it against the limit."""
        link.close(CancelledError("The run is over."))
        with self._lock:
            link.lifeline.links.discard(link)

    def _sweep(self) -> None:
        """Drop the parked links whose other end has left. No thread reads those, and so none sees them close."""
        with self._lock:
            left = [self.parked.pop(ticket) for ticket, link in list(self.parked.items()) if link.has_left()]
        for link in left:
            self.drop(link)

    def park(self, link: AcceptedLink, prefix: bytes = b"") -> None:
        """Keep a peer's link for a later run, and send the peer the ticket by which that run will claim it.

        On a new link, `prefix` is the lifeline's proof, which goes in the same message.
        """
        with self._lock:  # so that no run can write on the link before the ticket is written
            if not link.lifeline.ended.is_set():
                ticket = _secret()
                self.parked[ticket] = link
                link.outbox.send_control(prefix + ticket)

    def claim(self, ticket: bytes, receiver: str) -> AcceptedLink:
        """Take the parked link on which `receiver` waits for one run's messages."""
        with self._lock:
            link = self.parked.get(ticket)
            if link is None or link.lifeline.receiver != receiver:
                raise UnreachableError("The direct link to this party is gone.", party=receiver)
            return self.parked.pop(ticket)
