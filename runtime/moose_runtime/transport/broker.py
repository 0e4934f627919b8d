"""Where an MQTT broker is, and the topics on it. Nothing that crosses it is secret, and what matters is signed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote

from moose_runtime.config import TEXT
from moose_runtime.errors import ConfigurationError
from moose_runtime.transport import rpc

if TYPE_CHECKING:
    import aiomqtt

BROKER = dict.fromkeys(("address", "topic", "username", "password", "ca"), TEXT)

ANY = "+"

_KEEPALIVE_SECONDS = 10  # the broker publishes a worker's will after one and a half of these
_TIMEOUT_SECONDS = 5  # also the time lost when a proxy accepts a connection for a broker that is down


@dataclass(frozen=True)
class Broker:
    address: str
    topic: str = "moose"  # the first level of every topic, which tells clusters apart
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    ca: str | None = None  # the broker's authority, if it speaks TLS

    @classmethod
    def of(cls, table: Mapping[str, Any], folder: Path = Path()) -> Broker:
        """`folder` is that of the file which has the table."""
        if "address" not in table:
            raise ConfigurationError('[broker] needs a line such as address = "10.0.0.9:1883".')
        rpc.split_address(table["address"])
        return cls(**{**table, **({"ca": str(folder / table["ca"])} if "ca" in table else {})})

    def path(self, kind: str, *levels: object) -> str:
        """A topic, or with `ANY` a filter. Names are quoted, so that none can be a wildcard or add a level."""
        return "/".join(each if each is ANY else quote(str(each), safe="") for each in (self.topic, kind, *levels))

    @staticmethod
    def levels(topic: str) -> list[str]:
        """The kind, and the levels after it."""
        return list(map(unquote, topic.split("/")[1:]))

    def client(self, **options: Any) -> aiomqtt.Client:
        import ssl

        import aiomqtt

        host, port = rpc.split_address(self.address)
        try:
            tls = ssl.create_default_context(cafile=self.ca) if self.ca else None
        except OSError:
            raise ConfigurationError(
                f"{self.ca} does not hold the PEM certificate of the broker's authority."
            ) from None
        options |= {"username": self.username, "password": self.password, "tls_context": tls}
        return aiomqtt.Client(host.strip("[]"), port, keepalive=_KEEPALIVE_SECONDS, timeout=_TIMEOUT_SECONDS, **options)
