"""Translates `sort`, with any comparator, and `top_k`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from moose_py import ops
from moose_py.compiler.passes.folding import known, public
from moose_py.dsl.movement import concatenate, gather, sliced
from moose_py.dsl.tensor import Tensor, emit
from moose_py.fixedpoint.trees import Columns
from moose_py.frontends.stablehlo.bodies import key_of
from moose_py.frontends.stablehlo.interpreter import OpCall, handles
from moose_py.frontends.stablehlo.shapes import positions_along
from moose_py.ir.dtypes import int16, int32
from moose_runtime.values import Array


def _network(count: int) -> Iterator[tuple[Array, Array]]:
    """Yield the pairs of each step of Batcher's merge exchange (Knuth, TAOCP 5.2.2, Algorithm M).

    A step is two arrays of rows, and compares them pair by pair. For 3 rows the steps are ([0], [2]), ([0], [1]) and
    ([1], [2]).
    """
    rows, top = np.arange(count), (count - 1).bit_length()
    for level in reversed(range(top)):
        p = 1 << level
        for distance, bit in [(p, 0), *(((1 << upper) - p, p) for upper in range(top - 1, level, -1))]:
            if len(lower := rows[((rows & p) == bit) & (rows + distance < count)]):
                yield lower, lower + distance


def _by_comparator(op: OpCall, columns: Columns) -> Columns:
    """Sort along the first axis in a sorting network. A stable sort carries the positions, to break ties."""
    body, count, width, stable = op.body(), len(columns[0]), len(columns), op.get("is_stable")

    def precedes(a: Columns, b: Columns) -> Tensor:
        result: Tensor = body(*(x for pair in zip(a[:width], b[:width], strict=True) for x in pair))[0]
        return result

    if stable:
        columns += (public(positions_along(columns[0].shape, 0), int16 if count < 1 << 15 else int32),)
    for lower, upper in _network(count):
        a, b = (tuple(gather(x, 0, rows) for x in columns) for rows in (lower, upper))
        swap = precedes(b, a)
        if stable:  # where the comparator says the same both ways, the keys tie and the positions decide
            swap = ops.where(ops.logical_xor(swap, precedes(a, b)), swap, b[-1] < a[-1])
        # The new lower and upper rows are appended to the old ones, and one gather puts each in its place.
        sources = np.arange(count)
        sources[np.concatenate([lower, upper])] = count + np.arange(2 * len(lower))
        exchanged = [(ops.where(swap, y, x), ops.where(swap, x, y)) for x, y in zip(a, b, strict=True)]
        columns = tuple(gather(concatenate([x, *pair]), 0, sources) for x, pair in zip(columns, exchanged, strict=True))
    return columns[:width]


def _by_native_sort(op: OpCall, columns: Columns) -> Columns | None:
    """Sort by the DSL's own op, if there is one key and all else that is sorted is positions. Else return None."""
    if (found := key_of(op)) is None:
        return None
    key_position, descending = found
    key, count = columns[key_position], len(columns[0])
    options, positions, results = {"count": count, "descending": descending}, positions_along(key.shape, 0), []
    # `ordered` gives the sorted values and `order` their positions. With `keyed`, the two share one sorting network.
    for x in columns:
        if x is key:
            results.append(emit("ordered", key, **options, keyed=len(columns) > 1))
        elif (values := known(x)) is not None and np.array_equal(values, positions):
            results.append(ops.cast(emit("order", key, **options), x.dtype))
        elif values is not None and np.array_equal(values, positions[::-1]):
            results.append(ops.cast(count - 1 - emit("order", key, **options), x.dtype))
        else:
            return None
    return tuple(results)


@handles("sort", reads="dimension is_stable")
def sort(op: OpCall, *operands: Tensor) -> Columns:
    """Sort by the DSL's own op where that is possible, and otherwise by a network that runs the comparator."""
    axis = op.get("dimension", -1)
    columns = tuple(ops.moveaxis(x, axis, 0) for x in operands)
    return tuple(ops.moveaxis(x, 0, axis) for x in _by_native_sort(op, columns) or _by_comparator(op, columns))


@handles("approx_top_k", reads="comparator reduction_dim")
def approx_top_k(op: OpCall, *operands: Tensor) -> Columns:
    """Run the custom call that JAX's `approx_max_k` becomes. Here it is exact."""
    comparator, axis = op.interpreter.program.functions[op["comparator"]], op["reduction_dim"]
    op = OpCall(op.interpreter, replace(op.operation, regions=(comparator,)), {}).with_attributes(dimension=axis)
    # The second half of the operands are initial values, which an exact sort does not need.
    return tuple(sliced(x, axis, slice(op.shape[axis])) for x in sort(op, *operands[: len(operands) // 2]))


@handles("top_k", reads="k largest")
def top_k(op: OpCall, x: Tensor) -> Columns:
    rows, options = ops.moveaxis(x, -1, 0), {"count": op["k"], "descending": bool(op.get("largest", True))}
    found = emit("ordered", rows, **options, keyed=True), ops.cast(emit("order", rows, **options), op.dtype(1))
    return tuple(ops.moveaxis(each, 0, -1) for each in found)
