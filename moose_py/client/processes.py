"""Worker processes on this machine, for trying things out."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import IO, Self

from moose_runtime.errors import UnreachableError

PARTIES = ("alice", "bob", "carole")

_STOP_SECONDS = 10


class LocalWorkers:
    """A worker for each name, on loopback. They start in the background, and stop when this process does."""

    def __init__(
        self,
        names: Sequence[str] = PARTIES,
        *,
        certs: str | os.PathLike[str] | None = None,
        storage: Mapping[str, str | os.PathLike[str]] | None = None,
    ) -> None:
        self.processes: dict[str, subprocess.Popen[str]] = {}
        self._logs: dict[str, IO[str]] = {}
        self._files = ExitStack()
        threads = str(max((os.cpu_count() or 1) // len(names), 1))
        environment = {"OPENBLAS_NUM_THREADS": threads, **os.environ}
        for name in names:
            command = [sys.executable, "-P", "-m", "moose_runtime", f"--name={name}", "--listen=127.0.0.1:0"]
            command += [] if certs is None else [f"--certs={certs}"]
            command += [f"--storage={storage[name]}"] if storage and name in storage else []
            self._logs[name] = self._files.enter_context(tempfile.TemporaryFile("a+"))  # noqa: SIM115
            self.processes[name] = subprocess.Popen(
                [*command, "--until-stdin-closes"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._logs[name],
                env=environment,
                text=True,
            )

    @cached_property
    def addresses(self) -> dict[str, str]:
        """Waits until all are listening."""
        found = {}
        for name, process in self.processes.items():
            if not (line := process.stdout.readline() if process.stdout else ""):
                process.wait()
                raise UnreachableError(f"The worker did not start: {self.log(name).strip()}", party=name)
            found[name] = line.split()[-1]
        return found

    def log(self, name: str) -> str:
        self._logs[name].seek(0)
        return self._logs[name].read()

    def close(self) -> None:
        for process in self.processes.values():
            process.terminate()
        for process in self.processes.values():
            with process:
                try:
                    process.wait(_STOP_SECONDS)
                except subprocess.TimeoutExpired:
                    process.kill()
        self._files.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
