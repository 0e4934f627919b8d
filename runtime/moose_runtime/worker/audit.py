"""Who asked for what: a line of JSON for each event, in the log and in the audit file. It holds no value."""

from __future__ import annotations

import json
import logging
import os
import time
from functools import lru_cache
from pathlib import Path
from typing import Any

from moose_runtime.errors import StorageError

FORMAT_VERSION = 1

log = logging.getLogger("moose")


@lru_cache(1)
def _second(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


def _time(seconds: float) -> str:
    return f"{_second(int(seconds))}.{int(seconds % 1 * 1000):03}+00:00"


def _append(path: Path, data: bytes) -> None:
    """By three system calls, where a file object makes eight."""
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    try:
        while data:
            data = data[os.write(descriptor, data) :]
    finally:
        os.close(descriptor)


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", None) or {"message": record.getMessage()}
        return json.dumps({"time": _time(record.created), "level": record.levelname.lower(), **fields})


class Audit:
    def __init__(self, host: str, path: Path | None) -> None:
        self._host, self._path = host, path

    def record(self, event: str, *, vital: bool = False, **details: Any) -> None:
        """What a `vital` event announces must not go ahead unrecorded, so failing to write it is an error."""
        details = {name: value for name, value in details.items() if value not in ("", None)}
        fields = {"host": self._host, "event": event, **details}
        level = logging.WARNING if "error" in details else logging.DEBUG if event == "run started" else logging.INFO
        if log.isEnabledFor(level):  # and not by `log.log`, which would search the stack for its caller
            message = f"{event} {json.dumps(details)}"
            log.handle(log.makeRecord(log.name, level, "", 0, message, (), None, extra={"fields": fields}))
        if self._path is None:
            return
        line = json.dumps({"version": FORMAT_VERSION, "time": _time(time.time()), **fields}) + "\n"
        try:  # opened each time, so that the file can be rotated by renaming it
            _append(self._path, line.encode())
        except OSError as error:
            log.error("the audit log cannot be written: %s", error.strerror)
            if vital:
                raise StorageError(f"The worker cannot write its audit log: {error.strerror}.") from None
