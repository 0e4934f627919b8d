"""Many small draws in one call of the cipher, which takes longer to start than they do."""

from __future__ import annotations

import numpy as np

from moose_runtime.kernels.randomness import blocks_at, counters_for
from moose_runtime.values import DTYPES, Array, Layout

MOST_POOLED_BYTES = 1 << 10  # of one draw
_POOL_BYTES = 1 << 15


class Pool:
    """Draws of one dtype under one key, side by side in the value `result`."""

    def __init__(self, position: int, key: int, result: int, dtype: str) -> None:
        self.position, self.inputs, self.results = position, (key,), (result,)
        self._dtype = DTYPES[dtype]
        self._counters = bytearray()

    @property
    def is_full(self) -> bool:
        return len(self._counters) >= _POOL_BYTES

    def add(self, nonce: int, layout: Layout) -> int:
        """Returns the element at which the draw starts."""
        start = len(self._counters)
        self._counters += counters_for(nonce, layout.nbytes)
        return start // self._dtype.itemsize

    def __call__(self, key: Array) -> list[Array]:
        return [np.frombuffer(blocks_at(self._counters, key), self._dtype)]
