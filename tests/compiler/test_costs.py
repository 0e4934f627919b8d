"""The rounds and bytes of the benchmarks' workloads, which unlike their times are exact."""

import pytest

import moose_py as pm
from benchmarks.workloads import NAMES, RINGS, workload
from tests.repeats import repeat

COSTS = {
    "matmul1": (4, 168),
    "matmul100": (4, 720_096),
    "matmul1000": (4, 72_000_096),
    "matmul_chain": (202, 36_360_096),
    "mul_chain": (202, 3_732),
    "mul": (4, 72_000_096),
    "less": (9, 66_750_080),
    "relu": (10, 81_875_112),
    "exp": (15, 62_939_992),
    "log": (32, 84_929_776),
    "sigmoid": (23, 52_852_336),
    "tanh": (23, 56_452_336),
    "reciprocal": (32, 126_429_776),
    "div": (32, 133_229_776),
    "sqrt": (34, 112_629_776),
    "rsqrt": (34, 115_429_776),
    "softmax": (102, 66_426_768),
    "argmax": (58, 10_938_912),
    "sort": (842, 35_830_496),
    "logreg": (20, 2_131_904),
    "mlp1": (24, 1_931_552),
    "mlp128": (24, 6_887_600),
    "trees": (16, 46_864_016),
}


@pytest.mark.parametrize("name", [repeat(name, when=name == "sort") for name in NAMES])
def test_no_workload_costs_more_than_it_did(name):
    task = workload(name)
    program = pm.compile(task.computation(RINGS["FM64"]), {f"x{n}": x for n, x in enumerate(task.secret)})
    assert program.rounds <= COSTS[name][0] and program.bytes_sent <= COSTS[name][1]
