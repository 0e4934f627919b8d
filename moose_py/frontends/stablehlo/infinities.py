"""Infinity, NaN and numbers beyond the range, for a dtype that has none of them.

They come only from constants, and are followed by flags beside the values. Where the flags are public, as for the
start of a maximum or a causal mask, they are worked out while tracing and cost nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from moose_py import ops
from moose_py.dsl.movement import MOVEMENTS, broadcast_to
from moose_py.dsl.tensor import Tensor
from moose_py.fixedpoint import primitives
from moose_py.frontends.stablehlo.simplification import again, evaluated, is_elementwise
from moose_py.frontends.stablehlo.sketch import known, number, public
from moose_py.ir.dtypes import DType, bool_
from moose_py.ir.graph import Node
from moose_runtime.values import Array

_NAN = "A NaN is used or returned, and fixed point has none."


def _any(*flags: Tensor) -> Tensor:
    return reduce(ops.logical_or, flags)


def _all(*flags: Tensor) -> Tensor:
    return reduce(ops.logical_and, flags)


_not = ops.logical_not


def _largest(dtype: DType) -> float:
    return math.ldexp(1 - 2.0 ** -min(dtype.integ + dtype.frac, 52), dtype.integ)


class Extended(NamedTuple):
    """`value` is at the end of the range where it is `high` or `low`, and those are from `least` to `most` in size."""

    value: Tensor
    high: Tensor
    low: Tensor
    nan: Tensor
    least: float = math.inf
    most: float = 0

    @classmethod
    def of(cls, parts: Iterable[Tensor], least: float = math.inf, most: float = 0) -> Extended:
        value, high, low, nan = parts
        return cls(value, high, low, nan, least, most)

    @property
    def beyond(self) -> Tensor:
        return _any(self.high, self.low)

    @property
    def finite(self) -> Tensor:
        return ops.where(self.beyond, 0, self.value)


class Step(NamedTuple):
    node: Node
    ordinary: Callable[..., Tensor]  # the node's op, on values within the range
    matters: Tensor

    def refusing(self, x: Tensor, flags: Tensor, message: str | None = None) -> Tensor:
        """In the clear, an error if a flag is set where it matters."""
        text = message or f"An infinite value, or a constant beyond {x.dtype}, has no meaning in `{self.node.op}`."
        matters = self.matters if is_elementwise(self.node) or not self.matters.ndim else ops.any(self.matters)
        return primitives.require(x, _not(_all(flags, matters)), text, overflow=message is None)


def _lifted(x: Tensor | Extended) -> Extended:
    return x if isinstance(x, Extended) else Extended.of([x, *[ops.zeros(x.shape, bool_)] * 3])


def _from(values: Array, dtype: DType) -> Extended:
    end, nan = _largest(dtype), np.isnan(values)
    high, low = values >= 2.0**dtype.integ, values <= -(2.0**dtype.integ)
    sizes, value = np.abs(values[high | low]), np.where(nan, 0, np.clip(values, -end, end))
    parts = [public(value, dtype), *(public(each, bool_) for each in (high, low, nan))]
    return Extended.of(parts, float(sizes.min(initial=math.inf)), float(sizes.max(initial=0)))


def of_constant(node: Node) -> Extended:
    return _from(node.attributes["value"], node.type.dtype)


def _made(step: Step, finite: Tensor, high: Tensor, low: Tensor, nan: Tensor, least: float, most: float) -> Extended:
    """If what lay beyond the range may have come back into it, it is lost."""
    end = _largest(finite.dtype)
    if not least > end:
        return _lifted(step.refusing(finite, _any(high, low)))._replace(nan=nan)
    return Extended(ops.where(high, end, ops.where(low, -end, finite)), high, low, nan, least, most)


def _sizes(*operands: Extended) -> tuple[float, float]:
    return min(x.least for x in operands), max(x.most for x in operands)


def _are_alike(a: Extended, b: Extended) -> bool:
    """Whether all their values beyond the range are one mask, which in floats absorbs whatever is added to it."""
    least, most = _sizes(a, b)
    return most <= least * 1.001


def _negative(step: Step, x: Extended) -> Extended:
    return x._replace(value=-x.value, high=x.low, low=x.high)


def _add(step: Step, a: Extended, b: Extended) -> Extended:
    finite, end = step.ordinary(a.finite, b.finite), _largest(a.value.dtype)
    b = b._replace(high=b.low, low=b.high) if step.node.op == "sub" else b
    opposed, nan = _any(_all(a.high, b.low), _all(a.low, b.high)), _any(a.nan, b.nan)
    least, most = _sizes(a, b)
    if least == math.inf:
        nan = _any(nan, opposed)
    elif not _are_alike(a, b):
        finite = step.refusing(finite, opposed)
    high, low = (_all(_any(*pair), _not(opposed)) for pair in ((a.high, b.high), (a.low, b.low)))
    most = a.most + b.most if number(_any(_all(a.high, b.high), _all(a.low, b.low))) is not False else most
    return _made(step, finite, high, low, nan, least - end, most + end)


def _mul(step: Step, a: Extended, b: Extended) -> Extended:
    """Zero times anything is zero, so that `(1 - keep) * -1e9` is a mask."""
    a, b = (a, b) if a.most else (b, a)
    dtype, factors, least = a.value.dtype, None if b.most else known(b.value), min(a.least, b.least)
    if factors is not None:
        small, large = np.abs(factors[factors != 0]).min(initial=math.inf), np.abs(factors).max(initial=0)
    else:  # a smaller factor is not sure to leave the product beyond the range
        small, large = max(2.0**-dtype.frac, math.sqrt(_largest(dtype) / least)), max(_largest(dtype), b.most)
    beyond = _any(a.beyond, b.beyond)
    (a_up, a_down), (b_up, b_down) = ((x.value >= small, x.value <= -small) for x in (a, b))
    if factors is not None or not b.most:
        a_up, a_down = a.high, a.low
    high = _all(beyond, _any(_all(a_up, b_up), _all(a_down, b_down)))
    low = _all(beyond, _any(_all(a_up, b_down), _all(a_down, b_up)))
    finite = ops.where(beyond, 0, a.value) * (b.value if not b.most else b.finite)
    constants = [value for value in map(known, step.node.inputs) if value is not None]
    if factors is None and constants and np.abs(constants[0]).max() < 2.0 ** (dtype.integ + dtype.frac - 1):
        finite = ops.where(_any(high, low), 0, b.value) * public(constants[0], dtype)
    else:
        finite = step.refusing(finite, _all(beyond, _not(_any(high, low)), a.value != 0, b.value != 0))
    return _made(step, finite, high, low, _any(a.nan, b.nan), least * small, a.most * large if large else 0)


def _div(step: Step, a: Extended, b: Extended) -> Extended | None:
    dtype, nan = a.value.dtype, _any(a.nan, b.nan)
    if not b.most and (divisors := known(b.value)) is not None and divisors.all():
        return _mul(step, a, _lifted(public(1 / divisors, dtype))._replace(nan=b.nan)) if a.most else None
    if not a.most and b.least < _largest(dtype) * 2.0**dtype.frac:
        return None
    if min(a.least, b.least) < math.inf and a.most:
        return None
    finite = ops.where(b.beyond, 0, step.ordinary(a.finite, ops.where(b.beyond, 1, b.value)))
    flipped, kept = b.value < 0, _not(b.beyond)
    high, low = _all(kept, ops.where(flipped, a.low, a.high)), _all(kept, ops.where(flipped, a.high, a.low))
    return _made(step, finite, high, low, _any(nan, _all(a.beyond, b.beyond)), a.least, a.most)


def _compare(step: Step, a: Extended, b: Extended) -> Tensor:
    name, within = step.node.op, _all(_not(a.beyond), _not(b.beyond))
    both_high, both_low = _all(a.high, b.high), _all(a.low, b.low)
    results = [_all(within, step.ordinary(a.value, b.value))]
    if name != "equal":
        results += [_all(a.low, _not(b.low)), _all(b.high, _not(a.high))]
    if _are_alike(a, b) or step.node.inputs[0] is step.node.inputs[1]:
        results += [both_high, both_low] if name != "less" else []
    elif a.most < b.least or b.most < a.least:
        results += [both_high if a.most < b.least else both_low] if name != "equal" else []
    else:
        message = f"Two different constants beyond {a.value.dtype} cannot be compared."
        results[0] = step.refusing(results[0], _any(both_high, both_low), message)
    return _all(_any(*results), _not(_any(a.nan, b.nan)))


def _extreme(step: Step, *operands: Extended) -> Extended:
    """`maximum` and `minimum`, and their reductions."""
    some: Callable[..., Tensor] = _any if len(operands) == 2 else partial(ops.any, **step.node.attributes)
    every: Callable[..., Tensor] = _all if len(operands) == 2 else partial(ops.all, **step.node.attributes)
    up, down = (some, every) if step.node.op.startswith("max") else (every, some)
    values, highs, lows, nans, *_ = zip(*operands, strict=True)
    return Extended(step.ordinary(*values), up(*highs), down(*lows), some(*nans), *_sizes(*operands))


def _sum(step: Step, x: Extended) -> Extended:
    node = step.node
    if node.op in ("sum", "mean"):
        high, low, nan = (ops.any(flag, **node.attributes) for flag in (x.high, x.low, x.nan))
    else:
        high, low, nan = (again(node, ops.cast(flag, "int32")) != 0 for flag in (x.high, x.low, x.nan))
    count, end, opposed = x.value.size // max(high.size, 1), _largest(x.value.dtype), _all(high, low)
    count = count if node.op in ("sum", "mean") else x.value.size
    finite = step.ordinary(x.finite) if x.least == math.inf else step.refusing(step.ordinary(x.finite), opposed)
    least = (x.least - count * end) / (count if node.op == "mean" else 1)
    high, low = _all(high, _not(opposed)), _all(low, _not(opposed))
    return _made(step, finite, high, low, _any(nan, opposed), least, x.most * count)


def _where(condition: Tensor, a: Extended, b: Extended) -> Extended:
    return Extended.of((ops.where(condition, *pair) for pair in zip(a[:4], b[:4], strict=True)), *_sizes(a, b))


def _function(step: Step, x: Extended) -> Extended | None:
    """Of one variable, if it has a limit that it has all but reached, or stays beyond the range."""
    dtype, end = x.value.dtype, _largest(x.value.dtype)
    result = _lifted(step.ordinary(ops.where(x.beyond, 1, x.value)))
    for flag, side in ((x.high, 1), (x.low, -1)):
        if number(flag) is False:
            continue
        limits = evaluated(step.node, side * np.array([x.least, x.most]))
        if limits is None or (step.node.op in ("sin", "cos") and x.least < math.inf):
            return None
        if not (
            np.isnan(limits).all() or (np.abs(limits) > end).all() or abs(limits[0] - limits[1]) < 2.0**-dtype.frac
        ):
            return None
        ends = _from(limits, dtype)
        result = _where(flag, _from(limits[0, ...], dtype)._replace(least=ends.least, most=ends.most), result)
    return result._replace(nan=_any(result.nan, x.nan))


def _softmax(step: Step, x: Extended) -> Tensor | Extended:
    """The end of the range serves as a mask. A row that is all masked comes out uniform."""
    node, axes = step.node, step.node.attributes["axis"]
    if node.op == "softmax":
        return step.ordinary(step.refusing(x.value, x.nan, _NAN))
    total, nan = ops.logsumexp(x.value, axes, keepdims=True), ops.any(x.nan, axes, keepdims=True)
    total, empty = step.refusing(total, x.high), ops.all(x.low, axes, keepdims=True)
    if node.op == "logsumexp":
        return _made(step, total, ops.zeros(total.shape, bool_), empty, nan, x.least, x.most)
    masked, end = _all(x.low, _not(empty)), _largest(total.dtype)
    finite = ops.where(masked, total, x.value) - total
    return _made(step, finite, x.high, masked, nan, x.least - 2 * end, x.most + 2 * end)


def _sorted(step: Step, x: Extended) -> Tensor | Extended:
    """NaN counts as the largest value, as in NumPy."""
    node, end = step.node, _largest(x.value.dtype)
    keys = ops.where(x.nan, -end if node.op == "argmin" else end, x.value)
    if node.op != "ordered":
        return step.ordinary(keys)
    count, length = node.attributes["count"], len(keys)
    ranks = np.arange(length)[:: -1 if node.attributes["descending"] else 1][:count]
    rank = public(ranks.reshape(-1, *[1] * (keys.ndim - 1)), ops.cast(x.nan, "int32").dtype)
    highs, lows, nans = (ops.sum(ops.cast(flag, "int32"), 0, keepdims=True) for flag in (x.high, x.low, x.nan))
    nan = rank >= length - nans
    high = _all(rank >= length - nans - highs, _not(nan))
    return x._replace(value=ops.where(nan, 0, step.ordinary(keys)), high=high, low=rank < lows, nan=nan)


def _otherwise(step: Step, operands: Sequence[Tensor | Extended]) -> Tensor | Extended:
    """Nothing beyond the range may matter. A NaN is passed on where it is plain what it reaches."""
    node, special = step.node, [x for x in operands if isinstance(x, Extended)]
    inputs = [step.refusing(x.finite, x.beyond) if isinstance(x, Extended) else x for x in operands]
    result = step.ordinary(*inputs)
    if result.dtype.is_fixedpoint and is_elementwise(node):
        return _lifted(result)._replace(nan=_any(*(x.nan for x in special)))
    if node.op == "matmul":
        a, b = map(_lifted, operands)
        return _lifted(result)._replace(nan=_any(ops.any(a.nan, -1, True), ops.any(b.nan, -2, True)))
    return reduce(lambda y, x: step.refusing(y, x.nan, _NAN), special, result)


_RULES: dict[str, Callable[..., Tensor | Extended | None]] = {
    **dict.fromkeys(["add", "sub"], _add),
    **dict.fromkeys(["less", "less_equal", "equal"], _compare),
    **dict.fromkeys(["maximum", "minimum", "max", "min"], _extreme),
    **dict.fromkeys(["sum", "mean", "cumsum", "segment_sum"], _sum),
    **dict.fromkeys(["softmax", "log_softmax", "logsumexp"], _softmax),
    **dict.fromkeys(["argmax", "argmin", "order", "ordered"], _sorted),
    "negative": _negative,
    "mul": _mul,
    "div": _div,
}


def _taken(node: Node, flags: Tensor, index: Tensor) -> Tensor:
    return again(node, flags, index) if (value := number(flags)) is None else public(value, bool_)


def _by_rule(step: Step, operands: Sequence[Tensor | Extended]) -> Tensor | Extended | None:
    node, first = step.node, operands[0]
    if node.op == "where" and isinstance(first, Tensor):
        return _where(first, *map(_lifted, operands[1:]))
    if node.op in ("take", "require") and isinstance(first, Extended) and isinstance(other := operands[1], Tensor):
        flags = [flag if node.op == "require" else _taken(node, flag, other) for flag in first[1:4]]
        return Extended.of([step.ordinary(first.value, other), *flags], first.least, first.most)
    lifted = list(map(_lifted, operands))
    if node.op in MOVEMENTS:
        return Extended.of(
            (again(node, *parts) for parts in zip(*(x[:4] for x in lifted), strict=True)), *_sizes(*lifted)
        )
    if node.op == "mul" and not any(x.most for x in lifted):
        return None
    if node.op in _RULES:
        return _RULES[node.op](step, *lifted)
    is_function = is_elementwise(node) and len(lifted) == 1 and node.type.dtype == lifted[0].value.dtype
    return _function(step, *lifted) if is_function else None


def applied(step: Step, operands: Sequence[Tensor | Extended]) -> Tensor | Extended:
    """The node's op, on operands of which some may not be numbers within the range."""
    result = _by_rule(step, operands)
    result = _otherwise(step, operands) if result is None else result
    if isinstance(result, Tensor):
        return broadcast_to(result, step.node.type.shape)
    value, high, low, nan = (broadcast_to(x, step.node.type.shape) for x in result[:4])
    if number(high) is False and number(low) is False:
        return value if number(nan) is False else Extended(value, high, low, nan)
    return Extended(value, high, low, nan, result.least, result.most)


def returned(x: Tensor | Extended) -> Tensor:
    """Infinity leaves as the end of the range. In the clear a NaN is an error, as is a number beyond the range."""
    if isinstance(x, Tensor):
        return x
    value, dtype = primitives.require(x.value, _not(x.nan), _NAN), x.value.dtype
    message = f"A value lies outside {dtype}, which ends at ±{2**dtype.integ}."
    return value if x.least == math.inf else primitives.require(value, _not(x.beyond), message, overflow=True)
