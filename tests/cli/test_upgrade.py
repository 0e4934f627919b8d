"""`moose upgrade`, on the approvals that a commit with another lowering stored."""

import json
import re
import shutil
import sys
from itertools import count
from pathlib import Path

import pytest

import moose_py as pm
from moose_py.analysis.disclosures.exposure import exposures
from moose_py.analysis.disclosures.listing import Disclosure, disclosures_of
from moose_py.artifacts import plan_file
from moose_py.artifacts.program import Program
from moose_py.cli import approval_upgrade, approve, upgrade
from moose_py.dsl.boundary import CALLER
from moose_runtime.protos.physical_pb2 import Manifest
from moose_runtime.worker import approvals
from tests.cli.commands import moose, without_masks
from tests.golden.samples import GOLDEN, OTHER_LOWERING, copy_of, facts_of
from tests.placements import rep
from tests.runtime.sites import PARTIES
from tests.runtime.storage.mortal import before_each_step

OWNER = GOLDEN / OTHER_LOWERING / "owner"
WITHDRAW, PAYROLL, LINE = OWNER / "withdraw.moose", OWNER / "payroll.moose", OWNER / "line.plan"
FILES = (WITHDRAW, PAYROLL, LINE, OWNER / "deposit.moose")


@pytest.fixture
def bob(tmp_path):
    """Without the larger model, which takes long to compile."""
    folder = copy_of(OTHER_LOWERING, tmp_path) / "bob"
    shutil.rmtree(folder / "storage/.models/tumours")
    fields = json.loads((file := folder / "policy.approved.json").read_text())
    file.write_text(json.dumps(fields | {"programs": [x for x in fields["programs"] if x["model"] != "tumours"]}))
    return folder


def at_a_terminal(monkeypatch, answer):
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr("builtins.input", lambda question: answer)


def run(party, *files, yes=False):
    return upgrade.run(party / "worker.toml", None, None, files, yes)


def approved(party):
    return {digest for digest, _ in approvals.read(party / "policy.approved.json")}


def digest_now(file):
    program = plan_file.read(file)[1][0].program if file.suffix == ".plan" else pm.Program.load(file)
    return program.digest.hex()


def contents(party):
    return {str(path.relative_to(party)): path.read_bytes() for path in party.rglob("*") if path.is_file()}


def test_approvals_are_carried_over_from_their_files_and_every_old_digest_is_revoked(bob, capsys):
    before = approvals.read(file := bob / "policy.approved.json").values()
    assert run(bob, *FILES) and approved(bob) == set(map(digest_now, FILES))
    assert approved(bob).isdisjoint(each.digest for each in before) and capsys.readouterr().out.count("Carried") == 4
    after = approvals.read(file).values()
    assert sorted(each[1:5] for each in after) == sorted(each[1:5] for each in before)
    assert not any(each.inherited for each in after)
    done = contents(bob)
    assert run(bob, *FILES) and run(bob) and contents(bob) == done


def test_an_approval_without_its_file_is_revoked_until_that_is_given(bob, capsys):
    old = facts_of(OTHER_LOWERING)["digests"]
    assert not run(bob, WITHDRAW, LINE, yes=True) and approved(bob) == {digest_now(WITHDRAW), digest_now(LINE)}
    said = capsys.readouterr().out
    assert f"Revoked the program {old['payroll'][:12]} (payroll.moose), of which only the digest is known" in said
    assert not run(bob, PAYROLL) and digest_now(PAYROLL) in approved(bob) and len(approved(bob)) == 3
    approve.run(Path(old["deposit"][:12]), bob / "policy.toml", True, revoke=True)
    assert run(bob, *FILES) and len(approved(bob)) == 3


def test_the_labels_of_a_model_hold_for_its_deployed_version(tmp_path):
    party = copy_of(OTHER_LOWERING, tmp_path) / "bob"
    shutil.rmtree(party / "storage/.models/line")
    run(party, OWNER / "tumours.plan")
    [manifest] = party.glob("storage/.models/tumours/*/manifest")
    full, labels = approvals.read(party / "policy.approved.json").values()
    assert full.graphs == tuple(json.loads(manifest.read_text())["graphs"].values()) and not full.labels_only
    assert set(full.graphs) < set(labels.graphs) and (labels.labels_only, labels.answers) == (True, 2)


def test_labels_that_are_a_rounded_score_are_carried_over_as_a_score(tmp_path, capsys):
    @pm.computation
    def rounded(x: pm.Argument(CALLER, pm.fixed(14, 23))):
        return pm.identity(pm.cast(pm.mul(x, x, placement=rep), pm.int8, placement=rep), placement=CALLER)

    (policy := tmp_path / "policy.toml").write_text("version = 1")
    program = pm.LocalMooseRuntime(PARTIES, local=CALLER).compile(rounded, [1.0, 2.0])
    plan_file.write(tmp_path / "plan", "rounded", [program])
    entry = {"digest": program.digest.hex(), "model": "rounded", "rows": 2, "labels_only": True}
    (file := approvals.beside(policy)).write_text(json.dumps({"version": 1, "programs": [entry]}))
    assert upgrade.run(None, policy, None, [tmp_path / "plan"], yes=False)
    [approval] = approvals.read(file).values()
    assert not (approval.labels_only or approval.inherited) and "can no longer run it" in capsys.readouterr().out


def test_the_doubts_about_a_carried_program_are_shown_with_the_way_to_revoke_it(bob, capsys):
    assert run(bob, *FILES)
    said = " ".join(capsys.readouterr().out.split())
    doubts = [each.doubt for each in exposures(pm.Program.load(WITHDRAW)) if each.doubt]
    assert doubts and all(doubt in said for doubt in doubts)
    assert f"moose approve --revoke {digest_now(WITHDRAW)[:12]}" in said
    assert f"--revoke {digest_now(OWNER / 'deposit.moose')[:12]}" not in said
    assert "with doubtful points" in said and "is ready" not in said


def test_each_private_version_of_the_first_release_is_named(bob, capsys):
    assert run(bob, *FILES)
    said, versions = capsys.readouterr().out, list(bob.glob("storage/.models/line/*/"))
    assert all(f"Version {each.name[:8]} of the model 'line' is from release 0.1.0" in said for each in versions)
    assert "3 model versions that may publish too much" in said and "moose models remove" in said


def test_a_deployed_models_graphs_are_approved_only_by_a_person(bob, monkeypatch, capsys):
    others = [file for file in FILES if file != LINE]
    assert not run(bob, *others, yes=True) and digest_now(LINE) not in approved(bob)
    assert "may never have been approved" in (said := capsys.readouterr().out) and "--yes does not cover them" in said
    assert "The caller learns" in said and "compiled for rounding=stochastic" in " ".join(said.split())
    at_a_terminal(monkeypatch, "n")
    assert not run(bob, yes=True) and digest_now(LINE) not in approved(bob)
    at_a_terminal(monkeypatch, "y")
    assert run(bob) and approved(bob) == set(map(digest_now, FILES))


def test_a_file_of_the_first_release_is_asked_about_once_disclosures_are_told_otherwise(bob, monkeypatch):
    monkeypatch.setattr(approval_upgrade, "DISCLOSURES_VERSION", 2)
    assert not run(bob, *FILES) and not approved(bob)
    assert run(bob, yes=True) and approved(bob) == set(map(digest_now, FILES)) and run(bob)


def test_a_revocation_holds_for_an_old_digest_that_turns_up_later(bob):
    pm.Program.load(WITHDRAW).save(bob / "again.moose")
    for revoke in (False, True):
        approve.run(bob / "again.moose", bob / "policy.toml", True, revoke)
    assert run(bob, *FILES) and approved(bob) == {digest_now(file) for file in FILES if file != WITHDRAW}
    approve.run(WITHDRAW, bob / "policy.toml", True, False)
    assert run(bob) and digest_now(WITHDRAW) in approved(bob)


def test_a_deployed_model_whose_digests_are_unchanged_needs_no_file_and_no_question(bob):
    assert run(bob, *FILES)
    shutil.rmtree(bob / "policy.approved")
    assert not run(bob) and approved(bob) == {digest_now(LINE)}
    assert (bob / "policy.approved" / f"{digest_now(LINE)}.json").exists()


def test_nothing_is_approved_that_was_not(bob, capsys):
    for file in (WITHDRAW, LINE):
        approve.run(file, bob / "policy.toml", True, revoke=True)
    assert run(bob, *FILES, yes=True) and approved(bob) == {digest_now(PAYROLL), digest_now(OWNER / "deposit.moose")}
    assert "withdraw.moose has 1 program that this party has not approved" in capsys.readouterr().out


@pytest.mark.parametrize("file", [PAYROLL, LINE], ids=["job", "plan"])
def test_a_program_that_was_approved_anew_ends_as_one_that_was_carried_over(file, bob, tmp_path):
    carried = shutil.copytree(bob, tmp_path / "carried")
    approve.run(file, bob / "policy.toml", True, False)
    assert run(bob, *(each for each in FILES if each != file)) and run(carried, *FILES)
    assert approvals.read(bob / "policy.approved.json") == approvals.read(carried / "policy.approved.json")


def test_records_outlast_a_list_of_approvals_that_is_missing_or_old(tmp_path, capsys):
    (policy := tmp_path / "policy.toml").write_text("version = 1")
    approve.run(WITHDRAW, policy, True, False)
    (tmp_path / "policy.approved.json").unlink()
    assert not upgrade.run(None, policy, None, [], yes=True) and "json is missing" in capsys.readouterr().out
    for revoke in (False, True):
        approve.run(PAYROLL, policy, True, revoke)
        assert upgrade.run(None, policy, None, [], yes=True)
    assert [path.stem for path in tmp_path.glob("policy.approved/*.json")] == [digest_now(WITHDRAW)]


def test_other_disclosures_under_the_same_digest_are_shown_and_said_to_stay_approved(tmp_path, capsys):
    (policy := tmp_path / "policy.toml").write_text("version = 1")
    approve.run(WITHDRAW, policy, True, False)
    [record] = (tmp_path / "policy.approved").iterdir()
    record.write_text(json.dumps(json.loads(record.read_text()) | {"learned": []}))
    assert not upgrade.run(None, policy, None, [], yes=False) and approved(tmp_path) == {digest_now(WITHDRAW)}
    assert "It stays approved" in (said := capsys.readouterr().out) and "Not approved" not in said
    assert upgrade.run(None, policy, None, [], yes=True) and upgrade.run(None, policy, None, [], yes=False)


def assert_is_in_the_signers_words(text):
    assert 'their columns are "age" and "pay"' in " ".join(text.split())
    assert not re.search(r"input_0|output_0|moose\.caller", text)


def test_a_question_about_a_plan_names_its_columns_as_its_approval_did(tmp_path, capsys):
    (policy := tmp_path / "policy.toml").write_text("version = 1")
    model, [(_, program)] = plan_file.read(LINE)
    plan_file.write(plan := tmp_path / "line.plan", model, [program], ["age", "pay"])
    approve.run(plan, policy, True, False)
    assert_is_in_the_signers_words(capsys.readouterr().out)
    [record] = (tmp_path / "policy.approved").iterdir()
    record.write_text(json.dumps(json.loads(record.read_text()) | {"learned": []}))
    assert upgrade.run(None, policy, None, [plan], yes=True)
    assert_is_in_the_signers_words(capsys.readouterr().out)


def test_yes_does_not_approve_a_graph_that_was_stored_in_place_of_the_approved(bob, workers, storage_folders, capsys):
    """It has the rows and the outputs of the graph that was approved."""
    with pm.predictors.Cluster(workers.addresses) as cluster:
        cluster.deploy(pm.predictors.LinearRegressor([1.0, 2.0], columns=["age", "pay"]), "smuggled", batch_sizes=[1])
        shutil.rmtree(bob / "storage/.models/line")
        shutil.copytree(storage_folders["bob"] / ".models/smuggled", bob / "storage/.models/line")
        cluster.remove("smuggled")
    assert not run(bob, yes=True) and not approved(bob)
    assert_is_in_the_signers_words(capsys.readouterr().out)
    assert not run(bob, *FILES, yes=True) and approved(bob) == set(map(digest_now, FILES))
    [manifest], listed = bob.glob("storage/.models/line/*/manifest"), (bob / "policy.approved.json").read_text()
    assert json.loads(manifest.read_text())["graphs"]["1"] not in listed


def test_a_file_with_an_approved_manifest_and_another_graph_is_refused_and_holds_up_no_other(bob, tmp_path, capsys):
    (tmp_path / "forged.moose").write_bytes(WITHDRAW.read_bytes().replace(b"vault/rates", b"vault/gates"))
    assert not run(bob, tmp_path / "forged.moose", tmp_path / "lost.plan", LINE, yes=True)
    assert approved(bob) == {digest_now(LINE)}
    said = capsys.readouterr().out
    assert "damaged or altered" in said and "lost.plan: No such file" in said


def in_a_later_release(monkeypatch, discloses_more):
    """One whose manifests all differ."""
    written = Program.manifest.func

    def manifest(program):
        message = Manifest.FromString(written(program))
        message.compiler_version = "later"
        return message.SerializeToString()

    monkeypatch.setattr(Program, "manifest", property(manifest))
    if discloses_more:

        def disclosures(graph):
            node = next(each for each in graph.nodes if each.op == "cast")
            return disclosures_of(graph) | {node: [Disclosure("carole", node.type, node.placement, node.location)]}

        for module in ("moose_py.artifacts.program", "moose_py.analysis.disclosures.exposure"):
            monkeypatch.setattr(f"{module}.disclosures_of", disclosures)


@pytest.mark.parametrize("discloses_more", [False, True])
def test_a_new_approval_needs_no_file_at_the_next_upgrade(discloses_more, tmp_path, monkeypatch, capsys):
    (policy := tmp_path / "policy.toml").write_text("version = 1")
    approve.run(WITHDRAW, policy, True, False)
    in_a_later_release(monkeypatch, discloses_more)
    capsys.readouterr()
    assert upgrade.run(None, policy, None, [], yes=False) != discloses_more
    assert approved(tmp_path) == (set() if discloses_more else {digest_now(WITHDRAW)})
    assert ('"carole" learns 3 numbers' in capsys.readouterr().out) == discloses_more
    assert upgrade.run(None, policy, None, [], yes=True) and digest_now(WITHDRAW) in approved(tmp_path)
    assert upgrade.run(None, policy, None, [], yes=False)


@pytest.mark.parametrize("is_recorded", [False, True])
def test_a_program_that_does_not_verify_is_revoked_until_a_release_mends_it(is_recorded, bob, monkeypatch, capsys):
    if is_recorded:
        run(bob, *FILES)
    with monkeypatch.context() as patch:
        without_masks(patch)
        with pytest.raises(pm.PrivacyError) as refusal:
            approve.run(PAYROLL, bob / "policy.toml", True, False)
        assert not run(bob, *([] if is_recorded else FILES), yes=True) and not approved(bob)
    assert refusal.value.message.removeprefix("payroll.moose: ") in capsys.readouterr().out
    assert run(bob, *([] if is_recorded else FILES)) and approved(bob) == set(map(digest_now, FILES))


def test_a_damaged_record_carries_nothing_over(tmp_path, monkeypatch):
    (policy := tmp_path / "policy.toml").write_text("version = 1")
    for file in (WITHDRAW, OWNER / "deposit.moose"):
        approve.run(file, policy, True, False)
    first, second = (tmp_path / "policy.approved").iterdir()
    first.write_text(json.dumps(json.loads(first.read_text()) | {"logical": json.loads(second.read_text())["logical"]}))
    second.write_text(second.read_text()[:-9])
    in_a_later_release(monkeypatch, False)
    assert not upgrade.run(None, policy, None, [], yes=True) and not approved(tmp_path)


@pytest.mark.parametrize("by", ["file", "digest"])
def test_revoking_outlasts_a_backup_of_the_old_approvals(by, bob):
    backup = (bob / "policy.approved.json").read_bytes()
    run(bob, *FILES)
    approve.run(PAYROLL if by == "file" else Path(digest_now(PAYROLL)[:12]), bob / "policy.toml", True, revoke=True)
    (bob / "policy.approved.json").write_bytes(backup)
    assert run(bob, *FILES, yes=True) and approved(bob) == {digest_now(file) for file in FILES if file != PAYROLL}
    assert {path.stem for path in bob.glob("policy.approved/*.json")} == approved(bob)


class Killed(BaseException):
    pass


@pytest.mark.parametrize("is_pending", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_it_may_be_stopped_at_any_step_and_repeated(is_pending, bob, tmp_path):
    shutil.rmtree(bob / "storage/.models")
    if is_pending:
        run(bob)
    run(whole := shutil.copytree(bob, tmp_path / "whole"), WITHDRAW)
    for last in count():
        party, steps = shutil.copytree(bob, tmp_path / str(last)), count()

        def step(steps=steps, last=last):
            if next(steps) >= last:  # and at every later step, so that nothing is cleared up
                raise Killed

        try:
            with pytest.MonkeyPatch.context() as patch:
                before_each_step(step, patch.setattr)
                run(party, WITHDRAW)
            break
        except Killed:
            assert approved(party) <= approved(bob) | approved(whole)
            run(party, WITHDRAW)
            assert contents(party) == contents(whole)
    assert last > 20 and approved(whole) == {digest_now(WITHDRAW)}


def test_the_command_names_damaged_storage_and_bad_input(bob):
    (bob / "storage/vault/rates.share").write_bytes(b"{}")
    (bob / "storage/.models/line/history.json").write_text("")
    shutil.copy(next(bob.glob("storage/.models/line/*/*.share")), bob / "storage/a.share.next")
    (bob / "storage/.state").mkdir(exist_ok=True)
    (bob / "storage/.state/commit-00.json").touch()
    result = moose("upgrade", "--config", bob / "worker.toml", LINE)
    assert result.returncode == 1 and "rates.share is damaged" in result.stdout and "history of" in result.stdout
    assert "commit-00.json is damaged" in result.stdout and digest_now(LINE) in approved(bob)
    with pytest.raises(pm.ConfigurationError, match="Give --config"):
        upgrade.run(None, None, None, [], False)
