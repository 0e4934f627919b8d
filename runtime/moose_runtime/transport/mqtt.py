"""A connection to an MQTT broker, on which a message either arrives or fails with the cause.

It speaks MQTT 5, in which a broker states its limits and says when it refuses a message. Paho's own keepalive gives up
when the answer to a ping is stuck behind a long message, so this module drives Paho's socket itself, and takes any
movement of bytes as a sign of life.
"""

from __future__ import annotations

import selectors
import socket
import ssl
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any, NamedTuple, Self, cast

from paho.mqtt import client as paho
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from moose_runtime.errors import ConfigurationError, RefusedError, UnreachableError
from moose_runtime.transport.addresses import split_address
from moose_runtime.transport.broker import Broker
from moose_runtime.transport.tuning import DEFAULT_TUNING, Tuning

UNREPORTED_REFUSALS = "The broker at %s speaks only MQTT 3.1.1, and so drops without a word what it does not allow."

_KEEPALIVE_SECONDS = 10  # the broker publishes a worker's will after one and a half of these
_CONNECT_SECONDS = 5  # also the time lost when a proxy accepts a connection for a broker that is down
_SLOWEST_RATE = 10_000  # bytes a second, assumed for a message that has vanished into the network's buffers
_HEADER_BYTES = 10  # at most, of a PUBLISH packet beside its topic and its payload
_MOST_IN_FLIGHT = 65535  # the highest that MQTT allows, since a broker drops what waits too long for its turn
_UNUSED_FILTER = "moose/heartbeat"
_TRANSIENT_REFUSALS = ("Server unavailable", "Server busy", "Connection rate exceeded", "Quota exceeded")


class MqttMessage(NamedTuple):
    topic: str
    payload: bytes


def _tls_context(authority: str) -> ssl.SSLContext:
    """Return a TLS context that trusts the authority in this PEM file alone."""
    try:
        context = ssl.create_default_context(cafile=authority)
    except OSError:
        raise ConfigurationError(f"{authority} does not hold the PEM certificate of the broker's authority.") from None
    # These two defaults change with Python 3.13, whose strict checks refuse a certificate without key identifiers.
    context.verify_flags = context.verify_flags & ~ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


class MqttConnection:
    """A connection that one thread uses in a `with` block, and that lasts until its first `UnreachableError`.

    The broker publishes `will`, retained, unless the block ends normally. It also ends any earlier connection that has
    the same `client_id`.
    """

    _paho: paho.Client  # from the start of the block

    def __init__(
        self, broker: Broker, will: MqttMessage | None = None, client_id: str = "", tuning: Tuning = DEFAULT_TUNING
    ) -> None:
        self._broker, self._will, self._client_id = broker, will, client_id
        self._silence = tuning.broker_silence_seconds
        self._name = f"The broker at {broker.address}"
        self._messages: deque[MqttMessage] = deque()
        self._answers: dict[int, ReasonCode] = {}  # by the packet's number
        self._connack: ReasonCode | None = None  # the broker's answer to connecting
        self._limits: Properties | None = None  # what the broker has stated in that answer; MQTT 3.1.1 states nothing
        self._is_closed = False
        self._hangup_reason = ""  # as the broker gave it, in parentheses
        self._heard_at = self._beat_at = monotonic()  # the broker's last sign of life, and the last heartbeat
        self._wakeup, self._waker = socket.socketpair()  # `wake` writes to one, to end a wait on the other
        self._waker.setblocking(False)

    def __enter__(self) -> Self:
        try:
            self._connect(paho.MQTTv5)
            if self._connack == "Unsupported protocol version":
                self._connect(paho.MQTTv311)
            if self._connack is not None and self._connack.is_failure:
                kind = UnreachableError if str(self._connack) in _TRANSIENT_REFUSALS else RefusedError
                raise kind(f"{self._name} refused the connection: {self._connack}. Check the [broker] table.")
            if not getattr(self._limits, "RetainAvailable", True) or not getattr(self._limits, "MaximumQoS", 1):
                raise RefusedError(f"{self._name} has retained messages or QoS 1 turned off, and jobs need both.")
        except BaseException:
            self._close()
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self._paho.disconnect()
        self._close()

    def _close(self) -> None:
        for each in (self._wakeup, self._waker, self._paho.socket()):
            if each:
                each.close()

    @property
    def reports_refusals(self) -> bool:
        """Say whether the broker tells of a message that it refuses, which MQTT 3.1.1 has no words for."""
        return self._paho.protocol == paho.MQTTv5

    def _connect(self, protocol: MQTTProtocolVersion) -> None:
        """Connect in one version of MQTT, and wait for the broker's answer."""
        broker, self._connack, properties = self._broker, None, None
        client = paho.Client(
            CallbackAPIVersion.VERSION2, self._client_id, protocol=protocol, reconnect_on_failure=False
        )
        self._paho, client.connect_timeout = client, _CONNECT_SECONDS
        client.on_connect, client.on_disconnect = self._on_connect, self._on_disconnect
        client.on_message = lambda _, __, each: self._messages.append(MqttMessage(each.topic, bytes(each.payload)))
        client.on_publish = lambda _, __, number, reason, ___: self._answers.update({number: reason})
        client.on_subscribe = lambda _, __, number, reasons, ___: self._answers.update({number: reasons[0]})
        if broker.username is not None:
            client.username_pw_set(broker.username, broker.password)
        if broker.ca:
            client.tls_set_context(_tls_context(broker.ca))
        if self._will:
            client.will_set(*self._will, qos=1, retain=True)
        elif protocol == paho.MQTTv5:
            properties = cast(Any, Properties)(PacketTypes.CONNECT)  # which only some releases of Paho annotate
            properties.ReceiveMaximum = _MOST_IN_FLIGHT
        host, port = split_address(broker.address)
        try:
            client.connect(host.strip("[]"), port, _KEEPALIVE_SECONDS, properties=properties)
        except ssl.SSLCertVerificationError as error:
            raise ConfigurationError(
                f"{self._name} has a certificate that is not accepted under {broker.ca}: {error.verify_message}"
            ) from None
        except (OSError, ValueError) as error:
            raise UnreachableError(f"{self._name} cannot be reached: {error}.") from None
        self._heard_at = monotonic()
        try:
            self._run_until(lambda: self._connack is not None, silence=_CONNECT_SECONDS)
        except UnreachableError as error:
            hint = "" if broker.ca else " If it speaks TLS, give its authority as `ca` in the [broker] table."
            raise UnreachableError(error.message + hint) from None

    def _on_connect(self, client: Any, data: Any, flags: Any, reason: ReasonCode, limits: Properties | None) -> None:
        self._connack, self._limits = reason, limits

    def _on_disconnect(self, client: Any, data: Any, flags: paho.DisconnectFlags, reason: ReasonCode, _: Any) -> None:
        if flags.is_disconnect_packet_from_server and reason.is_failure:
            self._hangup_reason = f" ({reason})"

    def _run_until(
        self, is_done: Callable[[], object], seconds: float | None = None, silence: float | None = None
    ) -> None:
        """Move bytes until `is_done`. With `seconds`, stop also when they have passed, or at a call of `wake`.

        Raise `UnreachableError` if the connection closes, or the broker sends nothing for `silence` seconds.
        """
        client, started, silence = self._paho, monotonic(), silence or self._silence
        while not is_done():
            if (connection := client.socket()) is None:
                raise self._closed()
            with selectors.DefaultSelector() as selector:
                writing = selectors.EVENT_WRITE if client.want_write() else 0
                selector.register(connection, selectors.EVENT_READ | writing)
                if seconds is not None:
                    selector.register(self._wakeup, selectors.EVENT_READ)
                is_buffered = isinstance(connection, ssl.SSLSocket) and connection.pending()
                pause = 0.5 if seconds is None else min(0.5, started + seconds - monotonic())
                ready = {key.fileobj for key, _ in selector.select(0 if is_buffered else pause)}
            if is_buffered or connection in ready:
                self._heard_at = monotonic()
                self._transfer()
            elif monotonic() > self._heard_at + silence:
                raise UnreachableError(f"{self._name} cannot be reached: it was silent for {silence:.0f} s.")
            self._heartbeat()
            if self._wakeup in ready:
                self._wakeup.recv(4096)
                return
            if seconds is not None and monotonic() >= started + seconds:
                return

    def _transfer(self) -> None:
        """Have Paho read and write what it can, which calls the callbacks."""
        try:
            self._paho.loop_read()
            self._paho.loop_write()
        except Exception:  # Paho raises whatever its parser meets in a packet that breaks the standard
            raise self._closed() from None

    def _closed(self) -> UnreachableError:
        """Note that the connection has ended, and return the error for that."""
        self._is_closed = True
        return UnreachableError(f"{self._name} cannot be reached: the connection was closed{self._hangup_reason}.")

    def _heartbeat(self) -> None:
        """Show the broker that this end lives, and have it answer, by dropping a subscription that does not exist."""
        keepalive = getattr(self._limits, "ServerKeepAlive", 0) or _KEEPALIVE_SECONDS
        if self._connack is not None and monotonic() > self._beat_at + min(keepalive, _KEEPALIVE_SECONDS) / 2:
            self._beat_at = monotonic()
            if not self._paho.want_write():
                self._paho.unsubscribe(_UNUSED_FILTER)

    def _answer(self, number: int | None, silence: float | None = None) -> ReasonCode:
        """Wait for the broker's answer to the packet with this number."""
        self._run_until(lambda: number in self._answers, silence=silence)
        assert number is not None
        return self._answers.pop(number)

    def check_size(self, topic: str, payload: bytes) -> None:
        """Refuse a message that is larger than the broker has said it takes."""
        size, most = len(topic.encode()) + len(payload) + _HEADER_BYTES, getattr(self._limits, "MaximumPacketSize", 0)
        if 0 < most < size:
            raise RefusedError(
                f"{self._name} takes packets of at most {most} bytes, and the message for {topic} needs {size}. "
                "Raise that limit, which Mosquitto calls `max_packet_size`."
            )

    def publish(self, topic: str, payload: bytes, retain: bool = True) -> None:
        """Return once the broker has the message. After a `RefusedError`, the connection can still be used."""
        self.check_size(topic, payload)
        self._heard_at = monotonic()
        number = self._paho.publish(topic, payload, qos=1, retain=retain).mid
        try:
            answer = self._answer(number, self._silence + len(payload) / _SLOWEST_RATE)
        except UnreachableError:
            if not self._is_closed:
                raise
            raise UnreachableError(
                f"{self._name} closed the connection{self._hangup_reason} during a message of {len(payload)} bytes for "
                f"{topic}. It may have stopped, or the message is against its access list or its limit on size, which "
                "Mosquitto calls `max_packet_size` and `message_size_limit`."
            ) from None
        if answer.is_failure:
            raise RefusedError(f"{self._name} refused a message for {topic}: {answer}. Check its access list.")

    def subscribe(self, topics: str) -> None:
        """Subscribe to a filter, and return once the broker has agreed."""
        if (answer := self._answer(self._paho.subscribe(topics, qos=1)[1])).is_failure:
            raise RefusedError(f"{self._name} refused a subscription to {topics}: {answer}. Check its access list.")

    def receive(self, seconds: float) -> MqttMessage | None:
        """Return the next message, or None if there is none within `seconds` or before a call of `wake`."""
        self._run_until(lambda: self._messages, seconds)
        self._heartbeat()
        return self._messages.popleft() if self._messages else None

    def has_message_within(self, seconds: float) -> bool:
        """Wait for a message, and leave it for `receive`."""
        deadline = monotonic() + seconds
        self._run_until(lambda: self._messages or monotonic() > deadline)
        return bool(self._messages)

    def wake(self) -> None:
        """Make `receive` return. Any thread may call this, at any time."""
        with suppress(OSError):
            self._waker.send(b"\0")
