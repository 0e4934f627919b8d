"""Matrix products that are large enough to take the shortcuts of `protocols.replicated.products`."""

import numpy as np
import pytest

import moose_py as pm
from moose_py.protocols.replicated import products
from tests.integers import from_ring, numbers, to_ring
from tests.placements import run
from tests.protocols.test_against_integers import play
from tests.protocols.test_privacy import PARTIES, leaks


def sample(shape, k, seed=0):
    return numbers(int(np.prod(shape)), 0, 2**k, seed).reshape(shape)


def products_of(result):
    steps = (graph.instructions for host, graph in sorted(result.program.graphs.items()) if host != "client")
    return [sorted(step.kernel for step in each if "matmul" in step.kernel) for each in steps]


@pytest.mark.parametrize("k", [8, 64, 128])
@pytest.mark.parametrize(
    ("owner", "shapes"),
    [("client", ((2, 9, 17), (17, 49))), ("client", ((16, 16), (2, 16, 48))), ("bob", ((16, 16), (16, 48)))],
)
def test_every_bit_of_a_product(k, owner, shapes):
    x, y = sample(shapes[0], k), sample(shapes[1], k, 1)
    assert np.array_equal(from_ring(play(products.matmul, [to_ring(x, k), to_ring(y, k)], owner)), x @ y % 2**k)


def test_each_party_makes_one_full_product(rng):
    x, y = (rng.integers(-(2**63), 2**63, shape) for shape in ((16, 16), (16, 48)))
    result = run(lambda a, b: a @ b, x, y)
    assert np.array_equal(result.outputs["output_0"], x @ y)
    assert products_of(result) == [["ring.matmul"], *[["ring.matmul", "ring.matmul_low_bits"]] * 2]


def large_product(x, y):
    """Multiply two large matrices for each sample. Their inner length is odd, so that the sum keeps its low bits."""
    left = pm.broadcast_to(x[:, None, None], (x.shape[0], 16, 17))
    right = pm.broadcast_to(y[:, None, None], (y.shape[0], 17, 48))
    return (left @ right)[:, 0, 0] * x


def test_no_party_can_tell_two_secrets_apart():
    result = run(large_product, np.array([2]), np.array([4]))
    assert any("ring.matmul_low_bits" in each for each in products_of(result))
    assert not leaks(large_product, pm.int64, (2, 4), (-7, 3), [[host] for host in PARTIES])


@pytest.mark.parametrize("dtype", [pm.fixed(26, 18), pm.fixed(48, 26)])
@pytest.mark.parametrize("values", [(0, 1), (0, -2.5), (3, 3), (0, 1, -1), (0, 1, 1 + 2**-18)])
def test_a_constant_of_zeros_and_one_other_value_is_bits(dtype, values, rng):
    x, y = rng.integers(-99, 99, (16, 20)).astype(float), rng.choice(values, (20, 50)).astype(float)
    result = run(lambda a: a @ pm.constant(y, dtype), x, dtype=dtype)
    assert np.abs(result.outputs["output_0"] - x @ y).max() <= 2.0**-dtype.frac
    kernels = {kernel for each in products_of(result) for kernel in each}
    assert kernels == {"ring.matmul_low_bits" if len(values) == 2 else "ring.matmul"}
