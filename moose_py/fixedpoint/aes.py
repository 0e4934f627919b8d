"""Computes AES-128 (FIPS 197) on booleans. A state has the shape (8 bits, lowest first; 16 bytes; ...).

All but the S-box's inversion is linear over GF(2), and that takes four products in GF(2^8).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import xor

import numpy as np

from moose_py.dsl.constants import literal
from moose_py.dsl.movement import concatenate, gather, reshape, transpose
from moose_py.dsl.tensor import Tensor
from moose_py.fixedpoint import primitives
from moose_py.fixedpoint.arithmetic import zeros
from moose_py.ir.dtypes import bool_

_BYTES = np.arange(16)
_SHIFTED_ROWS = (_BYTES + 4 * (_BYTES % 4)) % 16
_NEXT_IN_COLUMN = _BYTES - _BYTES % 4 + (_BYTES + 1) % 4


def _doubled(byte: int, times: int = 1) -> int:
    """Multiply a byte by 2 in GF(2^8), so many `times`."""
    for _ in range(times):
        byte = (byte << 1) ^ (0x11B if byte & 0x80 else 0)
    return byte


def _squared(byte: int, times: int) -> int:
    """Square a byte in GF(2^8), so many `times`."""
    for _ in range(times):
        byte = reduce(xor, (_doubled(byte, bit) for bit in range(8) if (byte >> bit) & 1), 0)
    return byte


def _sbox_matrix(byte: int) -> int:
    """Apply the linear part of the S-box's affine map to a byte."""
    return reduce(xor, (((byte << turn) | (byte >> (8 - turn))) & 0xFF for turn in range(5)))


def _linear(x: Tensor, maps: Sequence[Callable[[int], int]]) -> Tensor:
    """Apply each of these linear maps of bytes to `x`, and stack the results along a new first axis."""
    # Each bit of a result is the XOR of some bits of `x`. Index 8, a row of zeros, pads those lists to one length.
    sources = [[[i for i in range(8) if (each(1 << i) >> bit) & 1] for bit in range(8)] for each in maps]
    most = max(len(terms) for each in sources for terms in each)
    indices = [[terms + [8] * (most - len(terms)) for terms in each] for each in sources]
    return primitives.total(gather(concatenate([x, zeros((1, *x.shape[1:]), bool_)]), 0, indices), (2,), bool_)


def _repeated_square(x: Tensor, squarings: int) -> Tensor:
    """Return x^(2^squarings) in GF(2^8), which is a linear map."""
    return _linear(x, [lambda byte: _squared(byte, squarings)])[0]


def _field_product(x: Tensor, y: Tensor) -> Tensor:
    """Return x * y in GF(2^8). Its 64 ANDs are summed at once, so a protocol may pay for only the eight sums."""
    multiples = _linear(x, [partial(_doubled, times=bit) for bit in range(8)])
    return primitives.total(multiples & y[:, None], (0,), bool_)


def _constant_bytes(values: Sequence[int], like: Tensor) -> Tensor:
    """Return public bytes in the form of a state, ready to broadcast with `like`."""
    bits = (np.array(values)[None] >> np.arange(8)[:, None]) & 1
    return literal(bits.reshape(8, len(values), *[1] * (like.ndim - 2)), bool_)


def _sub_bytes(x: Tensor) -> Tensor:
    """Apply the S-box to every byte: the inverse, as x^254, and then the affine map."""
    x2 = _repeated_square(x, 1)
    x3 = _field_product(x, x2)
    x12 = _repeated_square(x3, 2)
    x254 = _field_product(_repeated_square(_field_product(x12, x3), 4), _field_product(x12, x2))
    return _linear(x254, [_sbox_matrix])[0] ^ _constant_bytes([0x63], x)


def _mix_columns(x: Tensor) -> Tensor:
    """Apply MixColumns: each byte becomes twice itself, plus three times the next in its column, plus the other two."""
    following = gather(x, 1, _NEXT_IN_COLUMN)
    pairs = x ^ following
    return _linear(pairs, [_doubled])[0] ^ following ^ gather(pairs, 1, _NEXT_IN_COLUMN[_NEXT_IN_COLUMN])


def _next_key(key: Tensor, number: int) -> Tensor:
    """Return the round key that follows round key `number`."""
    words = [_sub_bytes(gather(key, 1, [13, 14, 15, 12])) ^ _constant_bytes([_doubled(1, number), 0, 0, 0], key)]
    for start in range(0, 16, 4):
        words.append(words[-1] ^ key[:, start : start + 4])
    return concatenate(words[1:], 1)


def _state(bits: Tensor) -> Tensor:
    """Arrange 128 bits, most significant first, as a state."""
    return transpose(reshape(bits, (16, 8, *bits.shape[1:])), [1, 0, *range(2, bits.ndim + 1)])[::-1]


def encrypt_blocks(key: Tensor, blocks: Tensor) -> Tensor:
    """Encrypt `blocks`. They, the key and the result have 128 bits along the first axis, most significant first."""
    key = _state(reshape(key, (128, *[1] * (blocks.ndim - 1))))
    state = _state(blocks) ^ key
    for number in range(10):
        state, key = gather(_sub_bytes(state), 1, _SHIFTED_ROWS), _next_key(key, number)
        state = (_mix_columns(state) if number < 9 else state) ^ key
    return reshape(transpose(state[::-1], [1, 0, *range(2, state.ndim)]), blocks.shape)
