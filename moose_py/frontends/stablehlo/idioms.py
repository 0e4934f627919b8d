"""Patterns that find the native op in its expanded form, which would cost more and leave the range sooner.

They apply to fixed point. Floats are computed as the module spells them out.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import ml_dtypes
import numpy as np

from moose_py import ops
from moose_py.dsl.tensor import Tensor
from moose_py.frontends.stablehlo.simplification import both_orders
from moose_py.frontends.stablehlo.sketch import Pattern, number
from moose_py.ir.graph import Node

_GELU_SLOPE, _GELU_CUBE = math.sqrt(2 / math.pi), 0.044715

IDIOMS: list[Pattern] = []


def _idiom(*names: str) -> Callable[[Pattern], Pattern]:
    def register(pattern: Pattern) -> Pattern:
        IDIOMS.append(lambda node: pattern(node) if node.op in names and node.type.dtype.is_fixedpoint else None)
        return pattern

    return register


def _is_about(value: float | None, exact: float) -> bool:
    """Whether a module's float may stand for that number."""
    if value is None:
        return False
    return math.isclose(value, exact, rel_tol=1e-6) or value in (
        float(np.float16(exact)),
        float(ml_dtypes.bfloat16(exact)),
    )


def _times(x: Tensor, factor: float) -> Tensor:
    nearest = math.copysign(2.0 ** round(math.log2(abs(factor))), factor)
    factor = nearest if math.isclose(factor, nearest, rel_tol=1e-6) else factor
    return -x if factor == -1 else x * factor


def _scaled(node: Node) -> tuple[float, Node]:
    """A number, and what it multiplies."""
    if node.op == "negative":
        factor, inner = _scaled(node.inputs[0])
        return -factor, inner
    for x, other in both_orders(node) if node.op == "mul" else [node.inputs] if node.op == "div" else ():
        if (value := number(other)) and 1e-6 < abs(value) < 1e6:
            return (value if node.op == "mul" else 1 / value), x
    return 1.0, node


def _unscaled(node: Node) -> tuple[float, Node]:
    total = 1.0
    for _ in range(3):
        factor, node = _scaled(node)
        total *= factor
    return total, node


def _polynomial(node: Node, x: Node, depth: int = 7) -> np.polynomial.Polynomial | None:
    if node is x or number(node) is not None:
        return np.polynomial.Polynomial([0, 1] if node is x else [number(node)])
    if not depth or node.op not in ("add", "sub", "mul", "div", "negative", "power"):
        return None
    if (a := _polynomial(node.inputs[0], x, depth - 1)) is None or node.op == "negative":
        return None if a is None else -a
    if node.op in ("div", "power"):
        value = number(node.inputs[1])
        return a / value if node.op == "div" and value else a ** int(value) if value in (2, 3) else None
    if (b := _polynomial(node.inputs[1], x, depth - 1)) is None:
        return None
    return a + b if node.op == "add" else a - b if node.op == "sub" else a * b


def _one_plus(node: Node, *names: str) -> tuple[int, Node] | None:
    """The sign and the term of 1 + f(z) or 1 - f(z)."""
    for one, term in both_orders(node) if node.op == "add" else [node.inputs] if node.op == "sub" else ():
        if number(one) == 1 and term.op in names:
            return 1 if node.op == "add" else -1, term
    return None


@_idiom("mul")
def cancelled(node: Node) -> Tensor | None:
    """The half of a GELU may come last, when the rest has been taken for twice the GELU."""
    outer, inner = _scaled(node)
    factor, x = _scaled(inner)
    return Tensor(x) if inner is not node and outer * factor == 1 else None


@_idiom("mul")
def gated(node: Node) -> Tensor | None:
    """x * sigmoid(x) to silu, and x * (1 + erf(x / sqrt 2)) / 2 or its form with tanh to gelu."""
    for (a, x), (b, gate) in (map(_unscaled, pair) for pair in both_orders(node)):
        sign, step = (1, gate) if gate.op == "sigmoid" else _one_plus(gate, "erf", "tanh") or (0, gate)
        if not sign or number(x) is not None or (inner := _polynomial(step.inputs[0], x)) is None:
            continue
        terms: list[float] = (sign * inner).coef.astype(float).tolist()
        constant, slope, square, cube, *higher = [*terms, 0.0, 0.0, 0.0]
        if constant or square or any(higher) or not 1e-6 < abs(slope) < 1e6:
            continue
        if step.op == "sigmoid" and not cube:
            return _times(ops.silu(_times(Tensor(x), slope)), a * b / slope)
        if step.op == "erf" and not cube:
            scale = 1 if _is_about(slope, math.sqrt(0.5)) else slope * math.sqrt(2)
            return _times(ops.gelu(_times(Tensor(x), scale)), 2 * a * b / scale)
        scale = 1 if _is_about(slope, _GELU_SLOPE) else slope / _GELU_SLOPE
        if step.op == "tanh" and _is_about(cube / slope / scale**2, _GELU_CUBE):
            return _times(ops.gelu(_times(Tensor(x), scale), True), 2 * a * b / scale)
    return None


@_idiom("div")
def logistic(node: Node) -> Tensor | None:
    top, (sign, power) = node.inputs[0], _one_plus(node.inputs[1], "exp") or (0, node)
    if sign != 1:
        return None
    return ops.sigmoid(Tensor(power.inputs[0])) if top is power else Tensor(top) * ops.sigmoid(-Tensor(power.inputs[0]))


@_idiom("add")
def logistic_by_tanh(node: Node) -> Tensor | None:
    """1/2 + tanh(x / 2) / 2, which is how XLA expands it."""
    for half, (factor, tanh) in ((number(a), _scaled(b)) for a, b in both_orders(node)):
        if half == factor == 0.5 and tanh.op == "tanh" and (inner := _scaled(tanh.inputs[0]))[0] == 0.5:
            return ops.sigmoid(Tensor(inner[1]))
    return None


@_idiom("log", "log1p")
def softplus(node: Node) -> Tensor | None:
    sign, power = (1, node.inputs[0]) if node.op == "log1p" else _one_plus(node.inputs[0], "exp") or (0, node)
    return ops.softplus(Tensor(power.inputs[0])) if sign == 1 and power.op == "exp" else None


@_idiom("add")
def stable_softplus(node: Node) -> Tensor | None:
    """max(x, 0) + softplus(-|x|)."""
    for ramp, tail in both_orders(node):
        factor, size = _scaled(tail.inputs[0]) if (ramp.op, tail.op) == ("relu", "softplus") else (0, node)
        if factor == -1 and size.op == "abs" and size.inputs == ramp.inputs:
            return ops.softplus(Tensor(ramp.inputs[0]))
    return None


def _axes(reduction: Node, name: str) -> tuple[int, ...] | None:
    return reduction.attributes["axis"] if reduction.op == name and reduction.attributes["keepdims"] else None


def _exponentials(total: Node) -> tuple[Node, Tensor, Node | None, tuple[int, ...]] | None:
    """For the sum of exp(x - shift), with a shift that is the same for all terms: those terms, x, it, and the axes."""
    if (axes := _axes(total, "sum")) is None:
        return None
    terms, mask = total.inputs[0], None
    if terms.op == "where" and number(terms.inputs[2]) == 0:
        mask, terms = terms.inputs[:2]
    if terms.op != "exp" or terms.type != total.inputs[0].type:
        return None
    x, shift = terms.inputs[0], None
    if x.op == "sub" and x.inputs[0].type == x.type:
        sizes = (1,) * (len(x.type.shape) - len(x.inputs[1].type.shape)) + x.inputs[1].type.shape
        x, shift = x.inputs if all(sizes[axis] == 1 for axis in axes) else (x, None)
    if mask is not None and not (x.op == "where" and x.inputs[0] is mask and number(x.inputs[2]) == -math.inf):
        return None
    return terms, Tensor(x), shift, axes


@_idiom("div", "mul")
def softmax(node: Node) -> Tensor | None:
    """e / sum(e); also e * (g / sum(e)), which the gradient of a cross entropy has."""
    pairs = [(terms, *other.inputs) for terms, other in both_orders(node) if other.op == "div"]
    for terms, factor, total in pairs if node.op == "mul" else [(node.inputs[0], None, node.inputs[1])]:
        if (found := _exponentials(total)) is not None and found[0] is terms:
            result = ops.softmax(found[1], found[3])
            return result if factor is None else result * Tensor(factor)
    return None


@_idiom("log")
def logsumexp(node: Node) -> Tensor | None:
    total = node.inputs[0]
    if (found := _exponentials(total.inputs[0] if total.op == "abs" else total)) is None:
        return None
    _, x, shift, axes = found
    result = ops.logsumexp(x, axes, keepdims=True)
    return result if shift is None else result - Tensor(shift)


@_idiom("add", "sub")
def undone_shift(node: Node) -> Tensor | None:
    """(logsumexp(x) - m) + m, and (x - m) - (logsumexp(x) - m)."""
    for other, shifted in both_orders(node) if node.op == "add" else [node.inputs]:
        if shifted.op == "sub" and shifted.inputs[0].op == "logsumexp":
            total, shift = shifted.inputs
            if node.op == "add" and other is shift:
                return Tensor(total)
            if node.op == "sub" and other.op == "sub" and other.inputs[1] is shift:
                return Tensor(other.inputs[0]) - Tensor(total)
    return None


@_idiom("sub")
def log_softmax(node: Node) -> Tensor | None:
    x, total = node.inputs
    axes = _axes(total, "logsumexp")
    return ops.log_softmax(Tensor(x), axes) if axes is not None and total.inputs[0] is x else None


@_idiom("exp")
def exp_of_log_softmax(node: Node) -> Tensor | None:
    [x] = node.inputs
    return ops.softmax(Tensor(x.inputs[0]), x.attributes["axis"]) if x.op == "log_softmax" else None


def _unshaped(node: Node) -> Node:
    return node.inputs[0] if node.op == "reshape" else node


def _root_of(node: Node) -> Node | None:
    """The x of x * x, in whatever shape."""
    node = _unshaped(node)
    is_square = (node.op == "mul" and len(set(node.inputs)) == 1) or (
        node.op == "power" and number(node.inputs[1]) == 2
    )
    return _unshaped(node.inputs[0]) if is_square else None


def _centred(node: Node | None) -> tuple[Node, tuple[int, ...]] | None:
    """The x and the axes of x - mean(x)."""
    if node is None or node.op != "sub" or (axes := _axes(node.inputs[1], "mean")) is None:
        return None
    return (node.inputs[0], axes) if node.inputs[1].inputs[0] is node.inputs[0] else None


@_idiom("div", "mul")
def moments(node: Node) -> Tensor | None:
    """A sum over its count to a mean, whose sum cannot overflow; of squared deviations, to a variance."""
    factor, total = _scaled(node)
    if total is node or (axes := _axes(total, "sum")) is None:
        return None
    [terms] = total.inputs
    count, divisor = terms.type.size // max(total.type.size, 1), round(1 / factor)
    if not 0 < divisor <= count or not math.isclose(factor * divisor, 1, rel_tol=1e-7):
        return None
    if (found := _centred(_root_of(terms))) is not None and (found[0].type, found[1]) == (terms.type, axes):
        return ops.var(Tensor(found[0]), axes, ddof=count - divisor, keepdims=True)
    return ops.mean(Tensor(terms), axes, keepdims=True) if divisor == count else None


@_idiom("sub")
def variance_by_moments(node: Node) -> Tensor | None:
    """mean(x * x) - mean(x) * mean(x)."""
    squares, mean = node.inputs[0], _root_of(node.inputs[1])
    if mean is None or (axes := _axes(mean, "mean")) is None or _axes(squares, "mean") != axes:
        return None
    [x], [terms] = mean.inputs, squares.inputs
    alike = terms.type == x.type and node.inputs[1].type == squares.type and _root_of(terms) is _unshaped(x)
    return ops.var(Tensor(x), axes, keepdims=True) if alike else None


@_idiom("relu", "sqrt")
def of_a_variance(node: Node) -> Tensor | None:
    [x] = node.inputs
    if x.op != "var":
        return None
    return Tensor(x) if node.op == "relu" else ops.std(Tensor(x.inputs[0]), **x.attributes)


@_idiom("div")
def inverse_power(node: Node) -> Tensor | None:
    """1 / sqrt(x); and 1 / (x * x), which the gradient of a quotient has, and whose square soon leaves the range."""
    top, bottom = node.inputs
    if number(top) != 1:
        return None
    if bottom.op == "mul" and bottom.inputs[0] is bottom.inputs[1]:
        return ops.square(1 / Tensor(bottom.inputs[0]))
    return ops.rsqrt(Tensor(bottom.inputs[0])) if bottom.op == "sqrt" else None


def _gains(node: Node) -> Iterator[tuple[Node, Node]]:
    return (pair for pair in (both_orders(node) if node.op == "mul" else ()) if pair[0].op == "rsqrt")


@_idiom("mul")
def gain_last(node: Node) -> Tensor | None:
    """Flax multiplies the root by the gain first. The compiler knows a layer norm by the other order."""
    for centred, other in both_orders(node):
        for root, gain in _gains(other) if _centred(centred) else ():
            return Tensor(centred) * Tensor(root) * Tensor(gain)
    return None
