"""Batches of matrix products modulo 2^64, each (batch, rows, inner) by (batch, inner, columns) with `inner` above 0.

A multiplication of words costs three additions, so half of them are traded away (Winograd, 1968):
a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1, where the last two terms belong to a row or to a column alone.
"""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import repeat

import numpy as np
from numba import boolean

from moose_runtime.kernels.jit import Loop, array, compiled
from moose_runtime.kernels.vectors import LANES, LINE, Code, Memory, SumOfProducts, Value, Variable, emitted
from moose_runtime.values import Array


def _threads() -> int:
    """As many as NumPy's BLAS takes, so that one setting divides a machine among its workers."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = (os.environ.get(name, "") for name in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"))
    return min(cores, next((int(each) for each in asked if each.isdecimal() and int(each)), cores))


THREADS = _threads()
_FEWEST_FOR_A_THREAD = 1 << 23  # multiplications, about a millisecond of them
_DEPTH, _HEIGHT = 2048 // LANES, 128  # a panel of the right operand stays in L1, and a block of the left one in L2
_STREAMS = 8  # rows of an operand that are read side by side, few enough for the CPU to fetch them ahead
_IN, _OUT, _ROOM = array("uint64", 3), array("uint64", 3, written=True), array("uint64", written=True)


class _Winograd:
    """How a tile of the result, `rows` by one vector, is made from rows of x and a panel of y."""

    rows = 4

    def __init__(self, code: Code, depth: Value) -> None:
        self.code, self.depth, self.own = code, depth, code.scratch(_HEIGHT)

    def prepare_panel(self, panel: Memory) -> None:
        total = SumOfProducts(self.code.spread(0))
        with self.code.range(1, self.depth, 2) as k:
            total.add((panel + (k - 1) * LANES).load(), (panel + k * LANES).load())
        (panel + self.depth * LANES).store(total.get())

    def prepare_row(self, i: Value, row: Memory) -> None:
        total = Variable(self.code.value(0))
        with self.code.range(1, self.depth, 2) as k:
            total.add(row[k - 1] * row[k])
        self.own[i] = total.get()

    def tile(self, strip: list[Value], rows: list[Memory], panel: Memory) -> list[Value]:
        nothing = self.code.spread(0) - (panel + self.depth * LANES).load()
        totals = [SumOfProducts(nothing - self.own[i]) for i in strip]
        with self.code.range(1, self.depth, 2) as k:
            b0, b1 = (panel + (k - 1) * LANES).load(), (panel + k * LANES).load()
            for row, total in zip(rows, totals, strict=True):
                total.add(row[k - 1] + b1, row[k] + b0)
        with self.code.range(self.depth & -2, self.depth) as k:
            for row, total in zip(rows, totals, strict=True):
                total.add(row[k], (panel + k * LANES).load())
        return [total.get() for total in totals]


class _LowBits:
    """The same for the lowest bits of y, which mask additions. They may be secret, so no addition is skipped."""

    rows = 8

    def __init__(self, code: Code, depth: Value) -> None:
        self.code, self.depth = code, depth

    def prepare_panel(self, panel: Memory) -> None:
        with self.code.range(0, self.depth * LANES, LANES) as at:
            (panel + at).store((panel + at).load() << 63)

    def prepare_row(self, i: Value, row: Memory) -> None:
        pass

    def tile(self, strip: list[Value], rows: list[Memory], panel: Memory) -> list[Value]:
        totals = [Variable(self.code.spread(0)) for _ in strip]
        with self.code.range(0, self.depth) as k:
            is_set = (panel + k * LANES).load() < 0
            for row, total in zip(rows, totals, strict=True):
                total.set(self.code.where(is_set, total.get() + row[k], total.get()))
        return [total.get() for total in totals]


def _in_tiles(kind: type[_Winograd | _LowBits]) -> Loop:
    @emitted
    def emit(code: Code, x: Memory, y: Memory, out: Memory, room: Memory) -> None:
        (batch, rows, inner), columns, panels = x.shape, y.shape[2], room.aligned()
        with code.range(0, batch) as matrix, code.range(0, inner, _DEPTH) as start:
            depth, right = code.least(inner - start, _DEPTH), y + (matrix * inner + start) * columns
            method = kind(code, depth)
            with (
                code.range(0, depth, _STREAMS) as top,
                code.range(0, columns, LANES) as j,
                code.range(top, code.least(depth, top + _STREAMS)) as k,
            ):
                (panels + j * (depth + 1) + k * LANES).store((right + k * columns + j).load(columns - j))
            with code.range(0, columns, LANES) as j:
                method.prepare_panel(panels + j * (depth + 1))
            with code.range(0, rows, _HEIGHT) as top:
                height = code.least(rows - top, _HEIGHT)
                left, result = x + (matrix * rows + top) * inner + start, out + (matrix * rows + top) * columns
                with code.range(0, height) as i:
                    method.prepare_row(i, left + i * inner)
                with code.range(0, columns, LANES) as j, code.range(0, height, method.rows) as first:
                    # Past the edge the last row is made again, so every place is read before any is written.
                    strip = [code.least(first + i, height - 1) for i in range(method.rows)]
                    places = [result + i * columns + j for i in strip]
                    for place in places:
                        (place + LANES).prefetch()
                    tile = method.tile(strip, [left + i * inner for i in strip], panels + j * (depth + 1))
                    begun = code.where(start < 1, 0, columns - j)
                    tile = [vector + place.load(begun) for vector, place in zip(tile, places, strict=True)]
                    for vector, place in zip(tile, places, strict=True):
                        place.store(vector, columns - j)

    return emit


_emit_tiles, _emit_bit_tiles = _in_tiles(_Winograd), _in_tiles(_LowBits)


@emitted
def _emit_by_column(code: Code, x: Memory, y: Memory, out: Memory) -> None:
    batch, rows, inner = x.shape
    with code.range(0, batch) as matrix, code.range(matrix * rows, (matrix + 1) * rows) as i:
        total = SumOfProducts(code.spread(0))
        with code.range(0, inner, LANES) as k:
            total.add((x + i * inner + k).load(inner - k), (y + matrix * inner + k).load(inner - k))
        out[i] = total.get().total()


@emitted
def _emit_by_rows(code: Code, x: Memory, y: Memory, out: Memory) -> None:
    (batch, rows, inner), columns = x.shape, y.shape[2]
    with (
        code.range(0, batch) as matrix,
        code.range(0, inner, _STREAMS) as start,
        code.range(matrix * rows, (matrix + 1) * rows) as i,
        code.range(0, columns, LANES) as j,
    ):
        total = SumOfProducts(code.resumed(out + i * columns + j, columns - j, start))
        with code.range(start, code.least(inner, start + _STREAMS)) as k:
            total.add(x[i * inner + k], (y + (matrix * inner + k) * columns + j).load(columns - j))
        (out + i * columns + j).store(total.get(), columns - j)


@compiled(_IN, _IN, _OUT, _ROOM, boolean)
def _multiply(x: Array, y: Array, out: Array, room: Array, low_bits: bool) -> None:
    if low_bits:
        _emit_bit_tiles(x, y, out, room)
    elif y.shape[2] == 1:
        _emit_by_column(x, y, out)
    elif x.shape[1] < 4:  # too few to pay for cutting y into panels
        _emit_by_rows(x, y, out)
    else:
        _emit_tiles(x, y, out, room)


def _band(x: Array, y: Array, out: Array, low_bits: bool) -> None:
    room = np.empty((y.shape[2] + LANES) * (min(x.shape[2], _DEPTH) + 1) + LINE, np.uint64)
    _multiply(x, y, out, room, low_bits)


def multiply(x: Array, y: Array, low_bits: bool = False) -> Array:
    """With `low_bits`, only the lowest bit of each element of `y` counts."""
    x, y, out = np.ascontiguousarray(x), np.ascontiguousarray(y), np.empty((*x.shape[:2], y.shape[2]), np.uint64)
    count = min(THREADS, x.size * y.shape[2] // _FEWEST_FOR_A_THREAD)
    if count < 2:
        _band(x, y, out, low_bits)
        return out
    cut = partial(np.array_split, indices_or_sections=count, axis=0 if len(x) > 1 else 1)
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(_band, cut(x), cut(y) if len(x) > 1 else repeat(y), cut(out), repeat(low_bits)))
    return out
