"""The plan for a graph of small arrays, on which Python's time for each array would outweigh the work.

Values have fixed places in one buffer, which is new in each run and in which nothing is written twice. A round is then
one read from each peer, one call of the machine, which allocates nothing, and one write to each peer.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import count

from moose_runtime import kernels
from moose_runtime.backends.cpu.assembler import Assembler
from moose_runtime.backends.cpu.operations import COPY, DRAW, NONZERO, Work, as_view, as_work
from moose_runtime.backends.cpu.stretch import ITEMSIZES, KernelCall, Opening, Read, Streams, Stretch, Write, place
from moose_runtime.backends.cpu.views import StridedView
from moose_runtime.graph import NOTHING, Instruction
from moose_runtime.kernels.randomness import BLOCK_BYTES
from moose_runtime.values import DTYPES, Layout, normalised

MOST_BYTES = 4 << 20  # of all values and messages together
MOST_MEAN_BYTES = 1 << 10  # beyond which the registers of a batch save more than this plan does

_CONSTANTS = ("constant", "zeros")
# Kernels that no value can make fail. They need no step of their own, by which an error would name its line.
_INFALLIBLE = ("ring.", "bits.", "lookup.point", "lookup.answer", "random.key", "gather")


def is_small(instructions: Sequence[Instruction]) -> bool:
    sizes = [step.layout.nbytes for step in instructions]
    sent = sum(sizes[index] for step in instructions if step.kernel == "send" for index in step.inputs)
    return sum(sizes) + sent <= min(MOST_BYTES, MOST_MEAN_BYTES * len(sizes))


def _blocks(size: int) -> int:
    return -(-size // BLOCK_BYTES)


def _constant(step: Instruction) -> bytes:
    return bytes(step.layout.nbytes) if step.kernel == "zeros" else normalised(step.attributes["value"]).tobytes()


def _octets(start: int, size: int) -> StridedView:
    return StridedView(1, start, (size,), None)


class _CompactPlanner:
    """Reading and the machine's work are put off until a send, a save or a kernel needs them.

    A view's base is its item size here, since the machine sees the buffer as an array of each size.
    """

    def __init__(self, instructions: Sequence[Instruction]) -> None:
        self._instructions, self._names = instructions, count(len(instructions))
        room = sum(_blocks(step.layout.nbytes) * BLOCK_BYTES for step in instructions if step.kernel in _CONSTANTS)
        self._opening = Opening(next(self._names), next(self._names), room)
        self.steps: list[tuple[int, Instruction] | Opening | Stretch] = [self._opening]
        self._stretch = Stretch(self._opening)  # which is not yet among them
        self._views: dict[int, StridedView] = {}  # of the values that have a place
        self._arrays: set[int] = set()  # the values that the executor gets as arrays
        self._pending: set[int] = set()  # and those that the stretch's actions do not yet write
        self._work: list[Work] = []
        self._unread: dict[str, int] = {}  # by peer, where the bytes go that no action reads yet
        self._streams: dict[int, Streams] = {}  # by key
        incoming, self._drawn = Counter[str](), Counter[tuple[int, ...]]()
        for step in instructions:
            if step.kernel == "receive":
                incoming[step.attributes["peer"]] += step.layout.nbytes
            elif step.kernel == "random.draw":
                self._drawn[step.inputs] += _blocks(step.layout.nbytes) * BLOCK_BYTES
        # All that a peer sends lies in a row. This is where its next byte goes.
        self._heard = {peer: self._reserve(Layout("uint8", (size,))).offset for peer, size in incoming.items()}
        for position, step in enumerate(instructions):
            self._add(position, step)
        self._catch_up()
        self._end_stretch()

    def _reserve(self, layout: Layout) -> StridedView:
        start, itemsize = self._opening.size, DTYPES[layout.dtype].itemsize
        self._opening.size += _blocks(layout.nbytes) * BLOCK_BYTES
        return StridedView(itemsize, start // itemsize, layout.shape, None)

    def _view(self, index: int) -> StridedView:
        """A kernel's result is copied into the buffer once the machine needs it."""
        if index not in self._views:
            layout = self._instructions[index].layout
            self._views[index] = self._reserve(layout)
            self._stretch.taken[index] = place(self._views[index], layout.dtype)
        return self._views[index]

    def _copy(self, target: int, source: int, size: int, opcode: int = COPY) -> None:
        """Byte by byte, since the values in a message are not aligned."""
        self._work.append(Work(opcode, 0, _octets(target, size), (_octets(source, size),), size))

    def _add(self, position: int, step: Instruction) -> None:
        before = len(self._work)
        if step.kernel == "send":
            self._views[position] = self._reserve(NOTHING)
            self._send(step)
        elif 0 in step.layout.shape or not (view := self._in_buffer(step)):
            self._call(position, step)
        else:
            self._views[position] = view
            if len(self._work) > before or not self._pending.isdisjoint(step.inputs):
                self._pending.add(position)

    def _in_buffer(self, step: Instruction) -> StridedView | None:
        """Where the result will be, unless it needs a step of its own."""
        if step.kernel in _CONSTANTS:
            start, itemsize = self._opening.add_constant(_constant(step)), DTYPES[step.layout.dtype].itemsize
            return StridedView(itemsize, start // itemsize, step.layout.shape, None)
        if step.kernel == "receive":
            return self._receive(step)
        layouts = [self._instructions[index].layout for index in step.inputs]
        trial = [self._views.get(i) or StridedView(0, 0, self._instructions[i].layout.shape, None) for i in step.inputs]
        if as_view(step, trial):
            return as_view(step, [*map(self._view, step.inputs)])
        if not (work := as_work(step, StridedView(0, 0, step.layout.shape, None), trial, layouts)):
            return self._inner_call(step) if step.kernel.startswith(_INFALLIBLE) else None
        if work[0].opcode == DRAW:
            return self._draw(step, work[0].number)
        self._work += as_work(step, own := self._reserve(step.layout), [*map(self._view, step.inputs)], layouts)
        return own

    def _inner_call(self, step: Instruction) -> StridedView:
        inputs = [place(self._view(index), self._instructions[index].layout.dtype) for index in step.inputs]
        self._settle(step.inputs)
        result = place(own := self._reserve(step.layout), step.layout.dtype)
        self._stretch.actions.append(KernelCall(step, kernels.load()[step.kernel].run, inputs, result))
        return own

    def _receive(self, step: Instruction) -> StridedView:
        peer, own = step.attributes["peer"], self._reserve(step.layout)
        self._unread.setdefault(peer, start := self._heard[peer])
        self._copy(own.offset * own.base, start, step.layout.nbytes, NONZERO if step.layout.dtype == "bool" else COPY)
        self._heard[peer] += step.layout.nbytes
        return own

    def _draw(self, step: Instruction, nonce: int) -> StridedView:
        """The first draw under a key makes all of them."""
        (key,), itemsize = step.inputs, DTYPES[step.layout.dtype].itemsize
        if key not in self._streams:
            source, room = place(self._view(key), "uint8"), self._reserve(Layout("uint8", (self._drawn[step.inputs],)))
            self._settle(step.inputs)
            self._streams[key] = Streams(source, room.offset, bytearray())
            self._stretch.actions.append(self._streams[key])
        start = self._streams[key].add(nonce, step.layout.nbytes)
        return StridedView(itemsize, start // itemsize, step.layout.shape, None)

    def _send(self, step: Instruction) -> None:
        layouts = [self._instructions[index].layout for index in step.inputs]
        if not (size := sum(each.nbytes for each in layouts)):
            return
        start = (message := self._reserve(Layout("uint8", (size,)))).offset
        for x, layout in zip(map(self._view, step.inputs), layouts, strict=True):
            if x.strides is not None:
                self._work.append(Work(COPY, 0, dense := self._reserve(layout), (x,), math.prod(x.shape)))
                x = dense
            self._copy(start, x.offset * x.base, layout.nbytes)
            start += layout.nbytes
        self._catch_up()
        self._stretch.actions.append(Write(step.attributes["peer"], slice(message.offset, start)))

    def _call(self, position: int, step: Instruction) -> None:
        missing = [index for index in dict.fromkeys(step.inputs) if index not in self._arrays]
        for index in missing:
            self._stretch.given[index] = place(self._views[index], self._instructions[index].layout.dtype)
        if step.kernel.startswith("save"):  # only once the rest of the host's work has succeeded
            self._catch_up()
        self._settle(missing)
        self._end_stretch()
        self._arrays.update([*missing, position])
        self.steps.append((position, step))

    def _settle(self, needed: Iterable[int]) -> None:
        if not self._pending.isdisjoint(needed):
            self._catch_up()

    def _catch_up(self) -> None:
        for peer, start in self._unread.items():
            where = slice(start, self._heard[peer])
            self._stretch.actions.append(Read(peer, Layout("uint8", (where.stop - start,)), where))
        if groups := [[work] for work in self._work if work.size]:
            self._stretch.actions.append(Assembler(ITEMSIZES, (), {size: size for size in ITEMSIZES}).code(groups))
        self._pending, self._work, self._unread = set(), [], {}

    def _end_stretch(self) -> None:
        if self._stretch.actions or self._stretch.given:
            self.steps.append(self._stretch)
            self._stretch = Stretch(self._opening)


def plan(instructions: Sequence[Instruction]) -> list[tuple[int, Instruction] | Opening | Stretch]:
    """The instructions that are left are numbered by their positions, and new ones from the graph's length on."""
    return _CompactPlanner(instructions).steps
