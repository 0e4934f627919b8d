"""Quantized types, against their definition: dequantize, do the op, and quantize. JAX has no such types."""

import numpy as np
import pytest
from jax import lax

import moose_py as pm
from tests.frontends.stablehlo.oracle import FIXED, QUICK, in_jax
from tests.placements import alice, evaluate, rep
from tests.repeats import repeat

SCALES = np.array([0.011, 0.023, 0.005])
TYPES = {
    "X": "1x4x4x2x!quant.uniform<u8:f32, 0.037:120>",
    "W": f"2x2x2x3x!quant.uniform<i8<-127:127>:f32:3, {{{', '.join(map(str, SCALES))}}}>",
    "Y": "1x3x3x3x!quant.uniform<i8:f32, 0.041:-5>",
    "P": "1x1x1x3x!quant.uniform<i8:f32, 0.041:-5>",
    "V": "1x3x!quant.uniform<i8:f32, 0.041:-5>",
    "M": "3x2x!quant.uniform<i4:f32, 0.25:1>",
    "A": "1x2x!quant.uniform<i32:f32, 0.01025>",
    "B": "1x2x!quant.uniform<i8:f32, 0.0078125>",
    "S": "!quant.uniform<i8:f32, 0.041:-5>",
    "IMAGE": "1x4x4x2xf32",
    "ROW": "1x3xf32",
    "PAIR": "1x2xf32",
}
MODULE = """
func.func @main(%image: {IMAGE}, %w: {W}) -> ({X}, {Y}, {A}, {B}, {PAIR}, {Y}) {{
  %x = stablehlo.uniform_quantize %image : ({IMAGE}) -> {X}
  %y = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {{}}
       {{batch_group_count = 1 : i64, feature_group_count = 1 : i64}} : ({X}, {W}) -> {Y}
  %least = stablehlo.constant() {{value = dense<-128> : tensor<i8>}} : () -> {S}
  %p = "stablehlo.reduce_window"(%y, %least) ({{ ^bb0(%a: {S}, %b: {S}):
       %c = stablehlo.maximum %a, %b : {S}
       stablehlo.return %c : {S} }}) {{window_dimensions = array<i64: 1, 3, 3, 1>}} : ({Y}, {S}) -> {P}
  %v = stablehlo.reshape %p : ({P}) -> {V}
  %m = stablehlo.constant() {{value = dense<[[1, -8], [7, 2], [-3, 0]]> : tensor<3x2xi4>}} : () -> {M}
  %sum = stablehlo.dot %v, %m : ({V}, {M}) -> {A}
  %tanh = stablehlo.uniform_quantize %sum : ({A}) -> {B}
  %bent = stablehlo.tanh %tanh : {B}
  %row = stablehlo.uniform_dequantize %v : ({V}) -> {ROW}
  %hybrid = stablehlo.dot %row, %m : ({ROW}, {M}) -> {PAIR}
  %twice = stablehlo.add %y, %y : {Y}
  return %x, %y, %sum, %bent, %hybrid, %twice : {X}, {Y}, {A}, {B}, {PAIR}, {Y}
}}"""


def stored(x, scale, zero, dtype):
    return np.clip(np.rint(x / scale + zero), np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


@pytest.mark.parametrize(("placement", "dtype"), [(rep, FIXED), repeat(alice, FIXED), repeat(alice, pm.float32)])
def test_a_quantized_network(placement, dtype, rng):
    image, w = rng.normal(0, 2, (1, 4, 4, 2)).astype(np.float32), rng.integers(-127, 128, (2, 2, 2, 3), np.int8)
    image[0, 0, 0] = 16000, -16000
    module = pm.from_stablehlo(MODULE.format(**{name: f"tensor<{each}>" for name, each in TYPES.items()}))
    found = evaluate(module, image, w, dtype=dtype, placement=placement, target=QUICK if dtype == FIXED else None)

    x = stored(image, 0.037, 120, np.uint8)
    layout = ("NHWC", "HWIO", "NHWC")
    sums = in_jax(lambda a, b: lax.conv_general_dilated(a, b, (1, 1), "VALID", None, None, layout), x - 120.0, w * 1.0)
    y = stored(np.asarray(sums) * 0.037 * SCALES, 0.041, -5, np.int8)
    real = (y.max((1, 2)) + 5.0) * 0.041 @ ((np.array([[1, -8], [7, 2], [-3, 0]]) - 1) * 0.25)
    bent = stored(np.tanh(stored(real, 2**-7, 0, np.int8) * 2**-7), 2**-7, 0, np.int8)
    expected = x, y, stored(real, 0.01025, 0, np.int32), bent, real, stored((y + 5.0) * 2, 1, -5, np.int8)
    for got, want in zip(found, expected, strict=True):
        assert got.dtype.kind == want.dtype.kind
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-5)
