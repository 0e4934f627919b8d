"""One step of a fused graph: draws, and a call of the vector machine."""

from __future__ import annotations

from collections.abc import Sequence, Set

import numpy as np

from moose_runtime.backends.cpu.assembler import Assembler, Group
from moose_runtime.backends.cpu.operations import DRAW
from moose_runtime.kernels import machine, randomness
from moose_runtime.values import DTYPES, Array, Layout

CHUNK = 1 << 14  # elements that are drawn at once, and so are still in the cache when they are used


class Batch:
    """Any number of groups of at most a chunk's size, or one larger group."""

    def __init__(self, groups: Sequence[Group], kept: Set[int], begun: Set[int], layouts: Sequence[Layout]) -> None:
        """It stores only the results in `kept`. Those in `begun` are concatenations that an earlier batch made."""
        work = [each for group in groups for each in group]
        written = dict.fromkeys(each.out.base for each in work if each.out.base not in begun)
        draws = [each for each in work if each.opcode == DRAW]
        windows = {each.out.base: min(each.size, CHUNK) for each in draws if each.out.base not in kept}
        bases = (x.base for each in work for x in (*each.operands, each.out))
        self.position = work[0].out.base
        self.inputs = tuple(dict.fromkeys(base for base in bases if base not in written))
        self.results = tuple(base for base in written if base in kept)

        arrays = [*self.inputs, *self.results, *windows]
        numbers = {base: number for number, base in enumerate(arrays)}
        dtypes = {base: DTYPES[layouts[base].dtype] for base in (*self.inputs, *written)}
        itemsizes = {base: dtype.itemsize for base, dtype in dtypes.items()}
        self._size = max(each.size for each in work)
        self._new = [(windows.get(base, layouts[base].shape), dtypes[base]) for base in arrays[len(self.inputs) :]]
        self._draws = [
            (numbers[base], numbers[key.base], nonce, size * itemsizes[base], itemsizes[base], base not in windows)
            for _, nonce, (base, *_), (key,), size in draws
        ]
        self._code = Assembler(arrays, windows, itemsizes).code(groups)

    def __call__(self, *inputs: Array) -> list[Array]:
        arrays = [*map(np.ascontiguousarray, inputs), *[np.empty(shape, dtype) for shape, dtype in self._new]]
        identities = np.fromiter(map(id, arrays), np.int64, len(arrays))
        for first in range(0, self._size, CHUNK):
            for out, key, nonce, size, itemsize, is_whole in self._draws:
                start = first * itemsize
                chunk = arrays[out].data.cast("B")[start * is_whole :][: min(CHUNK * itemsize, size - start)]
                randomness.fill(chunk, arrays[key], nonce, start // randomness.BLOCK_BYTES)
            machine.run(self._code, identities, first, first + CHUNK)
        return arrays[len(inputs) : len(inputs) + len(self.results)]
