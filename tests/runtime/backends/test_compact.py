"""A graph of small arrays runs in one buffer from its second run on, and must say to its peers just what it did."""

import numpy as np
import pytest

import moose_py as pm
from moose_runtime.backends.cpu import compact
from moose_runtime.context import RunContext
from moose_runtime.executor import Executor
from moose_runtime.graph import NOTHING, Instruction, PhysicalGraph
from moose_runtime.storage import MemoryStorage
from moose_runtime.transport.channel import Inbox, Outbox
from moose_runtime.values import Layout
from tests.placements import on, rep
from tests.repeats import only
from tests.runtime.backends.test_fusion import Sketch

PEERS = ("bob", "carole")


def talking(sketch):
    """The graph with most arguments received, and sends of random values in between; and what each peer says."""
    steps, moved, heard, pick = [], [], dict.fromkeys(PEERS, b""), sketch.random.choice
    for step in sketch.steps:
        if step.kernel == "argument" and (peer := pick([*PEERS, None])):
            heard[peer] += sketch.arguments[step.attributes["name"]].tobytes()
            step = step._replace(kernel="receive", attributes={"peer": peer})
        moved.append(len(steps))
        steps.append(step._replace(inputs=tuple(moved[index] for index in step.inputs)))
        if sketch.random.random() < 0.15:
            inputs = tuple(sketch.random.choices(moved, k=pick([0, 1, 2, 5])))
            steps.append(Instruction("send", inputs, {"peer": pick(PEERS)}, NOTHING, 0))
    return steps, heard


def conversation(executor, arguments, heard, storage=None):
    inboxes = {peer: Inbox(peer, [memoryview(data)] if data else []) for peer, data in heard.items()}
    executor.run(context := RunContext(storage, arguments, inboxes, {peer: Outbox() for peer in PEERS}))
    for peer in heard:
        inboxes[peer].finish()
        context.outboxes[peer].close()
    said = {peer: b"".join(context.outboxes[peer].pieces()) for peer in heard}
    return said, {name: (value.shape, value.tobytes()) for name, value in context.outputs.items()}


@pytest.mark.parametrize("first", only(range(0, 400, 20), 0))
@pytest.mark.parametrize("shape", [(), (3,), (2, 3, 1)], ids=str)
def test_random_graphs_send_the_same_bytes_as_their_kernels(shape, first):
    for seed in range(first, first + 20):
        steps, heard = talking(sketch := Sketch(seed, shape))
        assert compact.is_small(steps)
        executor = Executor(PhysicalGraph("alice", tuple(steps)))
        by_kernels, *fused = (conversation(executor, sketch.arguments, heard) for _ in range(3))
        assert fused == [by_kernels] * 2, seed
        assert {name: data for name, (_, data) in by_kernels[1].items()} == {
            name: value.tobytes() for name, value in sketch.outputs.items()
        }


def test_a_host_saves_nothing_if_an_earlier_message_never_comes():
    word = Layout("uint64", ())
    steps = [
        Instruction("receive", (), {"peer": "bob"}, word, 0),
        Instruction("constant", (), {"value": np.array(7, np.uint64)}, word, 0),
        Instruction("save", (1,), {"key": "x"}, word, 0),
    ]
    executor, storage = Executor(PhysicalGraph("alice", tuple(steps))), MemoryStorage()
    for _ in range(2):
        with pytest.raises(pm.UnreachableError):
            conversation(executor, {}, {"bob": b""}, storage)
    with pytest.raises(pm.StorageError):
        storage.load("x")
    conversation(executor, {}, {"bob": bytes(8)}, storage)
    assert storage.load("x") == 7


def test_a_long_message_of_one_small_value_is_not_copied():
    value = Instruction("argument", (), {"name": "x"}, Layout("uint8", (1000,)), 0)
    assert not compact.is_small([value, Instruction("send", (0,) * 10_000, {"peer": "bob"}, NOTHING, 0)])


@pytest.mark.parametrize("dtype", [pm.fixed(14, 23), pm.fixed(24, 40)], ids=str)
def test_each_run_has_its_own_result_and_its_own_checks(dtype, remote, rng):
    job = on(rep, lambda x, y: pm.maximum(x * y, x - 1), [dtype, dtype])
    inputs = rng.uniform(-9, 9, (4, 2, 3))
    results = [remote.run(job, x, y) for x, y in inputs]
    assert all(compact.is_small(graph.instructions) for graph in results[0].program.graphs.values())
    for (x, y), result in zip(inputs, results, strict=True):
        np.testing.assert_allclose(result.outputs["output_0"], np.maximum(x * y, x - 1), atol=1e-5)
        assert result.stats.bytes_by_link == result.program.bytes_by_link
    with pytest.raises(pm.RangeError, match="outside"):
        remote.run(job, x + 1e9, y)
