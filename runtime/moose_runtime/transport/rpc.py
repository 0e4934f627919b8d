"""What both ends of the gRPC services agree on: methods, settings, and how errors travel."""

from __future__ import annotations

import ipaddress
import re

from moose_runtime.errors import ConfigurationError, MooseError, error_class
from moose_runtime.protos import worker_pb2

PROTOCOL_VERSION = 1

CALLER = "moose.caller"  # in a program, the host that whoever launches it plays

RUN, DESCRIBE, MODELS, IDENTIFY = (f"/moose.Worker/{method}" for method in ("Run", "Describe", "Models", "Identify"))
PULL = "/moose.Peer/Pull"

# gRPC's own threads answer pings, so a busy party stays connected and a frozen one does not.
OPTIONS = [
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 15_000),
    ("grpc.http2.ping_timeout_ms", 15_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.http2.max_frame_size", 1 << 21),
]

_ADDRESS = re.compile(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):(\d{1,5})", re.ASCII)


def split_address(address: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(address) if isinstance(address, str) else None
    if not match or int(match[2]) > 65535:
        raise ConfigurationError(f"{address!r} is not an address of the form HOST:PORT.")
    return match[1], int(match[2])


def is_loopback(address: str) -> bool:
    host, _ = split_address(address)
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def to_failure(error: MooseError) -> worker_pb2.Failure:
    """The part of an error that other parties may see."""
    return worker_pb2.Failure(kind=type(error).__name__, message=error.message, party=error.party, origin=error.origin)


def from_failure(failure: worker_pb2.Failure, reporter: str) -> MooseError:
    error = error_class(failure.kind)(failure.message, party=failure.party or reporter)
    error.origin = failure.origin if failure.HasField("origin") else None
    return error
