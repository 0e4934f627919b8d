"""The TCP connection under a direct link, in plain text or under mutual TLS."""

from __future__ import annotations

import fcntl
import select
import socket
import ssl
import struct
import termios
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from moose_runtime.transport.channel import NO_BYTES, Pieces, frames_of
from moose_runtime.transport.grpc import rpc
from moose_runtime.transport.tls.certificates import CERTIFICATE, KEY, Credentials

_MOST_PIECES = 512  # in one system call
_CHUNK_BYTES = 64 << 10  # read ahead of need
_SEALED_BYTES = 256 << 10  # encrypted or decrypted at a time, so that the copies stay in the cache
_RECORD_BYTES = 16 << 10  # of TLS, which one read does not go beyond
_HUNG_UP = getattr(select, "POLLRDHUP", 0) | select.POLLHUP
_RESET = struct.pack("ii", 1, 0)
_PROBES = 3
_NOW, _WHOLE = int(socket.MSG_DONTWAIT), int(socket.MSG_WAITALL)


Buffers = Sequence[Any]  # bytes, and arrays that lie in order and are not empty


def views_of(buffers: Buffers) -> Pieces:
    return [memoryview(each).cast("B") for each in buffers]


def _keep_alive(connection: socket.socket) -> None:
    """A lifeline cannot tell that only this port has been cut off."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    seconds = max(rpc.patience_ms() // 1000 // (1 + _PROBES), 1)
    for name, value in (("TCP_KEEPIDLE", seconds), ("TCP_KEEPINTVL", seconds), ("TCP_KEEPCNT", _PROBES)):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _after(pieces: Pieces, size: int) -> Pieces:
    for index, piece in enumerate(pieces):
        if size < len(piece):
            return [piece[size:], *pieces[index + 1 :]]
        size -= len(piece)
    return []


class Socket:
    """One thread may read while another writes, and any may close it. Failures are OSErrors."""

    certificate: bytes | None = None  # of the other end

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        # A descriptor that was closed during a system call could be another connection's by the time of its retry.
        self._reading, self._writing, self._closing = threading.Lock(), threading.Lock(), threading.Lock()

    def open(self) -> None:
        self._socket.settimeout(None)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _keep_alive(self._socket)

    def offer(self, buffers: Buffers, size: int) -> Pieces:
        """Write `size` bytes without waiting. Whatever this returns must go to `write` next."""
        try:
            with self._writing:
                sent = self._socket.sendmsg(buffers[:_MOST_PIECES], (), _NOW)
        except BlockingIOError:
            sent = 0
        return [] if sent == size else _after(views_of(buffers), sent)

    def write(self, pieces: Pieces) -> None:
        with self._writing:
            while pieces:
                pieces = _after(pieces, self._socket.sendmsg(pieces[:_MOST_PIECES]))

    def read(self, wait: bool) -> bytes:
        """Some bytes, or none at the end. Raises BlockingIOError rather than wait, unless told to."""
        with self._reading:
            return self._socket.recv(_CHUNK_BYTES, 0 if wait else _NOW)

    def read_into(self, view: memoryview) -> int:
        with self._reading:
            return self._socket.recv_into(view, 0, _WHOLE)

    def has_hung_up(self) -> bool:
        """Even if some of what the other end wrote is unread."""
        with self._closing:
            if self._socket.fileno() < 0:
                return True
            poll = select.poll()
            poll.register(self._socket, _HUNG_UP)
            return bool(poll.poll(0))

    def has_unsent(self) -> bool:
        """Whether the other end has yet to acknowledge some of what was written. False where the system cannot say."""
        with self._closing, suppress(OSError, ValueError):
            return any(fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4)))
        return False

    def close(self, reset: bool = False) -> None:
        """A reset drops what is unsent, and so reaches an end that is not reading."""
        with self._closing:
            with suppress(OSError):
                if reset:
                    self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)
                self._socket.shutdown(socket.SHUT_RDWR)  # which wakes the threads that hold the other locks
            with self._reading, self._writing:
                self._socket.close()


def tls_context(own: Credentials, server: str | None) -> ssl.SSLContext:
    """For dialling `server`, or for being one. Names are left to `Credentials.identify`."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT if server else ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # an authority need not be a root
    if not server:
        context.num_tickets = 0
    authorities = own.authority_of(server) if server else own.authorities
    context.load_verify_locations(cadata=authorities.decode("ascii", "ignore"))
    context.load_cert_chain(own.folder / CERTIFICATE, own.folder / KEY, password="")
    return context


class TlsSocket(Socket):
    """Encrypts in memory, since an SSLSocket cannot be read and written at once."""

    def __init__(self, connection: socket.socket, context: ssl.SSLContext) -> None:
        super().__init__(connection)
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        is_server = context.protocol == ssl.PROTOCOL_TLS_SERVER
        self._tls: Any = context.wrap_bio(self._incoming, self._outgoing, is_server)  # whose `read` has two types
        self._cipher = threading.Lock()
        self._unsent: Pieces = []
        self._fetched = memoryview(bytearray(_SEALED_BYTES))

    def open(self) -> None:
        super().open()
        while self.certificate is None:
            with suppress(ssl.SSLWantReadError):
                self._tls.do_handshake()
                self.certificate = ssl.DER_cert_to_PEM_cert(self._tls.getpeercert(True) or b"").encode()
            if self._outgoing.pending:
                super().write([memoryview(self._outgoing.read())])
            if self.certificate is None and not self._fetch(True):
                raise ConnectionResetError

    def _sealed(self, plain: memoryview) -> bytes:
        with self._cipher:
            while plain:
                plain = plain[self._tls.write(plain) :]
            return self._outgoing.read()

    def offer(self, buffers: Buffers, size: int) -> Pieces:
        if size > _SEALED_BYTES:
            return views_of(buffers)
        sealed = self._sealed(memoryview(b"".join(buffers)))
        self._unsent = super().offer([sealed], len(sealed))
        return [NO_BYTES] if self._unsent else []

    def write(self, pieces: Pieces) -> None:
        unsent, self._unsent = self._unsent, []
        super().write(unsent)
        for frame in frames_of(pieces, _SEALED_BYTES):
            plain = frame[0] if len(frame) == 1 else memoryview(b"".join(frame))
            super().write([memoryview(self._sealed(plain))])

    def _fetch(self, wait: bool) -> bool:
        with self._reading:
            size = self._socket.recv_into(self._fetched, 0, 0 if wait else _NOW)
        with self._cipher:
            return self._incoming.write(self._fetched[:size]) > 0

    def read(self, wait: bool) -> bytes:
        while True:
            with self._cipher:
                if self._incoming.pending or self._tls.pending():
                    try:
                        return bytes(self._tls.read(_RECORD_BYTES))
                    except ssl.SSLWantReadError:
                        pass
            if not self._fetch(wait):
                return b""

    def read_into(self, view: memoryview) -> int:
        filled = 0
        while True:
            with self._cipher, suppress(ssl.SSLWantReadError):
                while filled < len(view):
                    if not (size := self._tls.read(_RECORD_BYTES, view[filled:])):
                        return filled
                    filled += size
            if filled == len(view) or not self._fetch(True):
                return filled
