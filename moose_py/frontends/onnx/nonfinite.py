"""NaN and infinity on shares, on the way to an imputer that replaces them.

A power transform computes both of its branches for every value, and imputes away the NaN of the branch that does not
apply. Shares hold neither NaN nor infinity, so the steps before such an imputer carry a secret flag for each.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from moose_py import ops
from moose_py.dsl.constants import literal
from moose_py.dsl.tensor import Tensor
from moose_py.fixedpoint.primitives import require
from moose_py.frontends.onnx.reading import Step
from moose_py.frontends.onnx.table import HandlerContext
from moose_py.ir.dtypes import bool_


@dataclass(frozen=True, eq=False)
class Flagged:
    """Where `infinite` is set only the sign of `value` counts, and where `nan` is set nothing else does."""

    value: Tensor
    nan: Tensor
    infinite: Tensor

    def finite(self) -> Tensor:
        """The value, for a step that takes no flags."""
        fits = ops.broadcast_to(~(self.nan | self.infinite), self.value.shape)
        return require(self.value, fits, "A value is NaN or infinite, which no fixed dtype holds.")


def _add(a: Flagged, b: Flagged) -> Flagged:
    opposed = a.infinite & b.infinite & ((a.value < 0) ^ (b.value < 0))
    value = ops.where(a.infinite, a.value, ops.where(b.infinite, b.value, a.value + b.value))
    return Flagged(value, a.nan | b.nan | opposed, a.infinite | b.infinite)


def _neg(a: Flagged) -> Flagged:
    return Flagged(-a.value, a.nan, a.infinite)


def _mul(a: Flagged, b: Flagged) -> Flagged:
    undefined = (a.infinite & (b.value == 0)) | (b.infinite & (a.value == 0))
    return Flagged(a.value * b.value, a.nan | b.nan | undefined, a.infinite | b.infinite)


def _div(a: Flagged, b: Flagged) -> Flagged:
    by_zero = b.value == 0
    undefined = (by_zero & (a.value == 0)) | (a.infinite & b.infinite)
    value = ops.where(b.infinite, 0, a.value / ops.where(by_zero | b.nan, 1, b.value))
    return Flagged(value, a.nan | b.nan | undefined, a.infinite | by_zero)


def _log(a: Flagged) -> Flagged:
    zero, negative = a.value == 0, a.value < 0
    value = ops.log(ops.where(zero, 0.5, ops.where(negative | a.infinite, 2, a.value)))
    return Flagged(value, a.nan | negative, a.infinite | zero)


def _sqrt(a: Flagged) -> Flagged:
    return Flagged(ops.sqrt(abs(a.value)), a.nan | (a.value < 0), a.infinite)


def _pow(a: Flagged, b: Flagged) -> Flagged:
    exponent, zero, negative = b.finite(), a.value == 0, a.value < 0
    whole = ops.floor(exponent) == exponent
    odd = whole & (ops.floor(exponent * 0.5) * 2 != exponent)
    undefined = a.nan | (negative & ~a.infinite & ~whole)
    size = ops.power(ops.where(undefined | zero | a.infinite, 1, abs(a.value)), exponent)
    value = ops.where(negative & odd, -size, size)
    vanishes = (zero & (exponent > 0)) | (a.infinite & (exponent < 0))
    infinite = (zero & (exponent < 0)) | (a.infinite & (exponent > 0))
    return Flagged(ops.where(vanishes, 0, value), undefined & (exponent != 0), infinite)


def _imputer(a: Flagged, fills: Flagged, replaced: float) -> Flagged:
    if math.isnan(replaced):
        return Flagged(ops.where(a.nan, fills.value, a.value), literal(False, bool_), a.infinite & ~a.nan)
    missing = a.infinite & ((a.value < 0) if replaced < 0 else (a.value > 0))
    return Flagged(ops.where(missing, fills.value, a.value), a.nan, a.infinite & ~missing)


_RULES: dict[str, Callable[..., Flagged]] = {
    "Add": _add,
    "Div": _div,
    "Log": _log,
    "Mul": _mul,
    "Neg": _neg,
    "Pow": _pow,
    "Sqrt": _sqrt,
    "Sub": lambda a, b: _add(a, _neg(b)),
}
_SOURCES = ("Div", "Log", "Pow", "Sqrt")  # the ops that make NaN or infinity of finite operands


def _replaced(step: Step) -> float:
    return float(step.attributes.get("replaced_value_float", 0)) if step.op == "Imputer" else 0


def flagged_values(steps: Sequence[Step]) -> set[str]:
    """The names of the values that an imputer of NaN gives, and of those that lead to it through ops with a rule."""
    found, wanted = set[str](), set[str]()
    for step in reversed(steps):
        passes_flags = step.op in _RULES or math.isinf(_replaced(step))
        if math.isnan(_replaced(step)) or (passes_flags and step.outputs[0] in wanted):
            found.add(step.outputs[0])
            wanted.update(step.inputs)
    return found


def with_flags(context: HandlerContext, step: Step, inputs: Sequence[Any]) -> Flagged | None:
    """Apply the step's rule. Return None if its result is finite in any case, and its handler will do."""
    real = context.dtype.is_fixedpoint and all(
        each.dtype == context.dtype for each in inputs if isinstance(each, Tensor)
    )
    if not any(isinstance(each, Flagged) for each in inputs) and not (real and step.op in _SOURCES):
        return None

    def flagged(x: Any) -> Flagged:
        if isinstance(x, Flagged):
            return x
        return Flagged(ops.cast(context.tensor(x), context.dtype), literal(False, bool_), literal(False, bool_))

    if step.op == "Imputer":
        return _imputer(inputs[0], flagged(np.array(step.attributes["imputed_value_floats"])), _replaced(step))
    return _RULES[step.op](*map(flagged, inputs))
