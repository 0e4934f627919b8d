"""Rows of a table by index: in the clear, and as one server's answer to a private query."""

from __future__ import annotations

import numpy as np
from numba import int64

from moose_runtime.errors import DomainError
from moose_runtime.kernels import ring, subsets, wide
from moose_runtime.kernels.accumulators import RunningSum
from moose_runtime.kernels.jit import array, compiled
from moose_runtime.kernels.rules import RINGS, axis_length, need, one_of, words_for
from moose_runtime.kernels.table import kernel
from moose_runtime.kernels.vectors import LANES, LINE, Code, Memory, Variable, VectorValue, emitted
from moose_runtime.values import UINT128, Array, Layout

_FEWEST_IN_LANES = 48  # queries; for fewer, the sums of subsets cost more than they save
_MOST_AT_ONCE = 1 << 16  # elements of a table that are transposed, so that a large one is never copied whole
_VECTOR, _MATRIX, _OUT = array("uint64"), array("uint64", 2), array("uint64", 3, written=True)


def _take_rule(table: Layout, index: Layout, *, signed: bool) -> Layout:
    axis_length(table, 0)
    one_of(RINGS, index.dtype)
    return Layout(table.dtype, index.shape + table.shape[1:])


@kernel("lookup.take", _take_rule)
def take(table: Array, index: Array, *, signed: bool) -> Array:
    """`index` is in a ring. A negative one counts from the end."""
    positions = ring.resize(index, dtype="uint64", signed=signed)
    positions = ring.as_signed(positions) if signed else positions
    if (outside := (positions < -len(table)) | (positions >= len(table))).any():
        message = f"An index lies outside an axis of length {len(table)}."
        raise DomainError(message, private=f"The first is {positions[outside][0]}.")
    return np.asarray(np.take(table, positions.astype(np.intp), axis=0))


@emitted
def _emit_point(code: Code, positions: Memory, out: Memory) -> None:
    count, words = out.shape
    with code.range(0, count) as i, code.range(0, words, LANES) as word:
        position = positions[i]
        row = code.where((code.lanes() + word).equals(position >> 6), code.value(1) << (position & 63), 0)
        (out + i * words + word).store(row, words - word)


@compiled(_VECTOR, array("uint64", 2, written=True))
def _point(positions: Array, out: Array) -> None:
    _emit_point(positions, out)


def _count_of(positions: Layout) -> int:
    need(positions.dtype == "uint64" and len(positions.shape) == 1, "Its positions are not a vector of uint64.")
    return positions.shape[0]


def _point_rule(positions: Layout, *, count: int) -> Layout:
    need(count > 0, "Its `count` is not positive.")
    return Layout("bits", (_count_of(positions), words_for(count)))


@kernel("lookup.point", _point_rule)
def point(positions: Array, *, count: int) -> Array:
    """For each position modulo `count`, a packed row with that bit alone set."""
    positions = positions & np.uint64(count - 1) if count.bit_count() == 1 else positions % np.uint64(count)
    if count <= 64:
        return np.left_shift(np.uint64(1), positions)[:, None]
    rows = np.empty((len(positions), words_for(count)), np.uint64)
    _point(positions, rows)
    return rows


def _lowest(bits: VectorValue) -> VectorValue:
    """A mask of 1 to 64 bits."""
    return bits.code.value(-1) >> bits.code.value(64) - bits


@emitted
def _emit_sum_selected(
    code: Code,
    table: Memory,
    offsets: Memory,
    selectors: Memory,
    span: VectorValue,
    modulus: VectorValue,
    again: VectorValue,
    pairs: VectorValue,
    out: Memory,
) -> None:
    """The table stands at position 0, and once more at `again`."""
    (rows, width), (count, blocks, _), words = table.shape, out.shape, selectors.shape[1]
    with (
        code.range(0, count) as i,
        code.range(0, blocks) as block,
        code.range(0, words) as word,
        code.range(0, width, LANES) as j,
    ):
        flags = Variable(selectors[i * words + word] & _lowest(code.least(span, 64)))
        place = out + (i * blocks + block) * width + j
        total = RunningSum(code.resumed(place, width - j, word), pairs)
        with code.range(0, flags.get().bit_count()):
            position = offsets[i] - block * span - word * 64 - flags.get().trailing_zeros() & modulus - 1
            row = code.where(position < again, position, position - again)
            total.add((table + code.least(row, rows - 1) * width + j).load(code.where(row < rows, width - j, 0)))
            flags.set(flags.get() & flags.get() - 1)
        place.store(total.get(), width - j)


@compiled(_MATRIX, _VECTOR, _MATRIX, int64, int64, int64, int64, _OUT)
def _sum_selected(
    table: Array, offsets: Array, selectors: Array, span: int, modulus: int, again: int, pairs: int, out: Array
) -> None:
    _emit_sum_selected(table, offsets, selectors, span, modulus, again, pairs, out)


@emitted
def _emit_rotate(code: Code, selectors: Memory, offsets: Memory, span: VectorValue, out: Memory) -> None:
    (count, words), used = selectors.shape, code.least(span, 64)
    with code.range(0, count, LANES) as i:
        offset = (offsets + i).load(count - i) + 1

        def flags(word: VectorValue | int) -> VectorValue:
            at = code.lanes() * words + ((offset >> 6) + word & words - 1)
            return (selectors + i * words).gather(at, count - i) & _lowest(used)

        first, shift = flags(0), offset & used - 1
        lower = Variable(first)
        with code.range(0, words) as word:
            upper = Variable(first)
            with code.only_if(word < words - 1):
                upper.set(flags(word + 1))
            rotated = lower.get() >> shift | upper.get() << 1 << (shift ^ used - 1)
            (out + word * count + i).store(rotated & _lowest(used), count - i)
            lower.set(upper.get())


@compiled(_MATRIX, _VECTOR, int64, _OUT)
def _rotate(selectors: Array, offsets: Array, span: int, out: Array) -> None:
    """Column i gets selectors[i], turned so that bit offsets[i] comes last."""
    _emit_rotate(selectors, offsets, span, out)


def _in_one_block(table: Array, offsets: Array, selectors: Array, span: int, signed: bool) -> Array:
    """Once the selectors are turned, their bits stand for the rows in reverse, and the sums are one product."""
    bits = np.empty((1, selectors.shape[1], len(offsets)), np.uint64)
    _rotate(selectors, offsets, span, bits)
    sums, step = [], max(_MOST_AT_ONCE // span, 2 * LINE)
    for first in range(0, table.shape[1], step):
        columns = table[:, first : first + step].T
        padded = np.zeros((1, len(columns), span), table.dtype)
        padded[0, :, : len(table)] = columns
        if signed:
            padded[0, :, span - len(table) :] = columns
        sums.append(subsets.multiply(padded[..., ::-1], bits))
    return (sums[0] if len(sums) == 1 else np.concatenate(sums, axis=1)).transpose(2, 0, 1)


def _answer_rule(table: Layout, offsets: Layout, selectors: Layout, *, span: int, modulus: int, signed: bool) -> Layout:
    need(len(table.shape) == 2, "Its table is not a matrix.")
    (rows, columns), count = table.shape, _count_of(offsets)
    are_powers = span.bit_count() == modulus.bit_count() == 1 and 0 < span <= modulus
    need(are_powers and rows <= modulus, "Its `span` and `modulus` are not powers of two that fit its table.")
    need(selectors == ("bits", (count, words_for(span))), "Its selectors are not `span` bits for each offset.")
    return Layout(one_of(RINGS, table.dtype), (count, modulus // span, columns))


@kernel("lookup.answer", _answer_rule)
def answer(table: Array, offsets: Array, selectors: Array, *, span: int, modulus: int, signed: bool) -> Array:
    """out[i, h] is the sum of table[offsets[i] - h * span - j] over the set bits j < span of selectors[i].

    Positions are modulo a power of two. Past the table's end they hold zeros, or if `signed`, the table again
    at the very end.
    """
    (rows, columns), dtype, pairs = table.shape, Layout.of(table).dtype, table.dtype == UINT128
    offsets, selectors = wide.words(offsets), np.ascontiguousarray(selectors)
    shape = len(offsets), modulus // span, columns
    if not table.size:
        return np.zeros(shape, table.dtype)
    table = table if pairs else ring.resize(table, dtype="uint64")
    if span == modulus and len(offsets) >= _FEWEST_IN_LANES:
        return ring.resize(_in_one_block(table, offsets, selectors, span, signed), dtype=dtype)
    out, again = np.empty(shape, table.dtype), modulus - rows if signed else modulus
    words = wide.words(table).reshape(rows, columns << pairs)
    _sum_selected(words, offsets, selectors, span, modulus, again, int(pairs), out.view(np.uint64))
    return ring.resize(out, dtype=dtype)
