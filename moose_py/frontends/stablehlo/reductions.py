"""`reduce`, with any body."""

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
from moose_py.frontends.stablehlo.shapes import counting


def promoted(site: OpCall, operands: Sequence[Tensor]) -> tuple[Columns, Columns]:
    """The inputs and their initial values, in the dtypes of the results, which may be wider."""
    count = len(operands) // 2
    cast = tuple(ops.cast(x, site.dtype(position % count)) for position, x in enumerate(operands))
    return cast[:count], cast[count:]


def by_body(site: OpCall, rows: Columns, starts: Columns) -> Columns:
    """Along the first axis, in a tree."""
    body = site.body()
    rows = tuple(
        concatenate([broadcast_to(start, (1, *x.shape[1:])), x]) for x, start in zip(rows, starts, strict=True)
    )
    return tournament(rows, lambda earlier, later: tuple(body(*earlier, *later)))


def _searched(site: OpCall, inputs: Columns, starts: Columns, axes: Sequence[int]) -> Columns | None:
    """argmax or argmin, as JAX and others spell them."""
    if len(inputs) != 2 or len(axes) != 1 or not inputs[1].dtype.is_integer or (positions := known(inputs[1])) is None:
        return None
    (x, counter), [axis] = inputs, axes
    if not np.array_equal(positions, counting(x.shape, axis)) or (name := search_of(site)) is None:
        return None
    if number(starts[0]) != MONOIDS[name].identity(x.dtype) or number(starts[1]) is None or number(starts[1]) < 0:
        return None
    found = (ops.argmax if name == "maximum" else ops.argmin)(x, axis)
    return reshape(MONOIDS[name].reduce(x, (axis,), keepdims=True), site.shape), ops.cast(found, counter.dtype)


@handles("reduce", reads="dimensions")
def reduce(site: OpCall, *operands: Tensor) -> Columns:
    (inputs, starts), axes = promoted(site, operands), tuple(sorted(site.integers("dimensions")))
    if not math.prod(inputs[0].shape[axis] for axis in axes):
        return tuple(broadcast_to(start, site.shape) for start in starts)
    if monoid := MONOIDS.get(str(operator_of(site))):
        result = monoid.combine(starts[0], monoid.reduce(inputs[0], axes, keepdims=True) if axes else inputs[0])
        return (reshape(result, site.shape) if axes else result,)
    return _searched(site, inputs, starts, axes) or by_body(site, tuple(to_front(x, axes) for x in inputs), starts)
