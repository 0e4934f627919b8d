"""Matrix products in every ring, with NumPy's rules for batches."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from moose_runtime.kernels import matmul64, matmul128, ring, subsets, threads, wide
from moose_runtime.kernels.rules import RINGS, broadcast, common_dtype, need, product_shape
from moose_runtime.kernels.table import kernel
from moose_runtime.values import UINT128, Array, Layout

Multiply = Callable[[Array, Array], Array]  # (batch, rows, inner) by (batch, inner, columns), none of them 0

_QUARTERED_FROM = 800  # in every dimension; below it, the additions cost more than the eighth product
_FEWEST_ACCELERATED = 1 << 22  # multiplications; below that, moving the operands takes longer

_accelerated: Multiply | None = None


def use_xla() -> str:
    """For this process's large products, and so its convolutions. Returns the name of the device."""
    from moose_runtime.backends import xla

    global _accelerated
    _accelerated = xla.multiply
    return xla.device()


def _quarters(x: Array) -> list[Array]:
    """Top left, top right, bottom left and bottom right, after zeros have made both sides even."""
    rows, columns = -(-x.shape[1] // 2), -(-x.shape[2] // 2)
    if x.shape[1:] != (2 * rows, 2 * columns):
        even = np.zeros((len(x), 2 * rows, 2 * columns), x.dtype)
        even[:, : x.shape[1], : x.shape[2]] = x
        x = even
    return [x[:, i : i + rows, j : j + columns] for i in (0, rows) for j in (0, columns)]


def _by_quarters(x: Array, y: Array) -> Array:
    """Seven products of quarters in place of eight, by Winograd's form of Strassen's method."""
    add, subtract = (wide.add, wide.subtract) if x.dtype == UINT128 else (np.add, np.subtract)
    (a, b, c, d), (e, f, g, h) = _quarters(x), _quarters(y)
    rows, columns = a.shape[1], e.shape[2]
    out = np.empty((len(x), 2 * rows, 2 * columns), x.dtype)
    top_left, top_right, bottom_left, bottom_right = _quarters(out)

    common = _on_cpu(a, e)
    top_left[...] = add(common, _on_cpu(b, g))
    s, t = add(c, d), subtract(f, e)
    right = _on_cpu(s, t)
    s, t = subtract(s, a), subtract(h, t)
    common = add(common, _on_cpu(s, t))
    top_right[...] = add(add(common, right), _on_cpu(subtract(b, s), h))
    common = add(common, _on_cpu(subtract(a, c), subtract(h, f)))
    bottom_left[...] = subtract(common, _on_cpu(d, subtract(t, g)))
    bottom_right[...] = add(common, right)
    return np.ascontiguousarray(out[:, : x.shape[1], : y.shape[2]])


def _on_cpu(x: Array, y: Array) -> Array:
    if min(*x.shape[1:], y.shape[2]) >= _QUARTERED_FROM * threads.COUNT:  # one thread makes the additions
        return _by_quarters(x, y)
    return matmul128.multiply(x, y) if x.dtype == UINT128 else matmul64.multiply(x, y)


def _batched(x: Array, y: Array, multiply: Multiply) -> Array:
    (rows, inner), columns = x.shape[-2:], y.shape[-1]
    batch = x.shape[:-2] if y.ndim == 2 else broadcast(x.shape[:-2], y.shape[:-2])
    if not x.size or not y.size:
        return np.zeros((*batch, rows, columns), x.dtype)
    if y.ndim == 2:  # one tall product is faster than many short ones
        left, right = x.reshape(1, -1, inner), y[None]
    else:
        left, right = (np.broadcast_to(z, batch + z.shape[-2:]).reshape(-1, *z.shape[-2:]) for z in (x, y))
    if _accelerated and left.size * columns >= _FEWEST_ACCELERATED:
        product = _accelerated(left, right)
    elif x.itemsize < 8:
        product = multiply(left.astype(np.uint64), right.astype(np.uint64)).astype(x.dtype)
    else:
        product = multiply(left, right)
    return product.reshape(*batch, rows, columns)


def _rule(x: Layout, y: Layout) -> Layout:
    need(len(x.shape) >= 2 and len(y.shape) >= 2, "Its operands need at least two axes.")
    return Layout(common_dtype(RINGS, x, y), product_shape(x.shape, y.shape))


@kernel("ring.matmul", _rule)
def matmul(x: Array, y: Array) -> Array:
    return _batched(x, y, _on_cpu)


@kernel("ring.matmul_low_bits", _rule)
def matmul_low_bits(x: Array, y: Array) -> Array:
    """x @ (y & 1), in about a quarter of the time."""
    if _accelerated:
        return matmul(x, ring.resize(ring.resize(y, dtype="uint8") & 1, dtype=Layout.of(y).dtype))
    return _batched(x, y, lambda left, right: subsets.multiply(left, subsets.low_bits(right)))
