"""Secret booleans are shared 64 to a word."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from moose_py.protocols.circuit import Wire
from moose_py.protocols.replicated.shares import Shared, rearranged
from moose_runtime.kernels.rules import words_for
from moose_runtime.values import Attributes, Shape

_HARMLESS_WORDS = 256  # so few are cheap, however much of them is padding


@dataclass(frozen=True)
class PackedBits:
    """Secret booleans whose last axes, `tail`, are packed into one axis of words. Other axes move without unpacking.

    The bits that pad a word are computed from zeros, so they say nothing of any secret.
    """

    words: Shared
    tail: Shape

    @classmethod
    def of(cls, booleans: Shared) -> PackedBits:
        """Pack shares that have a byte for each boolean."""
        tail = fewest_axes(booleans.layout.shape)
        return cls(booleans.map(lambda part: pack(part, tail)), tail)

    @property
    def head(self) -> Shape:
        """Return the axes that are not packed."""
        return self.words.layout.shape[:-1]

    @property
    def replicated(self) -> PackedBits:
        return replace(self, words=self.words.replicated)

    @property
    def unpacked(self) -> Shared:
        """The same secret with a byte for each boolean."""
        return self.words.map(lambda part: part.unpacked(self.tail))


def fewest_axes(shape: Shape) -> Shape:
    """Return the shortest tail of `shape` that uses 60 of every 64 bits once packed, or else all of `shape`.

    (5, 128) gives (128,), and (5, 3) gives (5, 3).
    """
    tails = (shape[start:] for start in reversed(range(len(shape))))
    return next((tail for tail in tails if 60 * words_for(math.prod(tail)) <= math.prod(tail)), shape)


def _ends_with(shape: Shape, tail: Shape) -> bool:
    return len(tail) <= len(shape) and shape[len(shape) - len(tail) :] == tail


def common_tail(shape: Shape, operands: Sequence[PackedBits | Wire]) -> Shape:
    """Return the axes to pack for a result of `shape`: those of an operand, unless padding would fill the words."""
    for operand in operands:
        if isinstance(operand, PackedBits) and _ends_with(shape, operand.tail):
            words = math.prod(shape[: len(shape) - len(operand.tail)]) * words_for(math.prod(operand.tail))
            if words <= max(2 * words_for(math.prod(shape)), _HARMLESS_WORDS):
                return operand.tail
    return shape


def pack(booleans: Wire, tail: Shape) -> Wire:
    """Pack booleans along their last axes, after broadcasting those to `tail`."""
    head = booleans.shape[: max(len(booleans.shape) - len(tail), 0)]
    return booleans.broadcast_to(head + tail).packed(len(head))


def words_of(x: PackedBits | Wire, tail: Shape) -> Shared | Wire:
    """Return the words of secret or public booleans, with the axes `tail` packed."""
    if isinstance(x, Wire):
        return pack(x, tail)
    return x.words if x.tail == tail else x.unpacked.map(lambda part: pack(part, tail))


def rearrange(kernel: str, inputs: Sequence[PackedBits], shape: Shape, attributes: Attributes) -> PackedBits:
    """Move or XOR elements, in whole words if the kernel leaves the packed axes alone."""
    first = inputs[0]
    tail, axis = first.tail, attributes.get("axis", ())
    if kernel == "transpose" or not _ends_with(shape, tail) or any(each.tail != tail for each in inputs):
        whole_words = False
    else:
        whole_words = all(each < len(first.head) for each in (axis if isinstance(axis, tuple) else [axis]))
    if not whole_words:
        return PackedBits.of(rearranged(kernel, [each.unpacked for each in inputs], shape, **attributes))
    packed = (*shape[: len(shape) - len(tail)], words_for(math.prod(tail)))
    attributes = {"shape": packed} if "shape" in attributes else attributes
    return PackedBits(rearranged(kernel, [each.words for each in inputs], packed, **attributes), tail)
