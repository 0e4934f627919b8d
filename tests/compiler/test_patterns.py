"""The notation of patterns."""

import numpy as np
import pytest

import moose_py as pm
from moose_py.compiler.passes.patterns import Pattern, RewriteRule
from moose_py.compiler.passes.rewriter import Rewriter
from moose_py.compiler.passes.scratch import placeholder
from moose_py.ir.dtypes import Type
from tests.placements import alice

FIXED = pm.fixed(14, 23)


@pytest.mark.parametrize(
    ("text", "build", "count"),
    [
        ("x - y", lambda a, b: a - b, 1),
        ("x + y", lambda a, b: a + b, 2),
        ("x + y", lambda a, b: a - b, 0),
        ("x - x", lambda a, b: a - b, 0),
        ("x - exp(x)", lambda a, b: a - pm.exp(a), 1),
        ("_ - _", lambda a, b: a - b, 1),
        ("1 + x", lambda a, b: a + 1, 1),
        ("1 - x", lambda a, b: a - 1, 0),
        ("x * -1", lambda a, b: a * -1, 1),
        ("x * 2", lambda a, b: a * pm.constant([2, 2, 2], FIXED), 0),
        ("maximum(x, inf | -inf)", lambda a, b: pm.maximum(a, -np.inf), 1),
        ("-x | abs(x)", lambda a, b: abs(a), 1),
        ("(e := exp(_)) / (1 + e)", lambda a, b: pm.exp(a) / (1 + pm.exp(a)), 1),
        ("(e := exp(_)) / (1 + e)", lambda a, b: pm.exp(a) / (1 + pm.exp(b)), 0),
        ("sum(x, axis=a) - max(x, axis=a)", lambda a, b: a.sum(0) - a.max(0), 1),
        ("sum(x, axis=a) - max(x, axis=a)", lambda a, b: a.sum(0) - a.max(1), 0),
        ("sum(x, keepdims=True)", lambda a, b: a.sum(0), 0),
    ],
)
def test_in_how_many_ways_a_pattern_matches(text, build, count):
    with Rewriter([]).active(), alice:
        node = build(placeholder(Type(FIXED, (3, 3))), placeholder(Type(FIXED, (3, 3)))).node
    assert len(list(Pattern(text).matches(node))) == count


def test_a_replacement_gets_its_bindings_and_is_rewritten_in_turn():
    rules = [
        RewriteRule("x * number(c)", lambda x, c: x + x if c == 2 else None),
        RewriteRule("x + x", lambda x: -x, fixed_point=True),
    ]
    with Rewriter(rules).active(), alice:
        x, n = placeholder(Type(FIXED, (3,))), placeholder(Type(pm.int64, (3,)))
        assert [each.node.op for each in (2 * x, 3 * x, 2 * n)] == ["negative", "mul", "add"]


def test_other_python_is_no_pattern():
    with pytest.raises(SyntaxError, match="`x % 2` has no meaning"):
        Pattern("exp(x % 2)")
