"""A worker takes each setting from its flags, or else the environment, or else its settings file."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, field

from moose_runtime import config
from moose_runtime.config import BrokerTable, Count, Positive, Seconds, Text, TomlTable
from moose_runtime.errors import ConfigurationError
from moose_runtime.memory import memory_bytes
from moose_runtime.transport.broker import Broker

ENVIRONMENT_PREFIX = "MOOSE_WORKER_"

_PATHS = ("storage", "certs", "policy", "audit")
_MOST_RUNS, _MOST_QUEUED, _MOST_PROGRAM_MB = 64, 1024, 1024
_TRUTH_VALUES = {"true": True, "1": True, "false": False, "0": False}

Port = Annotated[int, Meta(ge=0, le=65535, description="a port from 0 to 65535")]


def _half_of_memory_mb() -> int:
    return memory_bytes() // 2 >> 20


class Limits(TomlTable, frozen=True):
    """The `[limits]` table bounds what a worker takes on at once."""

    runs: Positive = 8
    queue: Count = 64
    memory_mb: Positive = field(default_factory=_half_of_memory_mb)  # of all runs together
    program_mb: Positive = _MOST_PROGRAM_MB
    drain_seconds: Seconds = 600


class _CommonSettings(TomlTable, frozen=True, kw_only=True):
    """The settings that have the same type in a file and in a running worker."""

    insecure: bool = False
    health: Text | None = None
    metrics: Text | None = None
    log_format: Literal["text", "json"] = "text"
    backend: Literal["cpu", "xla"] = "cpu"
    lane: Count = 0
    peers: dict[str, Text] = field(default_factory=dict)
    limits: Limits = field(default_factory=Limits)


class SettingsFile(_CommonSettings, frozen=True):
    """The keys of a settings file, as people write them. Any may be left to a flag or to the environment."""

    name: Text = ""
    listen: Text = ""
    storage: Text | None = None
    certs: Text | None = None
    policy: Text | None = None
    audit: Text | None = None
    direct: Port | bool = True  # true picks a free port, and false turns direct links off
    broker: BrokerTable = BrokerTable()


class Settings(_CommonSettings, frozen=True):
    """The settings that a worker runs with, once their sources are merged and their paths resolved."""

    name: str
    listen: str
    storage: Path | None = None
    certs: Path | None = None
    policy: Path | None = None
    audit: Path | None = None
    direct: int | None = 0  # the port for direct links, on the host of `listen`; None turns them off
    broker: Broker | None = None
    file: Path | None = None  # from which the peers are read again when it changes


def _from_file(path: Path | None) -> dict[str, Any]:
    """Return the checked keys of a settings file, if there is one. Its paths are relative to its own folder."""
    if path is None:
        return {}
    with config.about(path):
        fields = config.read_toml(path)
        config.convert(fields, SettingsFile)
    return fields | {name: path.parent / fields[name] for name in _PATHS if name in fields}


def _parse_variable(variable: str, text: str, kind: Any) -> Any:
    """Return the value of an environment variable as a number or a truth value if `kind` takes one, or as text."""
    readings: list[Any] = []
    if re.fullmatch(r"\d{1,18}(\.\d+)?", text):
        readings.append(float(text) if "." in text else int(text))
    if text.lower() in _TRUTH_VALUES:
        readings.append(_TRUTH_VALUES[text.lower()])
    for value in readings:
        with suppress(ConfigurationError):
            return config.convert(value, kind)
    return config.convert(text, kind, variable)


def _with_environment(fields: dict[str, Any]) -> dict[str, Any]:
    """Put the value of each variable such as MOOSE_WORKER_LIMITS_RUNS into a file's fields, and return them."""
    kinds = config.keys_of(SettingsFile)
    for variable, text in os.environ.items():
        key = variable.removeprefix(ENVIRONMENT_PREFIX).lower()
        if not variable.startswith(ENVIRONMENT_PREFIX) or key == "config":
            continue
        table, _, entry = key.partition("_")
        if table == "peers" and entry:
            fields.setdefault(table, {})[entry] = text
        elif table in ("limits", "broker") and entry in (entries := config.keys_of(kinds[table])):
            fields.setdefault(table, {})[entry] = _parse_variable(variable, text, entries[entry])
        elif key in kinds:
            fields[key] = _parse_variable(variable, text, kinds[key])
        else:
            raise ConfigurationError(f"{variable} is not one of a worker's settings.")
    return fields


def read_peers(file: Path | None, lane: int) -> dict[str, str]:
    """Return the address of each other party's worker on this lane."""
    peers = _with_environment(_from_file(file)).get("peers", {})
    return {host: address.replace("{lane}", str(lane)) for host, address in peers.items()}


def _settings_file(file: str | Path | None) -> Path | None:
    """Return the settings file that the flag names, or else the environment."""
    named = file or os.environ.get(f"{ENVIRONMENT_PREFIX}CONFIG")
    return Path(named) if named else None


def read_fields(file: str | Path | None, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return whichever settings are given, though they may not be enough to start a worker."""
    fields = _with_environment(_from_file(_settings_file(file)))
    fields |= {name: value for name, value in flags.items() if value}
    return fields | {name: Path(fields[name]) for name in _PATHS if name in fields}


def read_settings(file: str | None, flags: Mapping[str, Any]) -> Settings:
    """Return a worker's settings, from its file, the environment and the values of its flags."""
    path, fields = _settings_file(file), read_fields(file, flags)
    if flags.get("direct") is not None:  # `read_fields` drops the flag if it is 0 or False
        fields["direct"] = config.convert(flags["direct"], Port | bool, "direct")
    if isinstance(fields.get("direct"), bool):
        fields["direct"] = 0 if fields["direct"] else None
    for name in ("name", "listen"):
        if not fields.get(name):
            raise ConfigurationError(f"The worker needs --{name}, or `{name}` in the file that --config names.")
    limits = fields["limits"] = Limits(**fields.get("limits", {}))
    if limits.runs > _MOST_RUNS or limits.queue > _MOST_QUEUED or limits.program_mb > _MOST_PROGRAM_MB:
        most = f"{_MOST_RUNS} runs, {_MOST_QUEUED} in the queue and {_MOST_PROGRAM_MB} MB for a program"
        raise ConfigurationError(f"The limits can be at most {most}.")
    if "broker" in fields:
        fields["broker"] = Broker.of(fields["broker"], path.parent if path else Path())
    fields["peers"] = read_peers(path, fields.get("lane", 0))
    return Settings(**fields, file=path)
