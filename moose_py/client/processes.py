"""Starts worker processes on this machine, for trying things out."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from moose_runtime.errors import ConfigurationError, UnreachableError

PARTIES = ("alice", "bob", "carole")

_STOP_SECONDS = 10


def parties_among(identities: Sequence[str]) -> Sequence[str]:
    """Return the three hosts that hold a predictor's shares."""
    parties = PARTIES if set(PARTIES) <= set(identities) else identities
    if len(parties) != 3:
        raise ConfigurationError(f"A predictor needs three hosts: any three, or {', '.join(PARTIES)}.")
    return parties


def _toml(value: Any) -> str:
    """Return a setting as a TOML value. All but tables are written as in JSON."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_toml(key)} = {_toml(each)}" for key, each in value.items()) + "}"
    return json.dumps(value, default=os.fspath, ensure_ascii=False)


def _cores() -> int:
    """Return how many CPU cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class LocalWorkers:
    """A worker process for each name, on loopback. They start in the background, and stop when this process does.

    Args:
        names: The hosts to start.
        certs: A folder from `moose certs`, for mutual TLS. Without it the workers speak plain text.
        storage: A storage folder for any of the names. The others keep their values in memory.
        settings: For any of the names, what its settings file would hold, such as
            `{"policy": "policy.toml", "limits": {"runs": 2}}`.
        direct: Whether the workers offer direct links. Without them, all goes over gRPC.

    Raises:
        ConfigurationError: If `storage` or `settings` has a name that is not in `names`.

    Example:
        >>> workers = pm.LocalWorkers()  # or in a `with` block, which closes them
        >>> workers.addresses
        {'alice': '127.0.0.1:...', 'bob': '127.0.0.1:...', 'carole': '127.0.0.1:...'}
        >>> workers.close()
    """

    def __init__(
        self,
        names: Sequence[str] = PARTIES,
        *,
        certs: str | os.PathLike[str] | None = None,
        storage: Mapping[str, str | os.PathLike[str]] | None = None,
        settings: Mapping[str, Mapping[str, Any]] | None = None,
        direct: bool = True,
    ) -> None:
        storage, settings = storage or {}, settings or {}
        if unknown := {*storage, *settings} - set(names):
            raise ConfigurationError(f"{min(unknown)} is not among {', '.join(names)}.")
        self._folder = tempfile.TemporaryDirectory()
        self._needs_peers = bool(certs)  # with TLS, a worker takes its peers' addresses only from its own settings
        self._settings = {name: settings.get(name, {}) for name in names}
        self._flags: dict[str, list[str]] = {name: [] for name in names}
        for name, flags in self._flags.items():
            if certs:
                flags.append(f"--certs={certs}")
            if name in storage:
                flags.append(f"--storage={storage[name]}")
            if "listen" not in self._settings[name]:
                flags.append("--listen=127.0.0.1:0")
            if not direct and "direct" not in self._settings[name]:
                flags.append("--no-direct")
            if certs or name in settings:
                flags.append(f"--config={self._write_settings(name, {})}")
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115 (closed by `close`)
        self._group = subprocess.Popen(
            [sys.executable, "-P", "-m", "moose_runtime.worker.group", json.dumps(self._flags)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={"OPENBLAS_NUM_THREADS": str(max(_cores() // len(names), 1)), **os.environ},
            text=True,
            start_new_session=True,
        )

    def _write_settings(self, name: str, peers: Mapping[str, str]) -> Path:
        """Write a worker's settings file, and return its path."""
        fields = {"version": 1, "peers": peers, **self._settings[name]}
        for key in fields.keys() & {"policy", "audit"}:  # since a file's paths are relative to its own folder
            fields[key] = os.path.abspath(fields[key])
        path = Path(self._folder.name, f"{name}.toml")
        path.write_text("".join(f"{key} = {_toml(value)}\n" for key, value in fields.items()), "utf-8")
        return path

    @cached_property
    def _announcements(self) -> list[list[str]]:
        """The words of each line that the workers print as they start. Reading this waits until all are up or failed.

        The lines are "NAME has the process id PID" and "NAME is listening with ... on ADDRESS".
        """
        return [line.split() for line in self._group.stdout or ()]

    @cached_property
    def addresses(self) -> dict[str, str]:
        """The address of each worker, by name. Reading this waits until all are listening."""
        found = {words[0]: words[-1] for words in self._announcements if words[2] == "listening"}
        for name in self._flags:
            if name not in found:
                raise UnreachableError(f"The worker did not start: {self.log.strip()}", party=name)
        if self._needs_peers:
            for name in self._flags:
                self._write_settings(name, found)  # which the worker reads again, now that it has changed
        return {name: found[name] for name in self._flags}

    @property
    def pids(self) -> dict[str, int]:
        """The process id of each worker, by name."""
        return {words[0]: int(words[-1]) for words in self._announcements if words[1] == "has"}

    @property
    def log(self) -> str:
        """The text that all the workers have logged so far."""
        self._log.seek(0)
        return self._log.read()

    def close(self) -> None:
        """Stop the workers, and cancel any runs that they have."""
        with self._folder, self._group, self._log:
            # A worker stops when its standard input closes. Workers that may still be starting are killed at once.
            have_started = "_announcements" in vars(self)  # where `cached_property` keeps it once it has been read
            if self._group.stdin and have_started:
                self._group.stdin.close()
                with suppress(subprocess.TimeoutExpired):
                    self._group.wait(_STOP_SECONDS)
            if self._group.poll() is None:
                os.killpg(self._group.pid, signal.SIGKILL)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
