"""One direction of a link. Both ends know each array's layout, so only raw bytes travel."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Generic, TypeVar

import numpy as np

from moose_runtime.errors import MooseError, ProgramError, UnreachableError
from moose_runtime.values import DTYPES, Array, Layout

FRAME_BYTES = 1 << 20
BACKLOG_BYTES = 32 << 20  # how far a host may run ahead of a peer

Item = TypeVar("Item")
Pieces = list[memoryview]


class Pipe(Generic[Item]):
    """A queue with one reader, whose iteration ends, or fails, when it is closed."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[tuple[Item] | None] = SimpleQueue()
        self._error: MooseError | None = None

    def put(self, item: Item) -> None:
        self._queue.put((item,))

    def close(self, error: MooseError | None = None) -> None:
        """With an error, what is still queued is dropped."""
        self._error = self._error or error
        self._queue.put(None)

    def __iter__(self) -> Iterator[Item]:
        while (entry := self._queue.get()) is not None and self._error is None:
            yield entry[0]
            del entry  # or the item would stay in memory until the next one comes
        if self._error:
            raise self._error


@dataclass(frozen=True)
class Bundle:
    """Arrays that travel together. Payload is what a program sends, as against arguments and outputs."""

    arrays: Sequence[Array]
    payload: bool = True

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    def frames(self) -> Iterator[Pieces]:
        """Small arrays share a frame, and large ones are cut."""
        pieces: Pieces = []
        room = FRAME_BYTES
        for array in self.arrays:
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
            while data:
                pieces.append(data[:room])
                data, room = data[room:], room - len(pieces[-1])
                if not room:
                    yield pieces
                    pieces, room = [], FRAME_BYTES
        if pieces:
            yield pieces


class Outbox(Pipe[Bundle | bytes]):
    """Bundles, and serialized control messages, on their way to one host."""

    def __init__(self) -> None:
        super().__init__()
        self.payload_bytes = 0  # taken by the transport so far
        self._offered = 0
        self._queued = self._taken = 0  # with arguments and outputs
        self._progress = threading.Condition()

    def send(self, arrays: Sequence[Array]) -> None:
        """Queue payload, however large, once the peer has taken most of what came before."""
        with self._progress:
            self._progress.wait_for(lambda: self._error or self._offered - self.payload_bytes <= BACKLOG_BYTES)
        bundle = Bundle(arrays)
        self._offered += bundle.nbytes
        self.put(bundle)

    def flush(self) -> None:
        """Wait until the transport has taken all that is queued, or the run has failed."""
        with self._progress:
            self._progress.wait_for(lambda: self._error or self._taken == self._queued)

    def put(self, item: Bundle | bytes) -> None:
        with self._progress:
            self._queued += item.nbytes if isinstance(item, Bundle) else 0
        super().put(item)

    def close(self, error: MooseError | None = None) -> None:
        super().close(error)
        with self._progress:
            self._progress.notify_all()

    def messages(self) -> Iterator[bytes]:
        """What goes on the wire. Ends quietly if the run fails, which is reported elsewhere."""
        try:
            for item in self:
                if isinstance(item, bytes):
                    yield item
                else:
                    yield from self._frames(item)
                del item
        except MooseError:
            return

    def _frames(self, bundle: Bundle) -> Iterator[bytes]:
        for pieces in bundle.frames():
            size = sum(map(len, pieces))
            with self._progress:
                self.payload_bytes += size * bundle.payload
                self._taken += size
                self._progress.notify_all()
            yield b"".join([_data_header(size), *pieces])


def _data_header(size: int) -> bytes:
    """Protobuf's tag and length for field 1. Writing them here saves two copies of the data."""
    header = bytearray(b"\x0a")
    while size > 0x7F:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*header, size])


def data_of(message: bytes) -> memoryview | None:
    """The `data` field of a message, without a copy; None if it is a control message."""
    if not message.startswith(b"\x0a"):
        return None
    for start in range(2, min(len(message), 4) + 1):
        if message[:start] == _data_header(len(message) - start):
            return memoryview(message)[start:]
    raise ProgramError("A frame is malformed.")


class Inbox:
    """Reads arrays out of the messages from one host."""

    def __init__(self, sender: str, messages: Iterable[bytes]) -> None:
        self._sender = sender
        self._messages = iter(messages)
        self._unread = memoryview(b"")
        self.bytes_read = 0

    def receive(self, layout: Layout) -> Array:
        out = np.empty(layout.nbytes, np.uint8)
        missing = out.data
        while missing:
            unread = self._unread or self._next_frame()
            size = min(len(missing), len(unread))
            missing[:size] = unread[:size]
            missing, self._unread = missing[size:], unread[size:]
            self.bytes_read += size
        return out.view(DTYPES[layout.dtype]).reshape(layout.shape)

    def finish(self) -> None:
        """Wait for the end of the messages."""
        if self._unread or next(self._messages, None) is not None:
            raise ProgramError(f"{self._sender} sent more than the program says.")

    def _next_frame(self) -> memoryview:
        message = next(self._messages, None)
        if message is None:
            raise UnreachableError("This party left before the run was over.", party=self._sender)
        if (data := data_of(message)) is None:
            raise ProgramError(f"{self._sender} sent a control message in place of data.")
        return data
