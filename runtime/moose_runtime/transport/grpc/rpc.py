"""What both ends of the gRPC services agree on: methods, settings, and how errors travel."""

from __future__ import annotations

import ipaddress
import os
import re
from functools import lru_cache

from moose_runtime.errors import ConfigurationError, MooseError, error_class
from moose_runtime.protos import worker_pb2

PROTOCOL_VERSION = 3

CALLER = "moose.caller"  # in a program, the host that whoever launches it plays

RUN, DESCRIBE, MODELS, IDENTIFY = (f"/moose.Worker/{method}" for method in ("Run", "Describe", "Models", "Identify"))
PULL, LIFELINE, INVENTORY = "/moose.Peer/Pull", "/moose.Worker/Lifeline", "/moose.Worker/Inventory"
DRY_RUN = "/moose.Worker/DryRun"

MOST_MESSAGE_BYTES = 4 << 20
PATIENCE = "MOOSE_PATIENCE_SECONDS"

_FIRST_RELEASE = "0.1.0"  # which does not state itself
_ADDRESS = re.compile(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):(\d{1,5})", re.ASCII)


def patience_ms() -> int:
    """How long a party may be silent before it counts as lost."""
    if not re.fullmatch(r"[1-9]\d{0,3}", seconds := os.environ.get(PATIENCE, "20")):
        raise ConfigurationError(f"{PATIENCE} is a whole number from 1 to 9999.")
    return 1000 * int(seconds)


def options() -> list[tuple[str, int]]:
    """gRPC's own threads answer pings, so a busy party stays connected and a frozen one does not."""
    patience = patience_ms()
    return [
        ("grpc.keepalive_time_ms", patience // 4),
        ("grpc.keepalive_timeout_ms", 3 * patience // 4),
        ("grpc.http2.ping_timeout_ms", 3 * patience // 4),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.max_ping_strikes", 0),
        ("grpc.http2.max_frame_size", 1 << 21),
        ("grpc.max_receive_message_length", MOST_MESSAGE_BYTES),
    ]


def split_address(address: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(address) if isinstance(address, str) else None
    if not match or int(match[2]) > 65535:
        raise ConfigurationError(f"{address!r} is not an address of the form HOST:PORT.")
    return match[1], int(match[2])


def own_address(listening: str) -> str:
    """Return the address at which a worker reaches itself, given the one that it listens on."""
    host, port = split_address(listening)
    return f"{ {'0.0.0.0': '127.0.0.1', '[::]': '[::1]'}.get(host, host) }:{port}"


@lru_cache(256)
def is_loopback(address: str) -> bool:
    host, _ = split_address(address)
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def release_mismatch(worker: str, caller: str) -> str:
    """Say how two ends differ, given the releases that they state; or return "" if they do not."""
    worker, caller = (re.sub(r"[^\w.+-]", "?", each[:32]) or _FIRST_RELEASE for each in (worker, caller))
    if worker == caller:
        return ""
    return f"The worker runs moose-py {worker}, and its caller {caller}. All parties and clients need the same release."


def to_failure(error: MooseError) -> worker_pb2.Failure:
    """The part of an error that other parties may see."""
    return worker_pb2.Failure(kind=type(error).__name__, message=error.message, party=error.party, origin=error.origin)


def from_failure(failure: worker_pb2.Failure, reporter: str) -> MooseError:
    error = error_class(failure.kind)(failure.message, party=failure.party or reporter)
    error.origin = failure.origin if failure.HasField("origin") else None
    return error
