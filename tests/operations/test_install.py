import json
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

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


def test_with_the_lowest_versions_that_the_dependencies_allow(tmp_path):
    uv, python = [sys.executable, "-m", "uv"], tmp_path / "venv/bin/python"
    subprocess.run([*uv, "venv", "--python", sys.executable, tmp_path / "venv"], check=True)
    install = [*uv, "pip", "install", "-q", "--python", python]
    lowest = ["--resolution", "lowest-direct", "-r", "pyproject.toml", "--extra", "tables"]
    subprocess.run([*install, *lowest], cwd=REPOSITORY, check=True)
    subprocess.run([*install, REPOSITORY, "pytest", "pandas<2.3", "scikit-learn<1.7"], check=True)

    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    listing = json.loads(subprocess.check_output([*uv, "pip", "list", "--format=json", "--python", python]))
    installed = {each["name"]: Version(each["version"]) for each in listing}
    for requirement in map(Requirement, [*project["dependencies"], *project["optional-dependencies"]["tables"]]):
        [floor] = [Version(each.version) for each in requirement.specifier if each.operator == ">="]
        assert installed[requirement.name] == floor, f"{requirement} cannot be installed at its floor"

    assert "143 of 143 labels" in moose("demo", program=python.with_name("moose"), cwd=tmp_path, check=True).stdout
    tests = ["tests/runtime/transport/test_tls.py", "tests/runtime/storage/test_table_formats.py"]
    subprocess.run([python, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests], cwd=REPOSITORY, check=True)
