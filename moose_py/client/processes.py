"""Worker processes on this machine, for trying things out."""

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
from typing import Self

from moose_runtime.errors import ConfigurationError, UnreachableError

PARTIES = ("alice", "bob", "carole")

_STOP_SECONDS = 10


class LocalWorkers:
    """A process for each name, on loopback. They start in the background, and stop when this process does.

    `certs` is a folder from `moose certs`, and `storage` gives a folder to any of the names.
    """

    def __init__(
        self,
        names: Sequence[str] = PARTIES,
        *,
        certs: str | os.PathLike[str] | None = None,
        storage: Mapping[str, str | os.PathLike[str]] | None = None,
    ) -> None:
        self._options = {name: ["--listen=127.0.0.1:0", *([f"--certs={certs}"] if certs else [])] for name in names}
        for name, folder in (storage or {}).items():
            if name not in names:
                raise ConfigurationError(f"storage= names {name}, which is not among {', '.join(names)}.")
            self._options[name].append(f"--storage={folder}")
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115 (closed by `close`)
        self._group = subprocess.Popen(
            [sys.executable, "-P", "-m", "moose_runtime.worker.group", json.dumps(self._options)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={"OPENBLAS_NUM_THREADS": str(max((os.cpu_count() or 1) // len(names), 1)), **os.environ},
            text=True,
            start_new_session=True,
        )

    @cached_property
    def _announcements(self) -> list[list[str]]:
        return [line.split() for line in self._group.stdout or ()]

    @property
    def addresses(self) -> dict[str, str]:
        """Waits until all are listening."""
        found = {words[0]: words[-1] for words in self._announcements if words[2] == "listening"}
        for name in self._options:
            if name not in found:
                raise UnreachableError(f"The worker did not start: {self.log.strip()}", party=name)
        return {name: found[name] for name in self._options}

    @property
    def pids(self) -> dict[str, int]:
        return {words[0]: int(words[-1]) for words in self._announcements if words[1] == "has"}

    @property
    def log(self) -> str:
        """What all of them have logged."""
        self._log.seek(0)
        return self._log.read()

    def close(self) -> None:
        with self._group, self._log:
            if self._group.stdin and "_announcements" in vars(self):
                self._group.stdin.close()
                with suppress(subprocess.TimeoutExpired):
                    self._group.wait(_STOP_SECONDS)
            if self._group.poll() is None:
                os.killpg(self._group.pid, signal.SIGKILL)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
