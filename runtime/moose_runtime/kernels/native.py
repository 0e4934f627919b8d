"""NumPy's own functions, for floats, integers and booleans in the clear. Each is told its result's `dtype`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from moose_runtime.kernels.table import kernel
from moose_runtime.values import Array

# IEEE 754 fixes the results of these. Those of the others depend on the CPU or on the order of a sum.
_EXACT = """
    add subtract multiply divide negative absolute maximum minimum less less_equal greater greater_equal
    equal not_equal logical_and logical_or logical_xor logical_not
"""
_INEXACT = "exp tanh matmul"
_REDUCTIONS = "sum mean max min argmax argmin"


def _function(name: str) -> Callable[..., Any]:
    function = getattr(np, name)
    arity = function.nin  # NumPy would write its result over a further argument
    return lambda *operands, dtype: np.asarray(function(*operands[:arity]), dtype)


def _reduction(name: str) -> Callable[..., Any]:
    function = getattr(np, name)
    return lambda x, *, dtype, **options: np.asarray(function(x, **options)).astype(dtype, copy=False)


for _name in (_EXACT + _INEXACT).split():
    kernel(f"numpy.{_name}", exact=_name in _EXACT.split())(_function(_name))
for _name in _REDUCTIONS.split():
    kernel(f"numpy.{_name}", exact=False)(_reduction(_name))


@kernel("numpy.astype")
def astype(x: Array, *, dtype: str) -> Array:
    return x.astype(dtype, copy=False)


@kernel("numpy.sigmoid", exact=False)
def sigmoid(x: Array, *, dtype: str) -> Array:
    small = np.exp(-np.abs(x))
    return np.asarray(np.where(x < 0, small, 1) / (1 + small), dtype)


@kernel("numpy.where")
def where(condition: Array, x: Array, y: Array, *, dtype: str) -> Array:
    return np.asarray(np.where(condition, x, y), dtype)
