"""Matrix products in every ring through JAX, on whichever device that has.

Elements are cut into signed bytes, whose products accumulate exactly in int32, as a GPU's tensor cores do it. Of the
n^2 products of n-byte elements, only the n(n + 1)/2 that reach the ring are made.
"""

from __future__ import annotations

import os
from functools import reduce
from typing import Any

import numpy as np

from moose_runtime.backends.cpu.backend import CpuBackend
from moose_runtime.errors import ConfigurationError
from moose_runtime.kernels import matmul, ring
from moose_runtime.values import Array

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or one worker takes most of a GPU's memory
try:
    import jax
    import jax.numpy as jnp
except ImportError:
    raise ConfigurationError("The xla back end needs JAX: pip install 'moose-py[xla]'.") from None

_DEPTH = 1 << 12  # sixteen bytes of so many terms, each at most 2^14, sum to 2^30


def _digits(x: Array) -> Array:
    """Along a new last axis, the digits from -128 to 127 of each element, to the base 256."""
    offset = np.full(x.itemsize, 0x80, np.uint8).view(x.dtype).reshape(())
    shifted = np.ascontiguousarray(ring.add(x, offset)).view(np.uint8).reshape(*x.shape, x.itemsize)
    return (shifted ^ np.uint8(0x80)).view(np.int8)


def _bytes_of_product(x: Any, y: Any) -> Any:
    carry, found = 0, []
    for place in range(x.shape[-1]):
        column = jnp.einsum("bikd,bkjd->bij", x[..., : place + 1], y[..., place::-1], preferred_element_type=jnp.int32)
        found.append((column + carry & 0xFF).astype(jnp.uint8))
        carry = column + carry >> 8
    return jnp.stack(found, -1)


_compiled = jax.jit(_bytes_of_product)  # once for each shape


def device() -> str:
    return str(jax.devices()[0].device_kind)


def multiply(x: Array, y: Array) -> Array:
    """(batch, rows, inner) by (batch, inner, columns), none of them 0."""
    slabs = [(x[:, :, start : start + _DEPTH], y[:, start : start + _DEPTH]) for start in range(0, x.shape[2], _DEPTH)]
    return reduce(ring.add, (np.asarray(_compiled(_digits(a), _digits(b))).view(x.dtype)[..., 0] for a, b in slabs))


class XlaBackend(CpuBackend):
    """The CPU back end, with large matrix products on JAX's device."""

    def __init__(self) -> None:
        matmul._accelerated = multiply
