"""Shares that an earlier release saved are refreshed by the workers, once `moose upgrade` has ordered it."""

import json
import shutil
import zlib
from contextlib import closing
from itertools import count

import numpy as np
import pytest

import moose_py as pm
from moose_py.cli import status, upgrade
from moose_py.predictors import Cluster
from moose_runtime import kernels
from moose_runtime.protos.storage_pb2 import Repair, StoredItem
from moose_runtime.storage.shares.share import read_share
from moose_runtime.transport.tuning import Tuning
from tests.cli.commands import cluster_file
from tests.client.test_repairs import Site
from tests.placements import client, rep
from tests.runtime.sites import PARTIES, audit_of, eventually
from tests.runtime.storage.mortal import Mortals

SECRET = np.uint64([31337, 42])


@pm.computation
def load():
    return pm.identity(pm.load("s", dtype=pm.uint64, shape=(2,), placement=rep), placement=client)


def save_as_first_release(root, key="s"):
    """Write the files of a secret that alice supplied, in format version 1. Her two parts add up to it."""
    mask = np.uint64([2**63 + 12345, 2**61 + 678])
    parts = [mask, SECRET - mask, 0 * mask]
    for index, name in enumerate(PARTIES):
        data = parts[index].tobytes() + parts[(index + 1) % 3].tobytes()
        about = {"tag": "ab" * 16, "dtype": "uint64", "players": PARTIES, "holder": name}
        about |= {"ring": "uint64", "shape": [2]}
        checksum = zlib.crc32(data, zlib.crc32(json.dumps(list(about.values())).encode()))
        header = json.dumps({"version": 1, **about, "crc32": checksum})
        (root / name / f"{key}.share").write_bytes(f"{header:255}\n".encode() + data)


def order(root, names=PARTIES):
    for name in names:
        assert upgrade.run(None, None, root / name, [], yes=False)


def is_done(root):
    return not list(root.glob("*/.state/refresh"))


def assert_is_refreshed(root, runtime):
    for name in PARTIES:
        share = read_share(root / name / "s.share")
        assert not share.needs_refresh and not np.isin([*share.parts, sum(share.parts)], [0, *SECRET]).any()
    assert runtime.run(load).outputs["output_0"].tolist() == SECRET.tolist() and not list(root.glob("*/*.next"))


@pytest.fixture
def site(tmp_path):
    """Its policies give the parties themselves no right at all."""
    kernels.load()  # which can take longer than a test waits
    with closing(Site(tmp_path, has_policies=True, tuning=Tuning(refresh_poll_seconds=0.02))) as workers:
        save_as_first_release(tmp_path)
        yield workers


def status_of(site, capsys, identity="client"):
    capsys.readouterr()
    assert status.run(cluster_file(site.root, site.addresses, f'certs = "certs/{identity}"'), None, False)
    return capsys.readouterr().out


def test_no_file_gives_the_secret_after_the_upgrade_and_the_status_says_what_is_left(site, capsys):
    assert sum(site.share("alice", "s").parts).tolist() == SECRET.tolist()
    order(site.root, ["bob", "carole"])
    assert "Earlier releases saved 1 share here" in capsys.readouterr().out
    assert "still need a refresh" in (said := status_of(site, capsys)) and "  the secret 's'" in said
    order(site.root, ["alice"])
    eventually(lambda: is_done(site.root))
    assert_is_refreshed(site.root, site.connect())
    assert "refresh" not in status_of(site, capsys)
    assert [each["identity"] for each in audit_of(site.root / "bob") if each.get("repair")][:2] == ["alice"] * 2
    order(site.root)
    assert is_done(site.root) and site.share("bob", "s").generation == 1


def test_the_status_says_when_its_caller_cannot_see_everything(site, capsys):
    said = status_of(site, capsys, "guest")
    assert "'s'" not in said and "only the secrets and models that guest may use" in said
    assert "takes `repair = true` at alice, bob and carole" in said
    said = status_of(site, capsys, "keeper")
    assert "  the secret 's'" in said and "This covers only" not in said


def test_a_refresh_that_only_the_first_player_has_committed_is_finished(site):
    old = shutil.copy(site.root / "bob/s.share", site.root / "old")
    site.connect("keeper").refresh()
    (site.root / "bob/s.share").rename(site.root / "bob/s.share.next")
    shutil.copy(old, site.root / "bob/s.share")
    order(site.root)
    eventually(lambda: is_done(site.root))
    assert_is_refreshed(site.root, site.connect())


def test_a_secret_that_cannot_be_refreshed_holds_up_no_other(site, caplog):
    save_as_first_release(site.root, "lost")
    (site.root / "carole/lost.share").unlink()
    order(site.root)
    eventually(lambda: not site.share("carole", "s").needs_refresh and "'lost' is not refreshed yet" in caplog.text)
    assert not is_done(site.root)
    site.connect("keeper").repair("carole")
    eventually(lambda: is_done(site.root))
    assert_is_refreshed(site.root, site.connect())


def test_without_the_right_to_repair_only_a_player_may_refresh_and_only_once(site):
    repair = Repair(item=StoredItem(key="s"), players=PARTIES, receiver="bob", type=site.share("bob", "s").type)
    with pytest.raises(pm.RefusedError, match="repair = true"):
        site.connect("client").run_repair(repair)
    site.connect("bob").run_repair(repair)
    with pytest.raises(pm.RefusedError, match="repair = true"):
        site.connect("bob").run_repair(repair)
    assert_is_refreshed(site.root, site.connect())


@pytest.mark.exhaustive
@pytest.mark.parametrize("victim", ["alice", "bob"])
def test_a_worker_may_be_killed_at_any_step(victim, tmp_path, monkeypatch):
    (settings := tmp_path / "worker.toml").write_text("version = 1")
    monkeypatch.setenv("MOOSE_WORKER_CONFIG", str(settings))
    with closing(Mortals(tmp_path)) as workers:
        peers = "".join(f'{name} = "{address}"\n' for name, address in workers.addresses.items())
        settings.write_text(f"version = 1\n[peers]\n{peers}")
        for step in count(1):
            save_as_first_release(tmp_path)
            workers.doom(victim, step)
            order(tmp_path, reversed(PARTIES))
            eventually(lambda: is_done(tmp_path) or workers.has_died(victim))
            has_died = workers.revive(victim)
            eventually(lambda: is_done(tmp_path))
            with Cluster(workers.addresses, wait=30) as runtime:
                assert_is_refreshed(tmp_path, runtime)
            if not has_died:
                break
        assert step > 6
