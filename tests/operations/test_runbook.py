"""docs/runbook.md, command by command."""

import os
import re
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from moose_py.demo import MODEL, ROWS
from scripts.generate_protos import REPOSITORY
from tests.cli.commands import MOOSE
from tests.golden.samples import COMMITS, copy_of
from tests.predictors.oracle import plaintext
from tests.repeats import only
from tests.runtime.sites import PARTIES, free_address


def blocks(section=""):
    """The shell commands of the section whose heading starts so, or of all."""
    sections = (REPOSITORY / "docs/runbook.md").read_text().split("\n## ")
    text = "".join(each for each in sections if each.startswith(section))
    return re.findall(r"```sh\n(.*?)```", text, re.DOTALL)


def run_script(script, folder):
    environment = {**os.environ, "PATH": f"{MOOSE.parent}:{os.environ['PATH']}"}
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


def test_from_keys_to_predictions_a_repair_and_an_upgrade(tmp_path):
    script = re.sub(r"127\.0\.0\.1:5000\d", lambda _: free_address(), "".join(blocks()))
    for source, copy in ((MODEL, tmp_path / "owner/model.onnx"), (ROWS, tmp_path / "partner/rows.csv")):
        copy.parent.mkdir()
        shutil.copy(source, copy)
    said = run_script(script, tmp_path)
    assert said.count("ready at") == 9 and "hold shares of" in said and re.search(r"tumours .* live .* private", said)
    assert "Repaired the weights" in said and said.count("has 2 approvals, each of a verified program") == 3
    assert_right_labels(tmp_path)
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


@pytest.mark.parametrize("commit", only(COMMITS, "9246159"))
def test_the_upgrade_of_what_an_earlier_release_stored(commit, tmp_path):
    root = copy_of(commit, tmp_path)
    shutil.copy(ROWS, root / "partner/rows.csv")
    for name in PARTIES:
        for file in [*root.glob("owner/*.plan"), *root.glob("owner/*.moose")]:
            shutil.copy(file, root / name)
    _, *after_stopping = blocks("6. Upgrade")
    said = run_script("".join([*blocks("1. Keys"), *after_stopping, USE_SECRETS]), root)
    assert said.count("ready at") == 3 and "[1200.5, -3.25, 7000.0]" in said and "line: 31.0" in said
    assert_right_labels(root)
