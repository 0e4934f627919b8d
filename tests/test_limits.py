"""What is past a limit of docs/limits.md is refused with that limit, before it takes memory; and large models pass."""

import resource
from pathlib import Path

import numpy as np
import pytest

import moose_py as pm
from moose_py.compiler import pipeline
from moose_py.ir import limits, logical_pb2, proto, text
from moose_py.protocols import circuit
from moose_runtime import graph, kernels
from moose_runtime.encoding import has_more_fields
from moose_runtime.graph import Instruction, PhysicalGraph
from moose_runtime.protos import physical_pb2
from moose_runtime.values import Layout
from tests.placements import alice, bob, evaluate, on, rep

FIXED, HUGE = pm.fixed(14, 23), 10**11
HOST = "moose 1\nhost a\n"


@pytest.fixture(autouse=True)
def capped_memory():
    kernels.load()
    before = resource.getrlimit(resource.RLIMIT_AS)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    cap = in_use + (2 << 30)
    resource.setrlimit(resource.RLIMIT_AS, (cap if before[0] < 0 else min(cap, before[0]), before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, before)


def unallocated(*shape, value=0.5):
    return np.broadcast_to(value, shape)


def compiled(function, *shape, placement=rep):
    return pm.compile(on(placement, function, [FIXED]), {"x0": unallocated(*shape)})


def nested(depth):
    value = 0
    for _ in range(depth):
        value = [value]
    return value


TENSOR, ARRAY, OPS = r"2\^40 elements", r"an array in the graph has at most 2\^28", "1,048,576 ops"
PAST_A_LIMIT = {
    "zeros": (lambda x: pm.zeros((10**30,), FIXED), (3,), TENSOR),
    "empty": (lambda x: pm.zeros((0, HUGE, HUGE), FIXED), (3,), TENSOR),
    "broadcast": (lambda x: pm.broadcast_to(x, (HUGE, HUGE, 3)), (3,), TENSOR),
    "outer product": (lambda x: x[:, None] * x, (HUGE,), TENSOR),
    "tile": (lambda x: pm.tile(x, (HUGE, HUGE)), (3,), TENSOR),
    "pad": (lambda x: pm.pad(x, 10**30, "edge"), (3,), TENSOR),
    "one_hot": (lambda x: pm.one_hot(pm.cast(x, pm.int64), 10**30), (3,), TENSOR),
    "axes": (lambda x: pm.reshape(x, (1,) * 40 + (3,)), (3,), "at most 32 axes"),
    "one more axis": (lambda x: x[None], (1,) * 32, "33 axes, and a tensor has at most 32"),
    "constant": (lambda x: pm.constant(unallocated(HUGE)), (3,), ARRAY),
    "take": (lambda x: pm.take(x, unallocated(HUGE, value=0)), (3,), ARRAY),
    "wrapped pad": (lambda x: pm.pad(x, HUGE, "wrap"), (3,), ARRAY),
    "long rows": (lambda x: x[[0, 1]], (4, HUGE), ARRAY),
    "masked rows": (lambda x: x[np.ones(10**5, bool)], (10**5, 10**5), ARRAY),
    "grid of indices": (lambda x: x[np.zeros((10**5, 1), int), np.zeros(10**5, int)], (4, 4), ARRAY),
    "scatter": (lambda x: pm.scatter(x, [0], 1.0), (HUGE,), ARRAY),
    "conv": (lambda x: pm.conv(x, x, padding=HUGE), (1, 1, 3), ARRAY),
    "max_pool": (lambda x: pm.max_pool(x, 10**5, 1), (1, 1, 10**6), ARRAY),
    "avg_pool": (lambda x: pm.avg_pool(x, 3, 1, 1, count_include_pad=False), (1, 1, 10**5, 10**5), ARRAY),
    "argmax": (pm.argmax, (10**10,), ARRAY),
    "argsort": (pm.argsort, (10**10,), ARRAY),
    "inverse": (pm.inverse, (10**4, 10**4), ARRAY),
    "split": (lambda x: pm.split(x, HUGE), (0,), OPS),
    "loop": (list, (HUGE,), OPS),
    "long option": (lambda x: pm.sum(x, range(10**30)), (3,), "at most 1,048,576 entries"),
    "deep option": (lambda x: pm.pad(x, nested(5000)), (3,), "nested at most 32 deep"),
}


@pytest.mark.parametrize(("function", "shape", "limit"), PAST_A_LIMIT.values(), ids=PAST_A_LIMIT)
def test_an_op_past_a_limit_is_refused_at_its_line(function, shape, limit):
    with pytest.raises(pm.TraceError, match=limit) as refusal:
        compiled(function, *shape)
    assert refusal.value.where.startswith(("test_limits.py:", "placements.py:"))


@pytest.mark.parametrize("shape", [(10**30,), (None, HUGE, HUGE), (1,) * 99])
def test_a_declared_shape_past_a_limit(shape):
    with pytest.raises(pm.TraceError, match=TENSOR):
        pm.Argument(alice, FIXED, shape=shape)


@pytest.mark.parametrize("placement", [alice, rep], ids=lambda each: each.name)
@pytest.mark.parametrize(
    "function",
    [lambda x: pm.pad(x, HUGE), lambda x: pm.zeros((HUGE,), FIXED), lambda x: pm.sum(pm.tile(x, HUGE))],
    ids=["pad", "zeros", "tile"],
)
def test_a_run_that_cannot_fit_in_memory_does_not_start(function, placement):
    with pytest.raises(pm.RefusedError, match=r"needs at least [\d,]+ MB, and the limit is the [\d,]+ MB"):
        evaluate(function, np.ones(3), dtype=FIXED, placement=placement)


def test_a_comparison_that_cannot_fit_in_memory_does_not_start():
    with pytest.raises(pm.RefusedError, match=r"the limit is the [\d,]+ MB .* smaller sample"):
        pm.debug.compare(on(rep, lambda x: pm.pad(x, HUGE), [FIXED]), {"x0": np.ones(3)})


def test_views_do_not_count_against_the_memory(monkeypatch):
    monkeypatch.setattr("moose_runtime.executor.memory_bytes", lambda: 40 << 20)

    def corner(x):
        views = [pm.broadcast_to(x, (rows, 1 << 20, 3)) for rows in (1, 1)]
        views += [pm.transpose(views[0]), pm.flip(views[0]), pm.flip(views[0], 1)]
        return pm.add_n([each[0, 0, 0] for each in views])

    assert evaluate(corner, np.array([1.0, 2, 4]), placement=alice) == 1 + 1 + 1 + 4 + 1


def test_a_lack_of_memory_within_the_limits_is_an_error_of_ours(tmp_path, monkeypatch):
    with pytest.raises(pm.MooseError, match="not enough memory to compile"):
        compiled(lambda x: pm.constant(range(HUGE)), 3)
    compiled(pm.negative, 3).save(path := tmp_path / "small.moose")
    monkeypatch.setattr(pipeline, "schedule", lambda circuit: bytearray(HUGE))
    with pytest.raises(pm.ProgramError, match=r"small\.moose: There is not enough memory"):
        pm.Program.load(path)


def test_what_users_bring_is_within_the_limits():
    def layer(x):
        return pm.gelu(pm.layer_norm(x) @ pm.transpose(x[:768]))[:: 10**30]

    program = compiled(layer, 2**17, 768)  # 1e8 elements
    assert program.logical.named("output")["output_0"].type.shape == (1, 768) and len(program.digest) == 32


def test_a_chain_is_not_limited_by_pythons_stack():
    def chain(x):
        for number in range(1001):
            with (alice, bob)[number % 2]:
                x = x[::-1]
        return x

    assert evaluate(chain, np.arange(3.0), dtype=FIXED, placement=alice).tolist() == [2, 1, 0]


def test_a_loop_without_an_end(monkeypatch):
    def endless(x):
        while True:
            x = x + x

    monkeypatch.setattr(limits, "MOST_NODES", 100)
    with pytest.raises(pm.TraceError, match="more than 100 ops"):
        compiled(endless, 3)


def test_too_many_instructions(monkeypatch):
    data = compiled(pm.sigmoid, 3).encoded_graphs["alice"]
    count = len(PhysicalGraph.from_bytes(data).instructions)
    monkeypatch.setattr(graph, "MOST_INSTRUCTIONS", count)
    assert PhysicalGraph.from_bytes(data).to_bytes() == data
    for module in (graph, circuit):
        monkeypatch.setattr(module, "MOST_INSTRUCTIONS", count - 1)
    with pytest.raises(pm.ProgramError, match=f"limit of {count - 1} instructions"):
        PhysicalGraph.from_bytes(data)
    with pytest.raises(pm.TraceError, match=f"more than {count - 1} instructions"):
        compiled(pm.sigmoid, 3)


def test_fields_are_counted_as_protobuf_counts_them(rng):
    for count in (0, 1, 200):
        nodes = [logical_pb2.Node(op="x" * size) for size in rng.integers(0, 40_000, count) >> rng.integers(16)]
        data = logical_pb2.LogicalGraph(format_version=1 << 30, nodes=nodes).SerializeToString()
        assert has_more_fields(data, count) and not has_more_fields(data, count + 1)


@pytest.mark.exhaustive
def test_a_hundred_million_empty_entries_are_not_decoded():
    with pytest.raises(pm.ProgramError, match="4,194,304 instructions"):
        PhysicalGraph.from_bytes(physical_pb2.PhysicalGraph(instructions=[{}]).SerializeToString() * 10**8)
    with pytest.raises(pm.TraceError, match=OPS):
        proto.from_bytes(logical_pb2.LogicalGraph(nodes=[{}]).SerializeToString() * 10**8)


def test_nesting_in_protobuf():
    physical, logical = physical_pb2.PhysicalGraph(), logical_pb2.LogicalGraph(format_version=1)
    for message, entries, read in (
        (physical, physical.instructions, PhysicalGraph.from_bytes),
        (logical, logical.nodes, proto.from_bytes),
    ):
        value = entries.add().attributes.add().value
        for _ in range(500):
            value = value.items.items.add()
        with pytest.raises(pm.MooseError, match="100 deep"):
            read(message.SerializeToString())


def test_constants_that_protobuf_cannot_hold():
    constant = Instruction("constant", (), {"value": unallocated(1 << 27)}, Layout("float64", (1 << 27,)), 0)
    with pytest.raises(pm.ProgramError, match="take 3,072 MiB"):
        PhysicalGraph("alice", (constant,) * 3).to_bytes()


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ("(" * 5000 + "3" + ",)" * 5000, "too many nested"),
        ("(" * 150 + "3" + ",)" * 150, "cannot be interpreted as an integer"),
        ("-" * 100_000 + "3", "nested too deeply"),
        ("(" + "1," * 10**6 + ")", "more than 262,144 characters"),
        (f"(0, {10**30})", TENSOR),
        ("(-3,)", "negative"),
    ],
    ids=range(6),
)
def test_text_past_a_limit(shape, cause):
    with pytest.raises(pm.TraceError, match=cause):
        text.from_text(f"{HOST}%0 = argument(dtype=float64, name='x', shape={shape}) : float64[3] @a")


def test_an_array_in_text_may_be_longer_than_the_rest_of_its_line(rng):
    values, name = rng.normal(size=20_000), "array(bool, (1,), [True])"
    lines = [
        f"%0 = constant(dtype=float64, value=array(float64, (20000,), {values.tolist()})) : float64[20000] @a",
        f"%1 = output(%0, name={name!r}) : float64[20000] @a",
    ]
    constant, output = text.from_text(HOST + "\n".join(lines)).nodes
    assert np.array_equal(constant.attributes["value"], values) and output.attributes["name"] == name


def test_a_program_file_with_a_huge_manifest(tmp_path):
    with open(path := tmp_path / "huge.moose", "wb") as file:
        file.write(b"moose program 1\n" + (1 << 29).to_bytes(8, "little"))
        file.truncate(1 << 30)
    with pytest.raises(pm.ProgramError, match="more than 4194304 bytes"):
        pm.Program.load(path)
