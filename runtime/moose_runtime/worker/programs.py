"""The programs that a worker has checked, so that a repeated run needs only a digest."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from cachetools import LRUCache

from moose_runtime.errors import RefusedError
from moose_runtime.executor import Executor
from moose_runtime.graph import PhysicalGraph
from moose_runtime.program import open_graph
from moose_runtime.protos.worker_pb2 import Upload
from moose_runtime.worker.settings import Settings

_MOST_PROGRAMS = 128

# What Python's objects take, at the most: as decoded, as steps, and in the plan that fusion makes after the first run.
# An instruction is some twenty times as large in memory as it is encoded.
_PROGRAM_BYTES = 8 << 10
_INSTRUCTION_BYTES = 1 << 10
_INPUT_BYTES = 192
_ATTRIBUTE_BYTES = 192
_ITEM_BYTES = 48  # of a shape or another tuple
# A plan holds a second copy of constants, and the counters of draws. It does so for all of them if they are small on
# average, so that the graph may run in one buffer, and otherwise only for the small ones.
_PREPARED_KERNELS = ("constant", "zeros", "random.draw")
_SMALL_BYTES = 1 << 10


def _item_count(value: Any) -> int:
    """Count the items of a tuple and of the tuples within it."""
    return sum(1 + _item_count(item) for item in value) if isinstance(value, tuple) else 0


def held_bytes(graph: PhysicalGraph, encoded_bytes: int) -> int:
    """Return a bound on the memory that the graph's executor keeps between runs."""
    total = _PROGRAM_BYTES + encoded_bytes  # the encoded size stands for the constants and the strings
    for step in graph.instructions:
        items = len(step.layout.shape) + sum(map(_item_count, step.attributes.values()))
        total += _INSTRUCTION_BYTES + _INPUT_BYTES * len(step.inputs)
        total += _ATTRIBUTE_BYTES * len(step.attributes) + _ITEM_BYTES * items
    prepared = [step.layout.nbytes for step in graph.instructions if step.kernel in _PREPARED_KERNELS]
    if sum(prepared) > _SMALL_BYTES * len(graph.instructions):
        prepared = [size for size in prepared if size <= _SMALL_BYTES]
    return total + sum(prepared)


class ProgramCache:
    """A cache of executors by digest, which drops the least recently used.

    An executor that is larger than `most_bytes` counts as exactly that size, and so is kept alone.
    """

    def __init__(self, most_bytes: int = 256 << 20) -> None:
        self._entries = LRUCache[bytes, tuple[Executor, int]](most_bytes, lambda entry: min(entry[1], most_bytes))
        self._lock = threading.Lock()

    def get(self, digest: bytes) -> Executor | None:
        with self._lock:
            entry = self._entries.get(digest)
        return entry[0] if entry else None

    def open(self, digest: bytes, upload: Upload, settings: Settings, read: Callable[[int], bytes]) -> Executor:
        """Check and keep a program that a caller sends. `read(size)` returns that many bytes of its graph."""
        most = settings.limits.program_mb
        if upload.graph_size > most << 20:
            raise RefusedError(f"The graph has {upload.graph_size} bytes, and the limit is {most} MB.")
        data = read(upload.graph_size)
        executor = Executor(open_graph(digest, upload.manifest, settings.name, data))
        self.add(digest, executor, len(data))
        return executor

    def add(self, digest: bytes, executor: Executor, encoded_bytes: int) -> None:
        """Keep an executor, whose graph has `encoded_bytes` as protobuf."""
        size = held_bytes(executor.graph, encoded_bytes)
        with self._lock:
            self._entries[digest] = executor, size
            if len(self._entries) > _MOST_PROGRAMS:
                self._entries.popitem()
