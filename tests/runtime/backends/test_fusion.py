"""A graph's first run calls its kernels one by one, and later runs are fused. Both must give the same bits."""

import hashlib
import math
import random
import threading
import tracemalloc
from collections import Counter, defaultdict
from unittest import mock

import numpy as np
import pytest

import moose_py as pm
from moose_runtime import kernels
from moose_runtime.backends.cpu import compact
from moose_runtime.backends.cpu.backend import CpuBackend
from moose_runtime.backends.cpu.batch import CHUNK, Batch
from moose_runtime.backends.cpu.planner import plan
from moose_runtime.context import RunContext
from moose_runtime.effects import all_definitions
from moose_runtime.executor import Executor
from moose_runtime.graph import Instruction, PhysicalGraph
from moose_runtime.storage import MemoryStorage
from moose_runtime.transport.channel import Outbox
from moose_runtime.values import DTYPES, Layout
from tests.placements import alice, bob, carole, on, rep
from tests.repeats import only

RINGS = ["uint8", "uint16", "uint32", "uint64", "uint128"]


class Sketch:
    """A random graph, with the value of each instruction by its kernel."""

    def __init__(self, seed, shape):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.steps, self.values, self.arguments = [], [], {}
        self.key = self.argument("uint8", (16,))
        for dtype in self.random.sample([*RINGS, "bits", "bool"], 3):
            self.argument(dtype, shape)
        while len(self.steps) < 80:
            self.grow(max(self.random.choices(range(1, len(self.steps)), k=3)))
        self.outputs = {str(index): self.values[index] for index in self.random.sample(range(80), 12)}
        self.steps += [
            Instruction("output", (int(name),), {"name": name}, self.steps[int(name)].layout, 0)
            for name in self.outputs
        ]

    def record(self, kernel, inputs, attributes, dtype, value):
        self.steps.append(Instruction(kernel, tuple(inputs), attributes, Layout(dtype, value.shape), 0))
        self.values.append(value)
        return len(self.steps) - 1

    def argument(self, dtype, shape):
        octets = self.rng.integers(0, 2 if dtype == "bool" else 256, Layout(dtype, shape).nbytes, np.uint8)
        value = np.asarray(octets.view(DTYPES[dtype]).reshape(shape[::-1]).T)  # not contiguous
        self.arguments[name := str(len(self.steps))] = value
        return self.record("argument", [], {"name": name}, dtype, value)

    def add(self, kernel, inputs, result, /, **attributes):
        with np.errstate(all="ignore"):
            value = np.asarray(kernels.load()[kernel].run(*(self.values[i] for i in inputs), **attributes))
        return self.record(kernel, inputs, attributes, result, value)

    def partner(self, dtype, shape):
        alike = [i for i, step in enumerate(self.steps) if step.layout == (dtype, shape)]
        if alike and self.random.random() < 0.6:
            return self.random.choice(alike)
        if dtype == "bool" or self.random.random() < 0.3:
            return self.argument(dtype, shape)
        return self.add("random.draw", [self.key], dtype, nonce=len(self.steps), dtype=dtype, shape=shape)

    def grow(self, x):
        (dtype, shape), pick = self.steps[x].layout, self.random.choice
        axis, is_small = self.random.randrange(max(len(shape), 1)), math.prod(shape) < 4 * CHUNK
        match pick(["binary"] * 4 + ["unary"] * 3 + ["slice", "slice", "join", "transpose", "reshape", "other"]):
            case "binary":
                names = ["ring.add", "ring.subtract", "ring.multiply"] if dtype in RINGS else ["bits.xor", "bits.and"]
                other = pick([shape, shape, shape, (), shape[1:], tuple(pick([1, n]) for n in shape)])
                self.add(pick(names), self.random.sample([x, self.partner(dtype, other)], 2), dtype)
            case "unary" if dtype in RINGS:
                bits, signed = self.random.randrange(8 * DTYPES[dtype].itemsize + 2), pick([True, False])
                kernel, attributes = pick(
                    [
                        ("ring.negate", {}),
                        ("ring.shift_left", {"bits": bits}),
                        ("ring.shift_right", {"bits": bits, "signed": signed}),
                        *[("ring.resize", {"dtype": pick(RINGS), "signed": signed})] * 2,
                    ]
                )
                self.add(kernel, [x], attributes.get("dtype", dtype), **attributes)
            case "slice" if shape:
                start, step = self.random.randrange(min(shape[axis], 3)), pick([1, 1, 2, 3, -1])
                start = shape[axis] - 1 - start if step < 0 else start
                count = len(range(shape[axis])[start::step])
                self.add("slice", [x], dtype, axis=axis, start=start, count=count, step=step)
            case "join" if shape and is_small:
                other = self.partner(dtype, (*shape[:axis], pick([1, shape[axis]]), *shape[axis + 1 :]))
                self.add("concatenate", pick([[x], [x, other], [other, x, other]]), dtype, axis=axis)
            case "transpose":
                self.add("transpose", [x], dtype, axes=tuple(self.random.sample(range(len(shape)), len(shape))))
            case "reshape":
                size = math.prod(shape)
                self.add(
                    "reshape",
                    [x],
                    dtype,
                    shape=pick([(size,), shape[::-1], (1, *shape), (2 - size % 2, -(-size // (2 - size % 2)))]),
                )
            case "other" if dtype == "bits":
                self.add("view", [x], "uint64", dtype="uint64")
            case "other" if shape and is_small and pick([True, False]):
                self.add("broadcast_to", [x], dtype, shape=(2, *shape))
            case "other" if shape:
                self.add("gather", [x], dtype, axis=axis, indices=np.arange(shape[axis])[::-1])


def runs(steps, arguments, count=2):
    executor = Executor(PhysicalGraph("alice", tuple(steps)))
    for _ in range(count):
        executor.run(context := RunContext(MemoryStorage(), arguments))
    return context.outputs


@pytest.mark.parametrize("first", only(range(0, 400, 20), 0))
@pytest.mark.parametrize("shape", [(), (4, 3, 2), (6, 301), (3, CHUNK - 5)], ids=str)
def test_random_graphs_give_what_their_kernels_do(shape, first, monkeypatch):
    monkeypatch.setattr(compact, "MOST_BYTES", 0)  # test_compact.py has that plan
    for seed in range(first, first + 20):
        sketch = Sketch(seed, shape)
        before = {name: value.tobytes() for name, value in sketch.arguments.items()}
        assert any(isinstance(step, Batch) for step in plan(sketch.steps))
        for name, value in runs(sketch.steps, sketch.arguments).items():
            assert value.shape == sketch.outputs[name].shape, (seed, name)
            assert value.tobytes() == sketch.outputs[name].tobytes(), (seed, name)
        assert before == {name: value.tobytes() for name, value in sketch.arguments.items()}


@pytest.mark.parametrize("term", ["a kernel's result", "a transposed result"])
def test_putting_work_off_keeps_little_more_than_the_graph_states(term):
    layout = Layout("uint64", (512, 512))
    steps = [Instruction("argument", (), {"name": "x"}, layout, 0)]
    first = ("ring.cumsum", (0,), {"axis": 0}) if "kernel" in term else ("ring.shift_left", (0,), {"bits": 9})
    for total in range(0, 180, 3):
        steps.append(Instruction(*first, layout, 0))
        steps.append(Instruction("transpose", (total + 1,), {"axes": (1, 0)}, layout, 0))
        steps.append(Instruction("ring.add", (total, total + 2), {}, layout, 0))
    steps.append(Instruction("output", (180,), {"name": "y"}, layout, 0))
    tracemalloc.start()
    try:
        outputs = runs(steps, {"x": np.ones(layout.shape, np.uint64)}, count=1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert outputs["y"][0, -1] == 1 + 60 * 512
    assert peak < Executor(PhysicalGraph("alice", tuple(steps))).peak_bytes + (32 << 20) + 2 * layout.nbytes


def test_a_key_that_is_a_view_and_a_graph_with_nothing_in_it():
    key, layout, octets = Layout("uint8", (16,)), Layout("uint64", (4000,)), np.arange(32, dtype=np.uint8)
    steps = [Instruction("argument", (), {"name": "k"}, Layout.of(octets), 0)]
    steps.append(Instruction("slice", (0,), {"axis": 0, "start": 31, "count": 16, "step": -1}, key, 0))
    steps += [Instruction("random.draw", (1,), {"nonce": n, **layout._asdict()}, layout, 0) for n in (1, 2)]
    steps.append(Instruction("output", (3,), {"name": "y"}, layout, 0))
    assert np.array_equal(*(runs(steps, {"k": octets}, count)["y"] for count in (1, 2)))
    assert runs([], {}) == {}


@pytest.mark.parametrize("shape", [(4, 3, 2), (3, CHUNK - 5)], ids=str)
def test_marks_of_disclosures_change_nothing_in_a_fused_run(shape):
    sketch, marked = Sketch(0, shape), []
    for step in sketch.steps:
        marked.append(step._replace(inputs=tuple(2 * index + 1 for index in step.inputs)))
        marked.append(Instruction("disclose", (len(marked) - 1,), {}, step.layout, 0))

    def fused(steps):
        executor = Executor(PhysicalGraph("alice", tuple(steps)))
        for _ in range(2):
            executor.run(context := RunContext(MemoryStorage(), sketch.arguments))
            assert all(value.tobytes() == sketch.outputs[name].tobytes() for name, value in context.outputs.items())
        return [(type(step.call), step.inputs, step.result) for step in CpuBackend().plan(steps, all_definitions())]

    assert fused(marked) == fused(sketch.steps)
    assert kernels.load()["disclose"].run(value := sketch.values[0]) is value


@pytest.mark.parametrize("name", ["sum", "mean", "prod"])
def test_floats_round_alike_whether_or_not_fusion_has_put_them_in_order(name, rng):
    x = np.asfortranarray(rng.uniform(-3, 3, (40, 30)))
    steps = [
        Instruction("argument", (), {"name": "x"}, Layout.of(x), 0),
        Instruction("concatenate", (0,), {"axis": 0}, Layout.of(x), 0),
        Instruction(f"numpy.{name}", (1,), {"axis": None, "dtype": "float64"}, Layout("float64", ()), 0),
        Instruction("output", (2,), {"name": "y"}, Layout("float64", ()), 0),
    ]
    plain, fused = (runs(steps, {"x": x}, count)["y"] for count in (1, 2))
    assert plain == fused == getattr(np, name)(np.ascontiguousarray(x))


def test_operands_of_two_rings_are_refused():
    with pytest.raises(ValueError, match="different rings"):
        kernels.load()["ring.add"].run(np.zeros(4, DTYPES["uint128"]), np.zeros(4, np.uint64))


@pytest.mark.parametrize("compact_bytes", [0, compact.MOST_BYTES])
def test_fused_parties_send_the_same_bytes_in_fewer_calls(compact_bytes, monkeypatch):
    monkeypatch.setattr(compact, "MOST_BYTES", compact_bytes)

    def job(x, y):
        return pm.softmax(pm.relu(x @ y) * x), pm.argmax(x, axis=1), pm.sqrt(abs(y))

    def key():
        name = threading.current_thread().name
        drawn[name] += 1
        return np.frombuffer(hashlib.sha256(f"{name} {drawn[name]}".encode()).digest()[:16], np.uint8)

    def send(outbox, arrays):
        sent[-1][outbox].append(arrays)
        real(outbox, arrays)

    x, y = np.random.default_rng(0).uniform(-2, 2, (2, 5, 5))
    drawn, sent, real, outputs = Counter(), [], Outbox.send, []
    seeded = {"random.key": kernels.load()["random.key"]._replace(run=key)}
    with mock.patch.dict(kernels.load(), seeded), mock.patch.object(Outbox, "send", send):
        runtime, computation = pm.LocalMooseRuntime([alice, bob, carole]), on(rep, job, [pm.fixed(16, 23)] * 2)
        for _ in range(2):
            drawn.clear()
            sent.append(defaultdict(list))
            outputs.append([each.tolist() for each in runtime.run(computation, x, y).outputs.values()])
    plain, fused = ({b"".join(a.tobytes() for call in link for a in call) for link in run.values()} for run in sent)
    assert plain == fused and outputs[0] == outputs[1]
    assert sum(map(len, sent[1].values())) < 0.9 * sum(map(len, sent[0].values()))
