"""Conversations that gRPC calls carry.

Opening a call costs more in Python than a small run does, so a call that has served one run is kept for the next.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, Generic, TypeVar

import grpc
from google.protobuf.message import DecodeError

from moose_runtime.errors import CancelledError, MooseError, ProgramError
from moose_runtime.protos.worker_pb2 import PullRequest, WorkerMessage
from moose_runtime.transport.channel import Channel, Inbox, Outbox, Pipe, items_of
from moose_runtime.transport.grpc import rpc

Explain = Callable[[grpc.RpcError], MooseError]
Screen = Callable[[bytes], None]  # sees each control message as it arrives, and raises if it reports a failure

_SPARE_CALLS = 8
_END_SECONDS = 1  # for a cancelled call's thread to leave gRPC


def certificate_of(call: grpc.ServicerContext) -> bytes | None:
    properties: Any = call.auth_context()
    certificate: bytes | None = properties.get("x509_pem_cert", [None])[0]
    return certificate


def release(call: Any) -> None:
    """gRPC keeps a cancelled call until its last events are taken, and has no public way to take them."""
    with suppress(AttributeError):
        while call._state.due:
            call._consume_next_event()


def is_connected(channel: Any) -> bool:
    """Say whether a channel has its connection. gRPC's public way to ask needs a thread, which would hinder a fork."""
    return bool(channel._channel.check_connectivity_state(False) == grpc.ChannelConnectivity.READY.value[0])


Call = TypeVar("Call", "PlacedCall", "PullingCall")


class CallPool(Generic[Call]):
    """The calls to one worker that are open, and wait for another run."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # since a collection of garbage may close it, in any thread
        self._idle: list[Call] = []
        self._is_closed = False

    def take(self) -> Call | None:
        with self._lock:
            return self._idle.pop() if self._idle else None

    def keep(self, call: Call) -> bool:
        with self._lock:
            if has_room := not self._is_closed and len(self._idle) < _SPARE_CALLS:
                self._idle.append(call)
        return has_room

    def clear(self) -> None:
        while call := self.take():
            call.hang_up()

    def close(self) -> None:
        """End the idle calls, and the others once their runs are over."""
        self._is_closed = True
        self.clear()


class PlacedCall(Channel):
    """A caller's end of Run."""

    def __init__(self, host: str, method: Any, explain: Explain, pool: CallPool[PlacedCall]) -> None:
        self._heard, self._pool = Pipe[memoryview | bytes](), pool
        self.inbox, self.outbox = Inbox(host, self._items()), Outbox()
        self.screen: Screen | None = None
        self.is_reused = False
        self.error: MooseError | None = None  # with which the call has ended
        self._call = method(self.outbox.messages())
        self._listener = threading.Thread(target=self._listen, args=[explain], name="moose-listen", daemon=True)
        self._listener.start()

    def _items(self) -> Iterator[memoryview | bytes]:
        yield from self._heard
        self.look()

    def _listen(self, explain: Explain) -> None:
        try:
            for item in items_of(self._call):
                if isinstance(item, bytes) and (screen := self.screen):
                    screen(item)
                self._heard.put(item)
                del item  # or it would stay in memory until the next run
            self.error = self.inbox.departure()
        except grpc.RpcError as failure:
            self.error = explain(failure)
        except MooseError as error:
            self.error = error
        self._heard.close()
        self.outbox.close()

    def look(self) -> None:
        if self.error:
            raise self.error

    def close(self, error: MooseError) -> None:
        self._heard.close(error)
        self.outbox.close(error)
        self._call.cancel()

    def release(self) -> None:
        self.screen, self.is_reused = None, True
        self.inbox.bytes_read = self.outbox.payload_bytes = 0
        if self.error or self._heard.error or not self._pool.keep(self):
            self.close(CancelledError("The run is over."))

    def hang_up(self) -> None:
        """End an idle call, and wait until its thread is out of gRPC, as a fork and the interpreter's exit need."""
        self.close(CancelledError("The connection was closed."))
        if self._listener is not threading.current_thread():
            self._listener.join(_END_SECONDS)


class AnsweredCall(Channel):
    """A worker's end of Run."""

    def __init__(self, requests: Iterator[bytes], call: grpc.ServicerContext) -> None:
        def until_closed() -> Iterator[memoryview | bytes]:
            with suppress(grpc.RpcError):
                yield from items_of(requests)

        self._items = until_closed()
        self.inbox, self.outbox = Inbox("the caller", self._items), Outbox()
        self._call, self.certificate = call, certificate_of(call)

    def wait(self) -> bool:
        """Wait for the caller to begin another run. Returns false if the call ends first."""
        try:
            first = next(self._items)
        except (StopIteration, MooseError):
            return False
        self.inbox, self.outbox.payload_bytes = Inbox("the caller", chain([first], self._items)), 0
        return True

    def has_left(self) -> bool:
        return not self._call.is_active()

    def close(self, error: MooseError) -> None:
        self.outbox.close(error)


class PullingCall(Channel):
    """A receiver's end of Pull, which it reads on demand."""

    def __init__(self, host: str, channel: grpc.Channel, explain: Explain, pool: CallPool[PullingCall]) -> None:
        self._host, self._explain, self._pool = host, explain, pool
        self._channel = channel  # gRPC closes a channel that nothing refers to, even under a call like this one
        self._lock = threading.RLock()  # so that no call is opened after `close`
        self._call: Any = None
        self._heard: Iterator[memoryview | bytes] = iter(())
        self._error: MooseError | None = None
        self.ticket = b""  # by which the sender knows this call, once it has ended a run's messages with it

    def begin(self, request: PullRequest) -> None:
        """Make `inbox` that of the run which `request` names."""
        is_reused, self.ticket = bool(self.ticket), b""
        if not is_reused:
            self._open(request)
        self.inbox = Inbox(self._host, self._items(request, is_reused))

    def _open(self, request: PullRequest) -> None:
        with self._lock:
            if self._error:
                raise self._error
            method: Any = self._channel.unary_stream(rpc.PULL)
            self._call = method(request.SerializeToString())
            self._heard = items_of(self._call)

    def _items(self, request: PullRequest, is_reused: bool) -> Iterator[memoryview | bytes]:
        if is_reused and not self._resumes(request):
            self._call.cancel()
            release(self._call)
            self._open(request)
        try:
            for item in self._heard:
                if isinstance(item, bytes) and (ticket := self._parse(item).ticket):
                    self.ticket = ticket
                    return
                yield item
        except grpc.RpcError as failure:
            raise self._explain(failure) from None

    def _resumes(self, request: PullRequest) -> bool:
        """Whether the sender goes on with this run here. If the call has ended meanwhile, it waits for a new one."""
        try:
            first = next(self._heard, None)
        except grpc.RpcError:
            return False
        return isinstance(first, bytes) and self._parse(first).heading == request

    def _parse(self, message: bytes) -> WorkerMessage:
        try:
            return WorkerMessage.FromString(message)
        except DecodeError:
            raise ProgramError("This party sent a malformed message.", party=self._host) from None

    def close(self, error: MooseError) -> None:
        with self._lock:
            self._error = self._error or error
            if self._call is not None:
                self._call.cancel()

    def release(self) -> None:
        if self._error or not self.ticket or not self._pool.keep(self):
            self.hang_up()

    def hang_up(self) -> None:
        self.close(CancelledError("The connection was closed."))
        release(self._call)
