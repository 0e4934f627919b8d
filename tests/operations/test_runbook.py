"""The commands of docs/runbook.md run as they are written."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import tomllib
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from moose_py.demo import MODEL, ROWS
from scripts.generate_protos import REPOSITORY
from tests.cli.commands import MOOSE
from tests.golden.samples import COMMITS, copy_of
from tests.operations import warm_moose
from tests.predictors.oracle import plaintext
from tests.repeats import only
from tests.runtime.sites import PARTIES, free_address


@pytest.fixture(scope="module", params=only(["warm", "installed"], "warm"))
def programs(request):
    """Yield a folder with a `moose` command: the installed one, or one that does its imports once for all calls."""
    if request.param == "installed":
        yield MOOSE.parent
        return
    with tempfile.TemporaryDirectory() as folder:  # whose path is short enough for a socket
        command = [sys.executable, "-P", warm_moose.__file__, f"{folder}/socket"]
        Path(folder, "moose").write_text(f'#!/bin/sh\nexec {" ".join(command)} "$@"\n')
        Path(folder, "moose").chmod(0o700)
        with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as server:
            try:
                assert server.stdout.readline() == b"ready\n"
                yield folder
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(server.pid, signal.SIGKILL)


def blocks(heading=None):
    """Return the blocks of shell commands under a heading, or under all, with addresses that are free here."""
    sections = re.split(r"\n#{2,3} ", (REPOSITORY / "docs/runbook.md").read_text())
    text = "".join(each for each in sections if heading in (None, each.partition("\n")[0]))
    text = re.sub(r"127\.0\.0\.1:5000\d", lambda _: free_address(), text)
    return re.findall(r"```sh\n(.*?)```", text, re.DOTALL)


def run_script(script, folder, programs):
    environment = {**os.environ, "PATH": f"{programs}:{os.environ['PATH']}"}
    command = ["bash", "-euc", f"trap 'kill $(jobs -p); wait' EXIT\n{script}"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen(command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, **options) as shell:
        try:
            said = shell.communicate(timeout=400)[0]
        except subprocess.TimeoutExpired:
            os.killpg(shell.pid, signal.SIGKILL)
            raise
    assert shell.returncode == 0, said
    return said


def assert_right_labels(folder):
    expected = plaintext(MODEL, np.loadtxt(ROWS, np.float32, delimiter=",", skiprows=1))["label"]
    assert (folder / "partner/labels.csv").read_text().split() == ["label", *expected]


def test_from_cards_to_predictions_a_joint_sum_and_operations(programs, tmp_path):
    for source, copy in ((MODEL, tmp_path / "owner/model.onnx"), (ROWS, tmp_path / "partner/rows.csv")):
        copy.parent.mkdir()
        shutil.copy(source, copy)
    said = run_script("".join(blocks()), tmp_path, programs)
    assert said.count("ready at") == 9 and "hold shares of" in said and re.search(r"tumours .* live .* private", said)
    assert "Repaired the weights" in said and said.count("has 3 approvals, each of a verified program") == 3
    assert_right_labels(tmp_path)
    assert np.loadtxt(tmp_path / "analyst/total.csv", skiprows=1).tolist() == [245.75, 225.5, 283.75, 323.75]
    audit = (tmp_path / "alice/storage/.state/alice/audit.log").read_text()
    assert '"model activate", "identity": "owner"' in audit and '"identity": "partner"' in audit
    assert '"worker stopped"' in audit and '"repair": "bob"' in audit


USE_SECRETS = f"""
{sys.executable} -c '
import moose_py as pm
with pm.connect("owner/cluster.toml") as cluster:
    print(cluster.run(pm.Program.load("owner/withdraw.moose")).outputs["salaries"].tolist())
    print("line:", cluster.model("line").predict([[10]])["variable"].item())
'
"""
# The samples have no keys. Their settings and policies, which were written by hand, must stay as they are.
TAKE_CARDS = """
for name in alice bob carole owner partner; do
  moose join */*.card --dir $name --replace={alice,bob,carole,owner,partner} --yes
done
"""


@pytest.mark.parametrize("commit", only(COMMITS, "9246159"))
def test_the_upgrade_of_what_an_earlier_release_stored(commit, programs, tmp_path):
    root = copy_of(commit, tmp_path)
    settings = {file: file.read_text() for file in root.glob("*/*.toml")}
    shutil.copy(ROWS, root / "partner/rows.csv")
    for name in PARTIES:
        for file in [*root.glob("owner/*.plan"), *root.glob("owner/*.moose")]:
            shutil.copy(file, root / name)
    make_keys, (_, *after_stopping) = blocks("Set up")[0], blocks("Upgrade")
    for name in PARTIES:
        address = tomllib.loads(settings[root / name / "worker.toml"])["listen"]
        make_keys = re.sub(rf"(--dir {name} --address) \S+", rf"\1 {address}", make_keys)
    said = run_script("".join([make_keys, TAKE_CARDS, *after_stopping, USE_SECRETS]), root, programs)
    assert said.count("ready at") == 3 and "[1200.5, -3.25, 7000.0]" in said and "line: 31.0" in said
    assert_right_labels(root)
    assert {file: file.read_text() for file in settings} == settings
