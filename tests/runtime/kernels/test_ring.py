"""Elementwise kernels on rings, bits and random streams, against Python's integers."""

import operator

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from moose_runtime.kernels import bits, randomness, ring
from moose_runtime.values import UINT128
from tests.integers import from_ring, numbers, to_ring

rings = pytest.mark.parametrize("k", [8, 32, 64, 128])


def sample(shape, k, seed=0):
    return numbers(int(np.prod(shape)), 0, 2**k, seed).reshape(shape)


@rings
@pytest.mark.parametrize(
    ("kernel", "oracle"), [(ring.add, operator.add), (ring.subtract, operator.sub), (ring.multiply, operator.mul)]
)
@pytest.mark.parametrize("shapes", [((40, 1), (1, 40)), ((90,), (90,)), ((), (3, 30)), ((1, 1), (1,)), ((0, 3), (3,))])
def test_arithmetic(k, kernel, oracle, shapes):
    x, y = sample(shapes[0], k), sample(shapes[1], k, 1)
    assert np.array_equal(from_ring(kernel(to_ring(x, k), to_ring(y, k))), oracle(x, y) % 2**k)


def test_operands_of_two_rings_are_refused():
    with pytest.raises(ValueError, match="different rings"):
        ring.add(np.zeros(4, UINT128), np.zeros(4, np.uint64))


@rings
def test_shifts(k):
    x = numbers(60, -(2 ** (k - 1)), 2 ** (k - 1))
    for count in range(k + 2):
        assert np.array_equal(from_ring(ring.shift_left(to_ring(x, k), bits=count)), (x << count) % 2**k)
        assert np.array_equal(from_ring(ring.shift_right(to_ring(x, k), bits=count)), x % 2**k >> count)
        assert np.array_equal(from_ring(ring.shift_right(to_ring(x, k), bits=count, signed=True), True), x >> count)


@rings
@pytest.mark.parametrize("other", [8, 64, 128])
@pytest.mark.parametrize("signed", [False, True])
def test_resize(k, other, signed):
    x = numbers(60, -(2 ** (k - 1)), 2 ** (k - 1)) if signed else sample((60,), k)
    assert np.array_equal(from_ring(ring.resize(to_ring(x, k), dtype=f"uint{other}", signed=signed)), x % 2**other)


@rings
@pytest.mark.parametrize("axis", [(), (0,), (1, 2), (0, 1, 2)])
def test_sum(k, axis):
    x = sample((5, 6, 7), k)
    assert np.array_equal(from_ring(ring.total(to_ring(x, k), axis=axis)), x.sum(axis) % 2**k)


@rings
@pytest.mark.parametrize("count", [1, 64, 65, 2700])
def test_planes(k, count):
    x = sample((count,), k)
    rows = bits.unpack(bits.planes(to_ring(x, k), count=k - 1), shape=(count,))
    assert np.array_equal(rows, [x >> j & 1 for j in range(k - 1)])
    assert np.array_equal(bits.unpack(bits.pack(rows, leading=1), shape=(count,)), rows)


def test_a_stream_is_aes_of_its_nonce_and_a_counter():
    key, blocks = randomness.fresh_key(), 5000
    counters = b"".join((7 << 64 | block).to_bytes(16, "big") for block in range(blocks))
    expected = Cipher(algorithms.AES(key.tobytes()), modes.ECB()).encryptor().update(counters)
    assert randomness.draw(key, nonce=7, dtype="uint64", shape=(blocks, 2)).tobytes() == expected
