"""gRPC alone: its calls serve one run after another, and no run suffers from a call that has ended meanwhile."""

import gc
import shutil
import threading
import time
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import closing

import grpc
import numpy as np
import pytest

import moose_py as pm
from moose_runtime.launch import Launcher
from moose_runtime.protos import worker_pb2 as pb
from moose_runtime.transport.acceptor import PeerChannels
from moose_runtime.transport.dialer import Dialer
from moose_runtime.transport.grpc import rpc
from moose_runtime.transport.grpc.client import GrpcClient
from moose_runtime.transport.grpc.server import AnsweredRun, CallServer, Delivery
from moose_runtime.transport.tls.issuing import issue
from moose_runtime.transport.tuning import Tuning
from moose_runtime.worker.settings import Limits
from tests.placements import alice, bob, carole, client, on, rep
from tests.repeats import only
from tests.runtime.sites import PARTIES, Link, eventually
from tests.runtime.trio import Trio, assert_squares, fail_at_the_caller, square, with_certificates


@pytest.fixture(scope="module")
def certs(tmp_path_factory):
    return with_certificates(tmp_path_factory.mktemp("certs"))


@pytest.fixture
def opened(monkeypatch):
    """The methods of the calls that have reached a worker."""
    methods = []
    for name in ("run", "pull"):

        def method(*arguments, name=name, real=getattr(CallServer, f"answer_{name}")):  # noqa: B008
            methods.append(name)
            return real(*arguments)

        monkeypatch.setattr(CallServer, f"answer_{name}", method)
    return methods


def idle_pulls(trio, name):
    return trio.workers[name].acceptor.calls.parked.channels


@pytest.mark.parametrize("tls", only([False, True], True))
def test_later_runs_open_no_call(tls, certs, stack, opened, rng):
    runtime = Trio(stack, certs if tls else None, without=PARTIES).connect()
    assert_squares(runtime)
    first = list(opened)
    for x in (3, -4, rng.integers(-1000, 1000, 400_000), 5):
        assert_squares(runtime, x)
    result = runtime.run(square, 2)
    assert result.stats.bytes_by_link == result.program.bytes_by_link
    assert opened == first and first.count("run") == 3 and "pull" in first


def test_a_party_that_only_sends_keeps_its_call(stack, opened):
    @pm.computation
    def job():
        x = pm.load("x", dtype=pm.int64, shape=(), placement=alice)
        return pm.identity(pm.identity(x, placement=bob), placement=client)

    runtime = (trio := Trio(stack, without=PARTIES)).connect()
    for x in range(5):
        trio.workers["alice"].party.storage.save("x", np.array(x))
        assert runtime.run(job).outputs["output_0"] == x
    assert opened.count("pull") == 1


@pytest.mark.parametrize("most", only([0, 1, 128], 1))
def test_runs_side_by_side_get_their_own_results_while_calls_are_ended(most, stack):
    trio = Trio(stack, without=PARTIES, tuning=Tuning(most_idle_calls=most))
    cube = on(rep, lambda x: x * x * x, [pm.int64])

    def runs(first):
        runtime = trio.connect()
        return [runtime.run(cube, x).outputs["output_0"] for x in range(first, first + 15)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(runs, range(4))) == [[x**3 for x in range(n, n + 15)] for n in range(4)]
    eventually(lambda: all(len(idle_pulls(trio, name)) <= most for name in PARTIES), 5)


@pytest.mark.parametrize("names", [["bob"], PARTIES])
def test_workers_that_have_started_again_are_found_before_data_moves(names, stack):
    runtime = (trio := Trio(stack, without=PARTIES)).connect()
    assert_squares(runtime)
    for name in names:
        trio.workers[name].stop()
        trio.start(name)
    assert_squares(runtime)
    assert_squares(runtime)


def test_a_call_that_ends_just_as_a_launch_is_sent(stack, opened, monkeypatch):
    """Each worker ends the kept call once the caller has taken it, and before the launch comes."""
    idle, kept = [], {}

    def wait(caller, real=AnsweredRun.wait):
        idle.append(caller)
        return real(caller)

    def open_run(client, screen, real=GrpcClient.open_run):
        if (call := real(client, screen)) is kept.get(client.host):
            for caller in idle:
                caller.outbox.close()
        kept.setdefault(client.host, call)
        return call

    monkeypatch.setattr(AnsweredRun, "wait", wait)
    monkeypatch.setattr(GrpcClient, "open_run", open_run)
    assert_squares(runtime := Trio(stack, without=PARTIES).connect())
    eventually(lambda: len(idle) == 3)
    assert_squares(runtime)
    assert opened.count("run") >= 6


def test_a_busy_worker_costs_no_calls(stack, opened):
    runtime = (trio := Trio(stack, without=PARTIES, limits=Limits(runs=1, queue=0))).connect()
    assert_squares(runtime)
    first, admission = list(opened), trio.workers["bob"].party.admission
    place = admission.queue(0, waits=False)
    with pytest.raises(pm.BusyError, match="bob: The worker is busy"):
        runtime.run(square, 3)
    admission.leave(place)
    assert_squares(runtime)
    assert opened == first


def test_a_failed_run_leaves_nothing_for_the_next(stack):
    @pm.computation
    def job(x: pm.Argument(client, pm.int64)):
        missing = pm.load("absent", dtype=pm.int64, shape=(), placement=bob)
        with rep:
            return pm.identity(x * x * missing, placement=client)

    runtime = Trio(stack, without=PARTIES).connect()
    for x in range(3):
        assert_squares(runtime, x)
        with pytest.raises(pm.StorageError, match="bob: There is no stored value"):
            runtime.run(job, np.arange(1000))


def test_a_party_that_waits_to_send_holds_back_no_message_to_another(stack):
    """Bob reads alice's arrays only once carole has had a small one from her."""
    # Only a run on small arrays holds messages back. These come to 80 MB, and a host may be 32 MiB ahead of a peer.
    size, steps = 40_000, 250

    @pm.computation
    def job():
        x = pm.load("x", dtype=pm.float64, shape=(size,), placement=alice)
        t = pm.sum(x, placement=alice)
        for step in range(steps):
            t = pm.mul(t, 0.5, placement=carole)
            y = pm.add(x, step, placement=alice)
            with bob:
                t = pm.mean(y * t) / 50
        return pm.identity(t, placement=client)

    runtime = (trio := Trio(stack, without=PARTIES)).connect()
    trio.workers["alice"].party.storage.save("x", np.ones(size))
    expected = size * np.prod([0.5 * (1 + step) / 50 for step in range(steps)])
    np.testing.assert_allclose(runtime.run(job, timeout=15).outputs["output_0"], expected)


def test_a_ticket_is_for_its_receiver_and_for_one_run(certs, stack):
    assert_squares((trio := Trio(stack, certs, without=PARTIES)).connect())
    name = next(name for name in PARTIES if idle_pulls(trio, name))
    pulls, (ticket, pull) = trio.workers[name].acceptor.calls, next(iter(idle_pulls(trio, name).items()))
    receivers = ("mallory", pull.receiver, pull.receiver)
    deliveries = [Delivery(pb.PullRequest(receiver=each)) for each in receivers]
    assert [pulls.resume(ticket, each) for each in deliveries] == [False, True, False]
    deliveries[1].outbox.close()


def test_a_pull_for_a_run_that_is_withdrawn_ends(stack):
    """It would otherwise hold one of the sender's threads for as long as the receiver stayed."""
    trio, dialer = Trio(stack, without=PARTIES), stack.enter_context(closing(Dialer(None, False)))
    program = trio.connect().run(square, 3).program
    sender, receiver = next(link for link in program.bytes_by_link if "client" not in link)
    launch = Launcher(dialer, trio.addresses).new_launch(program.digest, "client")
    launch.host = sender
    [(_, worker)] = dialer.open_runs({sender: trio.addresses[sender]}, lambda *_: None)
    worker.outbox.send_control(pb.CallerMessage(launch=launch).SerializeToString())
    assert pb.WorkerMessage.FromString(worker.inbox.receive_control()).HasField("ready")

    request = pb.PullRequest(run_id=launch.run_id, digest=program.digest, receiver=receiver).SerializeToString()
    pull = dialer.client(sender, trio.addresses[sender]).connect().channel.unary_stream(rpc.PULL)
    with ThreadPoolExecutor(2) as pool:
        pulls = [pool.submit(list, pull(request, timeout=20)) for _ in range(2)]
        [refused], [claimed] = wait(pulls, return_when=FIRST_COMPLETED)  # so the other has the run's messages
        assert refused.exception().code() == grpc.StatusCode.NOT_FOUND
        worker.outbox.send_control(pb.CallerMessage(withdraw={}).SerializeToString())
        assert claimed.result() == []


def test_a_call_that_carries_another_runs_messages_is_not_read(stack):
    """The caller has withdrawn from the receivers, and started the sender."""
    runtime = (trio := Trio(stack, without=PARTIES)).connect()
    assert_squares(runtime)
    for name in PARTIES:
        for ticket, pull in list(idle_pulls(trio, name).items()):
            stray = Delivery(pb.PullRequest(run_id=bytes(16), receiver=pull.receiver))
            stray.outbox.put([np.arange(1000)])
            assert trio.workers[name].acceptor.calls.resume(ticket, stray)
    assert_squares(runtime)


@pytest.mark.parametrize("distrusted", ["client", "peers"])
def test_trust_is_checked_again_in_every_run(distrusted, certs, tmp_path, stack):
    certs = shutil.copytree(certs, tmp_path / "certs")
    runtime = Trio(stack, certs, without=PARTIES).connect()
    assert_squares(runtime)
    issue(tmp_path / "other", ["nobody"])
    for party in PARTIES:
        (certs / party / "trusted").mkdir()
        for name in ["client"] if distrusted == "client" else set(PARTIES) - {party}:
            shutil.copy(tmp_path / "other/nobody/ca.pem", certs / party / "trusted" / f"{name}.pem")
    with pytest.raises((pm.RefusedError, pm.ConfigurationError), match="certificate"):
        runtime.run(square, 3)


def test_a_caller_whose_authority_is_deleted_is_told_and_recovers(certs, tmp_path, stack):
    assert_squares(runtime := Trio(stack, certs := shutil.copytree(certs, tmp_path / "certs")).connect())
    (certs / "client/ca.pem").unlink()
    with pytest.raises(pm.UnreachableError, match="the file of its authority is missing or faulty"):
        runtime.run(square, 3)
    shutil.copy(certs / "ca.pem", certs / "client")
    assert_squares(runtime)


def test_a_dropped_runtime_and_a_stopped_worker_leave_no_thread(stack):
    def held():
        gc.collect()
        return [each for each in set(threading.enumerate()) - before if each.name in ("moose-listen", "moose-run")]

    before, trio = set(threading.enumerate()), Trio(stack, without=PARTIES)
    dropped = pm.GrpcMooseRuntime(trio.addresses)
    assert_squares(dropped)
    fail_at_the_caller(dropped)
    assert_squares(dropped)
    del dropped
    eventually(lambda: not held(), 5)
    assert_squares(trio.connect())
    for worker in trio.workers.values():
        worker.acceptor.stop()
    eventually(lambda: not held() and not any(idle_pulls(trio, name) for name in PARTIES), 5)


def test_a_caller_keeps_few_calls(stack):
    before = set(threading.enumerate())
    runtime = Trio(stack, without=PARTIES, tuning=Tuning(spare_channels=2)).connect()
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(assert_squares, [runtime] * 24, range(24)))
    eventually(lambda: 3 <= [each.name for each in set(threading.enumerate()) - before].count("moose-run") <= 6, 5)


@pytest.mark.parametrize("without", [(), PARTIES])
def test_a_run_outlasts_the_renewal_of_its_workers_certificates(without, certs, tmp_path, stack, monkeypatch):
    """Each worker gives up its channels while the run still has calls on them."""
    trio = Trio(stack, certs := shutil.copytree(certs, tmp_path / "certs"), without=without)
    assert_squares(runtime := trio.connect())

    def renew():
        issue(certs, PARTIES, renew=True)
        for name, worker in trio.workers.items():
            worker.party.dialer.client(name, trio.addresses[name])  # which notices the new certificates
        gc.collect()

    def connect(peers, start, real=PeerChannels.connect):
        all_started.wait(30)
        return real(peers, start)

    all_started, dialer = threading.Barrier(3, renew), trio.workers["bob"].party.dialer
    others = {name: trio.addresses[name] for name in ("alice", "carole")}
    eventually(lambda: all(pool is None or pool.has_links for _, pool in dialer.routes(others, "bob")))
    monkeypatch.setattr(PeerChannels, "connect", connect)
    assert_squares(runtime)


def test_a_connection_between_peers_that_only_the_receiver_saw_break(stack):
    trio = Trio(stack, without=PARTIES)
    trio.addresses["bob"] = (proxy := stack.enter_context(closing(Link(trio.addresses["bob"])))).address
    assert_squares(runtime := trio.connect())
    proxy.drop_near_ends()
    time.sleep(0.3)
    assert_squares(runtime)
