"""AES-128 (FIPS 197) as a circuit on booleans. A state has the shape (8 bits, lowest first; 16 bytes; ...).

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
    for _ in range(times):
        byte = (byte << 1) ^ (0x11B if byte & 0x80 else 0)
    return byte


def _squared(byte: int, times: int) -> int:
    for _ in range(times):
        byte = reduce(xor, (_doubled(byte, bit) for bit in range(8) if byte >> bit & 1), 0)
    return byte


def _mixed(byte: int) -> int:
    return reduce(xor, ((byte << turn | byte >> (8 - turn)) & 0xFF for turn in range(5)))


def _linear(x: Tensor, maps: Sequence[Callable[[int], int]]) -> Tensor:
    """Each linear map of bytes, applied to `x`, along a new first axis."""
    sources = [[[i for i in range(8) if each(1 << i) >> bit & 1] for bit in range(8)] for each in maps]
    most = max(len(terms) for each in sources for terms in each)
    indices = [[terms + [8] * (most - len(terms)) for terms in each] for each in sources]
    return primitives.total(gather(concatenate([x, zeros((1, *x.shape[1:]), bool_)]), 0, indices), (2,), bool_)


def _power_of_two(x: Tensor, squarings: int) -> Tensor:
    return _linear(x, [lambda byte: _squared(byte, squarings)])[0]


def _times(x: Tensor, y: Tensor) -> Tensor:
    """The terms are summed before they are shared, so a product costs as much as eight ANDs."""
    multiples = _linear(x, [partial(_doubled, times=bit) for bit in range(8)])
    return primitives.total(multiples & y[:, None], (0,), bool_)


def _bytes(values: Sequence[int], like: Tensor) -> Tensor:
    bits = np.array(values)[None] >> np.arange(8)[:, None] & 1
    return literal(bits.reshape(8, len(values), *[1] * (like.ndim - 2)), bool_)


def _substituted(x: Tensor) -> Tensor:
    x2 = _power_of_two(x, 1)
    x3 = _times(x, x2)
    x12 = _power_of_two(x3, 2)
    x254 = _times(_power_of_two(_times(x12, x3), 4), _times(x12, x2))
    return _linear(x254, [_mixed])[0] ^ _bytes([0x63], x)


def _mixed_columns(x: Tensor) -> Tensor:
    following = gather(x, 1, _NEXT_IN_COLUMN)
    pairs = x ^ following
    return _linear(pairs, [_doubled])[0] ^ following ^ gather(pairs, 1, _NEXT_IN_COLUMN[_NEXT_IN_COLUMN])


def _next_key(key: Tensor, number: int) -> Tensor:
    words = [_substituted(gather(key, 1, [13, 14, 15, 12])) ^ _bytes([_doubled(1, number), 0, 0, 0], key)]
    for start in range(0, 16, 4):
        words.append(words[-1] ^ key[:, start : start + 4])
    return concatenate(words[1:], 1)


def _state(bits: Tensor) -> Tensor:
    return transpose(reshape(bits, (16, 8, *bits.shape[1:])), [1, 0, *range(2, bits.ndim + 1)])[::-1]


def encrypt_blocks(key: Tensor, blocks: Tensor) -> Tensor:
    """Both have 128 bits along their first axis, most significant first, and so has the result."""
    key = _state(reshape(key, (128, *[1] * (blocks.ndim - 1))))
    state = _state(blocks) ^ key
    for number in range(10):
        state, key = gather(_substituted(state), 1, _SHIFTED_ROWS), _next_key(key, number)
        state = (_mixed_columns(state) if number < 9 else state) ^ key
    return reshape(transpose(state[::-1], [1, 0, *range(2, state.ndim)]), blocks.shape)
