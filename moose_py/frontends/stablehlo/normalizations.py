"""More idioms, those with a reduction in them: softmax and its relatives, moments, and layer norm."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import product

from moose_py import ops
from moose_py.dsl.tensor import Tensor
from moose_py.frontends.stablehlo.idioms import idiom, peeled
from moose_py.frontends.stablehlo.simplification import both_orders
from moose_py.frontends.stablehlo.sketch import number, public
from moose_py.ir.graph import Node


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


@idiom("div", "mul")
def softmax(node: Node) -> Tensor | None:
    """e / sum(e); also e * (g / sum(e)), which the gradient of a cross entropy has."""
    pairs = [(terms, *other.inputs) for terms, other in both_orders(node) if other.op == "div"]
    for terms, factor, total in pairs if node.op == "mul" else [(node.inputs[0], None, node.inputs[1])]:
        if (found := _exponentials(total)) is not None and found[0] is terms:
            result = ops.softmax(found[1], found[3])
            return result if factor is None else result * Tensor(factor)
    return None


@idiom("log")
def logsumexp(node: Node) -> Tensor | None:
    total = node.inputs[0]
    if (found := _exponentials(total.inputs[0] if total.op == "abs" else total)) is None:
        return None
    _, x, shift, axes = found
    result = ops.logsumexp(x, axes, keepdims=True)
    return result if shift is None else result - Tensor(shift)


@idiom("add", "sub")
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


@idiom("sub")
def log_softmax(node: Node) -> Tensor | None:
    x, total = node.inputs
    axes = _axes(total, "logsumexp")
    return ops.log_softmax(Tensor(x), axes) if axes is not None and total.inputs[0] is x else None


@idiom("exp")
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


@idiom("div", "mul")
def moments(node: Node) -> Tensor | None:
    """A sum over its count to a mean, whose sum cannot overflow; of squared deviations, to a variance."""
    factor, total = peeled(node)
    if total is node or (axes := _axes(total, "sum")) is None:
        return None
    [terms] = total.inputs
    count, divisor = terms.type.size // max(total.type.size, 1), round(1 / factor)
    divisor = count if math.isclose(factor * count, 1, rel_tol=1e-7) else divisor  # a float32 holds few large counts
    if not 0 < divisor <= count or not math.isclose(factor * divisor, 1, rel_tol=1e-7):
        return None
    if (found := _centred(_root_of(terms))) is not None and (found[0].type, found[1]) == (terms.type, axes):
        return ops.var(Tensor(found[0]), axes, ddof=count - divisor, keepdims=True)
    if (found := _centred(terms)) is not None and found[1] == axes:  # Keras corrects its variance by this
        return public(0, node.type.dtype)
    return ops.mean(Tensor(terms), axes, keepdims=True) if divisor == count else None


@idiom("sub")
def variance_by_moments(node: Node) -> Tensor | None:
    """mean(x * x) - mean(x) * mean(x)."""
    squares, mean = node.inputs[0], _root_of(node.inputs[1])
    if mean is None or (axes := _axes(mean, "mean")) is None or _axes(squares, "mean") != axes:
        return None
    [x], [terms] = mean.inputs, squares.inputs
    alike = terms.type == x.type and node.inputs[1].type == squares.type and _root_of(terms) is _unshaped(x)
    return ops.var(Tensor(x), axes, keepdims=True) if alike else None


@idiom("relu", "sqrt")
def of_a_variance(node: Node) -> Tensor | None:
    [x] = node.inputs
    if x.op != "var":
        return None
    return Tensor(x) if node.op == "relu" else ops.std(Tensor(x.inputs[0]), **x.attributes)


@idiom("div")
def inverse_power(node: Node) -> Tensor | None:
    """1 / sqrt(x); and 1 / (x * x), which the gradient of a quotient has, and whose square soon leaves the range."""
    top, bottom = node.inputs
    if number(top) != 1:
        return None
    if bottom.op == "mul" and bottom.inputs[0] is bottom.inputs[1]:
        return ops.square(1 / Tensor(bottom.inputs[0]))
    return ops.rsqrt(Tensor(bottom.inputs[0])) if bottom.op == "sqrt" else None


@idiom("add")
def folded_mean(node: Node) -> Tensor | None:
    """x * f + (b - mean(x) * f), as TensorFlow and Keras normalize, to (x - mean(x)) * f + b."""
    for scaled, rest in both_orders(node):
        sums = [(a, b, 1) for a, b in both_orders(rest)] if rest.op == "add" else []
        sums += [(rest.inputs[0], rest.inputs[1], -1)] if rest.op == "sub" else []
        for bias, other, sign in [(None, rest, 1), *sums]:
            for (x, factor), (mean, same) in _pairings(scaled, other):
                flip, mean = peeled(mean)
                if same is factor and sign * flip == -1 and _axes(mean, "mean") and mean.inputs[0] is x:
                    result = (Tensor(x) - Tensor(mean)) * Tensor(factor)
                    return result if bias is None else result + Tensor(bias)
    return None


def _pairings(a: Node, b: Node) -> Iterator[tuple[tuple[Node, Node], tuple[Node, Node]]]:
    return product(both_orders(a), both_orders(b)) if a.op == b.op == "mul" else iter(())


def _gains(node: Node) -> Iterator[tuple[Node, Node]]:
    return (pair for pair in (both_orders(node) if node.op == "mul" else ()) if pair[0].op == "rsqrt")


@idiom("mul")
def gain_last(node: Node) -> Tensor | None:
    """Flax multiplies the root by the gain first. The compiler knows a layer norm by the other order."""
    for centred, other in both_orders(node):
        for root, gain in _gains(other) if _centred(centred) else ():
            return Tensor(centred) * Tensor(root) * Tensor(gain)
    return None
