"""The steps of a compact plan, which work on one buffer."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from moose_runtime.backends.cpu.views import StridedView
from moose_runtime.backends.interface import CONTEXT
from moose_runtime.graph import Instruction, as_stated
from moose_runtime.kernels import machine
from moose_runtime.kernels.randomness import BLOCK_BYTES, blocks_at, counters_for
from moose_runtime.values import DTYPES, Array, Layout, Shape

if TYPE_CHECKING:
    from moose_runtime.context import RunContext

ITEMSIZES = (1, 2, 4, 8, 16)

Place = tuple[Shape, np.dtype[Any], int, Shape | None]  # with the offset and the strides in bytes


def place(x: StridedView, dtype: str) -> Place:
    return x.shape, DTYPES[dtype], x.offset * x.base, x.strides and tuple(stride * x.base for stride in x.strides)


def _at(where: Place, buffer: Array) -> Array:
    shape, dtype, offset, strides = where
    return np.ndarray(shape, dtype, buffer, offset, strides)


class Opening:
    """Makes a run's buffer, which begins with the constants, and the list by which the machine finds it."""

    position, inputs = 0, ()

    def __init__(self, buffer: int, identities: int, size: int) -> None:
        self.results, self.size = (buffer, identities), size
        self._constants = bytearray()

    def add_constant(self, data: bytes) -> int:
        """Returns the byte at which it starts."""
        start = len(self._constants)
        self._constants += data + bytes(-len(data) % BLOCK_BYTES)
        return start

    def __call__(self) -> list[Array]:
        buffer = np.empty(self.size + 1, np.uint8)  # so that an empty value at its end lies inside it
        buffer.data[: len(self._constants)] = self._constants
        return [buffer, np.array([id(buffer)] * len(ITEMSIZES), np.int64)]


class Streams(NamedTuple):
    """All the draws under one key, side by side."""

    key: Place
    start: int
    counters: bytearray

    def add(self, nonce: int, size: int) -> int:
        """Returns the byte at which the draw starts."""
        start = self.start + len(self.counters)
        self.counters.extend(counters_for(nonce, size))
        return start

    def __call__(self, buffer: Array, context: RunContext) -> None:
        buffer.data[self.start : self.start + len(self.counters)] = blocks_at(self.counters, _at(self.key, buffer))


class KernelCall(NamedTuple):
    step: Instruction
    kernel: Callable[..., Any]
    inputs: list[Place]
    result: Place

    def __call__(self, buffer: Array, context: RunContext) -> None:
        value = self.kernel(*[_at(each, buffer) for each in self.inputs], **self.step.attributes)
        _at(self.result, buffer)[...] = as_stated(value, self.step)


class Read(NamedTuple):
    peer: str
    layout: Layout
    where: slice

    def __call__(self, buffer: Array, context: RunContext) -> None:
        buffer[self.where] = context.inboxes[self.peer].receive(self.layout)


class Write(NamedTuple):
    peer: str
    where: slice

    def __call__(self, buffer: Array, context: RunContext) -> None:
        if context.error:
            raise context.error
        context.outboxes[self.peer].send([buffer[self.where]])


class Stretch:
    """Copies its inputs into the buffer, goes through any number of rounds there, and gives views of it."""

    position = 0

    def __init__(self, opening: Opening) -> None:
        self._opening = opening
        self.taken: dict[int, Place] = {}  # by value
        self.actions: list[Streams | KernelCall | Read | Write | Array] = []  # an array is code for the machine
        self.given: dict[int, Place] = {}

    @property
    def inputs(self) -> tuple[int, ...]:
        return CONTEXT, *self._opening.results, *self.taken

    @property
    def results(self) -> tuple[int, ...]:
        return tuple(self.given)

    def __call__(self, context: RunContext, buffer: Array, identities: Array, *inputs: Array) -> list[Array]:
        for value, where in zip(inputs, self.taken.values(), strict=True):
            _at(where, buffer)[...] = value
        for action in self.actions:
            if isinstance(action, np.ndarray):
                machine.run(action, identities, 0, len(buffer))
            else:
                action(buffer, context)
        return [_at(where, buffer) for where in self.given.values()]
