"""A worker's settings: from flags, or else the environment, or else its configuration file."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from moose_runtime import config
from moose_runtime.config import COUNT, FLAG, POSITIVE, SECONDS, TABLE, TEXT
from moose_runtime.errors import ConfigurationError
from moose_runtime.memory import memory_bytes
from moose_runtime.transport.broker import BROKER, Broker

ENVIRONMENT_PREFIX = "MOOSE_WORKER_"

_PATHS = ("storage", "certs", "policy", "audit")
_LIMITS = {"runs": POSITIVE, "queue": COUNT, "memory_mb": POSITIVE, "program_mb": POSITIVE, "drain_seconds": SECONDS}
_TOP = {
    **dict.fromkeys(("name", "listen", "health", "metrics", *_PATHS), TEXT),
    "insecure": FLAG,
    "direct": config.SettingKind(
        "a port from 0 to 65535, or true or false",
        lambda value: FLAG.accepts(value) or (COUNT.accepts(value) and value <= 65535),
    ),
    "lane": COUNT,
    "backend": config.one_of("cpu", "xla"),
    "log_format": config.one_of("text", "json"),
}
_TABLES = {"limits": _LIMITS, "broker": BROKER}
_MOST_RUNS, _MOST_QUEUED = 64, 1024


def _half_of_memory() -> int:
    return memory_bytes() // 2 >> 20


@dataclass(frozen=True)
class Limits:
    runs: int = 8
    queue: int = 64
    memory_mb: int = field(default_factory=_half_of_memory)  # of all runs together
    program_mb: int = 1024
    drain_seconds: float = 600


@dataclass(frozen=True)
class Settings:
    name: str
    listen: str
    storage: Path | None = None
    certs: Path | None = None
    insecure: bool = False
    policy: Path | None = None
    audit: Path | None = None
    health: str | None = None
    metrics: str | None = None
    log_format: str = "text"
    backend: str = "cpu"
    lane: int = 0
    peers: Mapping[str, str] = field(default_factory=dict)
    limits: Limits = field(default_factory=Limits)
    broker: Broker | None = None
    file: Path | None = None  # from which the peers are read again when it changes
    direct: int | None = 0  # the port for direct links, on the host of `listen`; None turns them off


def _from_file(path: Path) -> dict[str, Any]:
    with config.about(path):
        fields = config.read_toml(path, {**_TOP, **dict.fromkeys(("peers", *_TABLES), TABLE)})
        for table, kinds in (_TABLES | {"peers": dict.fromkeys(fields.get("peers", ()), TEXT)}).items():
            config.checked(fields.get(table, {}), kinds, f"{table}.")
    return fields | {name: path.parent / fields[name] for name in _PATHS if name in fields}


def _typed(variable: str, text: str, kind: config.SettingKind) -> Any:
    number = float(text) if re.fullmatch(r"\d{1,18}\.\d+", text) else None
    number = int(text) if re.fullmatch(r"\d{1,18}", text) else number
    for value in (text, number, {"true": True, "1": True, "false": False, "0": False}.get(text.lower())):
        if value is not None and kind.accepts(value):
            return value
    raise ConfigurationError(f"{variable} must be {kind.description}.")


def _with_environment(fields: dict[str, Any]) -> dict[str, Any]:
    for variable, text in os.environ.items():
        if (key := variable.removeprefix(ENVIRONMENT_PREFIX).lower()) in (variable.lower(), "config"):
            continue
        table, _, rest = key.partition("_")
        if key in _TOP:
            fields[key] = _typed(variable, text, _TOP[key])
        elif table == "peers" or rest in _TABLES.get(table, ()):
            fields.setdefault(table, {})[rest] = _typed(variable, text, _TABLES.get(table, {}).get(rest, TEXT))
        else:
            raise ConfigurationError(f"{variable} is not one of a worker's settings.")
    return fields


def read_peers(file: Path | None, lane: int) -> dict[str, str]:
    peers = _with_environment(_from_file(file) if file else {}).get("peers", {})
    return {host: address.replace("{lane}", str(lane)) for host, address in peers.items()}


def _settings_file(file: str | Path | None) -> Path | None:
    return Path(named) if (named := file or os.environ.get(f"{ENVIRONMENT_PREFIX}CONFIG")) else None


def read_fields(file: str | Path | None, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return whichever settings are given, though they may not be enough to start a worker."""
    path = _settings_file(file)
    fields = _with_environment(_from_file(path) if path else {})
    fields |= {name: value for name, value in flags.items() if value}
    return fields | {name: Path(fields[name]) for name in _PATHS if name in fields}


def read_settings(file: str | None, flags: Mapping[str, Any]) -> Settings:
    path, fields = _settings_file(file), read_fields(file, flags)
    if flags.get("direct") is not None:
        fields |= config.checked({"direct": flags["direct"]}, _TOP)
    if isinstance(fields.get("direct"), bool):
        fields["direct"] = 0 if fields["direct"] else None
    for name in ("name", "listen"):
        if not fields.get(name):
            raise ConfigurationError(f"The worker needs --{name}, or `{name}` in the file that --config names.")
    limits = fields["limits"] = Limits(**fields.get("limits", {}))
    if limits.runs > _MOST_RUNS or limits.queue > _MOST_QUEUED or limits.program_mb > Limits.program_mb:
        most = f"{_MOST_RUNS} runs, {_MOST_QUEUED} in the queue and {Limits.program_mb} MB for a program"
        raise ConfigurationError(f"The limits can be at most {most}.")
    fields["broker"] = Broker.of(fields["broker"], path.parent if path else Path()) if "broker" in fields else None
    fields["peers"] = read_peers(path, fields.get("lane", 0))
    return Settings(**fields, file=path)
