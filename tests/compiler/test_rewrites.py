"""Text in, text out. To keep the graphs short, `graph` writes out what all lines share."""

import re

import numpy as np
import pytest

import moose_py as pm
from moose_py.compiler.legalize import Legalizer
from moose_py.compiler.pipeline import simplify
from moose_py.ir.text import from_text, to_text
from tests.placements import EXACT, alice, evaluate, rep, run
from tests.repeats import repeat

FIXED = pm.fixed(14, 23)
HEAD = """moose 1
host alice
%a = argument(dtype=float64, name='x', shape=(2, 3)) : float64[2, 3] @alice
%b = argument(dtype=float64, name='y', shape=(2, 3)) : float64[2, 3] @alice
%x = cast(%a, dtype=fixed(14, 23)) : fixed(14, 23)[2, 3] @alice
%y = cast(%b, dtype=fixed(14, 23)) : fixed(14, 23)[2, 3] @alice
"""


def graph(body):
    """Lines of `%name = op(...)`, with `: shape` unless that is [2, 3]. The last is the result."""
    lines = [line.strip().partition(" : ") for line in body.strip().split("\n")]
    text = "".join(f"{node} : fixed(14, 23){shape or '[2, 3]'} @alice\n" for node, _, shape in lines)
    text = re.sub(r"constant\((\S+)\)", r"constant(dtype=fixed(14, 23), value=array(float64, (), [\1]))", text)
    last, shape = lines[-1][0].split()[0], lines[-1][2] or "[2, 3]"
    end = f"%out = cast({last}, dtype=float64) : float64{shape} @alice\n"
    end += f"%end = output(%out, name='z') : float64{shape} @alice"
    return from_text(HEAD + text + end)


def live_text(parsed):
    return to_text(parsed.live(parsed.nodes))


CENTRED = """
    %m = mean(%x, axis=1, keepdims=True) : [2, 1]
    %d = sub(%x, %m)
    %e = constant(0.001) : []
"""
NORMED = "%z = layer_norm(%x, axis=(1,), epsilon=0.001)"

REWRITES = {
    "root divisor": ("%r = sqrt(%y)\n%z = div(%x, %r)", "%z = mul_rsqrt(%x, %y)"),
    "product with rsqrt": ("%r = rsqrt(%y)\n%z = mul(%r, %x)", "%z = mul_rsqrt(%x, %y)"),
    "fifth power": (
        "%n = constant(5) : []\n%z = power(%x, %n)",
        "%s = mul(%x, %x)\n%f = mul(%s, %s)\n%z = mul(%f, %x)",
    ),
    "negative power": ("%n = constant(-2) : []\n%z = power(%x, %n)", "%r = reciprocal(%x)\n%z = mul(%r, %r)"),
    "half power": ("%n = constant(0.5) : []\n%z = power(%x, %n)", "%z = sqrt(%x)"),
    "layer norm by squares": (
        CENTRED
        + """%two = constant(2) : []
        %s = power(%d, %two)
        %v = mean(%s, axis=-1, keepdims=True) : [2, 1]
        %w = add(%v, %e) : [2, 1]
        %r = sqrt(%w) : [2, 1]
        %z = div(%d, %r)""",
        NORMED,
    ),
    "layer norm by variance": (
        CENTRED
        + """%v = var(%x, axis=1, ddof=0, keepdims=True) : [2, 1]
        %w = add(%e, %v) : [2, 1]
        %r = rsqrt(%w) : [2, 1]
        %z = mul(%d, %r)""",
        NORMED,
    ),
    "broadcast divisor": (
        "%s = sum(%y, axis=0, keepdims=False) : [3]\n%t = broadcast_to(%s, shape=(2, 3))\n%z = div(%x, %t)",
        "%s = sum(%y, axis=0, keepdims=False) : [3]\n%z = div(%x, %s)",
    ),
    "public divisor": ("%c = constant(1e6) : []\n%z = div(%x, %c)", "%c = constant(1e-6) : []\n%z = mul(%x, %c)"),
    "logistic": (
        "%one = constant(1) : []\n%p = exp(%x)\n%q = add(%p, %one)\n%z = div(%one, %q)",
        "%n = negative(%x)\n%z = sigmoid(%n)",
    ),
}


@pytest.mark.parametrize("name", REWRITES)
def test_rewrite(name):
    before, after = map(graph, REWRITES[name])
    assert to_text(simplify(before).graph) == live_text(after)


@pytest.mark.parametrize(
    "variance",
    [
        "var(%x, axis=1, ddof=1, keepdims=True) : [2, 1]",
        "var(%x, axis=0, ddof=0, keepdims=True) : [1, 3]",
        "var(%y, axis=1, ddof=0, keepdims=True) : [2, 1]",
    ],
)
def test_what_only_looks_like_layer_norm_is_kept(variance):
    body = f"{CENTRED}%v = {variance}\n%z = mul_rsqrt(%d, %v)"
    assert to_text(simplify(graph(body)).graph) == live_text(graph(body))


def primitives(body):
    legal = Legalizer(pm.Target())(simplify(graph(body))).graph
    return " ".join(re.findall(r"= (ring_\w+|shift)\(", to_text(legal)))


def test_one_truncation_for_a_sum_of_products():
    products = "%p = mul(%x, %y)\n%q = mul(%x, %x)\n%r = mul(%y, %y)\n%s = add(%p, %q)\n%t = sub(%s, %r)\n"
    assert primitives(products) == "ring_mul ring_mul ring_mul ring_add ring_sub shift"
    assert primitives(f"{products}%z = sum(%t, axis=None, keepdims=False) : []").endswith("ring_sub ring_sum shift")
    assert primitives("%p = mul(%x, %y)\n%q = mul(%p, %x)\n%z = add(%p, %q)").count("shift") == 2


@pytest.mark.parametrize("placement", [alice, rep], ids=lambda each: each.name)
@pytest.mark.parametrize("dtype", [pm.fixed(26, 18), repeat(pm.fixed(24, 40))], ids=str)
def test_no_rewrite_costs_range_or_accuracy(placement, dtype):
    def value(function, *numbers):
        return evaluate(function, *map(np.float64, numbers), dtype=dtype, placement=placement, target=EXACT)

    step = 2.0**-dtype.frac
    assert value(lambda x: x / 1e6, 1e6) == 1 == value(lambda x, y: x / y, 1e6, 1e6)
    assert value(lambda x, y: x / pm.sqrt(y), 1e7, 1.6e7) == pytest.approx(2500, rel=8 * step)
    assert value(lambda x, y: x / pm.sqrt(y), step, step) == pytest.approx(step**0.5, abs=2 * step)
    assert value(lambda x: x**-3, 2**-7) == pytest.approx(2**21, rel=32 * step)
    assert value(lambda x: 1 / (1 + pm.exp(-x)), -5000) == 0
    assert value(lambda x, y: x * x - y * y + x * y, 4000, 3999) == 4000**2 - 3999**2 + 4000 * 3999


def test_a_product_with_a_matrix_of_whole_numbers_is_exact_and_sends_nothing(rng):
    x, matrix = rng.integers(-(2**26), 2**26, (4, 5)) / 2**23, rng.integers(-9, 9, (5, 5)).astype(float)
    result = run(lambda x: pm.constant(matrix[:4, :4], FIXED) @ x @ pm.constant(matrix, FIXED), x, dtype=FIXED)
    assert np.array_equal(result.outputs["output_0"], matrix[:4, :4] @ x @ matrix)
    assert result.program.rounds == run(lambda x: x + x, x, dtype=FIXED).program.rounds
    with pytest.raises(pm.RangeError):
        evaluate(lambda x: x @ pm.constant(matrix * 1000, FIXED), x * 100, dtype=FIXED, placement=alice)
