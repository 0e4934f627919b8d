"""Evaluates a user's function from the pieces or the table that `custom_fit` has made."""

from __future__ import annotations

import math

import numpy as np

from moose_py.dsl.movement import reshape
from moose_py.dsl.tensor import Tensor
from moose_py.dsl.tracer import current_strategy
from moose_py.errors import TraceError
from moose_py.fixedpoint import primitives
from moose_py.fixedpoint.arithmetic import as_whole_number, in_ring, relabel, rescale, sum_of_products
from moose_py.ir.dtypes import DType, Kind, inner_fixed
from moose_runtime.values import Array

_GUARD = 5  # fraction bits that coefficients keep beyond the dtype's


def _steps(values: Array | float, frac: int) -> Array:
    """Return floats as Python integers, in steps of 2^-frac."""
    return np.asarray(np.frompyfunc(int, 1, 1)(np.rint(np.ldexp(values, frac))), object)


def _clamped(x: Tensor, low: float, high: float) -> Tensor:
    """Return the steps of `x`, clamped to [low, high]. Both comparisons take the same rounds."""
    n = as_whole_number(x, 2)
    first, last = (primitives.steps(_steps(each, x.dtype.frac), n.dtype) for each in (low, high))
    return n + primitives.mask(first - n, n < first) + primitives.mask(last - n, last < n)


def _by_pieces(x: Tensor, pieces: Array, low: float, high: float) -> Tensor:
    """Count the pieces that start at or below `x`, look up that piece's polynomial, and apply Horner's rule.

    Each row of `pieces` has a piece's start, centre and scale, and then its coefficients, lowest power first.
    """
    dtype, n = x.dtype, _clamped(x, low, high)
    frac, size = dtype.frac + _GUARD, max(math.frexp(np.abs(pieces[:, 3:]).sum(1).max())[1], 0) + 1
    scales = np.ldexp(pieces[:, 2], -dtype.frac)
    exact = 1 - math.frexp(scales.min())[1]  # the fraction bits that hold every piece's variable exactly
    kept = min(exact, size + frac, 126 - size - frac)
    ring = max(n.dtype.bits, inner_fixed(size, frac + kept).bits)

    starts = primitives.steps(_steps(pieces[1:, 0], dtype.frac), n.dtype)
    passed = as_whole_number(x, 2) >= reshape(starts, (len(starts), *[1] * x.ndim))
    # Ten bits hold any count of pieces, since `custom_fit` makes at most 512.
    index = primitives.total(primitives.inject(passed, inner_fixed(10, 0)), (0,), inner_fixed(10, 0))
    # The table drops the starts, so its columns are the centre, the scale and then the coefficients.
    table = np.column_stack([_steps(pieces[:, 1], dtype.frac), _steps(scales, exact), _steps(pieces[:, 3:], frac)])
    row = primitives.lookup(primitives.steps(table, DType(Kind.INTEGER, ring)), index)

    n, total = in_ring(n, ring), inner_fixed(size, frac, ring)
    centre, scale = (relabel(row[..., column], n.dtype) for column in (0, 1))
    r = rescale(
        relabel(primitives.mul(n - centre, scale, n.dtype), inner_fixed(1, exact, ring)), inner_fixed(1, kept, ring)
    )
    result = relabel(row[..., -1], total)
    for column in reversed(range(2, table.shape[1] - 1)):
        result = sum_of_products([(result, r)], total) + relabel(row[..., column], total)
    return rescale(result, dtype, approximate=True)


def evaluate(x: Tensor, pieces: Array | None, table: Array | None, low: float, high: float) -> Tensor:
    """Return the fitted function at `x`, by the method that the compiler has chosen."""
    method = current_strategy().method
    if method == "table" and table is not None:
        n = _clamped(x, low, high)
        index = n - primitives.steps(_steps(low, x.dtype.frac), n.dtype)
        return primitives.lookup(primitives.steps(_steps(table, x.dtype.frac), x.dtype), index)
    if method == "table" or pieces is None:
        raise TraceError(f"This function was not fitted for method={method!r}; pass that where it is called.")
    return _by_pieces(x, pieces, low, high)
