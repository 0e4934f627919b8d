import subprocess
import sys

import pytest

from scripts.generate_protos import REPOSITORY
from tests.cli.commands import assert_demo_predictions, moose

pytestmark = pytest.mark.install


def test_from_a_wheel_and_from_a_git_url(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, REPOSITORY], check=True)
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    python, pip, program = (tmp_path / "venv/bin" / name for name in ("python", "pip", "moose"))
    for source in (next(tmp_path.glob("*.whl")), f"git+{REPOSITORY.as_uri()}"):
        subprocess.run([pip, "install", "-q", "-c", REPOSITORY / "constraints.txt", source], check=True)
        script = "from moose_py.demo import MODEL, ROWS; print(MODEL, ROWS)"
        files = subprocess.check_output([python, "-c", script], cwd=tmp_path, text=True).split()
        assert all(file.startswith(str(tmp_path)) for file in files)
        assert "143 of 143 labels" in moose("demo", program=program, cwd=tmp_path, check=True).stdout
        assert_demo_predictions(moose("predict", *files, program=program, cwd=tmp_path, check=True).stdout)
        subprocess.run([pip, "uninstall", "-q", "-y", "moose-py"], check=True)
