"""Damaged programs, frames and settings give an error of ours, and a worker lives on."""

import os
from contextlib import suppress
from dataclasses import replace

import grpc
import numpy as np
import pytest

import moose_py as pm
from moose_runtime.executor import Executor
from moose_runtime.graph import PhysicalGraph
from moose_runtime.program import digest_of, open_graph, write_manifest
from moose_runtime.protos import worker_pb2 as pb
from moose_runtime.transport.channel import Inbox, Outbox, corking
from moose_runtime.transport.dialer import Dialer
from moose_runtime.transport.grpc import rpc
from moose_runtime.transport.grpc.framing import pack, unpack
from moose_runtime.values import Layout
from moose_runtime.worker.policy import Policy
from moose_runtime.worker.settings import read_settings
from tests.placements import alice, on, rep

JOB = on(rep, lambda x: pm.relu(x * x - 1), [pm.fixed(14, 23)])


def damaged(data, rng):
    start = rng.integers(len(data))
    noise = rng.bytes(rng.integers(4))
    return data[:start] if rng.random() < 0.1 else data[:start] + noise + data[start + rng.choice([len(noise), 1]) :]


def test_damaged_graphs_and_manifests(rng):
    program, outcomes = pm.compile(JOB, {"x0": np.ones(3)}), set()
    for _ in range(300):
        try:
            graph = PhysicalGraph.from_bytes(damaged(program.encoded_graphs["alice"], rng))
            assert PhysicalGraph.from_bytes(graph.to_bytes()).to_bytes() == graph.to_bytes()
            outcomes.add(type(Executor(graph)))
        except pm.ProgramError as error:
            outcomes.add(type(error))
        manifest = damaged(program.manifest, rng)
        if manifest != program.manifest:
            with pytest.raises(pm.ProgramError):
                open_graph(program.digest, manifest, "alice", program.encoded_graphs["alice"])
        with suppress(pm.ProgramError):
            open_graph(digest_of(manifest), manifest, "alice", program.encoded_graphs["alice"])
    assert outcomes == {Executor, pm.ProgramError}


def test_a_worker_cannot_be_made_to_play_another_host():
    data = pm.compile(JOB, {"x0": np.ones(3)}).encoded_graphs["bob"]
    manifest = write_manifest("", b"", {"alice": data})
    with pytest.raises(pm.ProgramError, match="names another host"):
        open_graph(digest_of(manifest), manifest, "alice", data)


def test_frames_carry_any_arrays_and_refuse_another_length(rng):
    for _ in range(100):
        sizes = rng.choice([0, 1, 127, 128, 16384, (1 << 20) - 1, (1 << 20) + 1], 3, p=[0.19] * 5 + [0.025] * 2)
        arrays, outbox = [np.frombuffer(rng.bytes(size), np.uint8) for size in (*sizes, 5)], Outbox()
        outbox.put(arrays)
        outbox.close()
        messages = list(pack(outbox))
        assert b"".join(pb.Frame.FromString(each).data for each in messages) == b"".join(map(bytes, arrays))
        inbox = Inbox("alice", unpack(messages))
        assert all(np.array_equal(inbox.receive(Layout.of(each)), each) for each in arrays)
        last = [messages[-1][:-1], messages[-1] + b"\0", b"\x12" + messages[-1][1:], b""][rng.integers(4)]
        with pytest.raises((pm.ProgramError, pm.UnreachableError)):
            inbox = Inbox("alice", unpack([*messages[:-1], last]))
            inbox.receive(Layout("uint8", (sum(map(len, arrays)),)))


def test_what_is_queued_together_travels_in_few_messages_and_in_order(rng):
    sizes, outbox = rng.choice([0, 1, 300, 70_000, 300_000], 200, p=[0.1, 0.4, 0.4, 0.07, 0.03]), Outbox()
    arrays = [np.frombuffer(rng.bytes(size), np.uint8) for size in sizes]
    for number, array in enumerate(arrays):
        outbox.put([array])
        outbox.send_control(b"%03d" % number)
    outbox.close()
    messages = list(pack(outbox, b"first", lambda: b"last"))
    inbox = Inbox("alice", unpack(messages))
    assert len(messages) < 40 and inbox.receive_control() == b"first"
    for number, array in enumerate(arrays):
        assert np.array_equal(inbox.receive(Layout.of(array)), array) and inbox.receive_control() == b"%03d" % number
    assert inbox.receive_control() == b"last"
    inbox.finish()
    with pytest.raises(pm.ProgramError, match="malformed"):
        list(unpack([pb.Batch(messages=[b"cut"]).SerializeToString()[:-1]]))


def test_corked_messages_leave_when_their_sender_reads_or_they_grow():
    outbox, inbox = Outbox(), Inbox("alice", [b"answer", memoryview(bytes(8))])
    sent = pack(outbox)
    with corking([outbox], [inbox]):
        for read in (
            inbox.receive_control,
            lambda: inbox.receive(Layout("int64", ())),
            lambda: outbox.put([np.ones(9999)]),
        ):
            outbox.send_control(b"first")
            outbox.send_control(b"second")
            assert outbox.queue.is_empty
            read()
            assert list(unpack([next(sent)]))[:2] == [b"first", b"second"]
        outbox.send_control(b"last")
    assert not outbox.corked_with and next(sent) == b"last"


def converse(address, *messages):
    """What the worker says last, to messages that do not wait for it."""
    dialer = Dialer(None, False)
    try:
        *_, last = unpack(
            dialer.client("alice", address).connect().channel.stream_stream(rpc.RUN)(iter(messages), timeout=20)
        )
        return pb.WorkerMessage.FromString(last)
    finally:
        dialer.close()


def launch_of(program, **changes):
    fields = {"protocol_version": 3, "release": pm.__version__, "run_id": os.urandom(16), "host": "alice"}
    fields["digest"] = program.digest
    return pb.CallerMessage(launch=pb.Launch(**fields | changes)).SerializeToString()


def test_a_worker_refuses_bad_launches_before_any_share_moves(workers, remote):
    @pm.computation
    def job():
        return pm.save("one", pm.constant(1.0, placement=alice), placement=alice)

    program, address = remote.run(job).program, workers.addresses["alice"]
    launch, start = launch_of(program), pb.CallerMessage(start={}).SerializeToString()
    assert converse(address, launch, start).HasField("done")
    assert "accepted before" in converse(address, launch, start).failure.message
    assert "speaks protocol version 3" in converse(address, launch_of(program, protocol_version=1)).failure.message
    assert "did not send `launch`" in converse(address, b"\xff\xff").failure.message
    upload = pb.CallerMessage(upload={"graph_size": 1 << 40}).SerializeToString()
    assert "the limit is 1024 MB" in converse(address, launch_of(program, digest=b"other"), upload).failure.message
    with pytest.raises((grpc.RpcError, ValueError)):
        converse(address, bytes(rpc.MOST_MESSAGE_BYTES + 1))
    assert converse(address, launch_of(program), start).HasField("done")


def test_a_worker_outlives_damaged_graphs(remote, rng):
    program = remote.compile(on(alice, lambda x: pm.sum(x @ x.T + 1, 0), [pm.float64]), np.ones((2, 3)))
    for _ in range(60):
        graphs = {**program.encoded_graphs, "alice": damaged(program.encoded_graphs["alice"], rng)}
        forged = replace(program)
        vars(forged).update(encoded_graphs=graphs, manifest=write_manifest("", b"", graphs))
        with suppress(pm.MooseError):
            remote.run(forged, x0=np.ones((2, 3)), timeout=0.5)
    assert remote.run(program, x0=np.ones((2, 3))).outputs["output_0"].tolist() == [8, 8]


def test_flags_come_before_the_environment_and_that_before_the_file(tmp_path, monkeypatch):
    (file := tmp_path / "worker.toml").write_text(
        'version = 1\nname = "a"\nlisten = "x:1"\nstorage = "data"\n[peers]\nbob = "bob-{lane}:1"\n[limits]\nruns = 3'
    )
    for key, value in {"CONFIG": file, "NAME": "b", "LISTEN": "y:1", "LANE": 2, "LIMITS_QUEUE": 0}.items():
        monkeypatch.setenv(f"MOOSE_WORKER_{key}", str(value))
    settings = read_settings(None, {"name": "c", "storage": None})
    assert (settings.name, settings.listen, settings.storage) == ("c", "y:1", tmp_path / "data")
    assert (settings.peers, settings.limits.runs, settings.limits.queue) == ({"bob": "bob-2:1"}, 3, 0)
    for key, value, message in [("LIMITS_RUNS", "many", "must be a whole number"), ("POLCY", "p", "not one of")]:
        with monkeypatch.context() as patch, pytest.raises(pm.ConfigurationError, match=message):
            patch.setenv(f"MOOSE_WORKER_{key}", value)
            read_settings(None, {})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[identities.a]\nprograms = "all"', '"any" or "approved"'),
        ("[identities.a.models.m]\nrow = 5", r"`identities\.a\.models\.m\.row` is not one of"),
        ('[identities.a]\nload = "*"', "a list of strings"),
        ("[identities]\na = 1", "must be a table"),
    ],
)
def test_a_faulty_policy(text, message, tmp_path):
    (tmp_path / "policy.toml").write_text(f"version = 1\n{text}")
    with pytest.raises(pm.ConfigurationError, match=message):
        Policy.read(tmp_path / "policy.toml")
