"""A table's row at a secret index, by two-server private information retrieval (after Wagh, PETS 2022).

With the index as c - r, the helper shares a row of bits that is set at r alone. Each of the pair sums the rows
c - j of the table over its own set bits j. The two sums differ by the wanted row, up to a sign that the helper
knows. For a large table the bits cover only one block; every block is answered, and a product picks among them.
"""

from __future__ import annotations

import math
from functools import reduce
from operator import add

from moose_py.compiler.circuit import Wire, words_for
from moose_py.compiler.protocols.products import multiply
from moose_py.compiler.protocols.shares import Shared, rearranged, share
from moose_py.fixedpoint.primitives import modulus
from moose_runtime.values import Layout


def query_bits(size: int, columns: int, ring_bits: int) -> tuple[int, int]:
    """The fewest bits for one index into `size` rows, about 2 sqrt(size * k * (2 columns + 1)), and a block's rows."""
    spans = (1 << power for power in range(size.bit_length()))
    return min((max(span, 64) + size // span * ring_bits * (2 * columns + 1), span) for span in spans)


def _point(positions: Wire, count: int) -> Wire:
    return positions.apply("lookup.point", Layout("bits", (*positions.shape, words_for((count,)))), count=count)


def _retrieve(table: Wire, index: Shared, signed: bool) -> Shared:
    """From a matrix that the pair knows, for a vector of indices. Two rounds; the result's parts are loose."""
    trio, circuit, ring, (count,) = index.trio, table.circuit, table.dtype, index.layout.shape
    size, columns = modulus(table.shape[0], signed), table.shape[1]
    span = query_bits(size, columns, table.bits)[1]
    c, rest = (each.resized("uint64") for each in index.split())
    point = _point(-rest, span)
    theirs, ours, _ = share(trio, trio.helper, point).parts

    layout = Layout(ring, (count, size // span, columns))
    first, second = (
        circuit.apply("lookup.answer", [table, c, selector], layout, span=span, modulus=size, signed=signed)
        for selector in (ours, theirs)
    )
    blocks = Shared(trio, (circuit.zeros(layout), first, -second))

    is_set = (ours * point).viewed("uint64").linear("ring.sum", Layout("uint64", (count,)), axis=(1,))
    negative = is_set.apply("ring.is_zero", Layout("bool", (count,))).resized(ring).reshaped((count, 1))
    block = _point(-rest >> (span.bit_length() - 1), size // span).unpacked((size // span,)).resized(ring)
    weights = (block * (negative.like(1) - (negative << 1))).reshaped((count, size // span, 1))
    return rearranged("ring.sum", [multiply(share(trio, trio.helper, weights), blocks)], (count, columns), axis=(1,))


def lookup(table: Shared, index: Shared, signed: bool) -> Shared:
    """Each part of a secret table is known to two parties, so it takes a query from the third."""
    rows, *rest = table.layout.shape
    shape, matrix = (
        (*index.layout.shape, *rest),
        table.replicated.map(lambda part: part.reshaped((rows, math.prod(rest)))),
    )
    index = index.map(lambda part: part.reshaped((math.prod(part.shape),)))
    answers = [Shared.of_pair(table.trio, table.parts[0].circuit.zeros(Layout(table.layout.dtype, shape)))]
    for helper in range(3):
        if not (part := matrix.rotated(helper).parts[2]).is_zero:
            answer = _retrieve(part, (index.replicated if helper else index).rotated(helper), signed)
            answers.append(answer.rotated(-helper % 3).map(lambda each: each.reshaped(shape)))
    return reduce(add, answers)
