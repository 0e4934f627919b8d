"""These ops multiply and invert matrices."""

from __future__ import annotations

import math

import numpy as np

from moose_py.dsl.define import op
from moose_py.dsl.movement import reshape, to_front
from moose_py.dsl.tensor import Tensor
from moose_py.errors import TraceError
from moose_py.fixedpoint import matrices, primitives
from moose_py.fixedpoint.arithmetic import sum_of_products, without_fraction
from moose_py.ir.dtypes import NUMERIC, REAL, Type
from moose_py.ir.rules import common_dtype, matmul_shape

__all__ = ["dot", "inverse", "matmul"]


def _matmul_type(lhs: Type, rhs: Type) -> Type:
    return Type(common_dtype(lhs, rhs), matmul_shape(lhs.shape, rhs.shape))


@op(_matmul_type, accepts=NUMERIC, reference=np.matmul, kernel="numpy.matmul")
def matmul(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Return the matrix product `lhs @ rhs`.

    In fixed point each element of the result is rounded once, so it is within one step.

    Args:
        lhs: A vector, a matrix, or a batch of matrices in the last two axes.
        rhs: The same, of the same dtype. The batch axes broadcast.

    Example:
        >>> pm.evaluate(pm.matmul, [[1, 2], [3, 4]], [10, 1])
        array([12, 34])
    """
    dtype, lhs, rhs = lhs.dtype, without_fraction(lhs), without_fraction(rhs)
    left = lhs[None] if lhs.ndim == 1 else lhs
    right = rhs[:, None] if rhs.ndim == 1 else rhs
    return reshape(sum_of_products([(left, right)], dtype, primitives.matmul), matmul_shape(lhs.shape, rhs.shape))


@op(accepts=NUMERIC, reference=np.dot)
def dot(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Return the dot product, as NumPy defines it.

    Args:
        lhs: A tensor of numbers, summed over its last axis. A scalar is just a factor.
        rhs: A tensor of the same dtype, summed over its second to last axis, or its only one.

    Example:
        >>> pm.evaluate(pm.dot, [1, 2, 3], [4, 5, 6])
        array(32)
    """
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
    """Return the inverse of each matrix in the last two axes, as `numpy.linalg.inv` does.

    In fixed point the error grows with the condition number. A singular matrix is an error in the clear, and gives
    meaningless values on shares.

    Args:
        x: A fixed or float tensor whose last two axes have one length.

    Example:
        >>> pm.evaluate(pm.inverse, [[2.0, 1.0], [1.0, 3.0]]).round(3)
        array([[ 0.6, -0.2],
               [-0.2,  0.4]])
    """
    return matrices.inverse(x)
