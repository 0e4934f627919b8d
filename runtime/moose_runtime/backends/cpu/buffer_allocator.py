"""The allocator for small arrays, on which Python's time for each array would outweigh the work.

Values have fixed places in one buffer, which is new in each run and in which nothing is written twice. A round is then
one read from each peer, one call of the machine, which allocates nothing, and one write to each peer. A view's base is
its item size, since the machine sees the buffer as an array of each size.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from moose_runtime.backends.cpu.assembler import Assembler
from moose_runtime.backends.cpu.operations import COPY, NONZERO, Work
from moose_runtime.backends.cpu.planner import Allocator
from moose_runtime.backends.cpu.stretch import ITEMSIZES, Draws, KernelCall, NewBuffer, Place, Receive, Send, Stretch
from moose_runtime.backends.cpu.views import StridedView
from moose_runtime.backends.interface import CONTEXT, Definitions, PlanStep, kernel_step
from moose_runtime.graph import Instruction
from moose_runtime.kernels.randomness import BLOCK_BYTES
from moose_runtime.kernels.table import KernelTrait, names_with
from moose_runtime.values import DTYPES, Layout


def _padded(size: int) -> int:
    """Round a number of bytes up to whole blocks of the cipher, which aligns every dtype too."""
    return size + -size % BLOCK_BYTES


def _view_at(start: int, layout: Layout) -> StridedView:
    """Return the view of an array that lies in the buffer from the byte `start` on."""
    itemsize = DTYPES[layout.dtype].itemsize
    return StridedView(itemsize, start // itemsize, layout.shape, None)


def _byte_copy(target: int, source: int, size: int, opcode: int = COPY) -> Work:
    """Return work that copies byte by byte, since the values in a message are not aligned."""
    return Work(opcode, 0, StridedView(1, target, (size,), None), (StridedView(1, source, (size,), None),), size)


class BufferAllocator(Allocator):
    """An allocator that keeps values and messages in one buffer. Receiving is put off along with the machine's work."""

    def __init__(self, instructions: Sequence[Instruction], definitions: Definitions) -> None:
        self._instructions, self._definitions = instructions, definitions
        self._constants = names_with(KernelTrait.CONSTANT, definitions)
        constant_bytes, incoming_bytes, self._drawn_bytes = 0, Counter[str](), Counter[int]()
        for kernel, inputs, attributes, layout, _ in instructions:
            if kernel in self._constants:
                constant_bytes += _padded(layout.nbytes)
            elif kernel == "receive":
                incoming_bytes[attributes["peer"]] += layout.nbytes
            elif kernel == "random.draw":
                self._drawn_bytes[inputs[0]] += _padded(layout.nbytes)
        self._buffer = NewBuffer(constant_bytes)
        self._buffer_values = len(instructions), len(instructions) + 1  # the numbers of its two results
        self._steps = [PlanStep(instructions[0], self._buffer, (), self._buffer_values)]
        self._stretch = Stretch()  # which is not yet among the steps
        self._views: dict[int, StridedView] = {}  # of the results that have a place in the buffer
        self._arrays: set[int] = set()  # the results that the executor holds as arrays
        self._draws: dict[int, Draws] = {}  # by key
        # All that a peer sends lies in a row. These say where its next byte goes, and its first byte not yet received.
        self._next_incoming = {peer: self._reserve(size) for peer, size in incoming_bytes.items()}
        self._first_unreceived: dict[str, int] = {}
        self._unsent: Send | None = None  # a message that the pending work puts together

    def _reserve(self, size: int) -> int:
        """Add room for `size` bytes to the buffer, and return where it starts."""
        start = self._buffer.size
        self._buffer.size += _padded(size)
        return start

    def _place(self, position: int) -> Place:
        """Return where a result lies, in the terms in which NumPy describes a view."""
        size, offset, shape, strides = self.locate(position)
        dtype = DTYPES[self._instructions[position].layout.dtype]
        return shape, dtype, offset * size, strides and tuple(stride * size for stride in strides)

    def locate(self, position: int) -> StridedView:
        if position not in self._views:  # a step's result is copied into the buffer once it is needed there
            self.allocate(position)
            self._stretch.inputs[position] = self._place(position)
        return self._views[position]

    def allocate(self, position: int) -> StridedView:
        layout = self._instructions[position].layout
        view = self._views[position] = _view_at(self._reserve(layout.nbytes), layout)
        return view

    def alias(self, position: int, view: StridedView) -> None:
        self._views[position] = view

    def absorb(self, position: int) -> list[Work] | None:
        kernel, inputs, attributes, layout, _ = self._instructions[position]
        if kernel == "send":
            self.allocate(position)
            return self._send(inputs, attributes["peer"])
        if kernel == "receive" and layout.nbytes:
            return self._receive(self.allocate(position), layout, attributes["peer"])
        if kernel in self._constants and layout.nbytes:
            start = self._buffer.add_constant(self._definitions[kernel].run(**attributes).tobytes())
            self.alias(position, _view_at(start, layout))
            return []
        return None

    def _receive(self, out: StridedView, layout: Layout, peer: str) -> list[Work]:
        """Return the work that takes one value out of a peer's bytes."""
        start = self._next_incoming[peer]
        self._first_unreceived.setdefault(peer, start)
        self._next_incoming[peer] += layout.nbytes
        return [_byte_copy(out.offset * out.base, start, layout.nbytes, NONZERO if layout.dtype == "bool" else COPY)]

    def _send(self, inputs: Sequence[int], peer: str) -> list[Work]:
        """Return the work that puts a message together. The flush that follows sends it."""
        layouts = [self._instructions[index].layout for index in inputs]
        if not (size := sum(each.nbytes for each in layouts)):
            return []
        start, work = self._reserve(size), []
        self._unsent = Send(peer, slice(start, start + size))
        for x, layout in zip(map(self.locate, inputs), layouts, strict=True):
            if x.strides is not None:
                dense = _view_at(self._reserve(layout.nbytes), layout)
                work.append(Work(COPY, 0, dense, (x,), math.prod(x.shape)))
                x = dense
            work.append(_byte_copy(start, x.offset * x.base, layout.nbytes))
            start += layout.nbytes
        return work

    def call(self, position: int) -> None:
        kernel, inputs, _, layout, _ = instruction = self._instructions[position]
        definition = self._definitions[kernel]
        if kernel == "random.draw" and layout.nbytes:
            self.alias(position, _view_at(self._draws_under(inputs[0]).add(instruction), layout))
        elif KernelTrait.INFALLIBLE in definition.traits and layout.nbytes:
            operands = [self._place(index) for index in inputs]
            self.allocate(position)
            self._stretch.actions.append(KernelCall(instruction, definition.run, operands, self._place(position)))
        else:  # it needs a step of its own, so that an error can name its line
            self._stretch.results.update((index, self._place(index)) for index in inputs if index not in self._arrays)
            self._arrays.update(inputs, [position])
            self._end_stretch()
            self._steps.append(kernel_step(position, instruction, self._definitions))

    def _draws_under(self, key: int) -> Draws:
        """Return the action that makes all the draws under a key, which takes the place of the first of them."""
        if key not in self._draws:
            self._draws[key] = Draws(self._place(key), self._reserve(self._drawn_bytes[key]), bytearray())
            self._stretch.actions.append(self._draws[key])
        return self._draws[key]

    def must_flush_before(self, position: int) -> bool:
        # Nothing may be saved if an earlier message never comes.
        return KernelTrait.SAVES in self._definitions[self._instructions[position].kernel].traits

    def must_flush_after(self, position: int, work: Sequence[Work]) -> bool:
        return self._unsent is not None

    def flush(self, work: Sequence[Work], position: int) -> None:
        actions = self._stretch.actions
        for peer, start in self._first_unreceived.items():
            stop = self._next_incoming[peer]
            actions.append(Receive(peer, Layout("uint8", (stop - start,)), slice(start, stop)))
        if groups := [[each] for each in work if each.size]:
            actions.append(Assembler(ITEMSIZES, (), {size: size for size in ITEMSIZES}).code(groups))
        if self._unsent:
            actions.append(self._unsent)
        self._first_unreceived, self._unsent = {}, None

    def _end_stretch(self) -> None:
        stretch = self._stretch
        if stretch.actions or stretch.results:
            inputs = CONTEXT, *self._buffer_values, *stretch.inputs
            self._steps.append(PlanStep(self._instructions[0], stretch, inputs, tuple(stretch.results)))
            self._stretch = Stretch()

    def finish(self) -> list[PlanStep]:
        self._end_stretch()
        return self._steps
