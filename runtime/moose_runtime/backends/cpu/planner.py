"""The planner, which decides what the vector machine does for each instruction, and when.

An instruction becomes one of three things. A slice, a transpose or a broadcast is a view, which only changes addresses.
Elementwise arithmetic and copies are work for the machine, which is put off until something else needs a result of it,
so that one call does as much as possible. Anything else is a call of its own kernel.

Where values live is left to an `Allocator`, which also writes the steps.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

from moose_runtime.backends.cpu.operations import COPY, VIEW_RULES, Work, arithmetic_of, concatenation
from moose_runtime.backends.cpu.views import StridedView
from moose_runtime.backends.interface import PlanStep
from moose_runtime.graph import Instruction


class Allocator(ABC):
    """The memory of one plan. The planner names each instruction, and its result, by its position in the graph."""

    @abstractmethod
    def locate(self, position: int) -> StridedView:
        """Return where the machine finds an earlier result."""

    @abstractmethod
    def allocate(self, position: int) -> StridedView:
        """Return a new place for a result that the machine will write."""

    @abstractmethod
    def alias(self, position: int, view: StridedView) -> None:
        """Record that a result is a view of memory that has a place already."""

    @abstractmethod
    def absorb(self, position: int) -> list[Work] | None:
        """Take over an instruction that needs no call in this memory, and return the work it leaves. Or return None."""

    @abstractmethod
    def call(self, position: int) -> None:
        """Add a call of an instruction that the machine cannot do. Its operands are written by now."""

    @abstractmethod
    def flush(self, work: Sequence[Work], position: int) -> None:
        """Add steps that do the work which was put off. The instructions from `position` on are yet to be planned."""

    @abstractmethod
    def must_flush_after(self, position: int, work: Sequence[Work]) -> bool:
        """Take note of the work that an instruction has added, and say whether all that is pending must be done now."""

    def must_flush_before(self, position: int) -> bool:
        """Say whether a call must wait for all pending work, and not only for its operands."""
        return False

    @abstractmethod
    def finish(self) -> list[PlanStep]:
        """Return the steps, after the last flush."""


def plan(instructions: Sequence[Instruction], allocator: Allocator) -> list[PlanStep]:
    """Return the steps that run the instructions in the allocator's memory."""
    pending: list[Work] = []
    unwritten: set[int] = set()  # the results of the pending work, and views of them

    def flush(position: int) -> None:
        allocator.flush(pending, position)
        pending.clear()
        unwritten.clear()

    for position, instruction in enumerate(instructions):
        work = allocator.absorb(position)
        if work is None and 0 not in instruction.layout.shape:
            work = _as_work(position, instructions, allocator)
        if work is None:
            if not unwritten.isdisjoint(instruction.inputs) or allocator.must_flush_before(position):
                flush(position)
            allocator.call(position)
        elif work or not unwritten.isdisjoint(instruction.inputs):
            pending += work
            unwritten.add(position)
        if allocator.must_flush_after(position, work or ()):
            flush(position + 1)
    flush(len(instructions))
    return allocator.finish()


def _as_work(position: int, instructions: Sequence[Instruction], allocator: Allocator) -> list[Work] | None:
    """Place a result that is not empty, and return the passes that write it, which are none for a view.

    Return None if the machine cannot compute it.
    """
    kernel, inputs, attributes, (_, shape), _ = instruction = instructions[position]
    if arithmetic := arithmetic_of(instruction, instructions):
        out = allocator.allocate(position)
        operands = tuple(allocator.locate(index).broadcast_to(shape) for index in inputs)
        return [Work(*arithmetic, out, operands, math.prod(shape))]
    if kernel == "concatenate":
        return concatenation(allocator.allocate(position), [*map(allocator.locate, inputs)], **attributes)
    if kernel not in VIEW_RULES:
        return None
    operand = allocator.locate(inputs[0])
    if view := VIEW_RULES[kernel](operand, **attributes):
        allocator.alias(position, view)
        return []
    return [Work(COPY, 0, allocator.allocate(position), (operand,), math.prod(shape))]
