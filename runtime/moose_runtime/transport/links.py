"""Conversations that a direct link carries, one after another.

The thread that runs the graph does the reading, and the writing too while the socket has room. A frame is a
little-endian word of eight bytes, with twice the size of its body and 1 more for a control message, and that body.
"""

from __future__ import annotations

import struct
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from moose_runtime.errors import MooseError, ProgramError, UnreachableError
from moose_runtime.transport import rpc
from moose_runtime.transport.calls import Screen
from moose_runtime.transport.streams import Conversation, Inbox, Outbox, Pieces, frames_of, pieces_of
from moose_runtime.transport.wire import Wire
from moose_runtime.values import Array

SECRET_BYTES = 16  # of a lifeline's token and proof, and of a ticket

_HEADER = struct.Struct("<Q")
_STRAIGHT_BYTES = 8 << 10  # from which a read goes straight into its array
_WRITTEN_BYTES = 4 << 20  # between two counts of the backlog
_LOOKED_BYTES = 4 << 20  # at most, in one look


def _framed(message: bytes) -> memoryview:
    return memoryview(_HEADER.pack(2 * len(message) + 1) + message)


class LinkOutbox(Outbox):
    """A failure to write is not reported here, but by the end that waits to read."""

    def __init__(self, wire: Wire) -> None:
        super().__init__()
        self._wire = wire
        self._heading: Pieces = []
        self._has_writer = False

    def head(self, message: bytes) -> None:
        """Say this with whatever comes next."""
        self._heading = [_framed(message)]

    def put(self, arrays: Sequence[Array]) -> int:
        if size := sum(map(len, pieces := pieces_of(arrays))):
            self._write([*self._heading, memoryview(_HEADER.pack(2 * size)), *pieces])
        return size

    def say(self, message: bytes) -> None:
        self._write([*self._heading, _framed(message)])

    def _write(self, pieces: Pieces) -> None:
        self._heading = []
        if self._queue.error:
            return
        try:
            if not self._backlog and not (pieces := self._wire.offer(pieces)):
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
    def __init__(self, sender: str, wire: Wire) -> None:
        super().__init__(sender, ())
        self.screen: Screen | None = None
        self.heading: bytes | None = None  # the message that must come before any data
        self.error: MooseError | None = None  # for which this end has closed the link
        self.ending: OSError | None = None  # how the connection failed, if it did so first
        self._wire = wire
        self._lock = threading.Lock()  # between the reader, and a thread that looks ahead
        self._parsed: deque[memoryview | bytes] = deque()
        self._unparsed = b""  # the start of a header, or of a control message
        self._owed = 0  # bytes of a frame of data that are still on the wire

    def hear(self) -> bytes:
        with self._lock:
            return super().hear()

    def wait(self) -> bool:
        """Until something comes. Returns false if the link ends first."""
        with self._lock, suppress(MooseError):
            self._parsed.appendleft(self._next())
            return True
        return False

    def finish(self) -> None:
        """The link outlasts the run, so there is no end to wait for."""
        if self._unread or self._owed or (self._parsed and not isinstance(self._parsed[0], bytes)):
            raise self._excess()

    def look(self) -> bool:
        """Read what has arrived, unless another thread is reading. Returns whether anything waits to be taken."""
        if self._lock.acquire(blocking=False):
            try:
                room = _LOOKED_BYTES
                while room > 0:
                    room -= self._read(wait=False)
            except BlockingIOError:
                pass
            finally:
                self._lock.release()
        return bool(self._parsed)

    def _fill(self, missing: memoryview) -> int:
        with self._lock:
            if self.heading is not None:
                if super().hear() != self.heading:
                    raise ProgramError("This party sent the messages of another run.", party=self.sender)
                self.heading = None
            if self._unread or self._parsed or (size := min(len(missing), self._owed)) < _STRAIGHT_BYTES:
                return super()._fill(missing)
            try:
                if not (size := self._wire.read_into(missing[:size])):
                    raise ConnectionResetError
            except OSError as failure:
                raise self._lost(failure) from None
            self._owed -= size
            return size

    def _next(self) -> memoryview | bytes:
        while not self._parsed:
            self._read(wait=True)
        return self._parsed.popleft()

    def _read(self, wait: bool) -> int:
        try:
            if not (chunk := self._wire.read(wait)):
                raise ConnectionResetError
        except BlockingIOError:
            raise
        except OSError as failure:
            raise self._lost(failure) from None
        self._parse(memoryview(self._unparsed + chunk))
        return len(chunk)

    def _parse(self, data: memoryview) -> None:
        while data:
            if self._owed:
                self._parsed.append(piece := data[: self._owed])
                data, self._owed = data[len(piece) :], self._owed - len(piece)
                continue
            if len(data) < _HEADER.size:
                break
            size, is_control = divmod(_HEADER.unpack_from(data)[0], 2)
            if not is_control:
                data, self._owed = data[_HEADER.size :], size
                continue
            if size > rpc.MOST_MESSAGE_BYTES:
                raise ProgramError(f"{self.sender} sent a message of more than {rpc.MOST_MESSAGE_BYTES} bytes.")
            if len(data) < (end := _HEADER.size + size):
                break
            message, data = bytes(data[_HEADER.size : end]), data[end:]
            if self.screen:
                self.screen(message)
            self._parsed.append(message)
        self._unparsed = bytes(data)

    def _lost(self, failure: OSError) -> MooseError:
        if not self.error:
            self.ending = self.ending or failure.with_traceback(None)
        return self.error or self.departure()


class Link(Conversation):
    inbox: LinkInbox
    outbox: LinkOutbox

    def __init__(self, peer: str, wire: Wire) -> None:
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
