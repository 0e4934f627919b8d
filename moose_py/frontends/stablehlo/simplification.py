"""Patterns that fold constants, put off broadcasts and reshapes, and drop ops that do nothing."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from moose_py import ops
from moose_py.dsl import movement
from moose_py.dsl.define import CATALOGUE
from moose_py.dsl.tensor import Tensor, emit
from moose_py.frontends.stablehlo.sketch import is_ordinary, known, number, public, unbroadcast
from moose_py.ir import rules
from moose_py.ir.dtypes import DType, bool_
from moose_py.ir.graph import Node
from moose_py.ir.ops import OPS, Trait
from moose_runtime import kernels
from moose_runtime.values import Array

MOST_FOLDED = 1 << 26  # elements. A larger public tensor is left for the parties to compute.

_NEUTRAL = {"add": 0, "mul": 1, "logical_and": True, "logical_or": False, "logical_xor": False}
_NEUTRAL_ON_THE_RIGHT = {"sub": 0, "div": 1, "power": 1, "left_shift": 0, "right_shift": 0}
_ABSORBING = {"logical_and": False, "logical_or": True}


def is_elementwise(node: Node) -> bool:
    return OPS[node.op].rule in (rules.elementwise, rules.predicate) or node.op in ("where", "cast", "piecewise")


def both_orders(node: Node) -> Iterator[tuple[Node, Node]]:
    yield from (node.inputs[:2], node.inputs[1::-1])  # type: ignore[misc]


def extreme(dtype: DType, side: int) -> Any:
    """The value that nothing lies above, or for a negative `side` below."""
    if dtype.is_integer:
        return np.iinfo(dtype.name).max if side > 0 else np.iinfo(dtype.name).min
    return side > 0 if dtype.is_boolean else side * math.inf


def again(node: Node, *inputs: Tensor) -> Tensor:
    return emit(node.op, *inputs, **node.attributes)


def _cast(x: Array, dtype: DType) -> Array:
    if x.dtype.kind == "f" and dtype.is_integer:  # it saturates, as in XLA
        low, high = extreme(dtype, -1), extreme(dtype, 1)
        inside = np.where((x > low) & (x < high), x, 0).astype(dtype.name)
        return np.where(x <= low, low, np.where(x >= high, high, inside))
    return x


_EVALUATORS: dict[str, Callable[..., Any]] = {
    "bits": lambda x, width: np.stack([x >> bit & 1 for bit in range(width)]),
    "cast": _cast,
    "one_hot": lambda x, count: np.equal.outer(np.arange(count), x),
    "softmax": lambda x, axis, upmost_index: CATALOGUE["softmax"].reference(x, axis),
    "take": lambda table, index: table[index],
}


def evaluated(node: Node, *values: Array) -> Array | None:
    """What the node's op makes of public values."""
    kernel = OPS[node.op].kernel
    with np.errstate(all="ignore"):
        if node.has(Trait.MOVEMENT):
            return np.asarray(kernels.load()[node.op].run(*values, **node.attributes))
        if node.op in _EVALUATORS:
            return np.asarray(_EVALUATORS[node.op](*values, **node.options))
        if kernel is not None:
            dtype = np.dtype(node.type.dtype.numpy_dtype).name
            return np.asarray(kernels.load()[kernel].run(*values, **node.options, dtype=dtype))
        return np.asarray(CATALOGUE[node.op].reference(*values, **node.options)) if node.op in CATALOGUE else None


def folded(node: Node) -> Tensor | None:
    if node.op == "broadcast_to" or not node.inputs or any(unbroadcast(x).op != "constant" for x in node.inputs):
        return None
    if max(each.type.size for each in (node, *node.inputs)) > MOST_FOLDED:
        return None
    result = evaluated(node, *(value for value in map(known, node.inputs) if value is not None))
    return None if result is None else public(result, node.type.dtype)


def uniform(node: Node) -> Tensor | None:
    """A constant whose elements are alike is a broadcast number."""
    if node.op != "constant" or not node.type.shape or not node.type.size:
        return None
    first = (value := node.attributes["value"]).flat[0]
    alike = (value == first).all() or (first != first and np.isnan(value).all())
    return public(first, node.type.dtype) if alike else None


def late_broadcast(node: Node) -> Tensor | None:
    """Work on a tensor before it is repeated."""
    if not any(each.op == "broadcast_to" for each in node.inputs):
        return None
    sources = [Tensor(unbroadcast(each)) for each in node.inputs]
    if is_elementwise(node):
        return again(node, *sources)
    x, shape = sources[0], node.inputs[0].type.shape
    if node.op == "broadcast_to":
        return x
    if node.op not in ("reshape", "transpose", "slice", "gather"):
        return None
    if x.size == 1:
        return movement.reshape(x, ())
    x = movement.reshape(x, (1,) * (len(shape) - x.ndim) + x.shape)
    if node.op == "transpose":
        return again(node, x)
    if node.op == "slice":
        return x if x.shape[node.attributes["axis"]] == 1 else again(node, x)
    if node.op == "reshape" and [n for n in shape if n != 1] == [n for n in node.type.shape if n != 1]:
        sizes = iter([size for size, full in zip(x.shape, shape, strict=True) if full != 1])
        return movement.reshape(x, [1 if full == 1 else next(sizes) for full in node.type.shape])
    return None


def late_reshape(node: Node) -> Tensor | None:
    """So that a reduction and what is done to it keep their axes, and meet the next reshape."""
    if node.op == "reshape" and node.inputs[0].op == "reshape":
        return movement.reshape(Tensor(node.inputs[0].inputs[0]), node.type.shape)
    if not is_elementwise(node):
        return None
    whole = [each for each in node.inputs if each.op == "reshape" and each.type.shape == node.type.shape]
    others = [each for each in node.inputs if each not in whole]
    if len({each.inputs[0].type.shape for each in whole}) != 1 or any(each.type.shape for each in others):
        return None
    result = again(node, *(Tensor(each.inputs[0] if each in whole else each) for each in node.inputs))
    return movement.reshape(result, node.type.shape)


def part_of_a_join(node: Node) -> Tensor | None:
    """A slice that undoes a concatenation, whose public parts so stay public."""
    if node.op != "slice" or node.attributes["step"] != 1 or not node.type.size:
        return None
    axis, start, count = (node.attributes[key] for key in ("axis", "start", "count"))
    source = node.inputs[0]
    while source.op == "concatenate" and source.attributes["axis"] == axis:
        edges = [0]
        for each in source.inputs:
            edges.append(edges[-1] + each.type.shape[axis])
        first = max(at for at, edge in enumerate(edges) if edge <= start)
        if start + count > edges[first + 1]:
            if start == edges[first] and start + count in edges:
                return movement.concatenate([*map(Tensor, source.inputs[first : edges.index(start + count)])], axis)
            break
        source, start = source.inputs[first], start - edges[first]
    return None if source is node.inputs[0] else movement.sliced(Tensor(source), axis, slice(start, start + count))


def identities(node: Node) -> Tensor | None:
    if node.op in ("negative", "logical_not") and node.inputs[0].op == node.op:
        return Tensor(node.inputs[0].inputs[0])
    if node.op in _NEUTRAL_ON_THE_RIGHT and number(node.inputs[1]) == _NEUTRAL_ON_THE_RIGHT[node.op]:
        return Tensor(node.inputs[0])
    if node.op in ("require", "assume") and number(node.inputs[1]) is True:
        return Tensor(node.inputs[0])
    if node.op in _ABSORBING and node.inputs[0] is node.inputs[1]:
        return Tensor(node.inputs[0])
    for x, other in both_orders(node) if node.op in _NEUTRAL else ():
        if (value := number(other)) == _NEUTRAL[node.op]:
            return Tensor(x)
        if value is not None and value == _ABSORBING.get(node.op, 0 if node.op == "mul" and is_ordinary(x) else None):
            return Tensor(other)
    return None


def _lies_beyond(bound: Node, x: Node, side: int) -> bool:
    """Whether a number lies at or past the end of all that `x` can be."""
    dtype, value = x.type.dtype, number(bound)
    end = side * 2.0**dtype.integ if dtype.is_fixedpoint and is_ordinary(x) else extreme(dtype, side)
    return value is not None and side * value >= side * end


def bounds(node: Node) -> Tensor | None:
    """The start of a maximum or of a minimum."""
    side = {"maximum": -1, "minimum": 1}.get(node.op)
    for x, bound in both_orders(node) if side else ():
        if side and (x is bound or _lies_beyond(bound, x, side)):
            return Tensor(x)
        if side == -1 and number(bound) == 0 and not node.type.dtype.is_boolean:
            return ops.relu(Tensor(x))
    return None


def empty_softmax(node: Node) -> Tensor | None:
    """A row of -inf comes out uniform, but a test for NaN must find it, as in `nan_to_num(softmax(x))`."""
    if node.op != "equal" or (weights := node.inputs[0]) is not node.inputs[1] or weights.op != "softmax":
        return None
    return ops.any(Tensor(weights.inputs[0]) != -math.inf, weights.attributes["axis"], keepdims=True)


def infinity_in_a_choice(node: Node) -> Tensor | None:
    """`nan_to_num` looks for -inf where it has put the largest float for inf, and flags cannot tell those apart."""
    for x, bound in both_orders(node) if node.op == "equal" else ():
        if x.op == "where" and number(bound) in (-math.inf, math.inf) and any(map(number, x.inputs[1:])):
            return ops.where(Tensor(x.inputs[0]), *(Tensor(each) == Tensor(bound) for each in x.inputs[1:]))
    return None


def decided_comparison(node: Node) -> Tensor | None:
    """The tests for NaN and for infinity, of what can be neither."""
    if node.op not in ("less", "less_equal", "equal"):
        return None
    if node.inputs[0] is node.inputs[1] and is_ordinary(node.inputs[0]):
        return public(node.op != "less", bool_)
    for (x, bound), above in zip(both_orders(node), (1, -1), strict=True):
        value = number(bound) if x.type.dtype.is_fixedpoint and is_ordinary(x) else None
        if value is not None and not abs(value) <= 2.0**x.type.dtype.integ:
            return public(node.op != "equal" and above * value > 0, bool_)
    return None


def tiny_threshold(node: Node) -> Tensor | None:
    """`x < 1e-12` is meant to hold for 0, though the dtype rounds the threshold to that."""
    if node.op not in ("less", "less_equal") or not (dtype := node.inputs[0].type.dtype).is_fixedpoint:
        return None
    for position, value in enumerate(map(number, node.inputs)):
        if value and abs(value) <= 2.0 ** -(dtype.frac + 1):
            operands = [public(0, dtype) if at == position else Tensor(x) for at, x in enumerate(node.inputs)]
            return emit("less_equal" if (value > 0) == bool(position) else "less", *operands)
    return None


def choice(node: Node) -> Tensor | None:
    if node.op != "where":
        return None
    condition, x, y = node.inputs
    if (value := number(condition)) is not None or x is y:
        return Tensor(x if value else y)
    if condition.op == "logical_not":
        return ops.where(*map(Tensor, (condition.inputs[0], y, x)))
    if condition.op == "equal" and condition.inputs in ((x, y), (y, x)):
        return Tensor(y)
    if node.type.dtype.is_boolean and (number(x), number(y)) != (None, None):
        flag, a, b = map(Tensor, node.inputs)
        return ops.logical_xor(ops.logical_and(flag, a), ops.logical_and(ops.logical_not(flag), b))
    return None


def flags_as_numbers(node: Node) -> Tensor | None:
    """A product with a flag is a choice, which needs no rounding. So is its logarithm."""

    def flag_in(x: Node) -> Tensor | None:
        return Tensor(x.inputs[0]) if x.op == "cast" and x.inputs[0].type.dtype.is_boolean else None

    if node.op == "cast" and (flag := flag_in(node.inputs[0])) is not None:
        return ops.cast(flag, node.type.dtype)
    if node.op in ("log", "log2") and (flag := flag_in(node.inputs[0])) is not None:  # a mask, to be added
        return ops.where(flag, public(0, node.type.dtype), public(-math.inf, node.type.dtype))
    for x, other in both_orders(node) if node.op == "mul" else ():
        if (flag := flag_in(other)) is not None and is_ordinary(x):
            return ops.where(flag, Tensor(x), 0)
    return None


SIMPLIFICATION = [
    uniform,
    late_broadcast,
    folded,
    late_reshape,
    part_of_a_join,
    identities,
    bounds,
    empty_softmax,
    decided_comparison,
    infinity_in_a_choice,
    tiny_threshold,
    choice,
    flags_as_numbers,
]
