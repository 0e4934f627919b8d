"""The direct links that this process has dialled to one worker, and the lifeline on which they depend.

The lifeline is a gRPC call. It says where to dial and how to know the worker there, and it fails when the worker is
lost, since gRPC's own threads answer pings however busy Python is. No run waits for a link to be dialled: it takes
gRPC meanwhile, so a port that a firewall drops costs it nothing.
"""

from __future__ import annotations

import hmac
import logging
import socket
import ssl
import threading
from time import monotonic
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from moose_runtime.errors import CancelledError, MooseError, RefusedError, UnreachableError
from moose_runtime.protos.worker_pb2 import LifelineReply, LifelineRequest
from moose_runtime.transport.direct.links import SECRET_BYTES, Link
from moose_runtime.transport.direct.sockets import Socket, TlsSocket, tls_context
from moose_runtime.transport.grpc import rpc
from moose_runtime.transport.grpc.calls import Explain, release
from moose_runtime.transport.tls.certificates import Credentials

log = logging.getLogger("moose")

_DIAL_SECONDS = 5
_REST_SECONDS = 30  # after a failure to dial
_UNUSED_SECONDS = 600  # after which a line is given up
_FRESH_SECONDS = 0.1  # for which a link that has just served is taken to be sound
_SPARE_LINKS = 8


class DialledLink(Link):
    def __init__(self, line: LinkPool, wire: Socket) -> None:
        super().__init__(line.host, wire)
        self._line = line
        self.ticket = b""  # by which the worker knows a link that waits for a pull
        self.released = monotonic()

    def is_ready(self, was_idle: bool) -> bool:
        """For another conversation. A sender gives the next ticket when it has done with the link."""
        self.inbox.bytes_read = self.outbox.payload_bytes = 0
        if was_idle and self.has_left():
            raise self.inbox.departure()
        if not self._line.pulls:
            return True  # or the launch finds out, and is made again
        if (heard := self.inbox.overhear()) and self.ticket:
            raise RefusedError("The worker spoke out of turn.")
        self.ticket = self.ticket or heard
        return bool(self.ticket)

    def close(self, error: MooseError, reset: bool = True) -> None:
        super().close(error, reset)
        self._line.forget(self)

    def give_up_line(self) -> None:
        self._line.retire()

    def release(self) -> None:
        self.inbox.screen, self.released = None, monotonic()
        if self.inbox.error or self.inbox.heading is not None or not self._line.keep(self):
            self.close(CancelledError("The run is over."))


class LinkPool:
    """A pool of direct links to one worker. They carry runs, or with a `receiver` what the worker sends to it."""

    def __init__(
        self, host: str, address: str, receiver: str, channel: grpc.Channel, own: Credentials | None, explain: Explain
    ) -> None:
        self.host, self.pulls = host, bool(receiver)
        self._address, self._own = address, own
        self._channel = channel  # gRPC closes a channel that nothing refers to, even under a lifeline
        method: Any = channel.unary_stream(rpc.LIFELINE)
        self._call = method(LifelineRequest(host=host, receiver=receiver).SerializeToString())
        self._lock = threading.RLock()  # since a collection of garbage may retire it, in any thread
        self._tls: ssl.SSLContext | None = None
        self._links: set[DialledLink] = set()
        self._idle: list[DialledLink] = []
        self._opening: set[DialledLink] = set()  # whose greetings are not over
        self._offer, self._answered = LifelineReply(), threading.Event()
        self._used, self._rests_until = monotonic(), 0.0
        self._is_retired = False
        self._dialling = threading.Lock()
        self._has_failed = False  # the last time that it dialled
        self.holder = threading.Thread(target=self._hold, args=(explain,), name="moose-lifeline", daemon=True)
        self.holder.start()

    @property
    def is_over(self) -> bool:
        """Whether a new line should take its place."""
        return self._is_retired and monotonic() >= self._rests_until

    @property
    def is_in_use(self) -> bool:
        return len(self._links) > len(self._idle)

    @property
    def has_links(self) -> bool:
        return bool(self._links)

    def take(self) -> DialledLink | None:
        now, unready = monotonic(), []
        self._used = now
        while link := self._pop():
            try:
                self._check_certificate(link)  # which may have expired since
                if link.is_ready(was_idle=now - link.released > _FRESH_SECONDS):
                    break
                unready.append(link)
            except MooseError as error:
                link.close(error)
        for each in unready:
            each.release()
        return link

    def _check_certificate(self, link: DialledLink) -> None:
        if self._own and self._own.identify(link.certificate or b"") != self.host:
            raise RefusedError("The certificate there belongs to another party.")

    def _pop(self) -> DialledLink | None:
        with self._lock:
            return self._idle.pop() if self._idle else None

    def keep(self, link: DialledLink) -> bool:
        with self._lock:
            if kept := not self._is_retired:
                self._idle.append(link)
                self._opening.discard(link)
        return kept

    def forget(self, link: DialledLink) -> None:
        with self._lock:
            self._links.discard(link)
            self._opening.discard(link)
            is_last = self._is_retired and not self._links
        if is_last:
            self._call.cancel()

    def dial(self) -> None:
        """Add a link in the background, unless one is being dialled already, or the last try has just failed."""
        if not self._is_retired and monotonic() >= self._rests_until and self._dialling.acquire(blocking=False):
            threading.Thread(target=self._dial, name="moose-dial", daemon=True).start()

    def _dial(self) -> None:
        try:
            self._answered.wait()
            if not self._is_retired:
                self._connect()
                self._has_failed = False
        except (OSError, MooseError, ValueError, OverflowError) as error:
            if self._is_retired:
                return
            if not self._has_failed:
                log.info("no direct link to %s on port %d, so gRPC serves: %s", self.host, self._offer.port, error)
            self._has_failed, self._rests_until = True, monotonic() + _REST_SECONDS
        finally:
            self._dialling.release()

    def _connect(self) -> None:
        own, offer = self._own, self._offer
        context = self._tls = self._tls or (tls_context(own, self.host) if own else None)
        connection = socket.create_connection(
            (rpc.split_address(self._address)[0].strip("[]"), offer.port), _DIAL_SECONDS
        )
        link = DialledLink(self, TlsSocket(connection, context) if context else Socket(connection))
        with self._lock:
            self._links.add(link)
            self._opening.add(link)
        timer = threading.Timer(_DIAL_SECONDS, link.close, [UnreachableError("It did not answer in time.")])
        timer.daemon = True
        try:
            timer.start()
            link.open()
            self._check_certificate(link)
            link.outbox.say(offer.token)
            greeting = link.inbox.hear()
            if not hmac.compare_digest(greeting[:SECRET_BYTES], offer.proof):
                raise RefusedError("Another process answers there.")
        except BaseException:
            link.close(CancelledError("The link was not opened."))
            raise
        finally:
            timer.cancel()
        link.ticket = greeting[SECRET_BYTES:]
        if not self.keep(link):
            link.release()

    def _hold(self, explain: Explain) -> None:
        """A worker that ends the call in good order has written all that it will, and the links may be read out."""
        error: MooseError | None = None
        try:
            for message in self._call:
                if not self._answered.is_set():
                    self._offer = LifelineReply.FromString(message)
                    self._answered.set()
                elif monotonic() - self._used > _UNUSED_SECONDS:
                    self.retire()
                else:
                    self._trim(_SPARE_LINKS)
        except grpc.RpcError as failure:
            error = explain(failure)
            if failure.code() == grpc.StatusCode.CANCELLED:
                error = UnreachableError(f"The worker at {self._address} has lost a direct link.", party=self.host)
        except DecodeError:
            error = RefusedError("The worker sent a malformed message.", party=self.host)
        declined = not self._answered.is_set() and not isinstance(error, UnreachableError)
        self._rests_until = monotonic() + _REST_SECONDS if declined and not self._is_retired else 0
        self.retire(error)
        self._answered.set()
        release(self._call)

    def _trim(self, spare: int) -> None:
        with self._lock:
            surplus = self._idle[: max(len(self._idle) - spare, 0)]
            del self._idle[: len(surplus)]
        for link in surplus:
            link.close(CancelledError("The link is not needed."))

    def retire(self, error: MooseError | None = None) -> None:
        """Runs under way keep their links and the lifeline, unless there is an error to end them with."""
        with self._lock:
            self._is_retired, links, opening = True, list(self._links), list(self._opening)
        self._trim(0)
        for link in opening:
            link.close(CancelledError("The link is not needed."))
        if error:
            for link in links:
                link.close(type(error)(error.message, party=error.party))  # each run adds to its own
        if not links:
            self._call.cancel()
