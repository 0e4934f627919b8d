"""Odd graphs are refused or give the same bytes on every path and heap, and the fuzzer notices when they do not."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from moose_runtime import kernels
from moose_runtime.backends.cpu import buffer_allocator, planner
from moose_runtime.graph import Instruction, PhysicalGraph
from moose_runtime.kernels.rules import LayoutRule
from moose_runtime.values import Layout
from tests.repeats import repeat

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="The heap is poisoned through glibc")

QUICK, LONG = 800, 5000  # graphs in one process


@pytest.mark.parametrize(("first", "count"), [(0, QUICK), *(repeat(QUICK + n * LONG, LONG) for n in range(10))])
def test_odd_graphs(first, count):
    """In a process of its own, which a crash may end."""
    command = [sys.executable, "-m", "tests.fuzz.paths", str(first), str(count)]
    environment = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}  # or small blocks miss the poison
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    print(done.stdout)
    report = json.loads(done.stdout)
    assert report["findings"] == {}
    assert report["unreached"] == []
    assert report["graphs"]["ran"] > count / 2
    assert min(report["graphs"][fate] for fate in ("refused by the decoder", "refused before the run")) > count / 20


def judge(name, operand, result, **attributes):
    """The fate of a graph that applies one kernel to a message."""
    from tests.fuzz import paths  # which compiles an allocator

    steps = (
        Instruction("receive", (), {"peer": "bob"}, operand, 0),
        Instruction(name, (0,), attributes, result, 0),
        Instruction("output", (1,), {"name": "y"}, result, 0),
    )
    return paths.judge(PhysicalGraph("alice", steps).to_bytes(), seed=3)[0]


def test_it_notices_memory_that_was_never_written(monkeypatch):
    unpack, call = kernels.load()["bits.unpack"], ("bits.unpack", Layout("bits", (0,)), Layout("bool", (9,)))
    assert judge(*call, shape=(9,)) == "refused before the run"

    def unwritten(x, *, shape):
        return np.empty(shape, np.uint8) & 1 == 1

    lax = unpack._replace(run=unwritten, rule=LayoutRule(unpack.run, lambda x, shape: Layout("bool", shape)))
    monkeypatch.setitem(kernels.load(), "bits.unpack", lax)
    with pytest.raises(AssertionError, match="the outcome differs"):
        judge(*call, shape=(9,))


def reads_past_the_end(x):
    return as_strided(x.copy(), (len(x) + 1,))[1:].copy()


def writes_past_the_end(x):
    as_strided(x.copy(), (len(x) + 1,))[-1] = 0
    return x


@pytest.mark.parametrize(("fault", "finding"), [(reads_past_the_end, "differs"), (writes_past_the_end, "beside")])
def test_it_notices_a_kernel_that_leaves_its_array(fault, finding, monkeypatch):
    layout = Layout("uint8", (32,))
    assert judge("check.digest", layout, layout) == "ran"
    monkeypatch.setitem(kernels.load(), "check.digest", kernels.load()["check.digest"]._replace(run=fault))
    with pytest.raises(AssertionError, match=finding):
        judge("check.digest", layout, layout)


def test_it_notices_a_path_that_takes_any_byte_for_a_boolean(monkeypatch):
    call = "view", Layout("bool", (64,)), Layout("uint8", (64,))
    assert judge(*call, dtype="uint8") == "ran"
    monkeypatch.setattr(buffer_allocator, "NONZERO", planner.COPY)
    with pytest.raises(AssertionError, match=r"differs on \[\('buffer'"):
        judge(*call, dtype="uint8")
