"""Finds out what the body of a reduction, a scatter or a sort does, so that a native op can stand for it.

The handler of `reduce` is here too.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from moose_py import ops
from moose_py.compiler.passes.folding import extreme, known, number, public
from moose_py.compiler.passes.scratch import placeholder
from moose_py.dsl.movement import broadcast_to, concatenate, reshape, to_front
from moose_py.dsl.tensor import Tensor
from moose_py.fixedpoint.trees import Columns, fold_columns
from moose_py.frontends.stablehlo.interpreter import OpCall, handles
from moose_py.frontends.stablehlo.shapes import positions_along
from moose_py.ir.dtypes import REAL, DType, Type, fixed, int64
from moose_py.ir.graph import Node, depth_first
from moose_runtime.errors import MooseError

_TRIAL_DTYPE = fixed(24, 40)  # for a body's floats. It has no NaN, so the body's tests for NaN fold away.
_ORDER_ONLY = "argument less less_equal equal where maximum minimum logical_and logical_or logical_xor logical_not"


class Monoid(NamedTuple):
    """An associative op, its reduction along an axis, and its identity for a dtype."""

    combine: Callable[..., Tensor]
    reduce: Callable[..., Tensor]
    identity: Callable[[DType], Any]


MONOIDS = {
    "add": Monoid(ops.add, ops.sum, lambda dtype: 0),
    "mul": Monoid(ops.mul, ops.prod, lambda dtype: 1),
    "maximum": Monoid(ops.maximum, ops.max, lambda dtype: extreme(dtype, -1)),
    "minimum": Monoid(ops.minimum, ops.min, lambda dtype: extreme(dtype, 1)),
    "logical_and": Monoid(ops.logical_and, ops.all, lambda dtype: True),
    "logical_or": Monoid(ops.logical_or, ops.any, lambda dtype: False),
}


def _run_on_trial(op: OpCall, position: int, arguments: Sequence[Tensor]) -> list[Node] | None:
    """Run a body on trial arguments, and return its results, or None if it fails on them."""
    trial = replace(op, interpreter=replace(op.interpreter, real=_TRIAL_DTYPE))
    try:
        return [x.node for x in trial.body(position)(*arguments)]
    except MooseError:  # it mixes its arguments with other values; if it is at fault, running it will say so
        return None


def _run_on_placeholders(op: OpCall, position: int) -> tuple[list[Node], list[Node] | None]:
    """Run a body on placeholders, and return those and its results."""
    dtypes = [op.interpreter.dtype_for(each) for each in op.operation.regions[position].types]
    arguments = [placeholder(Type(_TRIAL_DTYPE if each.kind in REAL else each, ())) for each in dtypes]
    return [x.node for x in arguments], _run_on_trial(op, position, arguments)


def operator_of(op: OpCall, position: int = 0) -> str | None:
    """Name what a body computes: a key of MONOIDS, "sub", or "set" if it returns its second argument."""
    arguments, results = _run_on_placeholders(op, position)
    if results is None or len(arguments) != 2:
        return None
    [result], (a, b) = results, arguments
    # where(a < b, a, b) and its mirror images are a minimum or a maximum.
    if result.op == "where" and result.inputs[0].op in ("less", "less_equal"):
        (low, high), chosen = result.inputs[0].inputs, result.inputs[1:]
        if {low, high} == {a, b} == set(chosen):
            return "minimum" if chosen[0] is low else "maximum"
    if (result.op in MONOIDS and set(result.inputs) == {a, b}) or (result.op, *result.inputs) == ("sub", a, b):
        return result.op
    return "set" if result is b else None


def key_of(op: OpCall, position: int = 0) -> tuple[int, bool] | None:
    """Return which pair of its arguments a comparator compares, and whether the larger comes first.

    A comparator takes two elements of each operand in turn. So `(a0, b0, a1, b1) -> a1 > b1` gives (1, True). The
    result is None for anything but one such comparison.
    """
    arguments, results = _run_on_placeholders(op, position)
    if results is not None and results[0].op in ("less", "less_equal"):
        for key, pair in enumerate(zip(arguments[::2], arguments[1::2], strict=True)):
            if results[0].inputs in (pair, pair[::-1]):
                return key, results[0].inputs != pair
    return None


def extreme_kept_by(op: OpCall) -> str | None:
    """Return whether a body on values and positions keeps the first "maximum", the first "minimum", or neither.

    One that only compares and chooses is known in full once it has been tried on every order of its arguments.
    """
    dtypes = (_TRIAL_DTYPE, int64) * 2
    results = _run_on_trial(op, 0, [placeholder(Type(each, ())) for each in dtypes])
    if results is None or any(each.op not in _ORDER_ONLY.split() for each in depth_first(results)):
        return None
    # The values are a and b, at the positions i and j. These six cases have a <, = and > b, with i < j and i > j.
    a, i = np.array([0, 1, 2] * 2), np.repeat([0, 2], 3)
    b, j = np.ones_like(a), np.ones_like(i)
    found = [known(each) for each in _run_on_trial(op, 0, list(map(public, (a, i, b, j), dtypes))) or ()]
    for name, first_wins in (("maximum", a > b), ("minimum", a < b)):
        wins = first_wins | ((a == b) & (i < j))
        if found and all(map(np.array_equal, found, (np.where(wins, a, b), np.where(wins, i, j)))):  # type: ignore[arg-type]
            return name
    return None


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
    return fold_columns(rows, lambda earlier, later: tuple(body(*earlier, *later)))


def _as_argmax(op: OpCall, inputs: Columns, starts: Columns, axes: Sequence[int]) -> Columns | None:
    """Return the extreme and its position, if the op is an argmax or an argmin as JAX and others spell them."""
    if len(inputs) != 2 or len(axes) != 1 or not inputs[1].dtype.is_integer or (positions := known(inputs[1])) is None:
        return None
    (x, counter), [axis] = inputs, axes
    if not np.array_equal(positions, positions_along(x.shape, axis)) or (name := extreme_kept_by(op)) is None:
        return None
    # The initial pair competes too. It must never win: its value is the worst, and no position loses a tie to it.
    first_value, first_position = map(number, starts)
    if first_value != MONOIDS[name].identity(x.dtype) or first_position is None or first_position < 0:
        return None
    found = (ops.argmax if name == "maximum" else ops.argmin)(x, axis)
    return reshape(MONOIDS[name].reduce(x, (axis,), keepdims=True), op.shape), ops.cast(found, counter.dtype)


@handles("reduce", reads="dimensions")
def reduce(op: OpCall, *operands: Tensor) -> Columns:
    """Reduce by a native op if the body is a known one or an argmax, and otherwise by running the body in a tree."""
    (inputs, starts), axes = promoted(op, operands), tuple(sorted(op.integers("dimensions")))
    if not math.prod(inputs[0].shape[axis] for axis in axes):
        return tuple(broadcast_to(start, op.shape) for start in starts)
    if monoid := MONOIDS.get(str(operator_of(op))):
        result = monoid.combine(starts[0], monoid.reduce(inputs[0], axes, keepdims=True) if axes else inputs[0])
        return (reshape(result, op.shape) if axes else result,)
    return _as_argmax(op, inputs, starts, axes) or by_body(op, tuple(to_front(x, axes) for x in inputs), starts)
