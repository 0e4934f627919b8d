"""Ops that make a tensor, or rearrange one in a way that is public."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from moose_py import ops
from moose_py.compiler.passes.folding import MOST_FOLDED, public
from moose_py.dsl import movement
from moose_py.dsl.tensor import Tensor
from moose_py.errors import ModelError
from moose_py.frontends.stablehlo.interpreter import OpCall, Value, handles, needed
from moose_py.frontends.stablehlo.syntax import check_size
from moose_runtime.values import Array, Shape


def ordered_as(x: Tensor, axes: Sequence[int]) -> Tensor:
    """The inverse of a transpose: axis i of `x` goes to the rank of `axes[i]` among them."""
    return movement.transpose(x, np.argsort(axes).tolist())


def spread(x: Tensor, shape: Shape, axes: Sequence[int]) -> Tensor:
    """Broadcast so that axis i of `x` lies along `axes[i]`."""
    sizes = dict(zip(axes, x.shape, strict=True))
    aligned = movement.reshape(ordered_as(x, axes), [sizes.get(axis, 1) for axis in range(len(shape))])
    return movement.broadcast_to(aligned, shape)


def counting(shape: Shape, axis: int) -> Array:
    if shape[axis] > MOST_FOLDED:
        raise ModelError(f"An axis that is counted along has at most {MOST_FOLDED} elements, not {shape[axis]}.")
    return np.broadcast_to(np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - axis - 1)), shape)


def padded(x: Tensor, fill: Tensor, axis: int, low: int, high: int, interior: int = 0) -> Tensor:
    """A negative width removes elements."""

    def filling(count: int) -> Tensor:
        return movement.broadcast_to(fill, (*x.shape[:axis], count, *x.shape[axis + 1 :]))

    if interior and (length := x.shape[axis]) > 1:
        end = length + (length - 1) * interior + high
        check_size("A padded axis", (low + end,))
        places = np.arange(-low, end)
        source, rest = np.divmod(places, interior + 1)
        inside = (rest == 0) & (source >= 0) & (source < length)
        return movement.gather(movement.concatenate([x, filling(1)], axis), axis, np.where(inside, source, length))
    total = low + x.shape[axis] + high
    kept = movement.sliced(x, axis, slice(max(-low, 0), max(x.shape[axis] + min(high, 0), 0)))
    before = min(max(low, 0), total)
    parts = [filling(before), kept, filling(total - before - kept.shape[axis])]
    return movement.concatenate([each for each in parts if each.shape[axis]] or [kept], axis)


def _check_shape(site: OpCall, shape: Sequence[Tensor]) -> None:
    """A dynamic op is taken if its shape is a constant."""
    if shape and (sizes := tuple(needed(shape[0], "shape").tolist())) != site.shape:
        raise ModelError(f"{site.operation.name} is given the shape {sizes}, and declares {site.shape}.")


@handles("constant", reads="value")
def constant(site: OpCall) -> Tensor:
    if not isinstance(site["value"], np.ndarray):
        raise ModelError("A constant must be dense.")
    return public(site["value"], site.dtype())


@handles("iota", "dynamic_iota", reads="iota_dimension")
def iota(site: OpCall, *shape: Tensor) -> Tensor:
    _check_shape(site, shape)
    return public(counting(site.shape, site["iota_dimension"]), site.dtype())


@handles("broadcast_in_dim", "dynamic_broadcast_in_dim", reads="broadcast_dimensions")
def broadcast_in_dim(site: OpCall, x: Tensor, *shape: Tensor) -> Tensor:
    _check_shape(site, shape)
    return spread(x, site.shape, site.integers("broadcast_dimensions"))


@handles("broadcast")
def broadcast(site: OpCall, x: Tensor) -> Tensor:
    return movement.broadcast_to(x, site.shape)


@handles("reshape", "dynamic_reshape")
def reshape(site: OpCall, x: Tensor, *shape: Tensor) -> Tensor:
    _check_shape(site, shape)
    return movement.reshape(x, site.shape)


@handles("transpose", reads="permutation")
def transpose(site: OpCall, x: Tensor) -> Tensor:
    return movement.transpose(x, site.integers("permutation"))


@handles("reverse", reads="dimensions")
def reverse(site: OpCall, x: Tensor) -> Tensor:
    return ops.flip(x, site.integers("dimensions"))


@handles("concatenate", reads="dimension")
def concatenate(site: OpCall, *parts: Tensor) -> Tensor:
    return movement.concatenate([x for x in parts if x.size], site["dimension"])


def _given(site: OpCall, operands: Sequence[Tensor], *names: str) -> list[list[int]]:
    """Attributes, which the dynamic form of the op takes as operands."""
    return [needed(x, "sizes").tolist() for x in operands] or [site.integers(name) for name in names]


@handles("slice", reads="start_indices limit_indices strides")
@handles("real_dynamic_slice")
def slice_(site: OpCall, x: Tensor, *limits: Tensor) -> Tensor:
    for axis, part in enumerate(map(slice, *_given(site, limits, "start_indices", "limit_indices", "strides"))):
        x = movement.sliced(x, axis, part)
    return x


@handles("pad", reads="edge_padding_low edge_padding_high interior_padding")
@handles("dynamic_pad")
def pad(site: OpCall, x: Tensor, fill: Tensor, *widths: Tensor) -> Tensor:
    given = _given(site, widths, "edge_padding_low", "edge_padding_high", "interior_padding")
    for axis, each in enumerate(zip(*given, strict=True)):
        x = padded(x, fill, axis, *each)
    return x


@handles("tuple")
def tuple_(site: OpCall, *values: Value) -> Value:
    return list(values)


@handles("get_tuple_element", reads="index")
def get_tuple_element(site: OpCall, values: Value) -> Value:
    return values[site["index"]]


@handles("optimization_barrier")
def optimization_barrier(site: OpCall, *values: Value) -> tuple[Value, ...]:
    return values
