"""The programs that a worker has checked, so that a repeated run needs only a digest."""

from __future__ import annotations

import threading

from moose_runtime.executor import Executor

_MOST_PROGRAMS = 128
_MOST_BYTES = 256 << 20


class ProgramCache:
    """Drops the least recently used, but always keeps the newest."""

    def __init__(self) -> None:
        self._entries: dict[bytes, tuple[Executor, int]] = {}
        self._lock = threading.Lock()

    def get(self, digest: bytes) -> Executor | None:
        with self._lock:
            if (entry := self._entries.pop(digest, None)) is None:
                return None
            self._entries[digest] = entry
            return entry[0]

    def add(self, digest: bytes, executor: Executor, size: int) -> None:
        with self._lock:
            entries = self._entries
            while entries and (
                len(entries) >= _MOST_PROGRAMS or size + sum(held for _, held in entries.values()) > _MOST_BYTES
            ):
                del entries[next(iter(entries))]
            entries[digest] = executor, size
