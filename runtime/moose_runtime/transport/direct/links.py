"""Conversations that a direct link carries, one after another.

The thread that runs the graph does the reading, and the writing too while the socket has room. A frame is a
little-endian word of eight bytes, with twice the size of its body and 1 more for a control message, and that body.
"""

from __future__ import annotations

import struct
import threading
from collections import deque
from collections.abc import Sequence

import numpy as np

from moose_runtime.errors import MooseError, ProgramError, UnreachableError
from moose_runtime.transport.channel import Channel, Inbox, Outbox, Pieces, frames_of
from moose_runtime.transport.direct.sockets import Socket, views_of
from moose_runtime.transport.grpc import rpc
from moose_runtime.transport.grpc.calls import Screen
from moose_runtime.values import Array

SECRET_BYTES = 16  # of a lifeline's token and proof, and of a ticket

_HEADER = struct.Struct("<Q")
_STRAIGHT_BYTES = 8 << 10  # from which a read goes straight into its array
_WRITTEN_BYTES = 4 << 20  # between two counts of the backlog
_LOOKED_BYTES = 4 << 20  # at most, in one look


class LinkOutbox(Outbox):
    """A failure to write is not reported here, but by the end that waits to read."""

    def __init__(self, wire: Socket) -> None:
        super().__init__()
        self._wire = wire
        self._heading = b""
        self._has_writer = False

    def head(self, message: bytes) -> None:
        """Say this with whatever comes next."""
        self._heading = _HEADER.pack(2 * len(message) + 1) + message

    def put(self, arrays: Sequence[Array]) -> int:
        buffers, size = [], 0
        for array in arrays:
            if array.size:
                buffers.append(np.ascontiguousarray(array))
                size += array.nbytes
        if size:
            self._write(_HEADER.pack(2 * size), buffers, size)
        return size

    def say(self, message: bytes) -> None:
        self._write(_HEADER.pack(2 * len(message) + 1) + message, (), 0)

    def _write(self, start: bytes, arrays: Sequence[Array], size: int) -> None:
        start, self._heading = self._heading + start, b""
        if self._queue.error:
            return
        try:
            if self._backlog:
                pieces = views_of([start, *arrays])
            elif not (pieces := self._wire.offer([start, *arrays], len(start) + size)):
                return
        except OSError:
            self.close(UnreachableError("The link is broken."))
            return
        self._count(1 + sum(map(len, pieces)))  # the 1 stands for what the wire itself may have left to write
        self._queue.put(pieces)
        if not self._has_writer:
            self._has_writer = True
            threading.Thread(target=self._write_queued, name="moose-write", daemon=True).start()

    def _write_queued(self) -> None:
        try:
            for item in self._queue:
                assert isinstance(item, list)
                self._write_item(item)
        except (OSError, MooseError):
            self.close(UnreachableError("The link is broken."))

    def _write_item(self, pieces: Pieces) -> None:
        self._wire.write([])
        for frame in frames_of(pieces, _WRITTEN_BYTES):
            self._wire.write(frame)
            self._count(-sum(map(len, frame)))
        pieces.clear()  # or the arrays would stay in memory until the next ones come
        self._count(-1)


class LinkInbox(Inbox):
    def __init__(self, sender: str, wire: Socket) -> None:
        super().__init__(sender, ())
        self.screen: Screen | None = None
        self.heading: bytes | None = None  # the message that must come before any other, and before any data
        self.error: MooseError | None = None  # for which this end has closed the link
        self.ending: OSError | None = None  # how the connection failed, if it did so first
        self._wire = wire
        self._lock = threading.Lock()  # between the reader, and a thread that looks ahead
        self._parsed: deque[memoryview | bytes] = deque()
        self._unparsed = b""  # the start of a header, or of a control message
        self._owed = 0  # bytes of a frame of data that are still on the wire

    def wait(self) -> bool:
        """Until something comes. Returns false if the link ends first."""
        try:
            self._parsed.appendleft(self._next())
        except MooseError:
            return False
        return True

    def finish(self) -> None:
        """The link outlasts the run, so there is no end to wait for."""
        if self._unread or self._owed or (self._parsed and not isinstance(self._parsed[0], bytes)):
            raise self._excess()

    def look(self) -> None:
        """Read what has arrived, unless another thread is reading."""
        if self._lock.acquire(blocking=False):
            try:
                room = _LOOKED_BYTES
                while room > 0 and (size := self._read(wait=False)):
                    room -= size
            finally:
                self._lock.release()

    def overhear(self) -> bytes:
        """A control message if one has arrived, or else nothing. No other thread may be reading."""
        if not self._parsed:
            self._read(wait=False)
        return self.hear() if self._parsed else b""

    def hear(self) -> bytes:
        self._push()
        if self.heading is not None:
            self._hear_heading()
        return super().hear()

    def _hear_heading(self) -> None:
        if super().hear() != self.heading:
            raise ProgramError("This party sent the messages of another run.", party=self.sender)
        self.heading = None

    def _fill(self, missing: memoryview) -> int:
        if self.heading is not None:
            self._hear_heading()
        if len(missing) >= _STRAIGHT_BYTES and not self._unread:
            with self._lock:
                if self._owed and not self._parsed:
                    return self._read_into(missing[: self._owed])
        return super()._fill(missing)

    def _next(self) -> memoryview | bytes:
        with self._lock:
            while not self._parsed:
                self._read(wait=True)
            return self._parsed.popleft()

    def _read_into(self, view: memoryview) -> int:
        try:
            if not (size := self._wire.read_into(view)):
                raise ConnectionResetError
        except OSError as failure:
            raise self._lost(failure) from None
        self._owed -= size
        return size

    def _read(self, wait: bool) -> int:
        """Take in one chunk, and return its size."""
        try:
            if not (chunk := self._wire.read(wait)):
                raise ConnectionResetError
        except BlockingIOError:
            return 0
        except OSError as failure:
            raise self._lost(failure) from None
        data = self._unparsed + chunk
        at, end, owed = 0, len(data), self._owed
        while at < end:
            if owed:
                self._parsed.append(piece := memoryview(data)[at : at + owed])
                at, owed = at + len(piece), owed - len(piece)
                continue
            if (body := at + _HEADER.size) > end:
                break
            size, is_control = divmod(_HEADER.unpack_from(data, at)[0], 2)
            if not is_control:
                at, owed = body, size
                continue
            if size > rpc.MOST_MESSAGE_BYTES:
                raise ProgramError(f"{self.sender} sent a message of more than {rpc.MOST_MESSAGE_BYTES} bytes.")
            if body + size > end:
                break
            at = body + size
            if self.screen:
                self.screen(data[body:at])
            self._parsed.append(data[body:at])
        self._unparsed, self._owed = data[at:], owed
        return len(chunk)

    def _lost(self, failure: OSError) -> MooseError:
        if not self.error:
            self.ending = self.ending or failure.with_traceback(None)
        return self.error or self.departure()


class Link(Channel):
    inbox: LinkInbox
    outbox: LinkOutbox

    def __init__(self, peer: str, wire: Socket) -> None:
        self.wire = wire
        self.inbox, self.outbox = LinkInbox(peer, wire), LinkOutbox(wire)

    def open(self) -> None:
        self.wire.open()
        self.certificate = self.wire.certificate

    def look(self) -> None:
        self.inbox.look()

    def has_left(self) -> bool:
        return self.wire.has_hung_up()

    def close(self, error: MooseError, reset: bool = False) -> None:
        self.inbox.error = self.inbox.error or error
        self.outbox.close(error)
        self.wire.close(reset)
