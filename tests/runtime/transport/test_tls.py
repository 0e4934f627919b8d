import shutil

import grpc
import numpy as np
import pytest

import moose_py as pm
from moose_runtime.protos.worker_pb2 import PullRequest
from moose_runtime.transport.dialer import Dialer
from moose_runtime.transport.grpc import rpc
from moose_runtime.transport.tls.certificates import Credentials
from moose_runtime.transport.tls.issuing import issue
from moose_runtime.worker.server import Worker
from moose_runtime.worker.settings import Settings
from tests.placements import alice, dave, on, rep
from tests.runtime.sites import Link
from tests.runtime.transport import pki

NAMES = ["alice", "bob", "carole", "client"]
square = on(rep, lambda x: x * x, [pm.fixed(14, 23)])


@pytest.fixture(scope="module")
def certs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certs")
    issue(folder, [*NAMES, "dave", "mallory"])
    return folder


@pytest.fixture(scope="module")
def addresses(certs):
    (certs / "policy.toml").write_text(
        'version = 1\n[identities.client]\nprograms = "any"\n[identities.mallory]\nprograms = "any"'
    )
    settings = {name: {"policy": certs / "policy.toml"} for name in ("alice", "bob")} | {"dave": {}}
    settings["carole"] = settings["bob"]
    with pm.LocalWorkers(list(settings), certs=certs, settings=settings) as workers:
        yield workers.addresses


def test_a_run_under_mutual_tls(certs, addresses):
    with pm.GrpcMooseRuntime(addresses, certs=certs / "client") as runtime:
        assert runtime.run(square, np.array([1.5, -2])).outputs["output_0"].tolist() == [2.25, 4]


def test_a_worker_without_a_policy_refuses_everything(certs, addresses):
    with pytest.raises(pm.RefusedError, match="dave: The worker has no policy"):
        pm.GrpcMooseRuntime(addresses, certs=certs).run(on(dave, lambda x: x + 1, [pm.int64]), 1)


def test_a_caller_does_not_choose_a_workers_peers(certs, addresses):
    links = {name: Link(address) for name, address in addresses.items()}
    with pm.GrpcMooseRuntime({name: link.address for name, link in links.items()}, certs=certs) as runtime:
        assert runtime.run(square, 3.0).outputs["output_0"] == 9
    assert [links[name].connections for name in ("alice", "bob", "carole")] == [1, 1, 1]


def test_keys_are_private_and_kept(certs):
    key = certs / "alice/key.pem"
    before = key.read_bytes()
    assert issue(certs, ["alice"]) == [] and key.read_bytes() == before
    assert key.stat().st_mode & 0o077 == (certs / "ca.key").stat().st_mode & 0o077 == 0


def test_a_worker_with_another_partys_certificate(certs, addresses):
    with pytest.raises(pm.ConfigurationError, match=r"alice: TLS .* belongs to another party"):
        pm.GrpcMooseRuntime({**addresses, "alice": addresses["bob"]}, certs=certs).run(square, 1.0)


def test_another_authority(certs, addresses, tmp_path):
    issue(tmp_path, ["client"])
    with pytest.raises(pm.ConfigurationError, match="authority that is not trusted"):
        pm.GrpcMooseRuntime(addresses, certs=tmp_path).run(square, 1.0)
    with (tmp_path / "client/ca.pem").open("ab") as trusted:
        trusted.write((certs / "ca.pem").read_bytes())
    with pytest.raises(pm.UnreachableError, match="does not trust this certificate's authority"):
        pm.GrpcMooseRuntime(addresses, certs=tmp_path).run(square, 1.0)


def test_plain_text_and_tls_do_not_mix(certs, addresses, workers):
    with pytest.raises(pm.UnreachableError):
        pm.GrpcMooseRuntime(addresses).run(square, 1.0)
    with pytest.raises(pm.ConfigurationError, match="plain text, not TLS"):
        pm.GrpcMooseRuntime(workers.addresses, certs=certs).run(square, 1.0)


def test_bad_certificates_are_refused_at_the_start(certs, tmp_path):
    with pytest.raises(pm.ConfigurationError, match="belongs to bob, not to alice"):
        Worker(Settings("alice", "127.0.0.1:0", certs=certs / "bob"))
    shutil.copytree(certs, tmp_path, dirs_exist_ok=True)
    issue(tmp_path, ["alice"], days=-1, renew=True)
    with pytest.raises(pm.ConfigurationError, match="expired"):
        Worker(Settings("alice", "127.0.0.1:0", certs=tmp_path))
    pki.write_folder(tmp_path / "alice", root := pki.authority(), pki.leaf(root, usages=[pki.CLIENT]))
    with pytest.raises(pm.ConfigurationError, match="not for server authentication"):
        Worker(Settings("alice", "127.0.0.1:0", certs=tmp_path))
    with pytest.raises(pm.ConfigurationError, match="not on loopback"):
        Worker(Settings("alice", "0.0.0.0:0"))


def test_a_caller_cannot_be_another_host(certs, addresses):
    with pm.GrpcMooseRuntime(addresses, certs=certs / "mallory") as runtime:
        runtime.local = "client"
        with pytest.raises(pm.RefusedError, match="not that of client"):
            runtime.run(square, 1.0)


def test_a_caller_neither_supplies_nor_receives_a_workers_values(certs, addresses):
    @pm.computation
    def job(x: pm.Argument(alice, pm.float64)):
        return x

    with pytest.raises(pm.RefusedError, match="supply its arguments"):
        pm.GrpcMooseRuntime(addresses, certs=certs).run(job, 1.0)


def test_only_a_peer_can_pull_its_messages(certs, addresses):
    channel = (
        Dialer(Credentials.reloading(certs, "mallory"), False).client("alice", addresses["alice"]).connect().channel
    )
    with pytest.raises(grpc.RpcError) as caught:
        next(channel.unary_stream(rpc.PULL)(PullRequest(receiver="bob").SerializeToString()))
    assert caught.value.code() == grpc.StatusCode.PERMISSION_DENIED
