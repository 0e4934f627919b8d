"""The choice between table, polynomial and plain float."""

import numpy as np
import pytest

import moose_py as pm
from tests.placements import alice, mir, on, rep, run
from tests.repeats import only

FIXED = pm.fixed(14, 23)


def compiled(function, size=1000, dtype=FIXED, placement=rep, **options):
    return pm.compile(on(placement, function, [dtype]), {"x0": np.broadcast_to(0.0, size)}, pm.Target(**options))


def chosen(*arguments, **options):
    [choice] = compiled(*arguments, **options).choices
    return choice.method


def test_the_dtype_the_size_and_the_network_each_matter():
    assert chosen(pm.exp, dtype=pm.float64, placement=alice) == "float"
    long = pm.fixed(4, 58)  # its polynomials are long even in a table
    assert (chosen(pm.sin, 10**6), chosen(pm.sin, 10**6, long)) == ("table", "polynomial")
    assert (chosen(pm.sin, 1, long), chosen(pm.sin, 10**6, long, network="wan")) == ("table", "table")


@pytest.mark.parametrize("function", only([pm.sigmoid, pm.log, pm.softmax, pm.reciprocal, pm.sin], pm.log, pm.sin))
@pytest.mark.parametrize("size", [2, 10**5])
def test_a_host_follows_the_choice_for_shares(function, size):
    assert len({chosen(function, size, placement=each) for each in (alice, mir, rep)}) == 1


@pytest.mark.parametrize("function", [pm.sigmoid, pm.log, pm.gelu, pm.reciprocal])
def test_one_value_takes_the_method_with_fewer_rounds(function):
    rounds = [compiled(lambda x, m=method: function(x, method=m), 1).rounds for method in ("table", "polynomial")]
    assert compiled(function, 1).rounds <= min(rounds) + 1


@pytest.mark.parametrize("method", ["table", "polynomial"])
def test_overrides(method):
    def uses_a_table(program):
        return any(step.kernel == "lookup.answer" for step in program.graphs["bob"].instructions)

    for program in (compiled(lambda x: pm.tanh(x, method=method)), compiled(pm.tanh, methods={"tanh": method})):
        assert list(map(str, program.choices)) == [f"tanh on fixed(14, 23)[1000]: {method}"]
        assert uses_a_table(program) == (method == "table")
    assert chosen(lambda x: pm.tanh(x, method=method), methods={"tanh": "float"}) == method


def test_plain_float_is_for_values_in_the_clear():
    result = run(lambda x: pm.log(x, method="float"), np.array([3.0]), dtype=FIXED, placement=mir)
    assert result.outputs["output_0"] == round(np.log(3) * 2**23) / 2**23
    with pytest.raises(pm.TraceError, match=r"in the clear.*\n  test_methods\.py"):
        compiled(lambda x: pm.log(x, method="float"))


def test_unknown_methods():
    with pytest.raises(pm.TraceError, match="not 'magic'"):
        compiled(lambda x: pm.exp(x, method="magic"))
    with pytest.raises(pm.ConfigurationError, match="nonlinear op"):
        pm.Target(methods={"add": "table"})
