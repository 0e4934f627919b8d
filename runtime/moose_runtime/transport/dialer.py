"""Outgoing connections: kept between runs, and each bound to the name of the party at the other end."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import Message

from moose_runtime import __version__
from moose_runtime.errors import (
    BusyError,
    CancelledError,
    ConfigurationError,
    MooseError,
    RefusedError,
    ReleaseError,
    UnreachableError,
)
from moose_runtime.protos.worker_pb2 import IdentifyReply, IdentifyRequest
from moose_runtime.transport.direct.pool import DialledLink, LinkPool
from moose_runtime.transport.grpc import rpc
from moose_runtime.transport.grpc.calls import CallPool, Explain, PlacedCall, PullingCall, Screen, is_connected
from moose_runtime.transport.tls.certificates import Credentials
from moose_runtime.transport.watch import Watch

_MOST_CHANNELS = 64
_PING_SECONDS = 5
_END_SECONDS = 1  # for a lifeline's thread to leave gRPC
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
    "not yet valid": "its certificate is not yet valid by this machine's clock",
    "hostname verification": "its certificate belongs to another party",
    "peer name": "its certificate belongs to another party",
    "certificate_verify_failed": "its certificate comes from an authority that is not trusted here",
    "wrong_version_number": "it speaks plain text, not TLS",
}
_HANG_UPS = ("socket closed", "connection reset", "broken pipe", "end of tcp stream")


@dataclass
class _GrpcConnection:
    """A gRPC channel to one worker, and the calls on it that wait for another run."""

    channel: grpc.Channel
    runs: CallPool[PlacedCall] = field(default_factory=CallPool)
    pulls: CallPool[PullingCall] = field(default_factory=CallPool)

    def retire(self) -> None:
        """Calls under way keep the channel."""
        self.runs.close()
        self.pulls.close()


_Connections = dict[tuple[str, str], _GrpcConnection]  # by host and address
_Lines = dict[tuple[str, str, str], LinkPool]  # by host, address and receiver


def _hang_up(connections: _Connections, lines: _Lines, pid: int) -> None:
    """End what is kept between runs, and wait for its threads, which should be out of gRPC before Python ends."""
    ended = list(lines.values()) if os.getpid() == pid else []
    lines.clear()
    for line in ended:
        line.retire(CancelledError("The connection was closed."))
    for connection in list(connections.values()):
        connection.retire()
    for holder in {line.holder for line in ended} - {threading.current_thread()}:
        holder.join(_END_SECONDS)


def _explain(dialer: weakref.ref[Dialer], host: str, address: str, failure: grpc.RpcError) -> MooseError:
    """The thread of a lifeline or an idle call must not keep alive a dialer that was dropped and not closed."""
    alive = dialer()
    return alive.explain(host, address, failure) if alive else CancelledError("The connection was closed.")


class Dialer:
    def __init__(self, credentials: Callable[[], Credentials] | None, insecure: bool, direct: bool = True) -> None:
        if credentials and insecure:
            raise ConfigurationError("Choose certificates or insecure, not both.")
        self.credentials = credentials
        self._insecure, self._direct = insecure, direct
        self._connections: _Connections = {}
        self._lines: _Lines = {}
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self.watch = Watch()
        _dialers.add(self)
        weakref.finalize(self, _hang_up, self._connections, self._lines, self._pid)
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
        return self._connection(host, address).channel

    def _connection(self, host: str, address: str) -> _GrpcConnection:
        self.check(address)
        with self._lock:
            self._refresh()
            kept = self._connections.pop((host, address), None)
            connection = self._connections[host, address] = kept or _GrpcConnection(
                self._open(host, f"dns:///{address}")
            )
            if len(self._connections) > _MOST_CHANNELS:
                self.disconnect(*next(iter(self._connections)))
            return connection

    def disconnect(self, host: str, address: str) -> None:
        """Have the next call to this worker dial afresh."""
        if connection := self._connections.pop((host, address), None):
            connection.retire()

    def _refresh(self) -> None:
        if self.credentials and (own := self.credentials()) is not self._in_use:
            self._in_use = own
            for key in list(self._connections):
                self.disconnect(*key)
            while self._lines:
                self._lines.popitem()[1].retire()

    def _open(self, host: str, target: str) -> grpc.Channel:
        if (own := self._in_use) is None:
            return grpc.insecure_channel(target, self._options)
        tls = grpc.ssl_channel_credentials(own.authority_of(host), own.key, own.certificate)
        return grpc.secure_channel(target, tls, [*self._options, ("grpc.ssl_target_name_override", host)])

    def _explainer(self, host: str, address: str) -> Explain:
        return partial(_explain, weakref.ref(self), host, address)

    def run(self, host: str, address: str, screen: Screen) -> PlacedCall:
        """Return a call for a run: one that has served another, if there is one."""
        connection = self._connection(host, address)
        while (call := connection.runs.take()) and call.error:
            call.release()
        if call is None:
            method: Any = connection.channel.stream_stream(rpc.RUN)
            call = PlacedCall(host, method, self._explainer(host, address), connection.runs)
        call.screen = screen
        return call

    def pull(self, host: str, address: str) -> PullingCall:
        """Return a call for a peer's messages, which has a ticket if it has served another run."""
        connection = self._connection(host, address)
        if not is_connected(connection.channel):  # the sender may not know yet, and would write into a dead call
            connection.pulls.clear()
        if call := connection.pulls.take():
            return call
        return PullingCall(host, connection.channel, self._explainer(host, address), connection.pulls)

    def links(self, addresses: Mapping[str, str], receiver: str = "") -> dict[str, DialledLink]:
        """Take a direct link to each host that has one ready: for a run, or for what it sends to `receiver`.

        For the other hosts a link is dialled in the background, which a later run may take.
        """
        links = {}
        for line in self._lines_to(addresses, receiver):
            if link := line.take():
                links[line.host] = link
            else:
                line.dial()
        return links

    def dial_ahead(self, addresses: Mapping[str, str], receiver: str) -> None:
        """Begin to dial the hosts to which there is no direct link yet."""
        for line in self._lines_to(addresses, receiver):
            if not line.has_links:
                line.dial()

    def _lines_to(self, addresses: Mapping[str, str], receiver: str) -> list[LinkPool]:
        if not self._direct or os.getpid() != self._pid:  # after a fork, the sockets are the parent's too
            return []
        with self._lock:
            self._refresh()
            return [self._line(host, address, receiver) for host, address in addresses.items()]

    def _line(self, host: str, address: str, receiver: str) -> LinkPool:
        line = self._lines.get(key := (host, address, receiver))
        if line is None or line.is_over:
            channel, explain = self.channel(host, address), self._explainer(host, address)
            line = self._lines[key] = LinkPool(host, address, receiver, channel, self._in_use, explain)
            if len(self._lines) > _MOST_CHANNELS:
                self._lines.pop(next(iter(self._lines))).retire()
        return line

    def ask(self, host: str, address: str, method: str, request: Message, timeout: float | None = None) -> bytes:
        call: Any = self.channel(host, address).unary_unary(method)
        try:
            return bytes(call(request.SerializeToString(), timeout=timeout))
        except grpc.RpcError as failure:
            raise self.explain(host, address, failure) from None

    def ask_in_pieces(
        self, host: str, address: str, method: str, requests: Iterable[Message], timeout: float | None = None
    ) -> bytes:
        """Send a stream of messages for one reply, which may come before the last of them has gone."""
        call: Any = self.channel(host, address).stream_unary(method)
        try:
            return bytes(call((each.SerializeToString() for each in requests), timeout=timeout))
        except grpc.RpcError as failure:
            raise self.explain(host, address, failure) from None

    def identify(self, host: str, address: str, timeout: float | None = _PING_SECONDS) -> IdentifyReply:
        """Ask a worker who it is, and refuse one of another release."""
        request = IdentifyRequest(release=__version__)
        reply = IdentifyReply.FromString(self.ask(host, address, rpc.IDENTIFY, request, timeout))
        # A worker of the first release says nothing of itself while it cannot take runs.
        if reply.protocol_version and (mismatch := rpc.release_mismatch(reply.release, __version__)):
            raise ReleaseError(mismatch, party=host)
        return reply

    def ping(self, host: str, address: str) -> None:
        reply = self.identify(host, address)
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
        if failure.code() not in (grpc.StatusCode.CANCELLED, grpc.StatusCode.NOT_FOUND):
            self.disconnect(host, address)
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
        if "failed to create security handshaker" in details.lower():
            reason = "TLS cannot be set up here, as when the file of its authority is missing or faulty"
        return UnreachableError(f"The worker at {address} is unreachable: {reason}.", party=host)

    def rest(self) -> None:
        """Give up the calls and lines that no run is using, and wait for their threads. Later runs dial anew."""
        with self._lock:
            lines = list(self._lines.values()) if os.getpid() == self._pid else []
            connections = list(self._connections.values())
        for connection in connections:
            connection.runs.clear()
            connection.pulls.clear()
        for line in lines:
            line.retire()
        for line in lines:
            if not line.is_in_use:
                line.holder.join(_END_SECONDS)

    def start_afresh(self) -> None:
        """In the child of a fork, do without what the parent's threads may have been holding."""
        _inherited.extend(self._connections.values())
        self._connections.clear()
        self._lock, self.watch = threading.RLock(), Watch()

    def close(self) -> None:
        _hang_up(self._connections, self._lines, self._pid)
        while self._connections:
            self._connections.popitem()[1].channel.close()


_dialers = weakref.WeakSet[Dialer]()
_inherited: list[_GrpcConnection] = []  # never used or closed, since a channel's lock may be held for ever


def _before_fork() -> None:
    """gRPC survives a fork only if no thread is inside it, as a lifeline's is."""
    for dialer in list(_dialers):
        dialer.rest()


def _in_child() -> None:
    for dialer in _dialers:
        dialer.start_afresh()


os.register_at_fork(before=_before_fork, after_in_child=_in_child)
