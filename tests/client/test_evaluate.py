"""`pm.evaluate` runs a function on shares, and explains what it cannot take."""

import numpy as np
import pytest

import moose_py as pm


@pytest.mark.parametrize("clear", [False, True])
def test_the_function_gets_secret_tensors_unless_it_runs_in_the_clear(clear):
    seen = []

    def function(*tensors):
        seen.extend((str(x.dtype), x.placement.is_secret) for x in tensors)
        return tensors

    arrays = [1.5], np.array([2], np.uint8), [True], 7
    results = pm.evaluate(function, *arrays, dtype="fixed(8, 8)", clear=clear)
    assert seen == [(dtype, not clear) for dtype in ("fixed(8, 8)", "uint8", "bool", "int64")]
    assert [each.tolist() for each in results] == [[1.5], [2], [True], 7]


def test_several_results_keep_their_order():
    assert [int(each) for each in pm.evaluate(list, np.arange(12))] == list(range(12))
    assert isinstance(pm.evaluate(pm.split, [1, 2], indices_or_sections=1), tuple)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        (([1.0], pm.exp), {}, pm.TraceError, "a function of tensors first"),
        ((pm.computation(lambda: None),), {}, pm.TraceError, "placements of its own"),
        ((pm.exp, [[1.0], [1.0, 2.0]]), {}, pm.InputError, "`x0`"),
        ((pm.exp, "one"), {}, pm.InputError, "`x0`"),
        ((pm.exp, None), {}, pm.InputError, "`x0`"),
        ((pm.exp, [1j]), {}, pm.InputError, "`x0`"),
        ((pm.exp, [1e6]), {}, pm.RangeError, r"fixed\(14, 23\)"),
        ((pm.exp, [1]), {}, pm.TraceError, "not int64"),
        ((pm.exp,), {}, pm.TraceError, "missing a required argument"),
        ((pm.exp, [1.0]), {"dtype": pm.float64}, pm.TraceError, "clear=True"),
        ((pm.exp, [1.0]), {"dtype": pm.int8}, pm.TraceError, "a fixed or a float dtype"),
        ((lambda x: None, [1.0]), {}, pm.TraceError, "must return tensors"),
        ((lambda x: (), [1.0]), {}, pm.TraceError, "neither returns nor saves"),
    ],
)
def test_bad_input_is_explained(arguments, options, error, message):
    with pytest.raises(error, match=message):
        pm.evaluate(*arguments, **options)


def test_an_error_points_at_the_call():
    with pytest.raises(pm.TraceError) as caught:
        pm.evaluate(pm.add, [1.0], [1])
    assert "pm.evaluate(pm.add" in caught.value.where
