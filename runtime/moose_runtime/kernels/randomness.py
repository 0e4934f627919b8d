"""Keys from the operating system, and AES-128-CTR streams under them."""

from __future__ import annotations

import os

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from moose_runtime.kernels.table import kernel
from moose_runtime.values import DTYPES, Array, Layout, Shape

KEY = Layout("uint8", (16,))

_ZEROS = memoryview(bytes(1 << 16))  # small enough to stay in cache


@kernel("random.key", exact=False)
def fresh_key() -> Array:
    return np.frombuffer(os.urandom(KEY.nbytes), np.uint8)


@kernel("random.draw")
def draw(key: Array, *, nonce: int, dtype: str, shape: Shape) -> Array:
    """Uniform values. The nonce is the upper half of the counter, so no two draws share a block."""
    size = Layout(dtype, shape).nbytes
    counter = nonce.to_bytes(8, "big") + bytes(8)
    cipher = Cipher(algorithms.AES128(key.tobytes()), modes.CTR(counter)).encryptor()
    out = np.empty(size + 15, np.uint8)  # `update_into` may ask for a block to spare
    for start in range(0, size, len(_ZEROS)):
        cipher.update_into(_ZEROS[: size - start], out.data[start:])
    return out[:size].view(DTYPES[dtype]).reshape(shape)
