"""The cache of compiled loops, on a copy of the package that can be changed and made read-only."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import moose_runtime
from moose_runtime.kernels.jit import SOURCES

# A loop in one file of the kernels takes a helper from another.
HELPER = """
from moose_runtime.kernels.jit import inlined

@inlined
def offset():
    return 15
"""
LOOP = """
from numba import int64
from moose_runtime.kernels.helper import offset
from moose_runtime.kernels.jit import compiled

@compiled(int64)
def loop(x):
    return x + offset()
"""
SCRIPT = """
from moose_runtime.kernels.loop import loop
print(loop(0), "cached" if loop.stats.cache_hits else "compiled")
"""


@pytest.fixture
def package(tmp_path):
    source = Path(moose_runtime.__file__).parent
    copy = shutil.copytree(source, tmp_path / "moose_runtime", ignore=shutil.ignore_patterns("__pycache__"))
    (copy / "kernels/helper.py").write_text(HELPER)
    (copy / "kernels/loop.py").write_text(LOOP)
    return copy


def run_loop(package, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"} | variables
    command = [sys.executable, "-B", "-c", SCRIPT]
    return subprocess.run(command, cwd=package.parent, env=environment, capture_output=True, text=True, check=True)


def test_a_change_to_a_helpers_file_compiles_its_users_again(package):
    assert [run_loop(package).stdout for _ in range(2)] == ["15 compiled\n", "15 cached\n"]
    (package / "kernels/helper.py").write_text(HELPER.replace("15", "16"))
    assert run_loop(package).stdout == "16 compiled\n"


def test_an_install_with_nowhere_to_cache_runs(package):
    """A file in the place of each folder keeps even root from writing there."""
    (blocked := package / "kernels/__pycache__").touch()
    result = run_loop(package, HOME=str(blocked), XDG_CACHE_HOME=str(blocked))
    assert result.stdout == "15 compiled\n" and result.stderr.count("Set NUMBA_CACHE_DIR") == 1


def test_a_damaged_cache_is_done_without(package):
    run_loop(package)
    for index in package.rglob("*.nbi"):
        index.write_bytes(b"")
    result = run_loop(package)
    assert result.stdout == "15 compiled\n" and "Set NUMBA_CACHE_DIR" in result.stderr


def test_the_key_covers_all_that_the_kernels_import():
    imported = {
        name for path in SOURCES for name in re.findall(r"(?:from|import) moose_runtime\.(\w+)", path.read_text())
    }
    assert imported - {"kernels", "protos"} == {path.stem for path in SOURCES if path.parent.name != "kernels"}
