"""Exact ops at the edges of their dtypes."""

import operator

import numpy as np
import pytest

import moose_py as pm
from tests.integers import numbers
from tests.placements import alice, evaluate, rep
from tests.repeats import repeat

dtypes = pytest.mark.parametrize(
    "dtype", [pm.uint8, pm.int64, *map(repeat, (pm.int8, pm.int32, pm.uint32, pm.uint64))], ids=str
)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def edges(dtype, count=24):
    limits = np.iinfo(dtype.name)
    return numbers(count, limits.min, limits.max + 1).astype(dtype.name)


NAMES = ["floordiv", "mod", "and_", "or_", "xor", "lshift", "rshift", "lt", "ge", "eq", "mul"]
OPERATORS = [getattr(operator, name) for name in NAMES]


@dtypes
def test_all_pairs_of_edges(dtype):
    x, y = edges(dtype)[:, None], np.append(edges(dtype), np.array([2, -2, 7, 5]).astype(dtype.name))
    for function, result in zip(OPERATORS, evaluate(lambda x, y: [f(x, y) for f in OPERATORS], x, y), strict=True):
        assert np.array_equal(result, function(x, y)), function.__name__


@dtypes
def test_public_divisors(dtype):
    x, limits = edges(dtype, 200), np.iinfo(dtype.name)
    divisors = [
        d for d in (1, -1, 2, -2, 3, -7, 64, 127, 1000, 2**30 - 1, 2**31 - 1, 0) if limits.min <= d <= limits.max
    ]
    column = np.array([d for d in divisors if 0 < abs(d) < 2**30], dtype.name)[:, None]
    results = evaluate(lambda x: [f(x, d) for d in [*divisors, pm.constant(column)] for f in OPERATORS[:2]], x)
    for result, expected in zip(results, [f(x, d) for d in [*divisors, column] for f in OPERATORS[:2]], strict=True):
        assert np.array_equal(result, expected)


@dtypes
def test_one_operand(dtype):
    x = edges(dtype, 37)
    functions = [operator.invert, operator.neg, abs, lambda x: x >> 7, lambda x: x << 7, lambda x: x**5]
    results = evaluate(lambda x: [*(f(x) for f in functions), pm.sign(x), pm.sort(x), pm.argsort(x), pm.round(x)], x)
    expected = [*(f(x) for f in functions), np.sign(x), np.sort(x), np.argsort(x, kind="stable"), x]
    assert [each.tolist() for each in results] == [each.tolist() for each in expected]


def test_a_secret_exponent():
    x, y = np.array([[-3], [2], [0], [7]]), np.array([0, 1, 5, 63, 2**40 + 1])
    assert np.array_equal(evaluate(pm.power, x, y), x**y)
    with pytest.raises(pm.DomainError, match="negative power"):
        evaluate(pm.power, x, -y, placement=alice)


@pytest.mark.parametrize("placement", [alice, rep], ids=lambda each: each.name)
@pytest.mark.parametrize("dtype", [pm.fixed(14, 23), pm.fixed(24, 28), pm.fixed(6, 1)], ids=str)
def test_rounding_is_exact(dtype, placement):
    step, end = 2.0**-dtype.frac, 2.0**dtype.integ
    x = np.add.outer([0, 0.5, 1, 1.5, 2.5, end - 2.5, end - 2], [-step, 0, step]).reshape(-1)
    x, names = np.concatenate([x, -x]), ["floor", "ceil", "round", "trunc", "sign"]
    results = evaluate(
        lambda x: [*(getattr(pm, n)(x) for n in names), x // 1.5, x % -1.5], x, dtype=dtype, placement=placement
    )
    assert [r.tolist() for r in results] == [
        r.tolist() for r in (*(getattr(np, n)(x) for n in names), x // 1.5, x % -1.5)
    ]


@pytest.mark.parametrize("lengths", [(1, 2, 3, 5, 6, 13), repeat((4, *range(7, 13), *range(14, 20), 33, 100))])
def test_sorting_any_length_in_rounds_that_do_not_depend_on_the_data(lengths, rng):
    for length in lengths:
        x, k = rng.integers(-5, 5, (length, 7)).astype(np.int8), int(rng.integers(0, length + 1))
        ordered, values, positions = evaluate(lambda x, k=k: [pm.sort(x, 0), *pm.top_k(x, k, 0)], x)
        assert np.array_equal(ordered, np.sort(x, 0)) and np.array_equal(values, np.sort(x, 0)[::-1][:k])
        assert np.array_equal(positions, np.argsort(-x, 0, kind="stable")[:k])
