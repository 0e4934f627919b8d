"""Encoding, decoding and range checks against Python's exact numbers."""

import math
from fractions import Fraction

import numpy as np
import pytest

from moose_runtime.errors import RangeError
from moose_runtime.kernels import fixed
from tests.integers import from_ring, numbers, to_ring

formats = pytest.mark.parametrize(
    ("integ", "frac", "k"),
    [
        (3, 2, 8),
        (14, 23, 64),
        (40, 13, 64),
        (40, 14, 64),
        (63, 0, 64),
        (14, 23, 128),
        (24, 40, 128),
        (60, 30, 128),
        (126, 0, 128),
    ],
)


@formats
def test_encoding(integ, frac, k, rng):
    x = rng.uniform(-1, 1, 200) * 2.0 ** rng.integers(-frac, integ, 200)
    encoded = fixed.encode(x, integ=integ, frac=frac, dtype=f"uint{k}")
    assert from_ring(encoded, signed=True).tolist() == [round(value * 2.0**frac) for value in x]
    assert np.abs(fixed.decode(encoded, frac=frac) - x).max() <= 2.0 ** (-frac - 1)
    for bad in (2.0**integ, -(2.0**integ), np.nan, np.inf):
        for place in (0, 77, 199):
            with pytest.raises(RangeError):
                fixed.encode(np.where(np.arange(200) == place, bad, x), integ=integ, frac=frac, dtype=f"uint{k}")


@formats
def test_ties_go_to_even_and_the_ends_stay_in_range(integ, frac, k):
    sizes = [
        0,
        5e-324,
        2.0 ** (-frac - 1),
        3 * 2.0 ** (-frac - 1),
        2.0 ** min(64 - frac, integ - 1),
        math.nextafter(2.0**integ, 0),
    ]
    steps = [min(round(Fraction(size) * 2**frac), 2 ** (integ + frac) - 1) for size in sizes]
    encoded = fixed.encode(np.outer([1, -1], sizes), integ=integ, frac=frac, dtype=f"uint{k}")
    assert from_ring(encoded, signed=True).tolist() == [steps, [-each for each in steps]]


@pytest.mark.parametrize("k", [64, 128])
@pytest.mark.parametrize("shape", [(), (0, 3)])
def test_scalars_and_empty_arrays_keep_their_shape(k, shape):
    encoded = fixed.encode(np.full(shape, -1.5), integ=4, frac=4, dtype=f"uint{k}")
    decoded = fixed.decode(fixed.check(encoded, integ=4, frac=4, nominal=(4, 4)), frac=4)
    assert np.array_equal(decoded, np.full(shape, -1.5))


@pytest.mark.parametrize(("k", "signed"), [(8, True), (64, True), (64, False), (128, True)])
def test_decoding(k, signed):
    x = numbers(99, -(2 ** (k - 1)), 2 ** (k - 1) - 2**63 * (k == 128)) if signed else numbers(99, 0, 2**k)
    decoded = fixed.decode(to_ring(x, k), frac=7, signed=signed)
    assert np.allclose(decoded, [each / 2**7 for each in x], rtol=2.0**-52 * (k == 128), atol=0)


@pytest.mark.parametrize(("k", "signed"), [(8, True), (8, False), (64, True), (64, False), (128, True)])
@pytest.mark.parametrize("leeway", [None, 2])
def test_a_check_is_exact_at_its_limit(k, signed, leeway):
    low, high = (-(2 ** (k - 1)), 2 ** (k - 1)) if signed else (0, 2**k)
    for bits in {2, 5, k // 2 - 1, k // 2, k - 2, k - 1, k}:
        limit = 2**bits + (2 ** (bits - leeway) if leeway else 0)
        for place, value in enumerate([limit - 1, limit, 1 - limit, -limit, low, high - 1, limit + 2**64]):
            if low <= value < high:
                x = to_ring([0] * 5 * place + [value] + [0] * 9, k)
                options = {"integ": bits, "frac": 0, "nominal": (bits, 0), "signed": signed, "leeway": leeway}
                if abs(value) < limit:
                    assert fixed.check(x, **options) is x
                else:
                    with pytest.raises(RangeError):
                        fixed.check(x, **options)
