"""Every file that an earlier release stored opens, and does what it did."""

import json
import shutil
import sqlite3
from contextlib import ExitStack, closing
from types import SimpleNamespace

import numpy as np
import pytest

import moose_py as pm
from moose_py.artifacts import plan_file, program_file
from moose_py.artifacts import program as programs
from moose_py.artifacts.program import open_program
from moose_py.cli import upgrade
from moose_py.compiler import pipeline
from moose_py.demo import MODEL, ROWS
from moose_py.ir import proto, text
from moose_runtime.jobs import Order
from moose_runtime.launch import Launcher
from moose_runtime.program import digest_of, write_manifest
from moose_runtime.protos.jobs_pb2 import Job, Progress, Submission
from moose_runtime.storage.shares.share import read_share
from moose_runtime.transport.tls.issuing import issue
from moose_runtime.transport.tls.signing import verify
from moose_runtime.worker import jobs
from moose_runtime.worker.ledger import Ledger
from moose_runtime.worker.server import Worker
from moose_runtime.worker.settings import read_settings
from tests.golden.samples import COMMITS, GOLDEN, RELEASED, copy_of, facts_of
from tests.predictors.oracle import plaintext
from tests.runtime.sites import PARTIES, eventually


@pytest.fixture(params=COMMITS)
def root(request, tmp_path):
    return copy_of(request.param, tmp_path)


@pytest.fixture
def connect(root):
    """Starts workers on the samples as they are, with new keys, and gives a function that connects to them."""
    issue(root / "authority", [*PARTIES, "owner", "partner"])
    for folder in (root / "authority").glob("*/"):
        shutil.copytree(folder, root / folder.name / "certs" / folder.name)
    with ExitStack() as stack:
        for name in PARTIES:
            worker = Worker(read_settings(root / name / "worker.toml", {}))
            stack.callback(worker.stop)
            worker.open()
        yield lambda name: stack.enter_context(pm.connect(root / name / "cluster.toml"))


def upgrade_all(root, with_tumours=False):
    """The parties' approvals are alike, so one's will do for all. Their shares are left as they were saved.

    The larger model takes long to compile, and without its plan its approvals are left to do.
    """
    files = [*root.glob("owner/*.moose"), *root.glob("owner/*.plan" if with_tumours else "owner/line.plan")]
    assert upgrade.run(None, root / "alice/policy.toml", None, files, yes=False) == with_tumours
    for name in ("bob", "carole"):
        shutil.copy(root / "alice/policy.approved.json", root / name)


def assert_are_the_secrets(outputs, commit):
    assert {name: value.tolist() for name, value in outputs.items()} == facts_of(commit)["secrets"]


def test_no_sample_holds_a_private_key():
    files = [path for commit in COMMITS for path in (GOLDEN / commit).rglob("*") if path.is_file()]
    assert len(files) > 100 and not [path for path in files if b"PRIVATE KEY" in path.read_bytes()]


def test_program_files_run_on_the_stored_shares(root):
    programs = {path.stem: pm.Program.load(path) for path in root.glob("owner/*.moose")}
    runtime = pm.LocalMooseRuntime(PARTIES, {name: root / name / "storage" for name in PARTIES}, local="owner")
    assert_are_the_secrets(runtime.run(programs["withdraw"]).outputs, root.name)
    runtime.run(programs["payroll"])
    assert runtime.read_value_from_storage("bob", "vault/payroll") == 8200.5
    assert programs["payroll"].target == pm.Target("exact", "wan")
    runtime.run(programs["deposit"], **facts_of(root.name)["secrets"] | {"salaries": [1, 2, 3]})
    assert runtime.run(programs["withdraw"]).outputs["salaries"].tolist() == [1, 2, 3]


def test_who_learns_what_is_as_it_was_said(root):
    """`moose upgrade` relies on this for a file from release 0.1.0, whose approvals do not record it."""
    for name, said in facts_of(root.name)["disclosures"].items():
        disclosures = pm.Program.load(root / "owner" / f"{name}.moose").disclosures
        assert [[each.host, str(each.type)] for each in disclosures] == said


def test_the_same_bytes_have_the_same_digest_in_every_release(root):
    for name, digest in facts_of(root.name)["digests"].items():
        stored, program = open_program(root / "owner" / f"{name}.moose")
        manifest = write_manifest(str(program.target), proto.to_bytes(program.logical, locations=False), stored.graphs)
        assert digest_of(manifest).hex() == digest and stored.release != pm.__version__
        assert (program.digest.hex() == digest) == (stored.graphs == program.encoded_graphs)


def test_a_file_of_another_lowering_is_compiled_again_and_one_of_this_is_checked(tmp_path, monkeypatch):
    program = pm.Program.load(GOLDEN / RELEASED / "owner/payroll.moose")
    program.save(path := tmp_path / "payroll.moose")
    monkeypatch.setattr(
        programs, "compile_graph", lambda graph, target, **_: pipeline.compile_graph(graph, pm.Target())
    )
    with pytest.raises(pm.ProgramError, match="damaged or altered"):
        pm.Program.load(path)
    monkeypatch.setattr(programs, "LOWERING_VERSION", pipeline.LOWERING_VERSION + 1)
    assert pm.Program.load(path).digest != program.digest


def test_damage_to_an_old_program_file_is_still_seen(root):
    path = root / "owner/withdraw.moose"
    data, logical = path.read_bytes(), program_file.contents(path).logical
    for damaged in (data[:-9] + bytes(9), data.replace(logical, logical.replace(b"vault/rates", b"vault/gates"))):
        path.write_bytes(damaged)
        with pytest.raises(pm.ProgramError, match="damaged or altered"):
            pm.Program.load(path)


def test_logical_graphs_and_plans(root):
    graphs = [
        text.from_text((root / "owner/payroll.txt").read_text()),
        proto.from_bytes((root / "owner/payroll.pb").read_bytes()),
    ]
    expected = pm.Program.load(root / "owner/payroll.moose")
    assert {pipeline.compile_graph(graph, expected.target).digest for graph in graphs} == {expected.digest}
    model, opened = plan_file.read(root / "owner/tumours.plan")
    outputs = [list(each.program.logical.named("output")) for each in opened]
    assert (model, outputs) == ("tumours", [["label", "probabilities"], ["label"]])


def test_workers_serve_the_models_and_secrets(root, connect):
    upgrade_all(root, with_tumours=True)
    owner, partner, rows = connect("owner"), connect("partner"), np.loadtxt(ROWS, np.float32, delimiter=",", skiprows=1)
    assert owner.storage_faults() == []
    assert_are_the_secrets(owner.run(pm.Program.load(root / "owner/withdraw.moose")).outputs, root.name)
    assert [each.state for each in owner.models("line")] == ["kept", "live", "kept"]
    assert [each.version for each in owner.old_versions("line")] == [each.version for each in owner.models("line")]
    line = owner.model("line")
    assert line.predict([[10]])["variable"] == 31
    owner.rollback("line")
    assert line.predict([[10]])["variable"] == 21

    labels = partner.model("tumours", labels_only=True)
    assert labels.predict(rows[:64])["label"].tolist() == plaintext(MODEL, rows[:64])["label"].tolist()
    with pytest.raises(pm.RefusedError, match="more than labels"):
        partner.model("tumours").predict(rows[:64])
    for name in PARTIES:  # the ledger has 64 rows from before
        (root / name / "policy.toml").write_text((root / name / "policy.toml").read_text().replace("1000", "130"))
    with pytest.raises(pm.RefusedError, match="2 of its 130 rows left"):
        labels.predict(rows[:64])

    before = (GOLDEN / root.name / "bob/storage/.state/bob/audit.log").read_text()
    audit = (root / "bob/storage/.state/bob/audit.log").read_text()
    assert (
        audit.startswith(before)
        and [json.loads(each)["event"] for each in audit.splitlines()].count("worker started") == 2
    )


def test_old_shares_and_histories_can_be_repaired_and_refreshed(root, connect):
    upgrade_all(root)
    for name in PARTIES:
        policy = root / name / "policy.toml"
        policy.write_text(policy.read_text().replace("deploy =", "repair = true\ndeploy ="))
    owner, withdraw = connect("owner"), pm.Program.load(root / "owner/withdraw.moose")
    for folder in ("vault", ".models"):
        shutil.rmtree(root / "carole/storage" / folder)
    with pytest.raises(pm.StorageError, match="carole: Its copy of the model 'line' is gone"):
        owner.model("line")
    assert len(owner.repair("carole")) == 10 and len(owner.refresh()) == 8
    assert_are_the_secrets(owner.run(withdraw).outputs, root.name)
    assert owner.model("line").predict([[10]])["variable"] == 31 and owner.storage_faults() == []


def test_a_job_that_was_queued_before_the_upgrade_runs_only_if_its_graphs_are_the_verified_ones(root, connect):
    """Its signer's certificate is not checked against an authority here, since it will expire."""
    submission, trusting = Submission.FromString((root / "owner/submission.pb").read_bytes()), SimpleNamespace()
    trusting.identify = lambda certificate: "owner"
    order = Order.within(submission.job)
    assert verify(submission.job, Job, trusting)[1] == order.job
    progress = verify((root / "owner/progress.pb").read_bytes(), Progress, trusting)[1]
    assert (progress.state, Order.of(progress.job).id) == ("submitted", order.id)
    owner, program = connect("owner"), pm.Program.load(root / "owner/payroll.moose")
    with pytest.raises(pm.RefusedError, match="moose upgrade"):
        Launcher(owner._dialer, owner.addresses).run(jobs.submitted_program(order, submission))
    upgrade_all(root)
    if program.digest != order.job.digest:
        with pytest.raises(pm.RefusedError, match=f"has not approved the program {order.job.digest.hex()[:12]}"):
            Launcher(owner._dialer, owner.addresses).run(jobs.submitted_program(order, submission))
    owner.run(program)
    assert np.load(root / "bob/storage/vault/payroll.npy") == 8200.5


def test_the_workers_refresh_every_old_share_after_the_upgrade(root, connect):
    files = list(root.glob("*/storage/**/*.share"))
    assert len(files) == 63 and all(read_share(file).needs_refresh for file in files)
    upgrade_all(root)
    for name in PARTIES:
        assert upgrade.run(None, None, root / name / "storage", [], yes=False)
    eventually(lambda: not list(root.glob("*/storage/.state/refresh")))
    owner = connect("owner")
    assert not any(read_share(file).needs_refresh for file in files) and owner.storage_faults() == []
    assert_are_the_secrets(owner.run(pm.Program.load(root / "owner/withdraw.moose")).outputs, root.name)
    assert owner.model("line").predict([[10]])["variable"] == 31


def test_the_ledger_remembers_its_runs(root):
    path = root / "alice/storage/.state/alice/ledger.sqlite"
    with closing(sqlite3.connect(path)) as database:
        [run_id] = database.execute("SELECT id FROM runs").fetchone()
    with closing(Ledger(path)) as ledger, pytest.raises(pm.RefusedError, match="accepted before"):
        ledger.claim_run(run_id)
