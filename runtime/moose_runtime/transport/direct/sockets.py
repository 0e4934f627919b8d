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
from moose_runtime.transport.tls.certificates import Credentials
from moose_runtime.transport.tls.pem import CERTIFICATE, KEY
from moose_runtime.transport.tuning import patience_ms

_MOST_PIECES = 512  # in one system call
_CHUNK_BYTES = 64 << 10  # read ahead of need
_CIPHER_BYTES = 256 << 10  # encrypted or decrypted at a time, so that the copies stay in the cache
_RECORD_BYTES = 16 << 10  # of TLS, which one read does not go beyond
_HUNG_UP = getattr(select, "POLLRDHUP", 0) | select.POLLHUP
_RESET = struct.pack("ii", 1, 0)  # SO_LINGER with a time of zero, under which closing resets the connection
_PROBES = 3  # of TCP's keepalive, which go unanswered before the connection fails
_NOW, _WHOLE = int(socket.MSG_DONTWAIT), int(socket.MSG_WAITALL)


Buffers = Sequence[Any]  # bytes, and arrays that lie in order and are not empty


def views_of(buffers: Buffers) -> Pieces:
    """Return the buffers as flat views of their bytes."""
    return [memoryview(each).cast("B") for each in buffers]


def _keep_alive(connection: socket.socket) -> None:
    """Turn on TCP's own keepalive, since a lifeline cannot tell that only this port has been cut off."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    seconds = max(patience_ms() // 1000 // (1 + _PROBES), 1)
    for name, value in (("TCP_KEEPIDLE", seconds), ("TCP_KEEPINTVL", seconds), ("TCP_KEEPCNT", _PROBES)):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _drop_bytes(pieces: Pieces, size: int) -> Pieces:
    """Return what is left of the pieces without their first `size` bytes."""
    for index, piece in enumerate(pieces):
        if size < len(piece):
            return [piece[size:], *pieces[index + 1 :]]
        size -= len(piece)
    return []


class Socket:
    """A TCP socket that one thread may read while another writes, and that any may close. Failures are OSErrors."""

    certificate: bytes | None = None  # of the other end

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        # A descriptor that was closed during a system call could be another connection's by the time of its retry.
        self._reading, self._writing, self._closing = threading.Lock(), threading.Lock(), threading.Lock()

    def open(self) -> None:
        """Make the connection ready for use, which under TLS includes the handshake."""
        self._socket.settimeout(None)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _keep_alive(self._socket)

    def try_write(self, buffers: Buffers, size: int) -> Pieces:
        """Write as much of the `size` bytes as fits without waiting, and return the rest, which must go to `write`."""
        try:
            with self._writing:
                sent = self._socket.sendmsg(buffers[:_MOST_PIECES], (), _NOW)
        except BlockingIOError:
            sent = 0
        return [] if sent == size else _drop_bytes(views_of(buffers), sent)

    def write(self, pieces: Pieces) -> None:
        """Write all the pieces, waiting for room."""
        with self._writing:
            while pieces:
                pieces = _drop_bytes(pieces, self._socket.sendmsg(pieces[:_MOST_PIECES]))

    def read(self, wait: bool) -> bytes:
        """Return some bytes, or none at the end. Without `wait`, raise BlockingIOError if none have come."""
        with self._reading:
            return self._socket.recv(_CHUNK_BYTES, 0 if wait else _NOW)

    def read_into(self, view: memoryview) -> int:
        """Fill `view`, and return how many bytes were read, which is fewer if the connection ends first."""
        with self._reading:
            return self._socket.recv_into(view, 0, _WHOLE)

    def has_hung_up(self) -> bool:
        """Say whether the connection is closed at either end, even if some of what was written is unread."""
        with self._closing:
            if self._socket.fileno() < 0:
                return True
            poll = select.poll()
            poll.register(self._socket, _HUNG_UP)
            return bool(poll.poll(0))

    def has_unsent(self) -> bool:
        """Say whether the other end has yet to acknowledge some bytes, as far as the system can tell."""
        with self._closing, suppress(OSError, ValueError):
            return any(fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4)))
        return False

    def close(self, reset: bool = False) -> None:
        """Close the connection. A `reset` drops what is unsent, and so reaches an end that is not reading."""
        with self._closing:
            with suppress(OSError):
                if reset:
                    self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)
                self._socket.shutdown(socket.SHUT_RDWR)  # which wakes the threads that hold the other locks
            with self._reading, self._writing:
                self._socket.close()


def tls_context(own: Credentials, server: str | None) -> ssl.SSLContext:
    """Return a TLS context to dial `server`, or with None to be one. `Credentials.identify` checks the names."""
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
    """A socket under mutual TLS. It encrypts in memory, since an SSLSocket cannot be read and written at once."""

    def __init__(self, connection: socket.socket, context: ssl.SSLContext) -> None:
        super().__init__(connection)
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        is_server = context.protocol == ssl.PROTOCOL_TLS_SERVER
        self._tls: Any = context.wrap_bio(self._incoming, self._outgoing, is_server)  # whose `read` has two types
        self._tls_lock = threading.Lock()  # since one thread may read while another writes
        self._unsent: Pieces = []
        self._fetched = memoryview(bytearray(_CIPHER_BYTES))

    def open(self) -> None:
        super().open()
        while self.certificate is None:
            with suppress(ssl.SSLWantReadError):
                self._tls.do_handshake()
                self.certificate = ssl.DER_cert_to_PEM_cert(self._tls.getpeercert(True) or b"").encode()
            if self._outgoing.pending:
                super().write([memoryview(self._outgoing.read())])
            if self.certificate is None and not self._fetch(wait=True):
                raise ConnectionResetError

    def _encrypt(self, plain: memoryview) -> bytes:
        with self._tls_lock:
            while plain:
                plain = plain[self._tls.write(plain) :]
            return self._outgoing.read()

    def try_write(self, buffers: Buffers, size: int) -> Pieces:
        """Encrypt and write a small message, and leave a large one to `write`.

        Encrypted bytes that do not fit are kept in `_unsent`. The result is then one empty piece, so that `write` is
        called and sends them.
        """
        if size > _CIPHER_BYTES:
            return views_of(buffers)
        encrypted = self._encrypt(memoryview(b"".join(buffers)))
        self._unsent = super().try_write([encrypted], len(encrypted))
        return [NO_BYTES] if self._unsent else []

    def write(self, pieces: Pieces) -> None:
        unsent, self._unsent = self._unsent, []
        super().write(unsent)
        for frame in frames_of(pieces, _CIPHER_BYTES):
            plain = frame[0] if len(frame) == 1 else memoryview(b"".join(frame))
            super().write([memoryview(self._encrypt(plain))])

    def _fetch(self, wait: bool) -> bool:
        """Move encrypted bytes from the socket to the decrypter. Returns false at the end of the connection."""
        with self._reading:
            size = self._socket.recv_into(self._fetched, 0, 0 if wait else _NOW)
        with self._tls_lock:
            return self._incoming.write(self._fetched[:size]) > 0

    def read(self, wait: bool) -> bytes:
        """Return the next decrypted bytes, or none at the end. Without `wait`, this may raise BlockingIOError."""
        while True:
            with self._tls_lock:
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
            with self._tls_lock, suppress(ssl.SSLWantReadError):
                while filled < len(view):
                    if not (size := self._tls.read(_RECORD_BYTES, view[filled:])):
                        return filled
                    filled += size
            if filled == len(view) or not self._fetch(wait=True):
                return filled
