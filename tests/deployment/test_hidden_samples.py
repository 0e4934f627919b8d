"""No deploy publishes a value of its sample."""

import io
import json

import numpy as np
import pandas as pd
import pytest

import moose_py as pm
from moose_py.analysis import coarse
from moose_py.client.processes import PARTIES
from moose_py.deployment.notice import deploy_notice
from moose_py.deployment.plans import plan
from moose_py.ir import proto
from moose_py.predictors import LinearRegressor
from moose_py.predictors.columns import header_may_be_a_row
from tests.deployment.families import Written

privacy = pytest.mark.parametrize("private", [False, True], ids=["public", "private"])


def published(predictor, private, sample):
    result = plan(predictor, PARTIES, private, np.array(sample, float), [4])
    manifest = json.loads(result.manifest.encoded) | {"nonce": "", "created": ""}
    return manifest, proto.to_bytes(result.graphs[4], locations=False), deploy_notice(result)


def ranges_of(predictor, sample):
    result = plan(predictor.variant(input_shape=(None, len(sample[0]))), PARTIES, True, np.array(sample, float), [8])
    assert result.ranges_hold
    return result.manifest.interface.ranges[0].T.tolist()


@privacy
def test_samples_with_like_extremes_publish_the_same_bytes(private, rng):
    def sample(salary, age):
        rows = np.column_stack([rng.uniform(2e4, 1.3e5, 50).round(2), rng.uniform(18, 60, 50).round(1)])
        return [*rows, [salary, age]]

    predictor = LinearRegressor([[1e-5, 0.1]], [0.0])
    first, *others = (
        published(predictor, private, sample(*ends)) for ends in [(198765.43, 89.9), (2**17, 64), (2e5, 127)]
    )
    assert others == [first, first]
    assert first[0]["ranges"][0]["values"] == [-(2**21), -1024, 2**21, 1024]


@privacy
def test_a_column_of_zeros_is_not_told_from_one_of_small_numbers(private):
    predictor = LinearRegressor([1.0, 1.0], dtype=pm.fixed(24, 40))
    assert published(predictor, private, [[0, 1], [0, 1]]) == published(predictor, private, [[0.1, 1], [-0.01, 1.5]])


GRIDS = [coarse.with_headroom, coarse.from_zero, coarse.off_zero, coarse.plain]
GRIDS += [lambda extremes, bits=bits: coarse.on_grid(extremes, bits) for bits in (4, 8, 20)]


@pytest.mark.parametrize("grid", GRIDS)
def test_a_range_takes_its_extremes_and_ends_at_none_but_zero(grid, rng):
    values = np.concatenate(
        [np.arange(-70.0, 70), 2.0 ** np.arange(-30, 30), rng.normal(size=99), np.arange(1950, 2060)]
    )
    extremes = np.sort(np.hstack([rng.choice(values, (2, 5000)), [values, values], [values, values + 3]]), 0)
    low, high = grid(extremes)
    assert np.all((low < extremes[0]) | ((low == 0) & (extremes[0] == 0)))
    assert np.all((high > extremes[1]) | ((high == 0) & (extremes[1] == 0)))


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("extremes", [(4, 64), (-64, 16), (-64, -4), (1952, 1968), (2020, 2020)])
def test_an_extreme_on_the_grid_gives_the_range_that_a_neighbour_gives(grid, extremes):
    on_it = np.array(extremes, float)
    moves = [(low, high) for low in (-1e-3, 1e-3) for high in (-1e-3, 1e-3) if extremes[0] + low <= extremes[1] + high]
    assert any(np.array_equal(grid(on_it + move), grid(on_it)) for move in moves)


def test_a_least_value_of_zero_is_not_told_from_a_larger_one():
    """The first column needs a range that leaves zero out, and the second one that has no negative value."""
    predictor = Written(lambda self, x, _: pm.log(x[:, :1]) + pm.sqrt(x[:, 1:])).variant(dtype=pm.fixed(24, 40))
    ranges = [ranges_of(predictor, [[0.01, least], [3, 5]]) for least in (0, 0.3, 4)]
    assert ranges == [[[2**-10, 32], [0, 64]]] * 3


def test_only_a_column_that_needs_a_fine_range_gets_one():
    predictor = Written(lambda self, x, _: pm.exp(x[:, :1] - 2020) + x[:, 1:]).variant(dtype=pm.fixed(24, 40))
    for sample in ([[2016, 60], [2024, 63]], [[2021, 0], [2030, 33]]):
        assert ranges_of(predictor, sample) == [[0, 2032], [0, 64]]


@pytest.mark.filterwarnings("ignore:The model has no names for its columns")
@pytest.mark.parametrize(
    "row",
    [
        "34,<5,52_000",
        "52000.5,NA,7",
        "52000,nan,7",
        "52000,41,True",
        "NA,NA,7",
        "52000,,#N/A",
        "7,2024-02-29 10:30,8",
        "age,.5,other",
    ],
)
def test_a_first_row_with_gaps_flags_dates_or_a_fraction_is_not_published_either(row):
    sample = pd.read_csv(io.StringIO(f"{row}\n1,2,3\n4,5,6\n"))
    with pytest.raises(pm.InputError, match="may be its first row"):
        plan(LinearRegressor([1.0, 2.0, 3.0]), PARTIES, True, sample, [1])
    with pytest.raises(pm.InputError, match="may be its first row"):
        plan(LinearRegressor([1.0, 2.0, 3.0], sample=sample), PARTIES, True, None, [1])


@pytest.mark.parametrize(
    ("text", "is_row"),
    [
        ("teal,41\nred,3\nblue,4", True),
        ("red,small\nred,large\nblue,small", True),
        ("colour,size\nred,large\nblue,small", False),
        ("colour,age\nred,3\nblue,4", False),
        ("age,2019,2020\n1,2,3", False),
        ("no,e1,x.1\n1,2,3", False),
    ],
)
def test_a_header_of_categories_is_told_from_one_of_names(text, is_row):
    assert header_may_be_a_row(pd.read_csv(io.StringIO(text))) == is_row


def test_a_first_row_that_was_read_as_a_header_is_not_published_as_names():
    predictor, sample = LinearRegressor([1.0, 2.0, 3.0]), pd.read_csv(io.StringIO("51234.5,37,37\n60000,41,2\n"))
    with pytest.raises(pm.InputError, match="may be its first row") as refusal:
        plan(predictor, PARTIES, False, sample, [1])
    assert "51234" not in str(refusal.value)
    named = plan(predictor, PARTIES, True, sample.set_axis(list("012"), axis=1), [1])
    assert named.manifest.interface.client.columns == list("012")
