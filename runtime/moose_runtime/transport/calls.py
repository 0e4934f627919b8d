"""Conversations that gRPC calls carry."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import grpc

from moose_runtime.errors import MooseError
from moose_runtime.transport.streams import Conversation, Inbox, Outbox, Pipe, unpacked

Explain = Callable[[grpc.RpcError], MooseError]
Screen = Callable[[bytes], None]  # sees each control message as it arrives, and raises if it reports a failure


def certificate_of(call: grpc.ServicerContext) -> bytes | None:
    properties: Any = call.auth_context()
    certificate: bytes | None = properties.get("x509_pem_cert", [None])[0]
    return certificate


def release(call: Any) -> None:
    """gRPC keeps a cancelled call until its last events are taken, and has no public way to take them."""
    with suppress(AttributeError):
        while call._state.due:
            call._consume_next_event()


class PlacedCall(Conversation):
    """A caller's end of Run."""

    def __init__(self, host: str, method: Any, explain: Explain, screen: Screen) -> None:
        self._heard = Pipe[memoryview | bytes]()
        self.inbox, self.outbox = Inbox(host, self._items()), Outbox()
        self._call = method(self.outbox.messages())
        self._error: MooseError | None = None
        threading.Thread(target=self._listen, args=(explain, screen), name="moose-listen", daemon=True).start()

    def _items(self) -> Iterator[memoryview | bytes]:
        yield from self._heard
        self.look()

    def _listen(self, explain: Explain, screen: Screen) -> None:
        try:
            for item in map(unpacked, self._call):
                if isinstance(item, bytes):
                    screen(item)
                self._heard.put(item)
            self._error = self.inbox.departure()
        except grpc.RpcError as failure:
            self._error = explain(failure)
        except MooseError as error:
            self._error = error
        self._heard.close()

    def look(self) -> None:
        if self._error:
            raise self._error

    def close(self, error: MooseError) -> None:
        self._heard.close(error)
        self.outbox.close(error)
        self._call.cancel()

    def release(self) -> None:
        self.outbox.close()
        self._call.cancel()


class AnsweredCall(Conversation):
    """A worker's end of Run."""

    def __init__(self, requests: Iterator[bytes], call: grpc.ServicerContext) -> None:
        def until_closed() -> Iterator[memoryview | bytes]:
            with suppress(grpc.RpcError):
                yield from map(unpacked, requests)

        self.inbox, self.outbox = Inbox("the caller", until_closed()), Outbox()
        self._call, self.certificate = call, certificate_of(call)

    def has_left(self) -> bool:
        return not self._call.is_active()

    def close(self, error: MooseError) -> None:
        self.outbox.close(error)

    def release(self) -> None:
        self.outbox.close()


class PullingCall(Conversation):
    """A receiver's end of Pull, which it reads on demand."""

    def __init__(self, host: str, call: Any, explain: Explain) -> None:
        def frames() -> Iterator[memoryview | bytes]:
            try:
                yield from map(unpacked, call)
            except grpc.RpcError as failure:
                raise explain(failure) from None

        self.inbox, self._call = Inbox(host, frames()), call

    def close(self, error: MooseError) -> None:
        self._call.cancel()

    def release(self) -> None:
        release(self._call)
