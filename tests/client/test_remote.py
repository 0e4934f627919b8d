"""`GrpcMooseRuntime` on three worker processes: its arguments, outputs, traffic and errors."""

import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import moose_py as pm
from tests.placements import alice, bob, carole, client, on, rep
from tests.runtime.sites import PROXY_HOST
from tests.runtime.transport.wiretap import Wiretap

FIXED = pm.fixed(14, 23)
square = on(rep, lambda x: x * x, [FIXED])


@pm.computation
def score(x: pm.Argument(alice, pm.float64), key: pm.Argument(bob, vtype=pm.StringType())):
    with alice:
        x = pm.cast(x, dtype=FIXED)
    with bob:
        w = pm.cast(pm.load(key, dtype=pm.float64), dtype=FIXED)
    with rep:
        y = pm.sigmoid(x @ w)
    with carole:
        return pm.cast(y, pm.float64), pm.save("scores.csv", y)


def assert_ready(runtime):
    assert runtime.run(square, 3.0).outputs["output_0"] == 9


def test_arguments_storage_and_outputs_on_workers(remote, storage_folders, rng):
    x, w = rng.normal(size=(5, 2)), np.array([[0.5], [-2]])
    (storage_folders["bob"] / "w.csv").write_text("weight\n0.5\n-2\n")
    outputs, microseconds = remote.evaluate_computation(score, {"x": x, "key": "w"})
    np.testing.assert_allclose(outputs["output_0"], 1 / (1 + np.exp(-x @ w)), atol=1e-6)
    assert set(microseconds) == {"alice", "bob", "carole"} and min(microseconds.values()) > 0
    saved = np.loadtxt(storage_folders["carole"] / "scores.csv", skiprows=1)
    assert np.array_equal(saved, outputs["output_0"][:, 0])


def test_predicted_bytes_are_the_payload_on_the_wire(workers, rng):
    """The taps pass on the gRPC port alone, so the run falls back to it."""
    job, x = on(rep, lambda x: pm.softmax(pm.relu(x @ x.T)), [FIXED]), rng.normal(size=(150, 7))
    with pm.GrpcMooseRuntime(workers.addresses) as direct:
        program = direct.run(job, x).program  # so that no upload is counted
    taps = {name: Wiretap(address, PROXY_HOST) for name, address in workers.addresses.items()}
    with pm.GrpcMooseRuntime({name: tap.address for name, tap in taps.items()}) as tapped:
        assert tapped.run(job, x).stats.bytes_by_link == program.bytes_by_link
    for name, tap in taps.items():
        sent = sum(size for (sender, _), size in program.bytes_by_link.items() if sender == name)
        assert tap.payload() == [program.bytes_by_link["client", name], sent]
        tap.close()


def test_tensors_past_the_message_limit_and_the_backlog(remote, rng):
    x = rng.integers(-1000, 1000, 5_000_000)
    assert np.array_equal(remote.run(on(rep, lambda x: x * x * x * x, [pm.int64]), x).outputs["output_0"], x**4)


def test_runs_side_by_side(remote):
    with ThreadPoolExecutor(6) as pool:
        results = pool.map(lambda n: remote.run(square, np.full(n, float(n))).outputs["output_0"], range(1, 25))
        assert [each.tolist() for each in results] == [[n * n] * n for n in range(1, 25)]


@pytest.mark.parametrize("runtime", ["local", "remote"])
def test_a_missing_key(runtime, request):
    remote = request.getfixturevalue(runtime)

    @pm.computation
    def declared():
        return pm.identity(pm.load("absent", dtype=pm.float64, shape=(2,), placement=bob), placement=alice)

    for attempt in (lambda: remote.run(score, np.ones((1, 2)), "absent"), lambda: remote.run(declared)):
        with pytest.raises(pm.StorageError, match=r"bob: There is no stored value 'absent'\..*\n  test_remote\.py:"):
            attempt()
        assert_ready(remote)


def test_only_the_owner_hears_of_a_magnitude(remote, workers, storage_folders):
    earlier = len(workers.log)  # which has the workers' random ports, and other tests' runs
    np.save(storage_folders["bob"] / "huge.npy", np.array([[1.0], [31337e5]]))
    with pytest.raises(pm.RangeError, match=r"bob: A value lies outside fixed\(14, 23\)") as theirs:
        remote.run(score, np.ones((1, 2)), "huge")
    assert theirs.value.party == "bob" and not theirs.value.retryable and "pm.cast(pm.load" in str(theirs.value)
    with pytest.raises(pm.RangeError, match=r"3\.1337e\+09\. fixed\(32, 23\) holds it"):
        remote.run(square, 31337e5)
    # A random id, and the duration of a run, may hold any digits.
    log = re.sub(r'[0-9a-f]{32,}|"seconds": \d{1,3}\.\d+,', "", workers.log[earlier:])
    assert "1337" not in str(theirs.value) + log and "fixed(32" not in str(theirs.value)
    assert_ready(remote)


def test_a_key_cannot_leave_the_storage_folder(remote):
    with pytest.raises(pm.StorageError, match="inside the storage folder"):
        remote.run(score, np.ones((1, 2)), "../elsewhere")


def test_an_unreachable_worker(remote, workers):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        addresses = {**workers.addresses, "carole": f"127.0.0.1:{unused.getsockname()[1]}"}
        began = time.monotonic()
        with pm.GrpcMooseRuntime(addresses) as broken, pytest.raises(pm.UnreachableError, match=r"^carole: ") as caught:
            broken.run(square, 3.0)
    assert caught.value.retryable and time.monotonic() - began < 5
    assert_ready(remote)


def test_a_worker_at_the_wrong_address(workers):
    swapped = {**workers.addresses, "alice": workers.addresses["bob"]}
    with pm.GrpcMooseRuntime(swapped) as runtime, pytest.raises(pm.RefusedError, match="is bob, not alice"):
        runtime.run(square, 3.0)


def test_a_graph_that_is_not_in_the_manifest_is_refused(remote):
    honest, forged = remote.compile(square, np.ones(77)), replace(remote.compile(square, np.ones(78)))
    vars(forged)["manifest"] = honest.manifest
    with pytest.raises(pm.ProgramError, match="not the one that the program gives"):
        remote.run(forged, x0=np.ones(78))
    assert_ready(remote)


def test_the_caller_has_storage_of_its_own(workers):
    @pm.computation
    def job():
        x = pm.load("rows", dtype=FIXED, placement=client)
        return pm.identity(pm.sum(x, placement=rep), placement=client)

    with pm.GrpcMooseRuntime(workers.addresses, storage={"rows": [1.5, 2]}) as runtime:
        assert runtime.run(job).outputs["output_0"] == 3.5


def test_plain_text_beyond_loopback_must_be_asked_for():
    with pytest.raises(pm.ConfigurationError, match="not on loopback"):
        pm.GrpcMooseRuntime({"alice": "alice.example:50000"})
    assert pm.GrpcMooseRuntime({"alice": "alice.example:50000"}, insecure=True).identities == ["alice"]
