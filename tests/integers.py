"""Python integers as the oracle for ring elements."""

import random

import numpy as np

from moose_runtime.values import DTYPES


def to_ring(numbers, bits):
    numbers = np.array(numbers, object)
    data = b"".join((int(n) % 2**bits).to_bytes(bits // 8, "little") for n in numbers.flat)
    return np.frombuffer(data, DTYPES[f"uint{bits}"]).reshape(numbers.shape)


def from_ring(array, signed=False):
    data, size = np.ascontiguousarray(array).tobytes(), array.itemsize
    numbers = [int.from_bytes(data[i : i + size], "little", signed=signed) for i in range(0, len(data), size)]
    return np.array(numbers, object).reshape(array.shape)


def numbers(count, low, high, seed=0):
    """From [low, high): both ends, the neighbours of zero and of powers of two, then any of any size."""
    draw = random.Random(seed)
    edges = [low, low + 1, high - 2, high - 1, -1, 0, 1]
    edges += [sign * 2**power + step for power in (7, 31, 32, 63, 64) for sign in (1, -1) for step in (-1, 0)]
    chosen = [n for n in edges if low <= n < high][:count]
    while len(chosen) < count:
        chosen.append(draw.randrange(low, high) >> draw.choice([0, draw.randrange(high.bit_length())]))
    draw.shuffle(chosen)
    return np.array(chosen, object)
