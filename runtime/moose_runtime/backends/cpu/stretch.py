"""The buffer allocator writes these steps. One makes a run's buffer, and the others are stretches of actions on it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from moose_runtime.graph import Instruction, as_stated
from moose_runtime.kernels import machine
from moose_runtime.kernels.randomness import BLOCK_BYTES, blocks_at, counters_for
from moose_runtime.values import Array, Layout, Shape

if TYPE_CHECKING:
    from moose_runtime.context import RunContext

ITEMSIZES = (1, 2, 4, 8, 16)

Place = tuple[Shape, np.dtype[Any], int, Shape | None]  # an array in the buffer, with its offset and strides in bytes


def _array_at(place: Place, buffer: Array) -> Array:
    shape, dtype, offset, strides = place
    return np.ndarray(shape, dtype, buffer, offset, strides)


class NewBuffer:
    """A step that returns a run's buffer, with the constants in it, and the `id`s by which the machine finds it."""

    def __init__(self, size: int) -> None:
        self.size, self._constants = size, bytearray()

    def add_constant(self, data: bytes) -> int:
        """Add a constant, and return the byte at which it starts."""
        start = len(self._constants)
        self._constants += data + bytes(-len(data) % BLOCK_BYTES)
        return start

    def __call__(self) -> list[Array]:
        buffer = np.empty(self.size + 1, np.uint8)  # so that an empty value at its end lies inside it
        buffer.data[: len(self._constants)] = self._constants
        return [buffer, np.array([id(buffer)] * len(ITEMSIZES), np.int64)]


class Draws(NamedTuple):
    """An action that makes all the random draws under one key, side by side, in one call of the cipher."""

    key: Place
    start: int
    counters: bytearray

    def add(self, draw: Instruction) -> int:
        """Add a draw, and return the byte at which it starts."""
        start = self.start + len(self.counters)
        self.counters.extend(counters_for(draw.attributes["nonce"], draw.layout.nbytes))
        return start

    def __call__(self, buffer: Array, context: RunContext) -> None:
        blocks = blocks_at(self.counters, _array_at(self.key, buffer))
        buffer.data[self.start : self.start + len(blocks)] = blocks


class KernelCall(NamedTuple):
    """An action that calls a kernel which cannot fail, and copies its result into the buffer."""

    instruction: Instruction
    kernel: Callable[..., Any]
    operands: list[Place]
    result: Place

    def __call__(self, buffer: Array, context: RunContext) -> None:
        value = self.kernel(*[_array_at(each, buffer) for each in self.operands], **self.instruction.attributes)
        _array_at(self.result, buffer)[...] = as_stated(value, self.instruction)


class Receive(NamedTuple):
    """An action that fills a span of the buffer with a peer's next bytes."""

    peer: str
    layout: Layout
    span: slice

    def __call__(self, buffer: Array, context: RunContext) -> None:
        buffer[self.span] = context.inboxes[self.peer].receive(self.layout)


class Send(NamedTuple):
    """An action that sends a span of the buffer to a peer, unless the run has been stopped."""

    peer: str
    span: slice

    def __call__(self, buffer: Array, context: RunContext) -> None:
        if context.error:
            raise context.error
        context.outboxes[self.peer].send([buffer[self.span]])


class Stretch:
    """A step that copies its inputs into the buffer, runs any number of rounds there, and returns views of it."""

    def __init__(self) -> None:
        self.inputs: dict[int, Place] = {}  # by the value's number
        self.actions: list[Draws | KernelCall | Receive | Send | Array] = []  # an array is code for the machine
        self.results: dict[int, Place] = {}

    def __call__(self, context: RunContext, buffer: Array, identities: Array, *inputs: Array) -> list[Array]:
        for value, place in zip(inputs, self.inputs.values(), strict=True):
            _array_at(place, buffer)[...] = value
        for action in self.actions:
            if isinstance(action, np.ndarray):
                machine.run(action, identities, 0, len(buffer))
            else:
                action(buffer, context)
        return [_array_at(place, buffer) for place in self.results.values()]
