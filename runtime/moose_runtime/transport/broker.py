"""Where an MQTT broker is, and the topics on it. Nothing that crosses it is secret, and what matters is signed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from moose_runtime.errors import ConfigurationError
from moose_runtime.transport.addresses import split_address

ANY = "+"  # in a filter, any one level

_MOST_TOPIC_CHARACTERS = 4096


@dataclass(frozen=True)
class Broker:
    """The address of an MQTT broker, the login for it, and the topic under which one cluster's jobs lie."""

    address: str
    topic: str = "moose"  # the start of every topic, of one level or several, which tells clusters apart
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    ca: str | None = None  # the broker's authority, if it speaks TLS

    def __post_init__(self) -> None:
        topic = self.topic
        has_special_meaning = topic.startswith("$") or "+" in topic or "#" in topic
        if has_special_meaning or not topic.isprintable() or len(topic) > _MOST_TOPIC_CHARACTERS:
            raise ConfigurationError(
                f"{topic!r:.80} cannot be the broker's topic. It needs at most {_MOST_TOPIC_CHARACTERS} printable "
                "characters, without the wildcards + and #, and without a $ at the start."
            )

    @classmethod
    def of(cls, table: Mapping[str, Any], folder: Path = Path()) -> Broker:
        """Return the broker that a [broker] table describes. Its `ca` is relative to `folder`."""
        if "address" not in table:
            raise ConfigurationError('[broker] needs a line such as address = "10.0.0.9:1883".')
        split_address(table["address"])
        broker = cls(**table)
        return broker if broker.ca is None else replace(broker, ca=str(folder / broker.ca))

    def path(self, kind: str, *levels: object) -> str:
        """Return a topic, or with `ANY` a filter. Names are quoted, so that none can add a level.

        `path("jobs", 0, "alice", ANY)` gives "moose/jobs/0/alice/+".
        """
        return "/".join([self.topic, kind, *(ANY if each is ANY else quote(str(each), safe="") for each in levels)])

    def levels(self, topic: str) -> list[str]:
        """Undo `path`: return a topic's kind, and the levels after it."""
        return list(map(unquote, topic.removeprefix(f"{self.topic}/").split("/")))

    @property
    def quoted(self) -> Broker:
        """Return the same broker with its topic quoted as one level, which is where release 0.1.0 leaves jobs."""
        return replace(self, topic=quote(self.topic, safe="")[:_MOST_TOPIC_CHARACTERS])
