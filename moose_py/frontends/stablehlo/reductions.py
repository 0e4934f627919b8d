"""The handler of `reduce`, with any body."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from moose_py import ops
from moose_py.compiler.passes.folding import known, number
from moose_py.dsl.movement import broadcast_to, concatenate, reshape, to_front
from moose_py.dsl.tensor import Tensor
from moose_py.fixedpoint.trees import Columns, tournament
from moose_py.frontends.stablehlo.bodies import MONOIDS, operator_of, search_of
from moose_py.frontends.stablehlo.interpreter import OpCall, handles
from moose_py.frontends.stablehlo.shapes import positions_along


def promoted(op: OpCall, operands: Sequence[Tensor]) -> tuple[Columns, Columns]:
    """Return the inputs and their initial values in the dtypes of the results, which may be wider."""
    count = len(operands) // 2
    cast = tuple(ops.cast(x, op.dtype(position % count)) for position, x in enumerate(operands))
    return cast[:count], cast[count:]


def by_body(op: OpCall, rows: Columns, starts: Columns) -> Columns:
    """Reduce along the first axis, by running the op's body in a tree."""
    body = op.body()
    rows = tuple(
        concatenate([broadcast_to(start, (1, *x.shape[1:])), x]) for x, start in zip(rows, starts, strict=True)
    )
    return tournament(rows, lambda earlier, later: tuple(body(*earlier, *later)))


def _as_argmax(op: OpCall, inputs: Columns, starts: Columns, axes: Sequence[int]) -> Columns | None:
    """Return the extreme and its position, if the op is an argmax or an argmin as JAX and others spell them."""
    if len(inputs) != 2 or len(axes) != 1 or not inputs[1].dtype.is_integer or (positions := known(inputs[1])) is None:
        return None
    (x, counter), [axis] = inputs, axes
    if not np.array_equal(positions, positions_along(x.shape, axis)) or (name := search_of(op)) is None:
        return None
    if number(starts[0]) != MONOIDS[name].identity(x.dtype) or number(starts[1]) is None or number(starts[1]) < 0:
        return None
    found = (ops.argmax if name == "maximum" else ops.argmin)(x, axis)
    return reshape(MONOIDS[name].reduce(x, (axis,), keepdims=True), op.shape), ops.cast(found, counter.dtype)


@handles("reduce", reads="dimensions")
def reduce(op: OpCall, *operands: Tensor) -> Columns:
    (inputs, starts), axes = promoted(op, operands), tuple(sorted(op.integers("dimensions")))
    if not math.prod(inputs[0].shape[axis] for axis in axes):
        return tuple(broadcast_to(start, op.shape) for start in starts)
    if monoid := MONOIDS.get(str(operator_of(op))):
        result = monoid.combine(starts[0], monoid.reduce(inputs[0], axes, keepdims=True) if axes else inputs[0])
        return (reshape(result, op.shape) if axes else result,)
    return _as_argmax(op, inputs, starts, axes) or by_body(op, tuple(to_front(x, axes) for x in inputs), starts)
