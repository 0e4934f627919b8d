"""Addresses of the form HOST:PORT, and listening on them."""

from __future__ import annotations

import errno
import ipaddress
import re
import socket
from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar

from moose_runtime.errors import ConfigurationError

Server = TypeVar("Server")

_ADDRESS = re.compile(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):(\d{1,5})", re.ASCII)
_WILDCARDS = {"0.0.0.0", "::"}
_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}
_NOT_ON_THIS_MACHINE = (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)


def split_address(address: str) -> tuple[str, int]:
    """Return the host, in brackets if it is an IPv6 address, and the port."""
    match = _ADDRESS.fullmatch(address) if isinstance(address, str) else None
    if not match or int(match[2]) > 65535:
        raise ConfigurationError(f"{address!r} is not an address of the form HOST:PORT.")
    return match[1], int(match[2])


def own_address(listening: str) -> str:
    """Return the address at which a worker reaches itself, given the one that it listens on."""
    host, port = split_address(listening)
    return f"{_LOOPBACK_OF_WILDCARD.get(host, host)}:{port}"


@lru_cache(256)
def is_loopback(address: str) -> bool:
    """Say whether an address is on this machine's loopback. No name but "localhost" counts, and none is looked up."""
    host, _ = split_address(address)
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def cannot_listen(address: str) -> ConfigurationError:
    return ConfigurationError(f"Cannot listen on {address}: it is in use, or not on this machine.")


def listen_on_all(host: str, port: int, listen: Callable[[str, int], tuple[Server, int]]) -> tuple[list[Server], int]:
    """Call `listen` for each IP address that `host` stands for, and return the servers and their one port.

    gRPC listens in the same way, so all of a worker's ports answer at the same addresses. Either wildcard stands for
    both IPv4 and IPv6. `listen` returns a server and its port, and serves both on "::".
    """
    found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    addresses = list(dict.fromkeys(str(address[0]) for *_, address in found))
    if host == "localhost":  # whatever the system's own table says (RFC 6761)
        addresses = ["127.0.0.1", "::1"]
    elif _WILDCARDS.intersection(addresses):
        addresses = ["::" if socket.has_dualstack_ipv6() else "0.0.0.0"]
    servers: list[Server] = []
    for address in addresses:
        try:
            server, port = listen(address, port)
            servers.append(server)
        except OSError as error:
            # A name such as localhost may have an IPv6 address on a machine without IPv6.
            if error.errno not in _NOT_ON_THIS_MACHINE or (address == addresses[-1] and not servers):
                raise
    return servers, port
