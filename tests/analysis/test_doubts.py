"""Each kind of doubtful reveal is found, and the sound program beside it raises no doubt."""

import numpy as np
import pytest

import moose_py as pm
from moose_py.dsl.boundary import CALLER
from moose_py.dsl.tensor import emit
from tests.placements import EXACT, alice, bob, carole, client, dave, mir, rep

FIXED, ROWS = pm.fixed(20, 20), 12
SEVENTH = np.eye(ROWS)[7]
THREE_GROUPS = np.repeat(np.eye(3), ROWS // 3, axis=1)


def salaries():
    return pm.load("salaries", dtype=FIXED, shape=(ROWS,), placement=alice)


def revealing(function, receiver=dave, target=None):
    """Reveal a function of alice's salaries, bob's bonuses and the receiver's own argument."""

    @pm.computation
    def job(own: pm.Argument(receiver, FIXED)):
        x, y = salaries(), pm.load("bonuses", dtype=FIXED, shape=(ROWS,), placement=bob)
        with rep:
            result = function(x, y, own)
        return pm.identity(result, placement=receiver)

    return pm.compile(job, {"own": np.ones(ROWS)}, target)


def doubts_of(program):
    return [each.doubt for each in pm.debug.inspect(program).doubts]


GIVING_AWAY = {
    "scaled": lambda x, y, own: x * 3 + 1,
    "one record": lambda x, y, own: x[7],
    "sorted": lambda x, y, own: pm.sort(x),
    "the largest three": lambda x, y, own: pm.top_k(x, 3)[0],
    "one-hot": lambda x, y, own: pm.one_hot(pm.cast(x, pm.int64), 3),
    "logarithm": lambda x, y, own: pm.log(x),
    "whole numbers": lambda x, y, own: pm.cast(x * 2, pm.int64),
    "less its mean": lambda x, y, own: x - pm.mean(x),
    "plus one unknown": lambda x, y, own: x + pm.sum(y),
    "plus nothing": lambda x, y, own: x + y * 0,
    "plus the receiver's own": lambda x, y, own: x + own,
    "beside a total": lambda x, y, own: pm.concatenate([pm.sum(y, keepdims=True), x]),
    "running total": lambda x, y, own: pm.cumsum(x, 0),
    "sum of one": lambda x, y, own: pm.sum(x[:, None], 1),
    "sum under a mask of one": lambda x, y, own: pm.sum(x * pm.constant(SEVENTH, FIXED)),
    "product with a unit vector": lambda x, y, own: pm.constant(SEVENTH, FIXED) @ x,
    "weights of the receiver's choice": lambda x, y, own: own @ x,
    "filter of the receiver's choice": lambda x, y, own: pm.sum(pm.where(own > 0, x, 0)),
    "behind a condition": lambda x, y, own: pm.where(own == 12345, x, 0),
    "at an index": lambda x, y, own: pm.take(x, pm.argmax(y, 0), 0),
    "many thresholds": lambda x, y, own: x[:, None] < pm.constant(np.arange(64.0), FIXED),
}
SOUND = {
    "total": lambda x, y, own: pm.sum(x),
    "mean of the sum": lambda x, y, own: pm.mean(x + y),
    "sum of two owners'": lambda x, y, own: x + y,
    "total of two records": lambda x, y, own: pm.sum(pm.stack([x[0], y[0]])),
    "inner product": lambda x, y, own: x @ y,
    "through an unknown matrix": lambda x, y, own: pm.reshape(x, (6, 2)) @ pm.reshape(y[:4], (2, 2)),
    "totals of groups": lambda x, y, own: pm.constant(THREE_GROUPS, FIXED) @ x,
    "deviation": lambda x, y, own: pm.std(x),
    "comparison": lambda x, y, own: x[0] < y[0],
    "position": lambda x, y, own: pm.argmax(x * own, 0),
    "the receiver's own": lambda x, y, own: own * 2,
}


@pytest.mark.parametrize("name", GIVING_AWAY)
def test_a_result_that_gives_an_input_away(name):
    [doubt] = doubts_of(revealing(GIVING_AWAY[name]))
    assert 'Single values of the file "salaries" of "alice" can be read' in doubt and "bonuses" not in doubt


@pytest.mark.parametrize("name", SOUND)
def test_a_result_that_does_not(name):
    assert doubts_of(revealing(SOUND[name])) == []


def test_what_the_receiver_holds_hides_nothing_from_it():
    assert doubts_of(revealing(lambda x, y, own: x * 2, alice)) == [
        'A result of "alice" is handed to whoever starts the run. '
        'Single values of the file "salaries" of "alice" can be read from it, or worked out.'
    ]
    [to_bob] = pm.debug.inspect(revealing(SOUND["sum of two owners'"], bob)).doubts
    assert to_bob.hosts == ("bob",) and '"salaries"' in to_bob.doubt and '"bonuses"' not in to_bob.doubt


def test_a_stored_secret_that_is_opened():
    @pm.computation
    def job():
        return pm.save("copy", pm.load("vault", dtype=FIXED, shape=(3,), placement=rep), placement=carole)

    assert doubts_of(pm.compile(job)) == ["It is the original data, unchanged or merely rounded."]


def test_a_file_that_leaves_as_its_own_hosts_output_reaches_the_caller():
    program = pm.compile(pm.computation(salaries))
    [doubt] = pm.debug.inspect(program).doubts
    assert program.disclosures == [] and doubt.hosts == ("the caller",) and "original data" in doubt.doubt


@pytest.mark.parametrize("receiver", [bob, mir, pm.host_placement("eve.on-host")])
def test_data_in_the_clear_is_doubted_even_as_a_result_and_whatever_its_receiver_is_called(receiver):
    @pm.computation
    def job():
        with alice:
            total = pm.sum(salaries())
        return pm.identity(total, placement=receiver)

    assert doubts_of(pm.compile(job)) == ["It is sent in the clear, without the protection of secret shares."]


def test_a_reveal_that_poses_as_the_count_of_a_filter():
    @pm.computation
    def job():
        with rep:
            x = pm.identity(salaries())
            record = pm.cast(x[7], pm.int64)
        at_dave = pm.identity(record, placement=dave)
        with rep:
            total = emit("counted", pm.sum(x), pm.identity(at_dave), count=0)
        return pm.identity(total, placement=carole)

    to_dave, to_everyone = pm.debug.inspect(pm.compile(job)).doubts
    assert to_dave.hosts == ("dave",) and "Single values" in to_dave.doubt and "passes it off" in to_everyone.doubt


def test_a_filter_whose_count_is_one_record():
    @pm.computation
    def job(x: pm.Argument(alice, FIXED)):
        with rep:
            steps = pm.constant(np.arange(16.0), FIXED)
            anything = pm.sum(pm.select(steps, 0, steps < x[1])) > 0
        return pm.identity(anything, placement=carole)

    [doubt] = pm.debug.inspect(job, {"x": [1.0, 5, 3]}).doubts
    assert doubt.hosts == rep.hosts and 'Single values of the input "x" of "alice"' in doubt.doubt


@pytest.mark.parametrize("receiver", [CALLER, client])
def test_a_blend_with_another_hosts_argument_hides_nothing_from_the_caller(receiver):
    @pm.computation
    def job(y: pm.Argument(bob, FIXED)):
        return pm.identity(pm.add(salaries(), y, placement=rep), placement=receiver)

    [doubt] = pm.debug.inspect(pm.LocalMooseRuntime([], local=CALLER).compile(job, np.ones(ROWS))).doubts
    assert doubt.hosts == ("the caller",) and 'Single values of the file "salaries"' in doubt.doubt


def test_the_count_of_a_filter_is_listed_and_not_doubted():
    @pm.computation
    def job(x: pm.Argument(alice, FIXED)):
        with rep:
            total = pm.sum(pm.select(x, 0, x > 0))
        return pm.identity(total, placement=carole)

    found = pm.debug.inspect(job, {"x": [1.0, 2, 3, -1]})
    assert found.doubts == [] and str(found.exposures[0]) == "everyone learns how many rows `select` keeps"


COARSE = pm.fixed(20, 2)
ROUNDINGS = {
    "cast": lambda x: pm.cast(x, COARSE),
    "cast and scaled": lambda x: pm.cast(x, COARSE) * 4 + 1,
    "coarse product": lambda x: pm.cast(pm.floor(x), COARSE) * 0.3,
    "floor": pm.floor,
    "integer": lambda x: pm.cast(x, pm.int64),
    "fine product": lambda x: x * x,
}


@pytest.mark.parametrize("target", [pm.Target(), EXACT], ids=["stochastic", "exact"])
@pytest.mark.parametrize("name", ROUNDINGS)
def test_rounding_is_doubted_just_where_equal_rows_give_different_results(name, target, local):
    @pm.computation
    def job(x: pm.Argument(alice, FIXED)):
        with rep:
            y = ROUNDINGS[name](x)
        return pm.identity(y, placement=alice)

    rows = np.full(256, 7.3125)
    program = pm.compile(job, {"x": rows}, target)
    spread = np.ptp(local.run(program, x=rows).outputs["output_0"])
    assert ["rounded at random to steps of 0.25" in each for each in doubts_of(program)] == [True] * bool(spread > 0.1)


@pytest.mark.parametrize(
    ("place", "with_others", "is_doubted"),
    [(CALLER, True, True), (dave, True, True), (rep, True, False), (bob, True, False), (CALLER, False, False)],
)
def test_a_limit_that_the_caller_applies_to_itself(place, with_others, is_doubted):
    owner = CALLER if place == rep else place

    @pm.computation
    def job(factor: pm.Argument(owner, FIXED)):
        with place:
            factor = pm.clip(factor, 0, 1)
        with rep:
            answer = pm.sum(factor * (salaries() if with_others else factor)) > 0
        return pm.identity(answer, placement=owner)

    doubts = pm.debug.inspect(job, {"factor": np.ones(ROWS)}).doubts
    assert ["a limit that" in each.doubt and "pm.clip" in each.location.text for each in doubts] == [True] * is_doubted


@pytest.mark.parametrize("first", [rep, pm.replicated_placement("decoy", [alice, bob, dave])], ids=["plain", "decoy"])
def test_a_limit_on_a_value_that_is_stored_as_shares_for_later_programs(first):
    @pm.computation
    def job(factor: pm.Argument(dave, FIXED)):
        factor = pm.clip(factor, 0, 1, placement=dave)
        pm.save("factor", pm.add(factor, 0.5, placement=first), placement=rep)

    [found] = pm.debug.inspect(job, {"factor": np.ones(ROWS)}).doubts
    assert "a limit that" in found.doubt and "pm.clip" in found.location.text


OUTSIDERS = pm.mirrored_placement("outsiders", [dave, client, pm.host_placement("erin")])


@pytest.mark.parametrize("place", [dave, OUTSIDERS], ids=["host", "mirrored"])
def test_a_limit_is_doubted_even_if_its_host_is_a_player_of_another_placement(place):
    @pm.computation
    def job(factor: pm.Argument(dave, FIXED), salaries: pm.Argument(carole, FIXED)):
        factor = pm.clip(factor, 0, 1, placement=place)
        factor = pm.add(factor, 0.5, placement=pm.replicated_placement("decoy", [alice, bob, dave]))
        with rep:
            return pm.identity(pm.sum(factor * salaries), placement=dave)

    doubts = pm.debug.inspect(job, {"factor": np.ones(ROWS), "salaries": np.ones(ROWS)}).doubts
    assert any("a limit that" in each.doubt and "pm.clip" in each.location.text for each in doubts)
