"""What an instruction means to the vector machine.

The machine checks nothing, so an instruction is taken only if its layout follows from its operands and attributes.
Any other is left to its kernel, which refuses it if it is forged.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from moose_runtime.fusion.views import View
from moose_runtime.graph import Instruction
from moose_runtime.kernels.loops import OPCODES, Operation
from moose_runtime.kernels.randomness import KEY
from moose_runtime.values import DTYPES, Layout

VIEWS = ("slice", "transpose", "broadcast_to", "reshape", "view")
DRAW, COPY = -10, -11  # beside the machine's own opcodes

_RINGS = ("uint8", "uint16", "uint32", "uint64", "uint128")
_BOOLEANS = ("bool", "bits")
_ARITHMETIC = {  # the machine's name, the number of operands, and the dtypes
    "ring.add": ("add", 2, _RINGS),
    "ring.subtract": ("sub", 2, _RINGS),
    "ring.multiply": ("mul", 2, _RINGS),
    "ring.negate": ("neg", 1, _RINGS),
    "ring.shift_left": ("shl", 1, _RINGS),
    "ring.shift_right": ("lshr", 1, _RINGS),
    "bits.xor": ("xor", 2, _BOOLEANS),
    "bits.and": ("and_", 2, _BOOLEANS),
}
_ATTRIBUTES = {"ring.shift_left": {"bits"}, "ring.shift_right": {"bits", "signed"}, "ring.resize": {"dtype", "signed"}}


class Work(NamedTuple):
    """One pass that writes `size` elements: all of an instruction's result, or a piece of a concatenation."""

    opcode: int
    number: int  # the bits of a shift, or a draw's nonce
    out: View
    operands: tuple[View, ...]  # of a draw, its key
    size: int


def _all_integers(values: object) -> bool:
    return isinstance(values, tuple) and all(type(each) is int for each in values)


def says(step: Instruction, **expected: object) -> bool:
    """Whether these are its attributes. A forged one may be an array, which cannot be compared."""
    plain = all(isinstance(each, str | int) or _all_integers(each) for each in step.attributes.values())
    return plain and step.attributes == expected


def as_view(step: Instruction, operands: Sequence[View], layouts: Sequence[Layout]) -> View | None:
    """For a kernel among VIEWS."""
    if len(operands) != 1:
        return None
    (x,), (dtype, shape), attributes, view = operands, step.layout, step.attributes, None
    if step.kernel == "view":
        same_size = DTYPES[dtype].itemsize == DTYPES[layouts[0].dtype].itemsize
        view = x if same_size and says(step, dtype=dtype) else None
    elif dtype != layouts[0].dtype:
        return None
    elif step.kernel == "slice":
        if attributes.keys() == {"axis", "start", "count", "step"} and _all_integers(tuple(attributes.values())):
            view = x.slice(**attributes)
    elif step.kernel == "transpose":
        if attributes.keys() == {"axes"} and _all_integers(attributes["axes"]):
            view = x.transpose(**attributes)
    elif says(step, shape=shape):
        view = x.reshape(shape) if step.kernel == "reshape" else x.broadcast_to(shape)
    return view if view and view.shape == shape else None


def _arithmetic(step: Instruction, layouts: Sequence[Layout]) -> tuple[Operation, int] | None:
    dtype, attributes = step.layout.dtype, step.attributes
    size, signed = DTYPES[dtype].itemsize, attributes.get("signed", False)
    if not isinstance(signed, bool) or not attributes.keys() <= _ATTRIBUTES.get(step.kernel, set()):
        return None
    if step.kernel == "ring.resize" and len(layouts) == 1:
        source = DTYPES[layouts[0].dtype].itemsize
        if layouts[0].dtype in _RINGS and dtype in _RINGS and size != source and str(attributes.get("dtype")) == dtype:
            return Operation("trunc" if size < source else "sext" if signed else "zext", size, source), 0
    if step.kernel not in _ARITHMETIC:
        return None
    name, count, dtypes = _ARITHMETIC[step.kernel]
    if len(layouts) != count or dtype not in dtypes or layouts[0].dtype != dtype or layouts[-1].dtype != dtype:
        return None
    bits = attributes.get("bits") if name in ("shl", "lshr") else 0
    if type(bits) is not int or not 0 <= bits < 8 * size:
        return None
    return Operation("ashr" if signed and name == "lshr" else name, size, size), bits


def _concatenation(step: Instruction, out: View, operands: Sequence[View], layouts: Sequence[Layout]) -> list[Work]:
    axis, start, pieces = step.attributes.get("axis"), 0, []
    if type(axis) is not int or len(step.attributes) > 1 or not 0 <= axis < len(out.shape):
        return []
    for x, (dtype, shape) in zip(operands, layouts, strict=True):
        piece = out.slice(axis, start, shape[axis], 1) if len(shape) == len(out.shape) else None
        if piece is None or piece.shape != shape or dtype != step.layout.dtype:
            return []
        pieces.append(Work(COPY, 0, piece, (x,), math.prod(shape)))
        start += shape[axis]
    return pieces if start == out.shape[axis] else []


def as_work(step: Instruction, out: View, operands: Sequence[View], layouts: Sequence[Layout]) -> list[Work]:
    """Empty if the machine cannot do it."""
    dtype, shape = step.layout
    size = math.prod(shape)
    if arithmetic := _arithmetic(step, layouts):
        spread = tuple(filter(None, [x.broadcast_to(shape) for x in operands]))
        shapes = [x.shape for x in operands]
        if len(spread) == len(operands) and (shape in shapes or np.broadcast_shapes(*shapes) == shape):
            return [Work(OPCODES[arithmetic[0]], arithmetic[1], out, spread, size)]
    elif step.kernel == "random.draw":
        nonce = step.attributes.get("nonce")
        if (
            list(layouts) == [KEY]
            and type(nonce) is int
            and nonce >= 0
            and says(step, nonce=nonce, dtype=dtype, shape=shape)
        ):
            return [Work(DRAW, nonce, out, tuple(operands), size)]
    elif step.kernel == "concatenate":
        return _concatenation(step, out, operands, layouts)
    elif step.kernel == "reshape" and says(step, shape=shape):
        fits = [(each.dtype, math.prod(each.shape)) for each in layouts] == [(dtype, size)]
        return [Work(COPY, 0, out, tuple(operands), size)] if fits else []
    return []
