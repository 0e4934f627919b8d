"""The array allocator writes these steps: calls of the vector machine, and pools of small random draws."""

from __future__ import annotations

from collections.abc import Sequence, Set

import numpy as np

from moose_runtime.backends.cpu.assembler import Assembler, Group
from moose_runtime.backends.cpu.operations import DRAW
from moose_runtime.kernels import machine, randomness
from moose_runtime.values import DTYPES, Array, Layout

_POOL_BYTES = 1 << 15


class Batch:
    """A step that has the machine run any number of groups of at most a chunk's size, or one larger group.

    It returns only the results in `stored`. Those in `begun` are concatenations that an earlier batch has allocated.
    Masks are drawn a chunk at a time, just before their use. A mask that is not stored needs only a window, which is
    an array that holds one chunk after another.
    """

    def __init__(
        self, groups: Sequence[Group], stored: Set[int], begun: Set[int], layouts: Sequence[Layout], chunk_size: int
    ) -> None:
        work = [each for group in groups for each in group]
        written = dict.fromkeys(each.out.base for each in work if each.out.base not in begun)
        draws = [each for each in work if each.opcode == DRAW]
        windows = {each.out.base: min(each.size, chunk_size) for each in draws if each.out.base not in stored}
        bases = (x.base for each in work for x in (*each.operands, each.out))
        self.inputs = tuple(dict.fromkeys(base for base in bases if base not in written))
        self.results = tuple(base for base in written if base in stored)

        arrays = [*self.inputs, *self.results, *windows]
        numbers = {base: number for number, base in enumerate(arrays)}
        dtypes = {base: DTYPES[layouts[base].dtype] for base in (*self.inputs, *written)}
        itemsizes = {base: dtype.itemsize for base, dtype in dtypes.items()}
        self._size, self._chunk_size = max(each.size for each in work), chunk_size
        self._new = [(windows.get(base, layouts[base].shape), dtypes[base]) for base in arrays[len(self.inputs) :]]
        self._draws = [
            (numbers[base], numbers[key.base], nonce, size * itemsizes[base], itemsizes[base], base in windows)
            for _, nonce, (base, *_), (key,), size in draws
        ]
        self._code = Assembler(arrays, windows, itemsizes).code(groups)

    def __call__(self, *inputs: Array) -> list[Array]:
        arrays = [*map(np.ascontiguousarray, inputs), *[np.empty(shape, dtype) for shape, dtype in self._new]]
        identities, chunk_size = np.fromiter(map(id, arrays), np.int64, len(arrays)), self._chunk_size
        for first in range(0, self._size, chunk_size):
            for out, key, nonce, nbytes, itemsize, is_window in self._draws:
                start = first * itemsize
                room = arrays[out].data.cast("B")[0 if is_window else start :]
                chunk = room[: min(chunk_size * itemsize, nbytes - start)]
                randomness.fill(chunk, arrays[key], nonce, start // randomness.BLOCK_BYTES)
            machine.run(self._code, identities, first, first + chunk_size)
        return arrays[len(inputs) : len(inputs) + len(self.results)]


class DrawPool:
    """A step that makes many small draws of one dtype side by side, since starting the cipher costs more than one."""

    def __init__(self, dtype: str) -> None:
        self._dtype, self._counters = DTYPES[dtype], bytearray()

    @property
    def is_full(self) -> bool:
        return len(self._counters) >= _POOL_BYTES

    def add(self, nonce: int, layout: Layout) -> int:
        """Add a draw, and return the element at which it starts."""
        start = len(self._counters)
        self._counters += randomness.counters_for(nonce, layout.nbytes)
        return start // self._dtype.itemsize

    def __call__(self, key: Array) -> list[Array]:
        return [np.frombuffer(randomness.blocks_at(self._counters, key), self._dtype)]
