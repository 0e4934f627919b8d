"""ONNX's ops as IEEE 754 has them, for the steps that lead to an imputer of NaN.

A power transform computes both of its branches for every value, and imputes away the NaN of the branch that does not
apply. Fixed-point ops make neither NaN nor infinity, so these versions choose such a constant outside their domain.
The pass that removes infinities then follows it with flags.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from moose_py import ops
from moose_py.dsl.constants import literal
from moose_py.dsl.tensor import Tensor
from moose_py.fixedpoint.primitives import require
from moose_py.frontends.onnx.handlers.context import HandlerContext, Value
from moose_py.frontends.onnx.steps import Step


def _is_finite(x: Tensor) -> Tensor:
    return (x < math.inf) & (x > -math.inf)


def _is_infinite(x: Tensor) -> Tensor:
    return (x == math.inf) | (x == -math.inf)


def _infinity_or_nan(infinite: Tensor, negative: Tensor, like: Tensor) -> Tensor:
    """Return an infinity of the stated sign where `infinite` is set, and NaN elsewhere."""
    return ops.where(infinite, ops.where(negative, -math.inf, literal(math.inf, like.dtype)), math.nan)


def _mul(a: Tensor, b: Tensor) -> Tensor:
    """Multiply, and give NaN for infinity times zero."""
    return ops.where((_is_infinite(a) & (b == 0)) | (_is_infinite(b) & (a == 0)), math.nan, a * b)


def _div(a: Tensor, b: Tensor) -> Tensor:
    """Divide, and give infinity for a nonzero number over zero. `a == a` says that a is not NaN."""
    return ops.where((b != 0) & (b == b), a / b, _infinity_or_nan((b == 0) & (a != 0) & (a == a), a < 0, a))


def _log(a: Tensor) -> Tensor:
    return ops.where(a > 0, ops.log(a), ops.where(a == 0, -math.inf, literal(math.nan, a.dtype)))


def _pow(a: Tensor, exponent: Tensor) -> Tensor:
    """Raise to a finite exponent, with the special cases of IEEE 754 for a base of zero, below zero or infinite."""
    exponent, zero, infinite = require_finite(exponent), a == 0, _is_infinite(a)
    whole = ops.floor(exponent) == exponent
    negative = (a < 0) & whole & (ops.floor(exponent * 0.5) * 2 != exponent)  # a negative base to an odd power
    size = abs(a) ** exponent
    vanishes = (zero & (exponent > 0)) | (infinite & (exponent < 0))
    special = ops.where(vanishes, 0, _infinity_or_nan(zero | infinite, negative, a))
    is_usual = _is_finite(a) & ~zero & (whole | ~(a < 0))
    return ops.where(is_usual, ops.where(negative, -size, size), ops.where(exponent == 0, 1, special))


_IEEE: dict[str, Callable[..., Tensor]] = {
    "Add": ops.add,
    "Div": _div,
    "Log": _log,
    "Mul": _mul,
    "Neg": ops.negative,
    "Pow": _pow,
    "Sqrt": lambda a: ops.where(a >= 0, ops.sqrt(a), math.nan),
    "Sub": ops.sub,
}
SOURCES = ("Div", "Log", "Pow", "Sqrt")  # the ops that make NaN or infinity of finite operands


def values_before_imputers(steps: Sequence[Step]) -> set[str]:
    """Name the results of the imputers of NaN, and the values that lead to one through the ops of this module."""
    found, wanted = set[str](), set[str]()
    for step in reversed(steps):
        passes_on = step.op in _IEEE or math.isinf(step.replaced_value)
        if math.isnan(step.replaced_value) or (passes_on and step.outputs[0] in wanted):
            found.add(step.outputs[0])
            wanted.update(step.inputs)
    return found


def apply_ieee(context: HandlerContext, step: Step, inputs: Sequence[Value]) -> Tensor:
    """Emit a step whose result `values_before_imputers` names, with its NaNs and infinities."""
    operands = [ops.cast(context.tensor(x), context.dtype) for x in inputs]
    if step.op != "Imputer":
        return _IEEE[step.op](*operands)
    [x], replaced = operands, step.replaced_value
    fills = context.tensor(np.array(step.attributes["imputed_value_floats"]))
    return ops.where(x != x if math.isnan(replaced) else x == replaced, fills, x)


def require_finite(x: Tensor) -> Tensor:
    """Return a result of `apply_ieee` for an ordinary op to take, with a check in the clear that it is finite."""
    return require(x, _is_finite(x), "A value is NaN or infinite, which no fixed dtype holds.")
