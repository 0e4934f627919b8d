"""Outgoing connections: kept between runs, and each bound to the name of the party at the other end."""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from time import monotonic
from typing import Any

import grpc
from google.protobuf.message import Message

from moose_runtime.errors import (
    BusyError,
    CancelledError,
    ConfigurationError,
    MooseError,
    RefusedError,
    UnreachableError,
)
from moose_runtime.protos.worker_pb2 import IdentifyReply, IdentifyRequest, LifelineRequest
from moose_runtime.transport import rpc
from moose_runtime.transport.calls import PlacedCall, PullingCall, Screen
from moose_runtime.transport.certificates import Credentials
from moose_runtime.transport.lines import DialledLink, Line, log
from moose_runtime.transport.watch import Watch

_MOST_CHANNELS = 64
_PING_SECONDS = 5
_LINK_SECONDS = 1  # that a run waits for a new direct link, before it takes gRPC
_OPTIONS = [
    ("grpc.enable_http_proxy", 0),  # "loopback" must mean this machine
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),  # so that a new channel does not inherit a failed one's backoff
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.dns_min_time_between_resolutions_ms", 500),  # a restarted container may have another address
    ("SingleThreadedUnaryStream", 1),  # a pulled stream is read by the thread that needs it
]

# What gRPC's description of a failed connection means, most specific first.
_TLS_CAUSES = {
    "certificate has expired": "its certificate has expired",
    "hostname verification": "its certificate belongs to another party",
    "peer name": "its certificate belongs to another party",
    "certificate_verify_failed": "its certificate comes from an authority that is not trusted here",
    "wrong_version_number": "it speaks plain text, not TLS",
}
_HANG_UPS = ("socket closed", "connection reset", "broken pipe", "end of tcp stream")


_Lines = dict[tuple[str, str, str], Line]  # by host, address and receiver


def _hang_up(lines: _Lines, pid: int) -> None:
    """Waits for the lifelines' threads, which should be out of gRPC before the interpreter ends."""
    ended = list(lines.values()) if os.getpid() == pid else []
    lines.clear()
    for line in ended:
        line.retire(CancelledError("The connection was closed."))
    for holder in {line.holder for line in ended} - {threading.current_thread()}:
        holder.join(_LINK_SECONDS)


def _explain(dialer: weakref.ref[Dialer], host: str, address: str, failure: grpc.RpcError) -> MooseError:
    """A lifeline's thread must not keep alive a dialer that was dropped without being closed."""
    alive = dialer()
    return alive.explain(host, address, failure) if alive else CancelledError("The connection was closed.")


class Dialer:
    def __init__(self, credentials: Callable[[], Credentials] | None, insecure: bool) -> None:
        if credentials and insecure:
            raise ConfigurationError("Choose certificates or insecure, not both.")
        self.credentials = credentials
        self._insecure = insecure
        self._channels: dict[tuple[str, str], grpc.Channel] = {}
        self._lines: _Lines = {}
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self.watch = Watch()
        _dialers.add(self)
        weakref.finalize(self, _hang_up, self._lines, self._pid)
        self._in_use = credentials and credentials()
        # Despite its name, the last option is the time allowed for connecting.
        self._options = [*rpc.options(), *_OPTIONS, ("grpc.min_reconnect_backoff_ms", rpc.patience_ms() // 2)]

    def check(self, address: str) -> None:
        if not (rpc.is_loopback(address) or self.credentials or self._insecure):
            raise ConfigurationError(
                f"{address} is not on loopback, and plain text would expose the shares. "
                "Give certificates (see `moose certs`), or ask for insecure."
            )

    def channel(self, host: str, address: str) -> grpc.Channel:
        self.check(address)
        with self._lock:
            self._refresh()
            channel = self._channels.pop((host, address), None) or self._open(host, f"dns:///{address}")
            self._channels[host, address] = channel
            if len(self._channels) > _MOST_CHANNELS:
                del self._channels[next(iter(self._channels))]
            return channel

    def _refresh(self) -> None:
        if self.credentials and (own := self.credentials()) is not self._in_use:
            self._in_use, self._channels = own, {}  # calls under way keep their channels
            while self._lines:
                self._lines.popitem()[1].retire()

    def _open(self, host: str, target: str) -> grpc.Channel:
        if (own := self._in_use) is None:
            return grpc.insecure_channel(target, self._options)
        tls = grpc.ssl_channel_credentials(own.authority_of(host), own.key, own.certificate)
        return grpc.secure_channel(target, tls, [*self._options, ("grpc.ssl_target_name_override", host)])

    def run(self, host: str, address: str, screen: Screen) -> PlacedCall:
        method: Any = self.channel(host, address).stream_stream(rpc.RUN)
        return PlacedCall(host, method, partial(self.explain, host, address), screen)

    def pull(self, host: str, address: str, request: bytes) -> PullingCall:
        method: Any = self.channel(host, address).unary_stream(rpc.PULL)
        return PullingCall(host, method(request), partial(self.explain, host, address))

    def links(
        self, addresses: Mapping[str, str], receiver: str = "", seconds: float = math.inf
    ) -> dict[str, DialledLink]:
        """A direct link to each host that has one to be had: for a run, or for what it sends to `receiver`."""
        if not addresses or os.getpid() != self._pid:  # after a fork, the sockets are the parent's too
            return {}
        with self._lock:
            self._refresh()
            lines = [self._line(host, address, receiver) for host, address in addresses.items()]
        links = {line.host: link for line in lines if (link := line.take())}
        if len(links) < len(lines):
            dials = [(line, thread) for line in lines if line.host not in links and (thread := line.dial())]
            deadline = monotonic() + min(seconds / 4, _LINK_SECONDS)  # which leaves gRPC time to serve
            for line, thread in dials:
                thread.join(max(deadline - monotonic(), 0))
                if thread.is_alive():
                    log.info("the direct port of %s has not answered yet, so gRPC serves", line.host)
                    line.is_prompt = False
                elif link := line.take():
                    links[line.host] = link
        return links

    def _line(self, host: str, address: str, receiver: str) -> Line:
        line = self._lines.get(key := (host, address, receiver))
        if line is None or line.is_over:
            method: Any = self.channel(host, address).unary_stream(rpc.LIFELINE)
            call = method(LifelineRequest(host=host, receiver=receiver).SerializeToString())
            explain = partial(_explain, weakref.ref(self), host, address)
            line = self._lines[key] = Line(host, address, bool(receiver), call, self._in_use, explain)
            if len(self._lines) > _MOST_CHANNELS:
                self._lines.pop(next(iter(self._lines))).retire()
        return line

    def ask(self, host: str, address: str, method: str, request: Message, timeout: float | None = None) -> bytes:
        call: Any = self.channel(host, address).unary_unary(method)
        try:
            return bytes(call(request.SerializeToString(), timeout=timeout))
        except grpc.RpcError as failure:
            raise self.explain(host, address, failure) from None

    def ping(self, host: str, address: str) -> None:
        reply = IdentifyReply.FromString(self.ask(host, address, rpc.IDENTIFY, IdentifyRequest(), _PING_SECONDS))
        if reply.HasField("failure"):
            raise rpc.from_failure(reply.failure, host)
        if reply.protocol_version != rpc.PROTOCOL_VERSION:
            raise RefusedError(f"The worker speaks protocol version {reply.protocol_version}.", party=host)
        if reply.host != host:
            raise ConfigurationError(f"The worker at {address} is {reply.host}.", party=host)

    def explain(self, host: str, address: str, failure: Any) -> MooseError:
        """The error for a failed call. After a lost connection, the next call dials afresh."""
        details = str(failure.details())
        if failure.code() in (grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.UNIMPLEMENTED):
            return RefusedError(f"The server at {address} refused: {details}", party=host)
        if failure.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
            kind = BusyError if "limit exceeded" in details.lower() else RefusedError
            return kind(f"The server at {address} refused: {details}", party=host)
        if failure.code() != grpc.StatusCode.CANCELLED:
            with self._lock:
                self._channels.pop((host, address), None)
        for symptom, cause in _TLS_CAUSES.items():
            if symptom in details.lower():
                return ConfigurationError(f"TLS with the worker at {address} failed: {cause}.", party=host)
        reason = details.rpartition("last error: ")[2]
        if "failed to connect to all addresses" in details and any(each in details.lower() for each in _HANG_UPS):
            own = (
                "does not trust this certificate's authority, or finds it expired"
                if self.credentials
                else "expects TLS"
            )
            reason = f"it hung up at once, as a worker does that {own}"
        return UnreachableError(f"The worker at {address} is unreachable: {reason}.", party=host)

    def rest(self) -> None:
        """Give up the lines that no run is using, and wait for their threads. Later runs dial anew."""
        with self._lock:
            lines = list(self._lines.values()) if os.getpid() == self._pid else []
        for line in lines:
            line.retire()
        for line in lines:
            if not line.is_in_use:
                line.holder.join(_LINK_SECONDS)

    def close(self) -> None:
        _hang_up(self._lines, self._pid)
        with self._lock:
            channels, self._channels = self._channels, {}
        for channel in channels.values():
            channel.close()


_dialers = weakref.WeakSet[Dialer]()


def _before_fork() -> None:
    """gRPC survives a fork only if no thread is inside it, as a lifeline's is."""
    for dialer in list(_dialers):
        dialer.rest()


def _in_child() -> None:
    for dialer in _dialers:
        dialer.watch = Watch()  # since its thread is left behind


os.register_at_fork(before=_before_fork, after_in_child=_in_child)
