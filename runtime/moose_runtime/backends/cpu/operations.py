"""This module says which kernels the vector machine can stand in for, and what it does for each.

The machine checks no address. It relies on `check_layouts`, by which every layout follows from its operands'.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from moose_runtime.backends.cpu.views import StridedView
from moose_runtime.graph import Instruction
from moose_runtime.kernels.machine_loops import OPCODES, MachineOperation
from moose_runtime.values import DTYPES

DRAW, COPY = -10, -11  # beside the machine's own opcodes
NONZERO = OPCODES[MachineOperation("nonzero", 1, 1)]  # from bytes to booleans

# Each rule takes the operand and the kernel's attributes. It returns the result, or None if that takes a copy.
VIEW_RULES: dict[str, Callable[..., StridedView | None]] = {
    "slice": StridedView.slice,
    "transpose": StridedView.transpose,
    "broadcast_to": StridedView.broadcast_to,
    "reshape": StridedView.reshape,
    "view": lambda x, dtype: x,  # to any dtype but bool, which is arithmetic
}

_MACHINE_NAMES = {
    "ring.add": "add",
    "ring.subtract": "sub",
    "ring.multiply": "mul",
    "ring.negate": "neg",
    "ring.shift_left": "shl",
    "ring.shift_right": "lshr",
    "bits.xor": "xor",
    "bits.and": "and_",
}


class Work(NamedTuple):
    """One pass that writes `size` elements: all of an instruction's result, or a piece of a concatenation."""

    opcode: int
    immediate: int  # the bits of a shift, or a draw's nonce
    out: StridedView
    operands: tuple[StridedView, ...]  # a draw's one operand is its key
    size: int


def arithmetic_of(instruction: Instruction, graph: Sequence[Instruction]) -> tuple[int, int] | None:
    """Return the opcode and the bits of a shift, if the instruction is an elementwise one that the machine has."""
    kernel, inputs, attributes, (dtype, _), _ = instruction
    size, signed = DTYPES[dtype].itemsize, attributes.get("signed")
    if kernel in _MACHINE_NAMES and (bits := attributes.get("bits", 0)) < 8 * size:
        return OPCODES[MachineOperation("ashr" if signed else _MACHINE_NAMES[kernel], size, size)], bits
    if kernel == "ring.resize" and (source := DTYPES[graph[inputs[0]].layout.dtype].itemsize) != size:
        extension = "sext" if signed else "zext"
        return OPCODES[MachineOperation("trunc" if size < source else extension, size, source)], 0
    if kernel == "view" and dtype == "bool":
        return NONZERO, 0
    return None


def concatenation(out: StridedView, operands: Sequence[StridedView], axis: int) -> list[Work]:
    """Return the passes that copy each operand into its part of `out`."""
    start, pieces = 0, []
    for x in operands:
        if count := x.shape[axis]:
            pieces.append(Work(COPY, 0, out.slice(axis, start, count, 1), (x,), math.prod(x.shape)))
            start += count
    return pieces
