"""`moose init` and `moose join`, on clean cards and on mailed, hostile and conflicting ones."""

import errno
import itertools
import os
import re
import shutil
import stat
import tomllib
from datetime import datetime
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

import moose_py as pm
from moose_py.cli.onboarding.cards import Card, read_card
from moose_runtime.transport.tls import certificate_checks
from moose_runtime.transport.tls.certificates import Credentials
from moose_runtime.worker.policy import Grant, Policy, Rights
from moose_runtime.worker.settings import read_settings
from tests.debug.commands import moose
from tests.golden.samples import GOLDEN, RELEASED
from tests.runtime.transport import pki

ADDRESSES = {"alice": "alice.example:50000", "bob": "bob.example:50000", "carole": "carole.example:50000"}
CARDS = "alice/alice.card bob/bob.card carole/carole.card owner/owner.card"


def ok(line):
    ran = moose(line)
    assert ran.status == 0, ran
    return ran.out


def files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def refused(line, message):
    """Check that a command fails with this message, prints no control character, and changes nothing."""
    before, ran = files(), moose(line)
    assert ran.status == 1 and re.search(message, ran.err), ran
    assert (ran.out + ran.err).replace("\n", "").isprintable() and files() == before


def credentials(name):
    return Credentials.load(f"{name}/certs", name)


def rights(identity):
    return Policy.read(Path("alice/policy.toml")).of(identity)


def peers():
    return read_settings("alice/worker.toml", {}).peers


def edit(path, old, new):
    assert old in Path(path).read_text()
    Path(path).write_text(Path(path).read_text().replace(old, new))


@pytest.fixture(scope="module")
def initialised(tmp_path_factory):
    root = tmp_path_factory.mktemp("initialised")
    for name, address in ADDRESSES.items():
        ok(f"init {name} --dir {root / name} --address {address}")
    ok(f"init owner --dir {root}/owner")
    return root


@pytest.fixture(autouse=True)
def organisations(initialised, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(initialised, tmp_path / "organisations"))


def test_two_commands_give_the_files_that_a_worker_and_a_caller_need():
    said = ok(f"join {CARDS} --dir alice --yes")
    settings = read_settings("alice/worker.toml", {})
    assert (settings.name, settings.listen, settings.storage.is_dir()) == ("alice", "0.0.0.0:50000", True)
    assert settings.peers == {name: ADDRESSES[name] for name in ("bob", "carole")}
    assert Policy.read(settings.policy).rights == {} and "lets nobody start anything" in said
    assert re.search(r"bob  [0-9a-f-]{39}", ok("init bob --dir bob"))[0] in said
    ok(f"join {CARDS} --dir owner --yes")
    with pm.connect("owner/cluster.toml") as cluster:
        assert (cluster.local, cluster.addresses) == ("owner", ADDRESSES)
    assert not Path("owner/worker.toml").exists()


def test_the_ports_can_be_chosen():
    ok("init dave --dir dave --address proxy.example:443 --listen 10.0.0.4:50000 --direct 50002")
    settings = read_settings("dave/worker.toml", {})
    assert (settings.listen, settings.direct) == ("10.0.0.4:50000", 50002)


def test_the_workers_have_one_order_however_the_cards_arrive():
    ok("join carole/carole.card --dir owner --yes")
    edit("owner/cluster.toml", 'example:50000"', 'example:50000"  # in Lyon')
    for name in ("alice", "bob"):
        ok(f"join {name}/{name}.card --dir owner --yes")
    text = Path("owner/cluster.toml").read_text()
    assert list(tomllib.loads(text)["workers"]) == list(ADDRESSES) and 'carole.example:50000"  # in Lyon' in text


def test_private_keys_are_their_owners_alone():
    ok(f"join {CARDS} --dir alice --yes")
    Path("alice/certs/alice/key.pem").chmod(0o644)
    ok("init alice --dir alice --new-keys")
    keys = [path for path, data in files().items() if data and b"PRIVATE KEY" in data]
    assert {path.name for path in keys} == {"ca.key", "key.pem"} and len(keys) == 10
    assert {stat.S_IMODE(path.stat().st_mode) for path in keys} == {0o600}


@pytest.mark.parametrize("name", ["alice", "carole", "owner", "stranger"])
def test_an_organisation_cannot_issue_another_ones_identity(name):
    ok(f"join {CARDS} --dir alice --yes")
    ok(f"certs bob/certs {name}")
    assert credentials("alice").identify(credentials("bob").certificate) == "bob"
    with pytest.raises(pm.RefusedError, match="not trusted for that name"):
        credentials("alice").identify(Path(f"bob/certs/{name}/cert.pem").read_bytes())


def test_the_flags_grant_what_they_say_and_no_more():
    flags = "--deploy owner=a --labels owner=a --scores bob=b.1 --rows 5 --load bob=in/* --save bob=out --run alice"
    said = ok(f"join {CARDS} --dir alice {flags} --repair carole --yes")
    assert rights("owner") == Rights("owner", deploy=("a",), models={"a": Grant(5, labels_only=True)})
    assert rights("bob") == Rights("bob", programs="approved", load=("in/*",), save=("out",), models={"b.1": Grant(5)})
    assert (rights("alice"), rights("carole")) == (Rights("alice", programs="approved"), Rights("carole", repair=True))
    assert "owner may get only labels from the model a, for 5 rows in all" in said and said.count(" may ") == 8
    assert ok("join --dir alice").count(" may ") == 8


def test_text_in_a_flag_stays_text():
    key = '"]\\n[identities.x] # é'
    ok(f"join owner/owner.card --dir alice --load 'owner={key}' --scores 'owner={key}' --yes")
    assert rights("owner").load == (key,) and list(rights("owner").models) == [key]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("init Dave --dir dave", "cannot go in a certificate"),
        ("init dave --dir alice", "the folder of alice"),
        ("init dave --dir owner --new-keys", "belongs to owner"),
        ("init dave --dir dave --address dave.example", "HOST:PORT"),
        ("init dave --dir dave --address 0.0.0.0:50000", "Nobody can dial"),
        ("init dave --dir dave --direct 50002", "needs --address"),
        ("init dave --dir dave --address d:1 --direct 1", "another port"),
        ("init dave --dir alice/alice.card", "alice.card: "),
        ("join bob/bob.card --yes", "Run `moose init NAME` first"),
        ("join bob/bob.card --dir alice", "add --yes"),
        ("join bob/bob.card missing.card --dir alice --yes", "missing.card: No such file"),
        ("join bob/worker.toml --dir alice --yes", "Give the whole NAME.card"),
        ("join bob/certs/ca.key --dir alice --yes", "not TOML"),
        ("join bob/bob.card --dir alice --run bbo --yes", "'bbo', whose card you have not given"),
        ("join bob/bob.card --dir alice --replace bbo --yes", "no card or right is given"),
        ("join bob/bob.card --dir alice --deploy bob --yes", "takes NAME=MODEL"),
        ("join bob/bob.card --dir alice --repair bob=m --yes", "takes NAME,"),
        ("join bob/bob.card --dir alice --rows 5 --yes", "goes with"),
        ("join bob/bob.card --dir alice --labels bob=m --scores bob=m --yes", "cannot have both"),
        ("join bob/bob.card --dir owner --run bob --yes", "Only a party grants"),
    ],
)
def test_a_wrong_command_changes_nothing(line, message):
    refused(line, message)


def test_a_no_changes_nothing(monkeypatch):
    monkeypatch.setattr("moose_py.cli.onboarding.join.confirmed", lambda question: False)
    refused(f"join {CARDS} --dir alice", "Nothing has changed")


def test_an_edit_while_it_asks_is_not_lost(monkeypatch):
    def edit_and_agree(question):
        edit("alice/policy.toml", "version", "# mine\nversion")
        return True

    monkeypatch.setattr("moose_py.cli.onboarding.join.confirmed", edit_and_agree)
    assert "has changed meanwhile" in moose(f"join {CARDS} --dir alice --run bob").err
    assert "# mine" in Path("alice/policy.toml").read_text() and peers() == {}


@pytest.mark.parametrize(
    "line", ["init dave --dir new/dave --address d:1", f"join {CARDS} --dir alice --run bob --yes"]
)
def test_a_full_disk_leaves_nothing_half_written(line, monkeypatch):
    room = iter(range(4))

    def fsync(descriptor):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    refused(line, "No space left")


def test_running_again_keeps_keys_and_edits():
    join = f"join {CARDS} --dir alice --labels owner=m --rows 5 --deploy owner=m --yes"
    ok(join)
    edit("alice/policy.toml", "rows = 5", "rows = 50  # raised in May")
    edit("alice/worker.toml", "bob.example", "proxy.internal")
    edit("alice/cluster.toml", '"bob.example:50000"', '["bob-0:1", "bob-1:1"]')
    before = files()
    assert "is kept" in ok(f"init alice --dir alice --address {ADDRESSES['alice']}") + ok("init alice --dir alice")
    said = ok(join)
    assert files() == before and "keeps proxy.internal:50000" in said and "other terms for owner and m" in said
    ok("join --dir alice --scores owner=m --replace owner --yes")
    assert rights("owner").models == {"m": Grant()}


@pytest.mark.parametrize(
    "policy",
    [
        (GOLDEN / RELEASED / "alice/policy.toml").read_text(),
        '\ufeffversion = 1\r\n[identities.owner]\r\ndeploy = [\r\n  "line",  # for now\r\n]\r\nmodels.line = {}',
        'version = 1\nidentities = {owner = {deploy = ["line"], models = {line = {}}}}  # inline',
        'version = 1\nidentities.owner.deploy = ["line"]\nidentities.owner.models.line = {}  # dotted',
        "version = 1\n[identities.owner.models.line]\n# apart\n[identities.x]\n[identities.owner]\ndeploy = ['line']",
    ],
    ids=["released", "windows", "inline", "dotted", "scattered"],
)
def test_a_policy_that_was_written_by_hand_is_added_to(policy):
    Path("policies").mkdir()
    Path("policies/alice.toml").write_bytes(policy.encode())
    Path("policies/alice.toml").chmod(0o640)
    Path("alice/policy.toml").unlink()
    Path("alice/policy.toml").symlink_to("../policies/alice.toml")
    deploys = rights("owner").deploy
    ok("join owner/owner.card --dir alice --replace owner --yes")
    ok(f"join {CARDS} --dir alice --deploy owner=m --labels owner=m --repair owner --run bob --yes")
    assert rights("owner").models == {"line": Grant(), "m": Grant(labels_only=True)} and rights("owner").repair
    assert rights("owner").deploy == (*deploys, "m") and rights("bob") == Rights("bob", programs="approved")
    assert re.findall(r"#[ \w]+", Path("policies/alice.toml").read_text()) == re.findall(r"#[ \w]+", policy)
    assert Path("alice/policy.toml").is_symlink() and stat.S_IMODE(Path("alice/policy.toml").stat().st_mode) == 0o640


@pytest.mark.parametrize(
    "mail",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", " \t\n"),
        lambda text: "\n" + text.replace("\n", "\n\n    "),
        lambda text: text.replace("\n", "\xa0\r").replace(" = ", " =\xa0"),
        str.rstrip,
    ],
    ids=["windows", "trailing blanks", "spaced and indented", "no-break spaces", "no last line end"],
)
def test_a_mailed_card_is_the_same_card(mail):
    Path("mailed.txt").write_bytes(mail(Path("bob/bob.card").read_text()).encode())
    assert read_card(Path("mailed.txt")).fingerprint == read_card(Path("bob/bob.card")).fingerprint
    assert ok("join mailed.txt bob/bob.card mailed.txt --dir alice --yes").count("a worker at") == 1


def test_a_card_that_is_cut_short_anywhere_is_refused():
    text = Path("bob/bob.card").read_text().rstrip()
    for length in range(len(text)):
        Path("cut.card").write_text(text[:length])
        with pytest.raises(pm.ConfigurationError, match="Give the whole"):
            read_card(Path("cut.card"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"bob"', '"../../key"', "cannot go in a certificate"),
        ('"bob"', '"Alice"', "cannot go in a certificate"),
        ('"bob"', r'"bob\n"', "cannot go in a certificate"),
        ('"bob"', r'"b\u001b[2Job"', "cannot go in a certificate"),
        ('"bob"', "5", "`name` must be a string"),
        (':50000"', r':1\"\ninsecure = true"', "HOST:PORT"),
        ("bob.example", "bob-{lane}", "HOST:PORT"),
        ("bob.example", "unix", "Nobody can dial"),
        ("bob.example", "b" * 300, "at most 260"),
        ("bob.example", "alice.example", "bob and alice cannot both be at"),
        ("version = 1", "version = 2", "version = 1"),
        ("name =", 'programs = "any"\nname =', "`programs` is not one of"),
        ("name =", '"\\u001b[2J\\n" = 1\nname =', "is not one of"),
        ("MII", "AAA", "does not hold a PEM certificate"),
        ("-----BEGIN", pki.authority().pem.decode() + "-----BEGIN", "one certificate"),
        ("-----BEGIN", pki.authority().key_pem().decode() + "-----BEGIN", "holds a private key"),
    ],
    ids=itertools.count(),
)
def test_a_hostile_card_is_refused(old, new, message):
    edit("bob/bob.card", old, new)
    refused("join carole/carole.card bob/bob.card --dir alice --yes", message)


def with_subject_of(authority):
    """Return an authority with a new key, whose name TLS cannot tell from that of another."""
    name = x509.Name.from_rfc4514_string(authority.subject.rfc4514_string().upper().replace(" ", "  "))
    key, ends = ec.generate_private_key(ec.SECP256R1()), authority.not_valid_after_utc
    return x509.CertificateBuilder(name, name, key.public_key(), 1, datetime(2020, 1, 1), ends).sign(
        key, hashes.SHA256()
    )


def test_cards_in_conflict_are_refused():
    bob, new = read_card(Path("bob/bob.card")), pki.authority().certificate
    ok("join bob/bob.card --dir alice --yes")
    for card, others, message in [
        (bob._replace(authority=new), "", "add `--replace bob`"),
        (bob._replace(address="x:1"), "bob/bob.card --replace bob", "different cards for bob"),
        (Card("alice", None, new), "--replace alice", "has your name"),
        (Card("dave", None, bob.authority), "", "has the authority of bob"),
        (Card("dave", None, with_subject_of(bob.authority)), "", "has the authority of bob"),
        (read_card(Path("alice/alice.card"))._replace(name="dave"), "", "has the authority of alice"),
        (read_card(Path("owner/owner.card"))._replace(name="dave"), "owner/owner.card", "has the authority of dave"),
        (Card("dave", None, pki.authority(days=(-2, -1)).certificate), "", "expired on"),
    ]:
        Path("other.card").write_bytes(card.to_bytes())
        refused(f"join other.card {others} --dir alice --yes", message)


@pytest.mark.parametrize(
    ("file", "lines"),
    [
        ("policy.toml", '[identities.bob]\nprograms = "any"'),
        ("worker.toml", 'peers.bob = "b:1"'),
        ("cluster.toml", 'bob = "b:1"'),
    ],
)
def test_a_card_does_not_take_over_a_name_that_ones_own_authority_vouches_for(file, lines):
    with open(f"alice/{file}", "a") as settings:
        print(f"\n{lines}", file=settings)
    refused("join bob/bob.card --dir alice --yes", "already have a bob.*add `--replace bob`")
    assert "REPLACES" in ok("join bob/bob.card --dir alice --replace bob --yes")


def test_a_grant_does_not_lift_the_limits_of_a_pattern():
    ok("join owner/owner.card --dir alice --labels owner=* --rows 100 --yes")
    assert ok("join --dir alice --scores owner=risk --labels owner=other --yes").count("other terms") == 2
    assert rights("owner").grant("risk") == rights("owner").grant("other") == Grant(100, labels_only=True)
    ok("join --dir alice --scores owner=risk --replace owner --yes")
    assert rights("owner").models == {"*": Grant(100, labels_only=True), "risk": Grant()}


def test_a_second_pattern_is_refused_and_a_model_keeps_its_patterns_classes():
    ok("join owner/owner.card --dir alice --labels owner=* --rows 100 --yes")
    refused("join --dir alice --labels owner=risk* --rows 10 --replace owner --yes", "has a pattern of models already")
    edit("alice/policy.toml", "rows = 100", "rows = 100\nclasses = 2")
    ok("join --dir alice --labels owner=risk --rows 10 --replace owner --yes")
    assert rights("owner").grant("risk") == Grant(10, labels_only=True, classes=2)


def test_a_fourth_worker_is_pointed_out_before_it_is_saved():
    for name in "wxyz":
        ok(f"init {name} --dir {name} --address {name}.example:1")
    said = ok("join w/w.card x/x.card y/y.card z/z.card --dir owner --yes")
    assert said.index("Delete the others' lines") < said.index("Saved in")


def test_the_fingerprint_covers_all_that_a_card_says():
    bob, changes = read_card(Path("bob/bob.card")), {"name": "dave", "address": None}
    changes["authority"] = pki.authority().certificate
    assert len({bob.fingerprint, *(bob._replace(**{key: value}).fingerprint for key, value in changes.items())}) == 4


def test_a_renewal_needs_no_new_card_and_new_keys_do():
    ok("join bob/bob.card --dir alice --yes")
    first = credentials("bob")
    assert "same as before" in ok("init bob --dir bob --renew")
    renewed = credentials("bob")
    assert renewed.key != first.key and credentials("alice").identify(renewed.certificate) == "bob"
    assert "--replace bob" in ok("init bob --dir bob --new-keys")
    assert [path.read_bytes() for path in Path("bob/certs").glob("retired.*/key.pem")] == [renewed.key]
    assert "REPLACES" in ok("join bob/bob.card --dir alice --replace bob --yes")
    assert credentials("alice").identify(credentials("bob").certificate) == "bob" and peers() == {
        "bob": ADDRESSES["bob"]
    }
    with pytest.raises(pm.RefusedError, match="not trusted"):
        credentials("alice").identify(renewed.certificate)


def test_a_party_moves():
    ok("join bob/bob.card --dir alice --yes")
    key = credentials("bob").key
    assert "Edit `listen`" in ok("init bob --dir bob --address new.example:1")
    assert credentials("bob").key == key and "new.example:1" in Path("bob/cluster.toml").read_text()
    ok("join bob/bob.card --dir alice --replace bob --yes")
    assert peers() == {"bob": "new.example:1"}


def test_keys_from_an_organisations_own_authority_are_kept():
    authority = pki.authority()
    own = pki.leaf(authority, "dave")
    pki.write_folder(Path("dave/certs/dave"), authority, own)
    ok("init dave --dir dave")
    ok("join dave/dave.card --dir alice --yes")
    assert credentials("alice").identify(own.pem) == "dave" and not Path("dave/certs/ca.key").exists()
    refused("init dave --dir dave --renew", "Renew the certificate where it is")
    Path("dave/certs/dave/cert.pem").unlink()
    refused("init dave --dir dave", "has a key and no cert.pem")


def test_cards_of_format_version_1_are_read_and_keep_their_fingerprints(monkeypatch):
    monkeypatch.setattr(certificate_checks, "date_problem", lambda certificate: None)  # since the samples will expire
    said = ok(f"join {GOLDEN}/cards/1/bob.card {GOLDEN}/cards/1/owner.card --dir alice --yes")
    assert "bob  2f0a-865e-b0cb-940d-85c2-38d6-ef36-79f2  a worker at 127.0.0.1:50002" in said
    assert "owner  051d-8732-53b2-a545-c69e-4f3d-a2b3-c2e2  a caller" in said
