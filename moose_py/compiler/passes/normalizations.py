"""These idioms have a reduction in them: softmax and its relatives, moments, and layer norm."""

from __future__ import annotations

import math

from moose_py import ops
from moose_py.compiler.passes.folding import public
from moose_py.compiler.passes.idioms import idiom, split_factor
from moose_py.compiler.passes.patterns import Pattern, RewriteRule
from moose_py.dsl.tensor import Tensor
from moose_py.ir.graph import Node
from moose_runtime.values import Shape

_MASKED = "(x := where(mask, _, -inf))"
# The sum of exp(x - shift) or of exp(x). JAX's `softmax(where=)` also leaves the masked terms out of it.
_TOTAL = f"""sum(
    (summed := (terms := exp(x - shift | x)) | where(mask, (terms := exp({_MASKED} - shift | {_MASKED})), 0)),
    axis=axes,
)"""
_MEAN = "(mean := mean(x, axis=axes))"
_CENTRED = Pattern(f"x - {_MEAN}")
_SQUARE = Pattern("x * x | x ** 2")


def _is_sum_along_rows(x: Tensor, summed: Tensor, axes: Shape, shift: Tensor | None) -> bool:
    """Return whether a match of `_TOTAL` has one term for each element of x, and one shift for all terms of a sum."""
    sizes = (1,) * x.ndim if shift is None else (1,) * (x.ndim - shift.ndim) + shift.shape
    return x.shape == summed.shape and x.size > 0 and all(sizes[axis] == 1 for axis in axes)


@idiom(f"terms / {_TOTAL} | terms * (gain / {_TOTAL} | reciprocal({_TOTAL}))")
def softmax(
    x: Tensor, summed: Tensor, axes: Shape, shift: Tensor | None = None, gain: Tensor | None = None
) -> Tensor | None:
    """Find a softmax, also with the gain that the gradient of a cross entropy has."""
    if not _is_sum_along_rows(x, summed, axes, shift):
        return None
    return ops.softmax(x, axes) if gain is None else ops.softmax(x, axes) * gain


@idiom(f"log({_TOTAL} | abs({_TOTAL}))")
def logsumexp(x: Tensor, summed: Tensor, axes: Shape, shift: Tensor | None = None) -> Tensor | None:
    """Find a logsumexp. With a shift it is logsumexp(x) - shift, and `_LOG_SOFTMAX` then cancels the shift."""
    if not _is_sum_along_rows(x, summed, axes, shift):
        return None
    result = ops.logsumexp(x, axes, keepdims=True)
    return result if shift is None else result - shift


_LOG_SOFTMAX = [
    RewriteRule("(total := logsumexp(_)) - shift + shift", lambda total: total, fixed_point=True),
    RewriteRule("x - shift - ((total := logsumexp(_)) - shift)", lambda x, total: x - total, fixed_point=True),
    RewriteRule("x - logsumexp(x, axis=axes)", lambda x, axes: ops.log_softmax(x, axes), fixed_point=True),
    RewriteRule("exp(log_softmax(x, axis=axes))", lambda x, axes: ops.softmax(x, axes), fixed_point=True),
]


def _unshaped(node: Node) -> Node:
    return node.inputs[0] if node.op == "reshape" else node


def _base_of_square(square: Tensor) -> Node | None:
    """Return the x of x * x, whatever reshapes stand around the product."""
    return next((_unshaped(found["x"].node) for found in _SQUARE.matches(_unshaped(square.node))), None)


def _centred_along(node: Node | None, axes: Shape) -> Tensor | None:
    """Return the x of x - mean(x), if the mean is taken along those axes."""
    matches = () if node is None else _CENTRED.matches(node)
    return next((found["x"] for found in matches if found["axes"] == axes), None)


@idiom("mean(terms, axis=axes)")
def central_moment(terms: Tensor, axes: Shape) -> Tensor | None:
    """Turn the mean of squared deviations into a variance, and the mean of deviations, which Keras takes, into 0."""
    return _central_moment(terms, axes, 0)


def _central_moment(terms: Tensor, axes: Shape, ddof: int) -> Tensor | None:
    """Return sum(terms) / (count - ddof), if the terms are deviations from a mean or their squares. Else None."""
    x = _centred_along(_base_of_square(terms), axes)
    if x is not None and x.shape == terms.shape:
        return ops.var(x, axes, ddof=ddof, keepdims=True)
    return None if _centred_along(terms.node, axes) is None else public(0, terms.dtype)


@idiom("sum(terms, axis=axes) * number(_) | sum(terms, axis=axes) / number(_)")
def scaled_sum(node: Node, terms: Tensor, axes: Shape) -> Tensor | None:
    """Find a mean, whose sum cannot overflow, in a sum over its count; or a variance, whose divisor may be less."""
    factor, total = split_factor(node)
    count = math.prod(terms.shape[axis] for axis in axes)
    # A float32 holds few large counts exactly.
    divisor = count if math.isclose(factor * count, 1, rel_tol=1e-7) else round(1 / factor)
    if total is node or not 0 < divisor <= count or not math.isclose(factor * divisor, 1, rel_tol=1e-7):
        return None
    return ops.mean(terms, axes, keepdims=True) if divisor == count else _central_moment(terms, axes, count - divisor)


@idiom("(second := mean(squares, axis=axes)) - square")
def variance_by_moments(second: Tensor, squares: Tensor, axes: Shape, square: Tensor) -> Tensor | None:
    """Find a variance in mean(x * x) - mean(x) * mean(x)."""
    first = _base_of_square(square)
    if first is None or first.op != "mean" or first.attributes["axis"] != axes:
        return None
    x = Tensor(first.inputs[0])
    alike = squares.shape == x.shape and square.shape == second.shape and _base_of_square(squares) is _unshaped(x.node)
    return ops.var(x, axes, keepdims=True) if alike else None


@idiom("sqrt((variance := var(x)))")
def standard_deviation(x: Tensor, variance: Tensor) -> Tensor:
    """Take the root inside the op, since a variance leaves the range sooner."""
    return ops.std(x, **variance.node.attributes)


@idiom(
    f"""x * factor + (
        (-{_MEAN} | {_MEAN} * -1) * factor | bias + (-{_MEAN} | {_MEAN} * -1) * factor | bias - {_MEAN} * factor
    )"""
)
def folded_mean(x: Tensor, mean: Tensor, factor: Tensor, bias: Tensor | None = None) -> Tensor:
    """Centre x before it is scaled. TensorFlow and Keras normalize as x * f + (b - mean(x) * f)."""
    result = (x - mean) * factor
    return result if bias is None else result + bias


@idiom(f"(centred := x - {_MEAN}) * ((root := rsqrt(_)) * gain)")
def gain_last(centred: Tensor, root: Tensor, gain: Tensor) -> Tensor:
    """Apply the gain last, as the compiler's rule for a layer norm expects. Flax multiplies the root by it first."""
    return centred * root * gain


NORMALIZATIONS = [
    *(softmax, logsumexp, *_LOG_SOFTMAX, central_moment, scaled_sum, variance_by_moments, standard_deviation),
    RewriteRule("relu((variance := var(_)))", lambda variance: variance, fixed_point=True),
    RewriteRule("1 / sqrt(x) | reciprocal(sqrt(x))", lambda x: ops.rsqrt(x), fixed_point=True),
    *(folded_mean, gain_last),
]
