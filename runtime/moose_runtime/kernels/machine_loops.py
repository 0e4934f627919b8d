"""The vector machine has a loop for each operation, written in LLVM's IR, which has integers of every size."""

from __future__ import annotations

from itertools import combinations
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from moose_runtime.kernels.jit import intrinsic

_SIZES = (1, 2, 4, 8, 16)
_WORD, _POINTER = ir.IntType(64), ir.IntType(8).as_pointer()


class MachineOperation(NamedTuple):
    """An operation of the vector machine on elements of one size. Its index in `OPCODES` is its opcode."""

    name: str  # LLVM's, for arithmetic
    size: int  # in bytes, of an element of the result
    source: int  # and of an operand


_MOVES, _BINARY, _SHIFTS = ("copy", "fill", "stride"), ("add", "sub", "mul", "xor", "and_"), ("shl", "lshr", "ashr")
_OPERATIONS = [
    *(MachineOperation(name, size, size) for name in (*_MOVES, "neg", *_BINARY[:3], *_SHIFTS) for size in _SIZES),
    *(MachineOperation(name, size, size) for name in _BINARY[3:] for size in (1, 8)),
    *(MachineOperation(name, large, small) for small, large in combinations(_SIZES, 2) for name in ("zext", "sext")),
    *(MachineOperation("trunc", small, large) for small, large in combinations(_SIZES, 2)),
    MachineOperation("nonzero", 1, 1),
]
OPCODES = {operation: code for code, operation in enumerate(_OPERATIONS)}


def _emit_loop(builder: Any, operation: MachineOperation, count: Any, out: Any, a: Any, b: Any, immediate: Any) -> None:
    """Write the loop that applies an operation to `count` elements at the addresses `a` and `b`.

    A shift takes its bits as `immediate`. `stride` takes the steps of its result and of its operand, in bytes, in place
    of `b` and `immediate`.
    """
    name, size, source = operation
    operand, result = ir.IntType(8 * source), ir.IntType(8 * size)
    if name == "copy":
        cgutils.raw_memcpy(builder, *(builder.inttoptr(each, _POINTER) for each in (out, a)), count, size)
        return
    out_step, step = (b, immediate) if name == "stride" else (_WORD(size), _WORD(source))
    if name == "fill":
        value = builder.load(builder.inttoptr(a, operand.as_pointer()), align=1)
    with cgutils.for_range(builder, count) as element:

        def pointer(address: Any, step: Any, kind: Any) -> Any:
            byte = builder.gep(builder.inttoptr(address, _POINTER), [builder.mul(element.index, step)])
            return builder.bitcast(byte, kind.as_pointer())

        if name != "fill":
            value = builder.load(pointer(a, step, operand), align=1)
        if name in _BINARY:
            value = getattr(builder, name)(value, builder.load(pointer(b, step, operand), align=1))
        elif name in _SHIFTS:
            value = getattr(builder, name)(value, (builder.zext if size > 8 else builder.trunc)(immediate, result))
        elif name == "nonzero":
            value = builder.zext(builder.icmp_unsigned("!=", value, operand(0)), result)
        elif name == "neg":
            value = builder.neg(value)
        elif name not in _MOVES:  # a change of size
            value = getattr(builder, name)(value, result)
        builder.store(value, pointer(out, out_step, result), align=1)


def _all_loops(module: Any) -> Any:
    """Return the one function in an LLVM module that switches on an opcode to its loop, and write it if it is new."""
    if function := module.globals.get("moose_loops"):
        return function
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [_WORD] * 6), "moose_loops")
    function.linkage = "internal"
    function.attributes.add("noinline")
    builder, end = ir.IRBuilder(function.append_basic_block()), function.append_basic_block()
    switch = builder.switch(function.args[0], end)
    for operation, code in OPCODES.items():
        builder.position_at_end(function.append_basic_block())
        switch.add_case(_WORD(code), builder.block)
        _emit_loop(builder, operation, *function.args[1:])
        builder.branch(end)
    builder.position_at_end(end)
    builder.ret_void()
    return function


@intrinsic
def loop(typing_context: Any, opcode: Any, count: Any, out: Any, a: Any, b: Any, immediate: Any) -> Any:
    """Apply one operation to `count` elements at these addresses."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.call(_all_loops(builder.module), arguments)
        return context.get_dummy_value()

    return types.none(*[types.int64] * 6), generate
