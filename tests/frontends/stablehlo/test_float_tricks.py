"""Functions that rely on how floats round or on their bits, as JAX's own special functions do from 0.12 on."""

import math

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax import lax, nn

import moose_py as pm
from tests.frontends.stablehlo.oracle import FIXED, agrees, f32, here
from tests.placements import alice, evaluate, rep
from tests.repeats import repeat

WIDE = pm.fixed(24, 40)
X = f32(
    -300.75, -11, -4.5, -2.5, -1.001953125, -0.3125, 0, 2**-9, 0.5, 0.84375, 1.5, 3.005859375, 10.625, 97.5, 5000.25
)
SETTINGS = [(alice, FIXED), repeat(alice, WIDE), repeat(rep, FIXED), repeat(rep, WIDE), repeat(alice, pm.float32)]


@pytest.mark.parametrize(("placement", "dtype"), SETTINGS)
def test_a_large_constant_that_is_added_and_taken_off_rounds(placement, dtype):
    """NumPy is the oracle, because XLA may cancel the constants."""

    def function(x):
        constants = (49152.0, 196608.0, 1.5 * 2**23, 1.5 * 2**23 + 1, -1.5 * 2**26, 1e9)
        return [
            *((x + each) - each for each in constants),
            (x + 49154.0) - 49152.0,
            49152.0 + (x - 49152.0),
            (x + 49152.0).reshape(3, 5) - 49152.0,
        ]

    found = here(function, X, placement=placement, dtype=dtype)
    assert [each.tolist() for each in found] == [each.tolist() for each in function(X)]


def test_a_mask_stays_one_under_such_a_constant():
    def function(x):
        return jnp.maximum((jnp.where(x > 0, x, -np.inf) + 1.5 * 2**26) - 1.5 * 2**26, -1)

    [found] = here(function, X, placement=alice)
    assert found.tolist() == np.where(X > 0, np.round(X / 8) * 8, -1).tolist()


@pytest.mark.parametrize("function", [lambda x: (x + 1e8) - (x[::-1] + 1e8), lambda x: (x + 1e8).max() - 1e8])
def test_a_large_constant_that_cancels_later_is_refused(function):
    with pytest.raises(pm.RangeError, match="no meaning in `sub`"):
        here(function, X)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: nn.softmax(x - 1e5),
        lambda x: nn.log_softmax(x + 5e4),
        lambda x: jnp.argmax(x + 1e6),
        lambda x: x + 1e8 > x[::-1] + 1e8,
    ],
)
def test_a_large_shift_of_every_element_does_not_make_them_equal(function):
    with pytest.raises((pm.RangeError, pm.DomainError), match=r"beyond fixed\(14, 23\)"):
        here(function, X)


def test_a_large_shift_is_still_compared_with_values_of_other_sizes():
    agrees({"signs": lambda v: (v.x + 1e6 > 0, v.x + 1e6 < 1e9, v.x - 1e6 < v.x + 1e6)}, {"x": X}, placement=alice)


def truncated(x, mask):
    return lax.bitcast_convert_type(lax.bitcast_convert_type(x, np.int32) & mask, np.float32)


@pytest.mark.parametrize(("placement", "dtype"), SETTINGS)
def test_the_sign_and_the_leading_digits_of_a_float(placement, dtype):
    cases = {
        "sign": lambda v: (jnp.signbit(v.x), jnp.copysign(2.0, v.x), jnp.copysign(v.x + 0.25, -0.0)),
        "digits": lambda v: [truncated(v.x, -(1 << bits)) for bits in (12, 23)],
    }
    agrees(cases, {"x": X}, tolerance=0, placement=placement, dtype=dtype)


@pytest.mark.parametrize("function", [lambda x: truncated(x, 0x7FFF0000), lambda x: truncated(x, -(1 << 24))])
def test_other_masks_of_a_float_are_refused(function):
    with pytest.raises(pm.ModelError, match="only between integers"):
        here(function, X)


def exactly(function, x):
    return np.array([float(function(float(each))) for each in x])


def exported(function, platform, dtype):
    with jax.enable_x64(dtype == np.float64):
        artifact = jax.export.export(jax.jit(function), platforms=[platform])(X.astype(dtype))
    return pm.from_stablehlo(artifact.mlir_module_serialized)


@pytest.mark.parametrize(
    ("platform", "float_type", "dtype"),
    [
        ("cpu", np.float32, FIXED),
        repeat("tpu", np.float32, FIXED),
        repeat("cpu", np.float32, WIDE),
        repeat("cpu", np.float64, FIXED),
        repeat("tpu", np.float64, WIDE),
    ],
)
def test_an_exported_erfc_and_gelu(platform, float_type, dtype):
    module = exported(lambda x: (lax.erfc(x), nn.gelu(x, False)), platform, float_type)
    erfc, gelu = evaluate(module, X, dtype=dtype)
    np.testing.assert_allclose(erfc, exactly(math.erfc, X), atol=2e-6)
    np.testing.assert_allclose(gelu, X * exactly(mpmath.ncdf, X), rtol=1e-6, atol=2e-6)


@pytest.mark.parametrize("platform", ["cpu", repeat("tpu")])
def test_exported_gamma_functions(platform):
    x = f32(-2.5, 0.0625, 0.5, 1, 3, 30)
    artifact = jax.export.export(jax.jit(lambda x: (lax.lgamma(x), lax.digamma(x))), platforms=[platform])(x)
    found = evaluate(pm.from_stablehlo(artifact.mlir_module_serialized), x, dtype=FIXED, placement=alice)
    np.testing.assert_allclose(found, [exactly(math.lgamma, x), exactly(mpmath.digamma, x)], rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("placement", [alice, repeat(rep)])
def test_betaln_and_a_distribution_built_on_it(placement):
    a, b = f32([0.25], [1], [7.5]), f32([[0.5, 2, 6]])

    def function(a, b):
        return jax.scipy.special.betaln(a, b), jax.scipy.stats.t.logpdf(b, 4.0)

    betaln, student = here(function, a, b, placement=placement)
    expected = [[math.log(mpmath.beta(float(p), float(q))) for q in b[0]] for p in a[:, 0]]
    np.testing.assert_allclose(betaln, expected, atol=5e-5)
    np.testing.assert_allclose(student, np.log(3 / 8 * (1 + b * b / 4) ** -2.5), atol=5e-5)


def test_a_function_with_the_name_of_betaln_that_moves_axes_runs_as_it_is_written():
    @jax.jit
    def _betaln(a, b):
        return a - b

    agrees({"vmap": lambda v: jax.vmap(_betaln, (0, 1))(v.x, v.x)}, {"x": X[:9].reshape(3, 3)}, placement=alice)


@pytest.mark.parametrize("placement", [alice, repeat(rep)])
def test_the_normal_distribution_and_the_gradient_of_gelu(placement):
    def function(x, chances):
        gradient = jax.grad(lambda x: nn.gelu(x, False).sum())(x)
        return gradient, jax.scipy.special.ndtr(x), jax.scipy.special.erf(x), jax.scipy.special.erfinv(chances)

    x, chances = X[1:-2].astype(float), f32(0.03125, 0.5, 0.875)
    slope = exactly(mpmath.ncdf, x) + x * np.exp(-x * x / 2) / math.sqrt(math.tau)
    expected = slope, exactly(mpmath.ncdf, x), exactly(math.erf, x), exactly(mpmath.erfinv, chances)
    for found, right in zip(here(function, f32(x), chances, placement=placement), expected, strict=True):
        np.testing.assert_allclose(found, right, atol=2e-5)


def test_log2_and_exp2_have_the_guards_of_log_and_exp():
    cases = {
        "not chosen": lambda v: (jnp.where(v.x > 0, jnp.log2(v.x), 0), jnp.where(v.x < 2, jnp.exp2(v.x), 0)),
        "an epsilon": lambda v: jnp.log2(nn.relu(v.x) + 1e-12),
    }
    agrees(cases, {"x": X}, tolerance=1e-4, placement=alice)
