"""Nonlinear elementwise functions of real numbers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from moose_py.dsl.constants import literal
from moose_py.dsl.define import Operand, P, PublicOp, R, op
from moose_py.dsl.tensor import Tensor
from moose_py.fixedpoint import activations, division, exponential, roots, trigonometry
from moose_py.fixedpoint.arithmetic import rescale, wider
from moose_py.ir.dtypes import REAL
from moose_py.ir.ops import Op, register_pure
from moose_py.ir.rules import elementwise
from moose_py.ops.logic import relu
from moose_runtime.values import Array

__all__ = [
    "arctan2", "atan2", "cos", "erf", "exp", "exp2", "expm1", "gelu", "log", "log1p", "log2", "reciprocal", "rsqrt",
    "sigmoid", "silu", "sin", "softplus", "sqrt", "tanh",
]  # fmt: skip


def _erf(x: Array) -> Array:
    return np.asarray(np.vectorize(math.erf, otypes=[x.dtype.char])(x))


def _nonlinear(
    reference: Callable[..., Any], exact: Callable[..., Any], **options: Any
) -> Callable[[Callable[P, R]], PublicOp[P, R]]:
    """Floats use NumPy's kernel of the reference's name, unless `options` say otherwise."""
    options = options if "floats" in options else {"kernel": f"numpy.{reference.__name__}", **options}
    return op(elementwise, accepts=REAL, reference=reference, exact=exact, nonlinear=True, **options)


@_nonlinear(np.reciprocal, lambda mp, x: 1 / x, floats=lambda x: 1 / x)
def reciprocal(x: Tensor) -> Tensor:
    """1 / x."""
    holds_one = wider(x.dtype, 0 if x.dtype.integ else 1)
    return division.divide(literal(1, holds_one), x, x.dtype)


@_nonlinear(np.sqrt, lambda mp, x: mp.sqrt(x))
def sqrt(x: Tensor) -> Tensor:
    """The square root."""
    return roots.times_root(None, x, 1, x.dtype)


@_nonlinear(lambda x: 1 / np.sqrt(x), lambda mp, x: 1 / mp.sqrt(x), floats=lambda x: 1 / sqrt(x))
def rsqrt(x: Tensor) -> Tensor:
    """1 / sqrt(x)."""
    return roots.times_root(None, x, -1, x.dtype)


def _mul_rsqrt(x: Tensor, y: Tensor) -> Tensor:
    """Return x * rsqrt(y) as one op, since rsqrt(y) alone may leave the dtype's range or lose its digits."""
    return roots.times_root(x, y, -1, x.dtype)


register_pure(Op("mul_rsqrt", elementwise, _mul_rsqrt, floats=lambda x, y: x / sqrt(y), nonlinear=True))


@_nonlinear(np.exp, lambda mp, x: mp.exp(x))
def exp(x: Tensor) -> Tensor:
    """e^x."""
    return exponential.exp(x, x.dtype)


@_nonlinear(np.exp2, lambda mp, x: mp.power(2, x))
def exp2(x: Tensor) -> Tensor:
    """2^x."""
    return exponential.exp(x, x.dtype, log2_base=1)


@_nonlinear(np.expm1, lambda mp, x: mp.expm1(x))
def expm1(x: Tensor) -> Tensor:
    """e^x - 1."""
    return rescale(exponential.exp(x, wider(x.dtype, 1)) - 1, x.dtype, approximate=True)


@_nonlinear(np.log, lambda mp, x: mp.log(x))
def log(x: Tensor) -> Tensor:
    """The natural logarithm."""
    return exponential.log(x, x.dtype)


@_nonlinear(np.log2, lambda mp, x: mp.log(x, 2))
def log2(x: Tensor) -> Tensor:
    """The logarithm to base 2."""
    return exponential.log(x, x.dtype, natural=False)


@_nonlinear(np.log1p, lambda mp, x: mp.log(1 + x))
def log1p(x: Tensor) -> Tensor:
    """log(1 + x)."""
    return exponential.log(rescale(x, wider(x.dtype, 1)) + 1, x.dtype)


def _sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


@_nonlinear(_sigmoid, lambda mp, x: mp.sigmoid(x), kernel="numpy.sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    """1 / (1 + e^-x)."""
    return activations.step(x, activations.logistic_tail, lowest=0)


@_nonlinear(np.tanh, lambda mp, x: mp.tanh(x))
def tanh(x: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return activations.step(x, activations.tanh_tail, lowest=-1)


@_nonlinear(_erf, lambda mp, x: mp.erf(x), kernel="numpy.erf")
def erf(x: Tensor) -> Tensor:
    """The error function."""
    return activations.step(x, activations.erf_tail, lowest=-1)


def _gelu(x: Any, approximate: bool, erf: Callable[..., Any], tanh: Callable[..., Any]) -> Any:
    step = tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)) if approximate else erf(x * math.sqrt(0.5))
    return x * (0.5 + 0.5 * step)


@_nonlinear(
    lambda x, approximate=False: _gelu(x, approximate, _erf, np.tanh),
    lambda mp, x, approximate: _gelu(x, approximate, mp.erf, mp.tanh),
    floats=lambda x, approximate: _gelu(x, approximate, erf, tanh),
    departure="`approximate` is False by default, as in PyTorch and ONNX.",
)
def gelu(x: Tensor, approximate: bool = False) -> Tensor:
    """x times the normal distribution function, or times its approximation by tanh."""
    return activations.ramp(x, activations.tanh_gelu_tail if approximate else activations.gelu_tail)


@_nonlinear(lambda x: x * _sigmoid(x), lambda mp, x: x * mp.sigmoid(x), floats=lambda x: x * sigmoid(x))
def silu(x: Tensor) -> Tensor:
    """x * sigmoid(x)."""
    return activations.ramp(x, activations.silu_tail)


@_nonlinear(
    lambda x: np.logaddexp(0, x), lambda mp, x: mp.log(1 + mp.exp(x)), floats=lambda x: relu(x) + log1p(exp(-abs(x)))
)
def softplus(x: Tensor) -> Tensor:
    """log(1 + e^x)."""
    return activations.ramp(x, activations.softplus_tail)


@_nonlinear(np.sin, lambda mp, x: mp.sin(x))
def sin(x: Tensor) -> Tensor:
    """The sine, of radians."""
    return trigonometry.periodic(trigonometry.SINE, x)


@_nonlinear(np.cos, lambda mp, x: mp.cos(x))
def cos(x: Tensor) -> Tensor:
    """The cosine, of radians."""
    return trigonometry.periodic(trigonometry.COSINE, x)


@op(elementwise, accepts=REAL, reference=np.arctan2, kernel="numpy.arctan2", nonlinear=True)
def atan2(y: Operand, x: Operand) -> Tensor:
    """The angle of the point (x, y), from -pi to pi."""
    return trigonometry.atan2(y, x)


arctan2 = atan2
