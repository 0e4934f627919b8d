"""Matrix products, and the inverse."""

from __future__ import annotations

import math

import numpy as np

from moose_py.dsl.define import op
from moose_py.dsl.movement import reshape, to_front
from moose_py.dsl.tensor import Tensor
from moose_py.errors import TraceError
from moose_py.fixedpoint import matrices, primitives
from moose_py.fixedpoint.arithmetic import sum_of_products, without_fraction
from moose_py.ir.dtypes import NUMERIC, REAL
from moose_py.ir.rules import common_dtype, matmul_shape
from moose_py.ir.types import Type

__all__ = ["dot", "inverse", "matmul"]


def _matmul_type(lhs: Type, rhs: Type) -> Type:
    return Type(common_dtype(lhs, rhs), matmul_shape(lhs.shape, rhs.shape))


@op(_matmul_type, accepts=NUMERIC, reference=np.matmul, kernel="numpy.matmul")
def matmul(lhs: Tensor, rhs: Tensor) -> Tensor:
    """lhs @ rhs, with one rounding for each element of the result."""
    dtype, lhs, rhs = lhs.dtype, without_fraction(lhs), without_fraction(rhs)
    factors = lhs[None] if lhs.ndim == 1 else lhs, rhs[:, None] if rhs.ndim == 1 else rhs
    return reshape(sum_of_products([factors], dtype, primitives.matmul), matmul_shape(lhs.shape, rhs.shape))


@op(accepts=NUMERIC, reference=np.dot)
def dot(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Sums products over the last axis of `lhs` and the second to last, or only, axis of `rhs`."""
    if not lhs.ndim or not rhs.ndim:
        return lhs * rhs
    if rhs.ndim <= 2:
        return lhs @ rhs
    rhs = to_front(rhs, [rhs.ndim - 2])
    return reshape(lhs @ reshape(rhs, (len(rhs), math.prod(rhs.shape[1:]))), lhs.shape[:-1] + rhs.shape[1:])


def _inverse_type(x: Type) -> Type:
    if len(x.shape) < 2 or x.shape[-1] != x.shape[-2]:
        raise TraceError(f"Only square matrices have an inverse, and the shape is {x.shape}.")
    return x


@op(_inverse_type, accepts=REAL, reference=np.linalg.inv, kernel="numpy.inverse", departure="`linalg.inv`.")
def inverse(x: Tensor) -> Tensor:
    """The inverse of each matrix in the last two axes."""
    return matrices.inverse(x)
