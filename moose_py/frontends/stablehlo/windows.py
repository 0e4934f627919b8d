"""Translates the ops on sliding windows: reduce_window, select_and_scatter and convolution."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from moose_py import ops
from moose_py.compiler.passes.folding import number, public
from moose_py.dsl.movement import broadcast_to, concatenate, gather, reshape, transpose
from moose_py.dsl.tensor import Tensor
from moose_py.fixedpoint.trees import Columns, scan
from moose_py.frontends.stablehlo.bodies import MONOIDS, Monoid, by_body, key_of, operator_of, promoted
from moose_py.frontends.stablehlo.indexing import Places, scatter_into
from moose_py.frontends.stablehlo.interpreter import OpCall, handles, required_constant
from moose_py.frontends.stablehlo.shapes import ordered_as, padded
from moose_py.frontends.stablehlo.syntax import check_size
from moose_py.ir.dtypes import bool_
from moose_runtime.values import Array


class _WindowAxis(NamedTuple):
    """The size and the steps of a window along one axis."""

    size: int
    stride: int
    padding: Sequence[int]
    spacing: int  # between the elements of the operand
    dilation: int  # between those of the window

    def taps(self, length: int) -> Array:
        """Return the operand's element for each position in the window and each output, or `length` for padding.

        The shape is (size, outputs). For 3 elements, a window of 2 and padding of (1, 0), it is [[3, 0, 1], [0, 1, 2]].
        """
        padded_length = max((length - 1) * self.spacing + 1, 0) + sum(self.padding)
        offsets = range(0, padded_length - (self.size - 1) * self.dilation, self.stride)
        check_size("The windows along one axis", (self.size, len(offsets)))
        starts = np.arange(offsets.start, offsets.stop, offsets.step) - self.padding[0]
        source, rest = np.divmod(np.add.outer(np.arange(self.size) * self.dilation, starts), self.spacing)
        return np.where((rest == 0) & (source >= 0) & (source < length), source, length)

    @property
    def is_trivial(self) -> bool:
        """Whether the windows leave this axis as it is."""
        return (self.size, self.stride, self.spacing, *self.padding) == (1, 1, 1, 0, 0)


def _window_axes(
    op: OpCall, sizes: Sequence[int], spacing: str = "base_dilations", gaps: str = "window_dilations"
) -> list[_WindowAxis]:
    """Read the op's windows. `spacing` and `gaps` name its attributes for the two kinds of dilation."""
    ones = [1] * len(sizes)
    strides, spacings, dilations = (op.integers(name, ones) or ones for name in ("window_strides", spacing, gaps))
    return list(map(_WindowAxis, sizes, strides, op.integers("padding") or [[0, 0]] * len(sizes), spacings, dilations))


def _windows_along(x: Tensor, fill: Tensor, position: int, axis: _WindowAxis) -> Tensor:
    """Replace one axis by two: the positions in the window, and the outputs."""
    taps = axis.taps(x.shape[position])
    if (taps == x.shape[position]).any():  # some taps are padding, and read one element past the end
        x = padded(x, fill, position, 0, 1)
    return gather(x, position, taps)


def _windows(x: Tensor, fill: Tensor, axes: Sequence[_WindowAxis]) -> Tensor:
    """Return all windows, in the shape (elements of a window, *outputs)."""
    for position, axis in reversed(list(enumerate(axes))):
        x = ops.expand_dims(x, position) if axis.is_trivial else _windows_along(x, fill, position, axis)
    x = transpose(x, [*range(0, x.ndim, 2), *range(1, x.ndim, 2)])  # each axis has become two
    return reshape(x, (math.prod(x.shape[: len(axes)]), *x.shape[len(axes) :]))


def _as_cumulative(x: Tensor, position: int, axis: _WindowAxis, monoid: Monoid) -> Tensor | None:
    """Find a cumulative op, which JAX writes as a window as long as its axis, at a cost of that length squared."""
    length = x.shape[position]
    spans_axis = axis.size == length and axis.stride == axis.spacing == axis.dilation == 1
    if not spans_axis or sorted(axis.padding) != [0, length - 1]:
        return None
    order = slice(None, None, -1 if axis.padding[1] else 1)  # with the padding at the end, it runs backward
    rows = ops.moveaxis(x, position, 0)[order]
    rows = ops.cumsum(rows, 0) if monoid is MONOIDS["add"] else scan(rows, monoid.combine)
    return ops.moveaxis(rows[order], 0, position)


@handles("reduce_window", reads="window_dimensions window_strides base_dilations window_dilations padding")
def reduce_window(op: OpCall, *operands: Tensor) -> Columns:
    """Reduce each window, one axis after another if the body is a known op that starts from its identity."""
    (inputs, starts), axes = promoted(op, operands), _window_axes(op, op.integers("window_dimensions"))
    monoid, x = MONOIDS.get(str(operator_of(op))), inputs[0]
    if monoid is None or number(starts[0]) != monoid.identity(x.dtype):
        return by_body(op, tuple(_windows(*pair, axes) for pair in zip(inputs, starts, strict=True)), starts)
    for position, axis in enumerate(axes):
        if not axis.is_trivial:
            running = _as_cumulative(x, position, axis, monoid)
            x = monoid.reduce(_windows_along(x, starts[0], position, axis), position) if running is None else running
    return (x,)


def _winners(op: OpCall, rows: Tensor, inside: Tensor) -> Tensor:
    """Flag the element that the op selects in each window, by a knockout tournament along the first axis.

    `inside` is false for padding, which loses to any element. Each entry of `matches` says, for the pairs of one round,
    whether the first of the pair won. The winner is then traced back from the final.
    """
    select, matches = op.body(0), []
    is_order = key_of(op) is not None  # only that is sure to give the same winner in a tree as in a line
    while len(rows) > 1:
        end = len(rows) // 2 * 2 if is_order else 2
        (a, b), (has_a, has_b) = ((x[0:end:2], x[1:end:2]) for x in (rows, inside))
        matches.append(ops.logical_or(ops.logical_not(has_b), ops.logical_and(has_a, select(a, b)[0])))
        rows = concatenate([ops.where(matches[-1], a, b), rows[end:]])
        inside = concatenate([ops.logical_or(has_a, has_b), inside[end:]])
    chosen = inside
    for stays in reversed(matches):
        first = ops.logical_and(chosen[: len(stays)], stays)
        pairs = ops.stack([first, ops.logical_xor(chosen[: len(stays)], first)], 1)
        chosen = concatenate([reshape(pairs, (2 * len(stays), *stays.shape[1:])), chosen[len(stays) :]])
    return chosen


@handles("select_and_scatter", reads="window_dimensions window_strides padding")
def select_and_scatter(op: OpCall, x: Tensor, source: Tensor, start: Tensor) -> Tensor:
    """Scatter to the selected element of each window. The choice is kept as flags, so no index is secret."""
    result = broadcast_to(ops.cast(start, op.dtype()), x.shape)
    if not source.size:
        return result
    axes = _window_axes(op, op.integers("window_dimensions", [1] * x.ndim))
    count, outputs = math.prod(axis.size for axis in axes), source.shape
    check_size("The windows", (count, *outputs))
    # For each element of each window, find its position in the flattened x, and whether it is not padding.
    places, inside = np.zeros((), np.int64), np.ones((), bool)
    for position, (axis, length) in enumerate(zip(axes, x.shape, strict=True)):
        taps = axis.taps(length)
        shape = [1] * (2 * x.ndim)
        shape[position], shape[x.ndim + position] = taps.shape
        places, inside = places * length + taps.reshape(shape), inside & (taps < length).reshape(shape)
    places, inside = np.where(inside, places, 0).reshape(count, *outputs), inside.reshape(count, *outputs)
    chosen = _winners(op, gather(reshape(x, (x.size,)), 0, places), public(inside, bool_))
    flags, values = (
        reshape(ops.moveaxis(broadcast_to(each, inside.shape), 0, -1), (inside.size,)) for each in (chosen, source)
    )
    where = Places(np.moveaxis(places, 0, -1).reshape(-1), None, flags)
    [table] = scatter_into(op, 1, [reshape(result, (x.size, 1, 1))], where, [ops.cast(values, op.dtype())[:, None]])
    return reshape(table, x.shape)


def convolve(op: OpCall, x: Tensor, w: Tensor) -> Tensor:
    """Return the convolution that the op's attributes describe."""
    n = op["dimension_numbers"]
    x = transpose(x, [n.input_batch_dimension, n.input_feature_dimension, *n.input_spatial_dimensions])
    w = transpose(
        w, [n.kernel_output_feature_dimension, n.kernel_input_feature_dimension, *n.kernel_spatial_dimensions]
    )
    if not w.size or not x.size:
        return ops.zeros(op.shape, x.dtype)
    axes, groups = _window_axes(op, w.shape[2:], "lhs_dilation", "rhs_dilation"), op["feature_group_count"]
    w = ops.flip(w, [2 + position for position, flag in enumerate(op.integers("window_reversal")) if flag])
    for position, axis in enumerate(axes, 2):
        x = padded(x, public(0, x.dtype), position, axis.padding[0], axis.padding[1], axis.spacing - 1)
    if (batches := op["batch_group_count"]) > 1:  # as groups of channels
        x = ops.moveaxis(reshape(x, (batches, len(x) // batches, *x.shape[1:])), 0, 1)
        x, groups = reshape(x, (len(x), batches * x.shape[2], *x.shape[3:])), batches
    if axes:
        y = ops.conv(x, w, [axis.stride for axis in axes], 0, [axis.dilation for axis in axes], groups)
    else:
        y = ops.conv(x[..., None], w[..., None], groups=groups)[..., 0]
    return ordered_as(y, [n.output_batch_dimension, n.output_feature_dimension, *n.output_spatial_dimensions])


@handles(
    "convolution",
    "dynamic_conv",
    reads="""dimension_numbers window_strides padding lhs_dilation rhs_dilation window_reversal feature_group_count
        batch_group_count""",
)
def convolution(op: OpCall, x: Tensor, w: Tensor, *padding: Tensor) -> Tensor:
    op = op.with_attributes(padding=required_constant(padding[0], "padding")) if padding else op
    return convolve(op, ops.cast(x, op.dtype()), ops.cast(w, op.dtype()))
