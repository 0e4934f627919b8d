"""A conversation between two hosts. Both know each array's layout, so only raw bytes and a few messages travel."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Generic, TypeVar

import numpy as np
from google.protobuf.message import DecodeError

from moose_runtime.errors import MooseError, ProgramError, UnreachableError
from moose_runtime.protos.worker_pb2 import Batch
from moose_runtime.values import DTYPES, Array, Layout

FRAME_BYTES = 1 << 20
BACKLOG_BYTES = 32 << 20  # how far a host may run ahead of a peer

_BATCH_BYTES = 256 << 10  # below which a gRPC message costs more than copying its bytes does
_CORKED_BYTES = 16 << 10  # at most, so that a peer is not kept waiting for long
_DATA_TAG, _BATCH_TAG = b"\x0a", b"\x7a"  # with which protobuf begins fields 1 and 15

Item = TypeVar("Item")
Pieces = list[memoryview]


class Pipe(Generic[Item]):
    """A queue with one reader, whose iteration ends, or fails, when it is closed."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[tuple[Item] | None] = SimpleQueue()
        self.error: MooseError | None = None

    def put(self, item: Item) -> None:
        self._queue.put((item,))

    def close(self, error: MooseError | None = None) -> None:
        """With an error, what is still queued is dropped."""
        self.error = self.error or error
        self._queue.put(None)

    @property
    def is_empty(self) -> bool:
        """Whether the reader would have to wait."""
        return self._queue.empty()

    def __iter__(self) -> Iterator[Item]:
        while (entry := self._queue.get()) is not None and self.error is None:
            yield entry[0]
            del entry  # or the item would stay in memory until the next one comes
        if self.error:
            raise self.error


def pieces_of(arrays: Iterable[Array]) -> Pieces:
    """Their bytes, which are copied only if they do not lie in order."""
    return [np.ascontiguousarray(array).data.cast("B") for array in arrays if array.size]


def frames_of(pieces: Pieces, size: int) -> Iterator[Pieces]:
    """Small pieces share a frame, and large ones are cut."""
    frame: Pieces = []
    room = size
    for piece in pieces:
        while len(piece) >= room:
            yield [*frame, piece[:room]]
            piece, frame, room = piece[room:], [], size
        if piece:
            frame.append(piece)
            room -= len(piece)
    if frame:
        yield frame


class Outbox:
    """Arrays, and serialized control messages, on their way to one host. One thread at a time fills it."""

    def __init__(self) -> None:
        self.payload_bytes = 0  # what the program has sent, as against arguments and outputs
        self._queue = Pipe[Pieces | bytes]()
        # While it is corked, with these outboxes of its run, small messages wait for `push` and then travel together.
        self.corked_with: Sequence[Outbox] = ()
        self._corked: list[Pieces | bytes] = []
        self._backlog = 0
        self._lock = threading.Lock()
        self._progress: threading.Condition | None = None  # made when first needed, which most runs never do

    def send(self, arrays: Sequence[Array]) -> None:
        """Queue payload, however large, once the peer has taken most of what came before."""
        if self._backlog > BACKLOG_BYTES:
            self.flush(BACKLOG_BYTES)
        self.payload_bytes += self.put(arrays)

    def put(self, arrays: Sequence[Array]) -> int:
        """Returns the number of bytes."""
        if size := sum(map(len, pieces := pieces_of(arrays))):
            self._count(size)
            self._enqueue(pieces)
        return size

    def say(self, message: bytes) -> None:
        self._enqueue(message)

    def _enqueue(self, item: Pieces | bytes) -> None:
        self._corked.append(item)
        if not self.corked_with or self._backlog > _CORKED_BYTES:
            self.push()

    def push(self) -> None:
        """Hand the transport what the cork has held back."""
        items, self._corked = self._corked, []
        for item in items:
            self._queue.put(item)

    def flush(self, but: int = 0) -> None:
        """Wait until the transport has taken all that is queued, or the run has failed."""
        for outbox in self.corked_with:  # since the peer may be waiting for a third party, and that for this one
            outbox.push()
        if self._backlog > but:
            with self._lock:
                self._progress = self._progress or threading.Condition(self._lock)
                self._progress.wait_for(lambda: self._queue.error or self._backlog <= but)

    def close(self, error: MooseError | None = None) -> None:
        if error is None:
            self.push()
        self._queue.close(error)
        self._count(0)

    def _count(self, change: int) -> None:
        with self._lock:
            self._backlog += change
            if self._progress:
                self._progress.notify_all()

    def _frames(self, size: int) -> Iterator[Pieces | bytes]:
        """Ends quietly if the run fails, which is reported elsewhere."""
        try:
            for item in self._queue:
                if isinstance(item, bytes):
                    yield item
                    continue
                for frame in frames_of(item, size):
                    yield frame
                    self._count(-sum(map(len, frame)))
                    frame.clear()  # or its arrays would stay in memory until the next ones come
                item.clear()
        except MooseError:
            return

    def messages(self, heading: bytes = b"", ending: Callable[[], bytes] | None = None) -> Iterator[bytes]:
        """Yield gRPC's messages. Small ones that are queued together travel as one batch.

        `heading` goes with the first of them, and `ending` gives the last once the outbox is closed without an error.
        """
        held, size = [heading] if heading else [], 0
        for frame in self._frames(FRAME_BYTES):
            message = frame if isinstance(frame, bytes) else b"".join([_data_header(sum(map(len, frame))), *frame])
            if held and size + len(message) > _BATCH_BYTES:
                yield _batched(held)
                held, size = [], 0
            held.append(message)
            size += len(message)
            if size > _BATCH_BYTES or self._queue.is_empty:
                yield _batched(held)
                held, size = [], 0
            del message  # or it would stay in memory until the next one comes
        if self._queue.error is None and (held := [*held, ending()] if ending else held):
            yield _batched(held)

    def pieces(self) -> Iterator[memoryview | bytes]:
        """For an inbox in this process."""
        for frame in self._frames(FRAME_BYTES):
            yield from [frame] if isinstance(frame, bytes) else frame


def _data_header(size: int) -> bytes:
    """Protobuf's tag and length for field 1. Writing them here saves two copies of the data."""
    header = bytearray(_DATA_TAG)
    while size > 0x7F:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*header, size])


def _batched(messages: list[bytes]) -> bytes:
    return messages[0] if len(messages) == 1 else Batch(messages=messages).SerializeToString()


def items_of(messages: Iterable[bytes]) -> Iterator[memoryview | bytes]:
    """Yield the data and the control messages that a gRPC call's messages hold."""
    for message in messages:
        try:
            parts = Batch.FromString(message).messages if message.startswith(_BATCH_TAG) else [message]
        except DecodeError:
            raise ProgramError("A frame is malformed.") from None
        yield from map(_unpacked, parts)
        del message, parts  # or they would stay in memory until the next one comes


def _unpacked(message: bytes) -> memoryview | bytes:
    """The `data` field of a gRPC message, without a copy; or the message itself, if it is a control message."""
    if not message.startswith(_DATA_TAG):
        return message
    for start in range(2, min(len(message), 4) + 1):
        if message[:start] == _data_header(len(message) - start):
            return memoryview(message)[start:]
    raise ProgramError("A frame is malformed.")


NO_BYTES = memoryview(b"")


class Inbox:
    """Reads arrays and control messages out of what one host sends, which comes as views and as bytes respectively."""

    def __init__(self, sender: str, items: Iterable[memoryview | bytes]) -> None:
        self.sender = sender
        self.bytes_read = 0
        self._items = iter(items)
        self._unread = NO_BYTES
        self.corked: Sequence[Outbox] = ()  # to push before any read, since the sender may be waiting for them

    def receive(self, layout: Layout) -> Array:
        self._push()
        out = np.empty(layout.shape, DTYPES[layout.dtype])
        if out.size:
            missing = out.data.cast("B")
            while missing:
                missing = missing[self._fill(missing) :]
            self.bytes_read += out.nbytes
        return out

    def hear(self) -> bytes:
        """The next control message."""
        self._push()
        if self._unread or not isinstance(item := self._next(), bytes):
            raise self._excess()
        return item

    def finish(self) -> None:
        """Wait for the end of the messages."""
        if self._unread or next(self._items, None) is not None:
            raise self._excess()

    def _push(self) -> None:
        for outbox in self.corked:
            outbox.push()

    def _fill(self, missing: memoryview) -> int:
        if isinstance(unread := self._unread or self._next(), bytes):
            raise ProgramError(f"{self.sender} sent a control message in place of data.")
        size = min(len(missing), len(unread))
        missing[:size] = unread[:size]
        self._unread = unread[size:] or NO_BYTES
        return size

    def _next(self) -> memoryview | bytes:
        if (item := next(self._items, None)) is None:
            raise self.departure()
        return item

    def _excess(self) -> ProgramError:
        return ProgramError(f"{self.sender} sent more than the program says.")

    def departure(self) -> MooseError:
        return UnreachableError("This party left before the run was over.", party=self.sender)


@contextmanager
def corking(outboxes: Sequence[Outbox], inboxes: Sequence[Inbox]) -> Iterator[None]:
    """Hold back small messages until one of the inboxes is read, a send has to wait, or the block ends."""
    for outbox in outboxes:
        outbox.corked_with = outboxes
    for inbox in inboxes:
        inbox.corked = outboxes
    try:
        yield
    finally:
        for inbox in inboxes:
            inbox.corked = ()
        for outbox in outboxes:
            outbox.corked_with = ()
            outbox.push()


class Channel(ABC):
    """One end of a run's traffic between two hosts, whether a gRPC call or a direct link carries it."""

    inbox: Inbox
    outbox: Outbox
    certificate: bytes | None = None  # of the end that dialled, under TLS

    def look(self) -> None:  # noqa: B027 (the end that is dialled need not)
        """Without waiting, raise any error that a reader of the inbox would come to."""

    def has_left(self) -> bool:
        """Whether the end that dialled has hung up."""
        return False

    @abstractmethod
    def close(self, error: MooseError) -> None:
        """Break it off. Any thread may call this, any number of times."""

    def release(self) -> None:  # noqa: B027 (some hold nothing)
        """For the thread that has used it, as the last thing."""
