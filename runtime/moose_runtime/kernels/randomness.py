"""Keys from the operating system, and AES-128-CTR streams under them."""

from __future__ import annotations

import os
import threading

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes

from moose_runtime.kernels.table import kernel
from moose_runtime.values import DTYPES, Array, Layout, Shape

KEY = Layout("uint8", (16,))

_MOST_KEYS = 16
_ZEROS = memoryview(bytes(1 << 16))  # small enough to stay in cache


@kernel("random.key", exact=False)
def fresh_key() -> Array:
    return np.frombuffer(os.urandom(KEY.nbytes), np.uint8)


class _Ciphers(threading.local):
    def __init__(self) -> None:
        self.by_key: dict[bytes, CipherContext] = {}


_ciphers = _Ciphers()


def _stream(key: bytes, counter: bytes) -> CipherContext:
    """Setting up a key costs several times what a small draw does, so a thread keeps those of its run."""
    if (cipher := _ciphers.by_key.get(key)) is None:
        if len(_ciphers.by_key) >= _MOST_KEYS:
            _ciphers.by_key.clear()
        cipher = _ciphers.by_key[key] = Cipher(algorithms.AES128(key), modes.CTR(counter)).encryptor()
    cipher.reset_nonce(counter)
    return cipher


@kernel("random.draw")
def draw(key: Array, *, nonce: int, dtype: str, shape: Shape) -> Array:
    """Uniform values. The nonce is the upper half of the counter, so no two draws share a block."""
    size = Layout(dtype, shape).nbytes
    counter = nonce.to_bytes(8, "big") + bytes(8)
    cipher = _stream(key.tobytes(), counter)
    out = np.empty(size + 15, np.uint8)  # `update_into` may ask for a block to spare
    for start in range(0, size, len(_ZEROS)):
        cipher.update_into(_ZEROS[: size - start], out.data[start:])
    return out[:size].view(DTYPES[dtype]).reshape(shape)
