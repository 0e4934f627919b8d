"""Digits of a secret, and polynomials whose coefficients lie at a secret index."""

import numpy as np
import pytest

import moose_py as pm
from moose_py.fixedpoint import primitives
from tests.placements import EXACT, alice, bob, carole, client, evaluate, rep
from tests.protocols.test_privacy import PARTIES, leaks, without_mask
from tests.repeats import only

ROWS = [[3, -2, 5, 1], [6, 9, -2, 6], [4, 3, 4, -8]]  # the first differs in the lowest bits, which `differ` relates


def cubic(index, x):
    return primitives.polynomial(ROWS, index, [(x, 1), (x, 3), (index, 2)], x.dtype)


def digits(x):
    return [primitives.digit(x, low, high, pm.int64) for low, high in ((0, 5), (5, 16), (16, 32))]


@pytest.mark.parametrize("placement", [alice, rep], ids=lambda each: each.name)
def test_a_polynomial_against_integers(placement, rng):
    index, x = rng.integers(-9, 9, (2, 50)), rng.integers(-(2**63), 2**63, (2, 50))
    a, b, c, d = np.moveaxis(np.array([*ROWS, [0] * 4])[index % 4], -1, 0)
    assert np.array_equal(evaluate(cubic, index, x, placement=placement), a + b * x + c * x**3 + d * index**2)


def test_digits_are_small_and_add_up(rng):
    x = rng.integers(-(2**31), 2**31, 500, np.int32)
    low, middle, top = evaluate(digits, x)
    assert np.array_equal((low + (middle << 5) + (top << 16)).astype(np.int32), x)
    assert np.abs(low).max() < 2**5 and np.abs(middle).max() < 2**11


@pytest.mark.parametrize("placement", [alice, rep], ids=lambda each: each.name)
def test_exact_digits_are_fields_of_bits(placement, rng):
    x = rng.integers(-(2**31), 2**31, 500, np.int32)
    low, middle, top = evaluate(digits, x, placement=placement, target=EXACT)
    assert np.array_equal([low, middle, top % 2**16], [x & 31, x >> 5 & 2047, x >> 16 & 65535])


def segment(x, y):
    """Two tables share one query, and each digit of x is used."""
    index, r = primitives.digit(x, 6, 8, pm.int8), primitives.digit(x, 0, 6, pm.int8)
    value = primitives.polynomial([row[:3] for row in ROWS], index, [(r, 1), (r, 2)], pm.int8)
    return primitives.polynomial([row[2:] for row in ROWS], index, [(value + y, 1)], pm.int8)


CASE = segment, pm.int8, (0, 1), (127, 2)


@pytest.mark.parametrize("owner", only([client, alice, bob, carole], client), ids=lambda each: each.name)
def test_no_party_can_tell_two_secrets_apart(owner):
    assert not leaks(*CASE, [[host] for host in PARTIES if host != owner.name], owners=(owner, client))


# Masks 0 to 3 share the inputs, and 4 the query. 14 and 15 split the first result, as a truncation does a product.
@pytest.mark.parametrize("number", only([*range(4, 14), *range(16, 21)], 4, 6))
def test_removing_a_mask_is_noticed(number):
    with without_mask(number):
        assert leaks(*CASE, [[host] for host in PARTIES])
