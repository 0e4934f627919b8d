"""Both ends of a gRPC call agree on its options, and on how data and control messages are packed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from google.protobuf.message import DecodeError

from moose_runtime.errors import ProgramError
from moose_runtime.protos.worker_pb2 import Batch
from moose_runtime.transport.channel import Outbox
from moose_runtime.transport.grpc import rpc
from moose_runtime.transport.tuning import patience_ms

_BATCH_BYTES = 256 << 10  # below which a gRPC message costs more than copying its bytes does
_DATA_TAG, _BATCH_TAG = b"\x0a", b"\x7a"  # with which protobuf begins fields 1 and 15


def shared_options() -> list[tuple[str, int]]:
    """Return the options of both ends. gRPC's own threads answer pings, so only a frozen party is disconnected."""
    patience = patience_ms()
    return [
        ("grpc.keepalive_time_ms", patience // 4),
        ("grpc.keepalive_timeout_ms", 3 * patience // 4),
        ("grpc.http2.ping_timeout_ms", 3 * patience // 4),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.max_ping_strikes", 0),
        ("grpc.http2.max_frame_size", 1 << 21),
        ("grpc.max_receive_message_length", rpc.MOST_MESSAGE_BYTES),
    ]


def pack(outbox: Outbox, heading: bytes = b"", ending: Callable[[], bytes] | None = None) -> Iterator[bytes]:
    """Yield what is put in the outbox as gRPC's messages. Small ones that are queued together travel as one batch.

    `heading` goes with the first of them, and `ending` gives the last once the outbox is closed without an error.
    """
    held, size = [heading] if heading else [], 0
    for frame in outbox.frames():
        message = frame if isinstance(frame, bytes) else b"".join([_data_header(sum(map(len, frame))), *frame])
        if held and size + len(message) > _BATCH_BYTES:
            yield _batched(held)
            held, size = [], 0
        held.append(message)
        size += len(message)
        if size > _BATCH_BYTES or outbox.queue.is_empty:
            yield _batched(held)
            held, size = [], 0
        del message  # or it would stay in memory until the next one comes
    if outbox.queue.error is None:
        if ending:
            held.append(ending())
        if held:
            yield _batched(held)


def _data_header(size: int) -> bytes:
    """Return protobuf's tag and length for field 1. Writing them here saves two copies of the data."""
    header = bytearray(_DATA_TAG)
    while size > 0x7F:  # a varint has seven bits in each byte, and the top bit says that more follow
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*header, size])


def _batched(messages: list[bytes]) -> bytes:
    return messages[0] if len(messages) == 1 else Batch(messages=messages).SerializeToString()


def unpack(messages: Iterable[bytes]) -> Iterator[memoryview | bytes]:
    """Yield the data in a gRPC call's messages as views, and the control messages as bytes."""
    for message in messages:
        try:
            parts = Batch.FromString(message).messages if message.startswith(_BATCH_TAG) else [message]
        except DecodeError:
            raise ProgramError("A frame is malformed.") from None
        yield from map(_data_or_control, parts)
        del message, parts  # or they would stay in memory until the next one comes


def _data_or_control(message: bytes) -> memoryview | bytes:
    """Return the `data` field of a message without copying it, or the message itself if it is a control message."""
    if not message.startswith(_DATA_TAG):
        return message
    # The header has 2 to 4 bytes. Its size is the one at which it states the length of the rest.
    for start in range(2, min(len(message), 4) + 1):
        if message[:start] == _data_header(len(message) - start):
            return memoryview(message)[start:]
    raise ProgramError("A frame is malformed.")
