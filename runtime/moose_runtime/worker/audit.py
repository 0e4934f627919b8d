"""The audit log says who asked for what, in a line of JSON for each event. It never holds a party's data."""

from __future__ import annotations

import json
import logging
import os
import time
from functools import lru_cache
from pathlib import Path
from typing import Any

from moose_runtime.errors import MooseError, StorageError

FORMAT_VERSION = 1

log = logging.getLogger("moose")


@lru_cache(1)  # since many events fall in the same second
def _format_second(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


def _timestamp(seconds: float) -> str:
    """Return a time of day in ISO 8601, in UTC and to the millisecond."""
    return f"{_format_second(int(seconds))}.{int(seconds % 1 * 1000):03}+00:00"


def _append(path: Path, data: bytes) -> None:
    """Append to a file that only its owner may read. This takes three system calls, where `open` takes eight."""
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    try:
        while data:
            data = data[os.write(descriptor, data) :]
    finally:
        os.close(descriptor)


class JsonFormatter(logging.Formatter):
    """A formatter that writes each log record as a line of JSON, with an audit event's details as its keys."""

    def format(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", None) or {"message": record.getMessage()}
        return json.dumps({"time": _timestamp(record.created), "level": record.levelname.lower(), **fields})


class Audit:
    """A worker's record of events. They go to the process's log, and to the file at `path` if there is one."""

    def __init__(self, host: str, path: Path | None) -> None:
        self._host, self._path = host, path

    def record(self, event: str, *, vital: bool = False, **details: Any) -> None:
        """Record an event, with those of its details that are not empty.

        What a `vital` event announces must not go ahead unrecorded, so failing to write it raises `StorageError`.
        """
        details = {name: value for name, value in details.items() if value not in ("", None)}
        fields = {"host": self._host, "event": event, **details}
        level = logging.DEBUG if event == "run started" else logging.INFO
        if "error" in details:
            level = logging.WARNING
        if log.isEnabledFor(level):  # `log.log` would be slower, since it searches the stack for its caller
            message = f"{event} {json.dumps(details)}"
            log.handle(log.makeRecord(log.name, level, "", 0, message, (), None, extra={"fields": fields}))
        if self._path is None:
            return
        line = json.dumps({"version": FORMAT_VERSION, "time": _timestamp(time.time()), **fields}) + "\n"
        try:  # opened each time, so that the file can be rotated by renaming it
            _append(self._path, line.encode())
        except OSError as error:
            log.error("the audit log cannot be written: %s", error.strerror)
            if vital:
                raise StorageError(f"The worker cannot write its audit log: {error.strerror}.") from None

    def record_refusal(self, what: str, error: MooseError, **details: Any) -> None:
        """Record that a request is refused, with the part of the error that other parties may see."""
        self.record(f"{what} refused", **details, error=type(error).__name__, reason=error.message)
