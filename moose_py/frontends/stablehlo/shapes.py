"""Translates the ops that make a tensor, or rearrange one in a way that is public."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from moose_py import ops
from moose_py.compiler.passes.folding import MOST_FOLDED, public
from moose_py.dsl import movement
from moose_py.dsl.tensor import Tensor
from moose_py.errors import ModelError
from moose_py.frontends.stablehlo.interpreter import OpCall, Value, handles, required_constant
from moose_py.frontends.stablehlo.syntax import check_size
from moose_runtime.values import Array, Shape


def ordered_as(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Undo a transpose: sort the axes of `x` by their numbers in `axes`. With [5, 1, 3], the first axis goes last."""
    return movement.transpose(x, np.argsort(axes).tolist())


def spread(x: Tensor, shape: Shape, axes: Sequence[int]) -> Tensor:
    """Broadcast so that axis i of `x` lies along `axes[i]`."""
    sizes = dict(zip(axes, x.shape, strict=True))
    aligned = movement.reshape(ordered_as(x, axes), [sizes.get(axis, 1) for axis in range(len(shape))])
    return movement.broadcast_to(aligned, shape)


def positions_along(shape: Shape, axis: int) -> Array:
    """Return each element's position along an axis."""
    if shape[axis] > MOST_FOLDED:
        raise ModelError(f"An axis that is counted along has at most {MOST_FOLDED} elements, not {shape[axis]}.")
    return np.broadcast_to(np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - axis - 1)), shape)


def padded(x: Tensor, fill: Tensor, axis: int, low: int, high: int, interior: int = 0) -> Tensor:
    """Pad one axis at its ends and between its elements. A negative width removes elements."""

    def filling(count: int) -> Tensor:
        return movement.broadcast_to(fill, (*x.shape[:axis], count, *x.shape[axis + 1 :]))

    if interior and (length := x.shape[axis]) > 1:
        end = length + (length - 1) * interior + high
        check_size("A padded axis", (low + end,))
        places = np.arange(-low, end)
        source, rest = np.divmod(places, interior + 1)
        inside = (rest == 0) & (source >= 0) & (source < length)
        # One element of padding is appended to x, at the position `length`, and every padded place reads that.
        return movement.gather(movement.concatenate([x, filling(1)], axis), axis, np.where(inside, source, length))
    total = low + x.shape[axis] + high
    kept = movement.sliced(x, axis, slice(max(-low, 0), max(x.shape[axis] + min(high, 0), 0)))
    before = min(max(low, 0), total)
    parts = [filling(before), kept, filling(total - before - kept.shape[axis])]
    return movement.concatenate([each for each in parts if each.shape[axis]] or [kept], axis)


def _check_shape(op: OpCall, shape: Sequence[Tensor]) -> None:
    """Check that the shape operand of a dynamic op is a constant, and is the shape that it declares."""
    if shape and (sizes := tuple(required_constant(shape[0], "shape").tolist())) != op.shape:
        raise ModelError(f"{op.operation.name} is given the shape {sizes}, and declares {op.shape}.")


@handles("constant", reads="value")
def constant(op: OpCall) -> Tensor:
    if not isinstance(op["value"], np.ndarray):
        raise ModelError("A constant must be dense.")
    return public(op["value"], op.dtype())


@handles("iota", "dynamic_iota", reads="iota_dimension")
def iota(op: OpCall, *shape: Tensor) -> Tensor:
    _check_shape(op, shape)
    return public(positions_along(op.shape, op["iota_dimension"]), op.dtype())


@handles("broadcast_in_dim", "dynamic_broadcast_in_dim", reads="broadcast_dimensions")
def broadcast_in_dim(op: OpCall, x: Tensor, *shape: Tensor) -> Tensor:
    _check_shape(op, shape)
    return spread(x, op.shape, op.integers("broadcast_dimensions"))


@handles("broadcast")
def broadcast(op: OpCall, x: Tensor) -> Tensor:
    return movement.broadcast_to(x, op.shape)


@handles("reshape", "dynamic_reshape")
def reshape(op: OpCall, x: Tensor, *shape: Tensor) -> Tensor:
    _check_shape(op, shape)
    return movement.reshape(x, op.shape)


@handles("transpose", reads="permutation")
def transpose(op: OpCall, x: Tensor) -> Tensor:
    return movement.transpose(x, op.integers("permutation"))


@handles("reverse", reads="dimensions")
def reverse(op: OpCall, x: Tensor) -> Tensor:
    return ops.flip(x, op.integers("dimensions"))


@handles("concatenate", reads="dimension")
def concatenate(op: OpCall, *parts: Tensor) -> Tensor:
    return movement.concatenate([x for x in parts if x.size], op["dimension"])


def _attributes_or_operands(op: OpCall, operands: Sequence[Tensor], *names: str) -> list[list[int]]:
    """Return attributes, which the dynamic form of the op takes as operands."""
    return [required_constant(x, "sizes").tolist() for x in operands] or [op.integers(name) for name in names]


@handles("slice", reads="start_indices limit_indices strides")
@handles("real_dynamic_slice")
def slice_(op: OpCall, x: Tensor, *limits: Tensor) -> Tensor:
    given = _attributes_or_operands(op, limits, "start_indices", "limit_indices", "strides")
    for axis, part in enumerate(map(slice, *given)):
        x = movement.sliced(x, axis, part)
    return x


@handles("pad", reads="edge_padding_low edge_padding_high interior_padding")
@handles("dynamic_pad")
def pad(op: OpCall, x: Tensor, fill: Tensor, *widths: Tensor) -> Tensor:
    given = _attributes_or_operands(op, widths, "edge_padding_low", "edge_padding_high", "interior_padding")
    for axis, each in enumerate(zip(*given, strict=True)):
        x = padded(x, fill, axis, *each)
    return x


@handles("tuple")
def tuple_(op: OpCall, *values: Value) -> Value:
    return list(values)


@handles("get_tuple_element", reads="index")
def get_tuple_element(op: OpCall, values: Value) -> Value:
    return values[op["index"]]


@handles("optimization_barrier")
def optimization_barrier(op: OpCall, *values: Value) -> tuple[Value, ...]:
    return values
