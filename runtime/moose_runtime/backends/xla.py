"""The xla back end, which runs large matrix products of every ring through JAX, on whichever device that has.

Elements are cut into signed bytes, whose products accumulate exactly in int32, as a GPU's tensor cores do it. Of the
n^2 products of n-byte elements, only the n(n + 1)/2 that reach the ring are made.
"""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from moose_runtime.backends.cpu.backend import CpuBackend
from moose_runtime.backends.interface import Backend, Definitions, PlanStep
from moose_runtime.errors import ConfigurationError
from moose_runtime.graph import Instruction
from moose_runtime.kernels import matmul, ring
from moose_runtime.kernels.rules import product_shape
from moose_runtime.values import Array, Layout

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or one worker takes most of a GPU's memory
try:
    import jax
    import jax.numpy as jnp
except ImportError:
    raise ConfigurationError("The xla back end needs JAX: pip install 'moose-py[xla]'.") from None

_DEPTH = 1 << 12  # sixteen bytes of so many terms, each at most 2^14, sum to 2^30


def _signed_digits(x: Array) -> Array:
    """Return the base-256 digits of each element along a new last axis, each from -128 to 127.

    128 is added to every byte with carries, and is then taken from each byte without them, by flipping its top bit.
    """
    offset = np.full(x.itemsize, 0x80, np.uint8).view(x.dtype).reshape(())
    shifted = np.ascontiguousarray(ring.add(x, offset)).view(np.uint8).reshape(*x.shape, x.itemsize)
    return (shifted ^ np.uint8(0x80)).view(np.int8)


def _bytes_of_product(x: Any, y: Any) -> Any:
    """Multiply two batches of matrices of signed digits, and return the bytes of each element of the product."""
    carry, octets = 0, []
    for place in range(x.shape[-1]):
        # As in long multiplication, this place sums the products of digits d of x and place - d of y.
        column = jnp.einsum("bikd,bkjd->bij", x[..., : place + 1], y[..., place::-1], preferred_element_type=jnp.int32)
        octets.append(((column + carry) & 0xFF).astype(jnp.uint8))
        carry = (column + carry) >> 8
    return jnp.stack(octets, -1)


_compiled = jax.jit(_bytes_of_product)  # once for each shape


def device() -> str:
    """Return the name of the device that JAX computes on."""
    return str(jax.devices()[0].device_kind)


def multiply(x: Array, y: Array) -> Array:
    """Multiply (batch, rows, inner) by (batch, inner, columns) on the device. None of these is 0."""
    slabs = [(x[:, :, start : start + _DEPTH], y[:, start : start + _DEPTH]) for start in range(0, x.shape[2], _DEPTH)]
    return reduce(
        ring.add, (np.asarray(_compiled(_signed_digits(a), _signed_digits(b))).view(x.dtype)[..., 0] for a, b in slabs)
    )


class XlaBackend(Backend):
    """The CPU back end, with other kernels for products of at least `fewest_multiplications`.

    For fewer than the default, moving the operands to the device takes longer than the product.
    """

    def __init__(self, fewest_multiplications: int = 1 << 22) -> None:
        self._fewest_multiplications = fewest_multiplications

    def plan(self, instructions: Sequence[Instruction], definitions: Definitions) -> list[PlanStep]:
        return CpuBackend().plan(instructions, self._with_own_products(definitions))

    def first_plan(self, instructions: Sequence[Instruction], definitions: Definitions) -> list[PlanStep] | None:
        return CpuBackend().first_plan(instructions, self._with_own_products(definitions))

    def _with_own_products(self, definitions: Definitions) -> Definitions:
        own = {"ring.matmul": self._matmul, "ring.matmul_low_bits": self._matmul_low_bits}
        return {**definitions, **{name: definitions[name]._replace(run=run) for name, run in own.items()}}

    def _is_large(self, x: Array, y: Array) -> bool:
        """Say whether the product has enough multiplications, which are its elements times the inner length."""
        return math.prod(product_shape(x.shape, y.shape), start=x.shape[-1]) >= self._fewest_multiplications

    def _matmul(self, x: Array, y: Array) -> Array:
        return matmul.batched(x, y, multiply) if self._is_large(x, y) else matmul.matmul(x, y)

    def _matmul_low_bits(self, x: Array, y: Array) -> Array:
        if not self._is_large(x, y):
            return matmul.matmul_low_bits(x, y)
        # The low bits are taken in uint8, since NumPy has no `&` for 128-bit elements.
        return matmul.batched(x, ring.resize(ring.resize(y, dtype="uint8") & 1, dtype=Layout.of(y).dtype), multiply)
