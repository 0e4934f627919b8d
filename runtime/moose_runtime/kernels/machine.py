"""The vector machine takes a block of elements through many operations while the block is in the cache.

It works on addresses and checks nothing, so its code must come from `moose_runtime.backends.cpu`.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import int64, types

from moose_runtime.kernels.jit import array, compiled, inlined, intrinsic
from moose_runtime.kernels.machine_loops import OPCODES, MachineOperation, loop
from moose_runtime.values import Array

REGISTER_BYTES = 4096
_MOST_AXES = 64  # NumPy's limit

GATHER, SCATTER = -1, -2

_COPY, _FILL, _STRIDE = (OPCODES[MachineOperation(name, 1, 1)] for name in ("copy", "fill", "stride"))  # + log2(size)
_DATA = object.__basicsize__  # NumPy's ABI keeps an array's address right after the object's header


@intrinsic
def _word_at(typing_context: Any, address: Any) -> Any:
    """Return the 64-bit word at an address."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], ir.IntType(64).as_pointer()))

    return types.int64(types.int64), generate


@inlined
def _move(gathers: bool, code: Array, at: int, start: int, count: int, dense: int, spread: int, index: Array) -> None:
    """Copy `count` elements between a row at `dense` and a view at `spread`, from the view's element `start` on.

    `code[at:]` describes the view, and `index` is room for a position along each of its axes.
    """
    log_size, axes = code[at], code[at + 1]
    size, length, step = 1 << log_size, code[at + 2], code[at + 3]
    for axis in range(axes):
        extent = code[at + 2 + 2 * axis]
        start, index[axis] = (0, start) if start < extent else divmod(start, extent)
        spread += index[axis] * code[at + 3 + 2 * axis]
    while count:
        run = min(count, length - index[0])
        out, source, out_step, source_step = (dense, spread, size, step) if gathers else (spread, dense, step, size)
        if step == size and run > 4:
            loop(_COPY + log_size, run, out, source, 0, 0)
        else:
            loop((_STRIDE if step else _FILL) + log_size, run, out, source, out_step, source_step)
        count, dense, spread = count - run, dense + run * size, spread - index[0] * step
        index[0] = 0
        for axis in range(1, axes):
            extent, stride = code[at + 2 + 2 * axis], code[at + 3 + 2 * axis]
            index[axis] += 1
            spread += stride
            if index[axis] < extent:
                break
            index[axis] = 0
            spread -= extent * stride


@inlined
def _address(code: Array, at: int, bases: Array, start: int, first: int) -> int:
    """Return the address of the element `start` of the operand that `code[at:]` describes."""
    address: int = bases[code[at]] + code[at + 1] + start * code[at + 2] - first * code[at + 3]
    return address


@compiled(array("int64"), array("int64"), int64, int64)
def run(code: Array, identities: Array, first: int, last: int) -> None:
    """Run the elements `first` to `last` of each group of the code, on the contiguous arrays that have these `id`s.

    The code starts with the number of groups and of registers. A group is its size, its block's size, and the length of
    its operations. An operation is an opcode, an immediate, and three operands. An operand is an array (0 for the
    registers), an offset, the bytes for each element, and the same again if the array starts at `first`.
    """
    memory = np.empty(code[1] * (REGISTER_BYTES // 8) + 8 + _MOST_AXES + 1 + len(identities), np.int64)
    index, bases = memory[:_MOST_AXES], memory[_MOST_AXES:]
    bases[0] = (int64(bases[1 + len(identities) :].ctypes.data) + 63) & -64
    for each in range(len(identities)):
        bases[1 + each] = _word_at(identities[each] + _DATA)
    group = 2
    for _ in range(code[0]):
        stop, block, end = min(code[group], last), code[group + 1], group + 3 + code[group + 2]
        for start in range(first, stop, block):
            count = min(block, stop - start)
            for at in range(group + 3, end, 14):
                opcode, immediate = code[at], code[at + 1]
                out, a = _address(code, at + 2, bases, start, first), _address(code, at + 6, bases, start, first)
                if opcode >= 0:
                    loop(opcode, count, out, a, _address(code, at + 10, bases, start, first), immediate)
                else:
                    dense, spread = (out, a) if opcode == GATHER else (a, out)
                    _move(opcode == GATHER, code, len(code) - immediate, start, count, dense, spread, index)
        group = end
