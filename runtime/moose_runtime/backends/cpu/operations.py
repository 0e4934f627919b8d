"""What an instruction means to the vector machine.

The machine checks no address. It relies on `check_layouts`, by which every layout follows from its operands'.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from moose_runtime.backends.cpu.views import StridedView
from moose_runtime.graph import Instruction
from moose_runtime.kernels.loops import OPCODES, MachineOperation
from moose_runtime.values import DTYPES, Layout

VIEWS = ("slice", "transpose", "broadcast_to", "reshape", "view")
DRAW, COPY = -10, -11  # beside the machine's own opcodes
NONZERO = OPCODES[MachineOperation("nonzero", 1, 1)]  # from bytes to booleans

_ARITHMETIC = {  # and the machine's names for it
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
    number: int  # the bits of a shift, or a draw's nonce
    out: StridedView
    operands: tuple[StridedView, ...]  # of a draw, its key
    size: int


def as_view(step: Instruction, operands: Sequence[StridedView]) -> StridedView | None:
    """Return where the result lies, if the instruction only changes addresses. The result must not be empty."""
    match step.kernel:
        case "slice":
            return operands[0].slice(**step.attributes)
        case "transpose":
            return operands[0].transpose(**step.attributes)
        case "broadcast_to":
            return operands[0].broadcast_to(step.layout.shape)
        case "reshape":
            return operands[0].reshape(step.layout.shape)
        case "view" if step.layout.dtype != "bool":
            return operands[0]
    return None


def _arithmetic(step: Instruction, layouts: Sequence[Layout]) -> tuple[int, int] | None:
    """Return the opcode and the bits of a shift, if the instruction is an elementwise one that the machine has."""
    size, signed = DTYPES[step.layout.dtype].itemsize, step.attributes.get("signed")
    if step.kernel == "view" and step.layout.dtype == "bool":
        return NONZERO, 0
    if step.kernel == "ring.resize" and (source := DTYPES[layouts[0].dtype].itemsize) != size:
        return OPCODES[MachineOperation("trunc" if size < source else "sext" if signed else "zext", size, source)], 0
    if step.kernel in _ARITHMETIC and (bits := step.attributes.get("bits", 0)) < 8 * size:
        return OPCODES[MachineOperation("ashr" if signed else _ARITHMETIC[step.kernel], size, size)], bits
    return None


def _concatenation(out: StridedView, operands: Sequence[StridedView], axis: int) -> list[Work]:
    start, pieces = 0, []
    for x in operands:
        if count := x.shape[axis]:
            pieces.append(Work(COPY, 0, out.slice(axis, start, count, 1), (x,), math.prod(x.shape)))
            start += count
    return pieces


def as_work(
    step: Instruction, out: StridedView, operands: Sequence[StridedView], layouts: Sequence[Layout]
) -> list[Work]:
    """Return the passes that compute a result that is not empty, or none if the machine cannot do it."""
    shape = step.layout.shape
    size = math.prod(shape)
    if arithmetic := _arithmetic(step, layouts):
        return [Work(*arithmetic, out, tuple(x.broadcast_to(shape) for x in operands), size)]
    match step.kernel:
        case "random.draw":
            return [Work(DRAW, step.attributes["nonce"], out, tuple(operands), size)]
        case "concatenate":
            return _concatenation(out, operands, step.attributes["axis"])
        case "reshape":
            return [Work(COPY, 0, out, tuple(operands), size)]
    return []
