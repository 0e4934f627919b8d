"""Matrix products in every ring, with NumPy's rules for batches."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from moose_runtime.kernels import matmul64, matmul128, ring
from moose_runtime.kernels.table import kernel
from moose_runtime.values import UINT128, Array, Layout

_FEWEST_ACCELERATED = 1 << 22  # multiplications; below that, moving the operands takes longer

_accelerated: Callable[[Array, Array], Array] | None = None


def use_xla() -> str:
    """For this process's large products, and so its convolutions. Returns the name of the device."""
    from moose_runtime.kernels import xla

    global _accelerated
    _accelerated = xla.multiply
    return xla.device()


@kernel("ring.matmul")
def matmul(x: Array, y: Array) -> Array:
    """Both operands have at least two axes."""
    (rows, inner), columns = x.shape[-2:], y.shape[-1]
    if y.shape[-2] != inner or x.dtype != y.dtype:
        raise ValueError("the operands of a matrix product do not match")
    batch = np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    if y.ndim == 2:  # one tall product is faster than many short ones
        left, right = x.reshape(1, math.prod(x.shape[:-1]), inner), y[None]
    else:
        left, right = (
            np.broadcast_to(z, batch + z.shape[-2:]).reshape(math.prod(batch), *z.shape[-2:]) for z in (x, y)
        )
    if _accelerated and left.size * columns >= _FEWEST_ACCELERATED:
        product = _accelerated(left, right)
    elif x.dtype == UINT128:
        product = matmul128.multiply(left, right)
    else:
        product = matmul64.multiply(*(ring.resize(z, dtype="uint64") for z in (left, right)))
    return ring.resize(product, dtype=Layout.of(x).dtype).reshape(*batch, rows, columns)
