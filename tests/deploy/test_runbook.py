"""docs/runbook.md, command by command."""

import os
import re
import shutil
import signal
import subprocess

import numpy as np

from moose_py.demo import MODEL, ROWS
from scripts.generate_protos import REPOSITORY
from tests.cli.commands import MOOSE
from tests.predictors.oracle import plaintext
from tests.runtime.sites import free_address


def test_from_keys_to_the_first_prediction(tmp_path):
    script = "".join(re.findall(r"```sh\n(.*?)```", (REPOSITORY / "docs/runbook.md").read_text(), re.DOTALL))
    script = re.sub(r"127\.0\.0\.1:5000\d", lambda _: free_address(), script)
    for source, copy in ((MODEL, tmp_path / "owner/model.onnx"), (ROWS, tmp_path / "partner/rows.csv")):
        copy.parent.mkdir()
        shutil.copy(source, copy)
    environment = {**os.environ, "PATH": f"{MOOSE.parent}:{os.environ['PATH']}"}
    command = ["bash", "-euc", f"trap 'kill $(jobs -p); wait' EXIT\n{script}"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, **options) as shell:
        try:
            said = shell.communicate(timeout=400)[0]
        except subprocess.TimeoutExpired:
            os.killpg(shell.pid, signal.SIGKILL)
            raise
    assert shell.returncode == 0, said
    assert said.count("ready at") == 3 and "hold shares of" in said and re.search(r"tumours .* live .* private", said)
    expected = plaintext(MODEL, np.loadtxt(ROWS, np.float32, delimiter=",", skiprows=1))["label"]
    assert (tmp_path / "partner/labels.csv").read_text().split() == ["label", *expected]
    audit = (tmp_path / "bob/storage/.state/bob/audit.log").read_text()
    assert '"model activate", "identity": "owner"' in audit and '"identity": "partner"' in audit
    assert '"worker stopped"' in audit
