"""Rewrites of fixed-point and integer ops. None costs range or accuracy, and floats keep NumPy's own results."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from moose_py import ops
from moose_py.dsl.constants import literal, value_of
from moose_py.dsl.movement import broadcast_to
from moose_py.dsl.tensor import Tensor, emit
from moose_py.fixedpoint.integers import repeated_product
from moose_py.ir.graph import Node
from moose_py.ir.rules import axes_of, reduction

_MOST_FACTORS = 8  # each rounds, so with more the general way is more accurate


def _is(node: Node, op: str) -> bool:
    return node.op == op and node.type.dtype.is_fixedpoint


def _number(node: Node) -> float | None:
    """The value of a constant with one element."""
    value = value_of(Tensor(node))
    return None if value is None or value.size != 1 else value.item()


def _both_orders(node: Node) -> Iterator[tuple[Node, Node]]:
    yield node.inputs[0], node.inputs[1]
    yield node.inputs[1], node.inputs[0]


def _method(*nodes: Node) -> dict[str, Any]:
    return {key: value for node in nodes for key, value in node.attributes.items() if key == "method"}


def small_power(node: Node) -> Tensor | None:
    """x ** 3 to products, x ** -2 to products of the reciprocal, and x ** 0.5 to a root."""
    if node.op != "power" or node.type.dtype.is_float or (count := _number(node.inputs[1])) is None:
        return None
    x = Tensor(node.inputs[0])
    if abs(count) == 0.5:
        return broadcast_to(emit("sqrt" if count > 0 else "rsqrt", x, **_method(node)), node.type.shape)
    if x.dtype.is_fixedpoint and (abs(count) > _MOST_FACTORS or not float(count).is_integer()):
        return None
    if count < 0 and x.dtype.is_integer:
        return None
    x = emit("reciprocal", x, **_method(node)) if count < 0 else x
    return broadcast_to(repeated_product(x, int(abs(count))) if count else literal(1, x.dtype), node.type.shape)


def public_divisor(node: Node) -> Tensor | None:
    """x / c to x * (1 / c). The product keeps the relative precision of a constant, however small."""
    if not _is(node, "div") or (divisors := value_of(Tensor(node.inputs[1]))) is None:
        return None
    with np.errstate(all="ignore"):
        factors = 1 / divisors
    return Tensor(node.inputs[0]) * literal(factors, node.type.dtype) if np.isfinite(factors).all() else None


def broadcast_divisor(node: Node) -> Tensor | None:
    """A divisor is inverted in its own shape, so do not broadcast it first."""
    if not (_is(node, "div") or _is(node, "mul_rsqrt")) or node.inputs[1].op != "broadcast_to":
        return None
    x, y = Tensor(node.inputs[0]), Tensor(node.inputs[1].inputs[0])
    return broadcast_to(emit(node.op, x, y, **node.attributes), node.type.shape)


def root_divisor(node: Node) -> Tensor | None:
    """x / sqrt(y) to x * rsqrt(y), and that to one op, in which the root keeps its own exponent."""
    pairs = [(node.inputs[0], node.inputs[1], "sqrt")] if _is(node, "div") else []
    pairs += [(*pair, "rsqrt") for pair in _both_orders(node)] if _is(node, "mul") else []
    for x, root, name in pairs:
        rounded = name == "rsqrt" and x.op == "constant" and x.type.size > 1  # where a product keeps their precision
        if root.op == name and not rounded:
            return emit("mul_rsqrt", Tensor(x), Tensor(root.inputs[0]), **_method(root, node))
    return None


def _reduced(node: Node, op: str) -> tuple[Node, tuple[int, ...]] | None:
    """The operand and the axes of a reduction whose result, perhaps reshaped, lines up with its operand."""
    inner = node.inputs[0] if node.op == "reshape" else node
    if inner.op != op or inner.attributes.get("ddof"):
        return None
    [x], shape = inner.inputs, node.type.shape
    axes, kept = (
        axes_of(inner.attributes["axis"], len(x.type.shape)),
        reduction(x.type, axis=inner.attributes["axis"], keepdims=True).shape,
    )
    return (x, axes) if (1,) * (len(kept) - len(shape)) + shape == kept else None


def _standardized(centred: Node, spread: Node, node: Node) -> Tensor | None:
    if (
        centred.op != "sub"
        or (found := _reduced(centred.inputs[1], "mean")) is None
        or found[0] is not centred.inputs[0]
    ):
        return None
    sums = [(v, _number(epsilon)) for v, epsilon in _both_orders(spread)] if spread.op == "add" else [(spread, 0.0)]
    for v, epsilon in sums:
        squares, axes = _reduced(v, "mean") or (v, None)
        by_squares = axes == found[1] and (squares.op, *squares.inputs) == ("mul", centred, centred)
        if epsilon is not None and 0 <= epsilon < np.inf and (by_squares or _reduced(v, "var") == found):
            return ops.layer_norm(Tensor(found[0]), found[1], epsilon, **_method(node))
    return None


def layer_norm(node: Node) -> Tensor | None:
    """(x - mean(x)) * rsqrt(v + epsilon), perhaps with a gain, where v is var(x) or the mean of the squares."""
    if not _is(node, "mul_rsqrt"):
        return None
    top, spread = node.inputs
    for centred, gain in _both_orders(top) if top.op == "mul" else [(top, None)]:
        if (result := _standardized(centred, spread, node)) is not None:
            return broadcast_to(result if gain is None else result * Tensor(gain), node.type.shape)
    return None


def logistic(node: Node) -> Tensor | None:
    """1 / (1 + exp(z)) to sigmoid(-z), since the exponential alone soon leaves the range."""
    if not (_is(node, "reciprocal") or (_is(node, "div") and _number(node.inputs[0]) == 1)):
        return None
    for one, power in _both_orders(node.inputs[-1]) if node.inputs[-1].op == "add" else ():
        if _number(one) == 1 and power.op == "exp":
            return broadcast_to(emit("sigmoid", -Tensor(power.inputs[0]), **_method(power)), node.type.shape)
    return None


PATTERNS = [small_power, public_divisor, broadcast_divisor, root_divisor, layer_norm, logistic]
