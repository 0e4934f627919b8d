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

# `encode` is compiled in fixed.py, and takes a helper from wide.py.
ENCODE = """
import numpy as np
from moose_runtime.kernels import fixed, wide
steps = fixed.encode(np.array([15.0]), integ=70, frac=0, dtype="uint128")
print(wide.words(steps)[0], "cached" if fixed._round.stats.cache_hits else "compiled")
"""


@pytest.fixture
def package(tmp_path):
    source = Path(moose_runtime.__file__).parent
    return shutil.copytree(source, tmp_path / "moose_runtime", ignore=shutil.ignore_patterns("__pycache__"))


def encode(package, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"} | variables
    command = [sys.executable, "-B", "-c", ENCODE]
    return subprocess.run(command, cwd=package.parent, env=environment, capture_output=True, text=True, check=True)


def test_a_change_to_a_helpers_file_compiles_its_users_again(package):
    assert [encode(package).stdout for _ in range(2)] == ["15 compiled\n", "15 cached\n"]
    helpers = package / "kernels/wide.py"
    helpers.write_text(helpers.read_text().replace("return a_low - b_low,", "return a_low - b_low + uint64(1),"))
    assert encode(package).stdout == "16 compiled\n"


def test_an_install_with_nowhere_to_cache_runs(package):
    """A file in the place of each folder keeps even root from writing there."""
    (blocked := package / "kernels/__pycache__").touch()
    result = encode(package, HOME=str(blocked), XDG_CACHE_HOME=str(blocked))
    assert result.stdout == "15 compiled\n" and result.stderr.count("Set NUMBA_CACHE_DIR") == 1


def test_a_damaged_cache_is_done_without(package):
    encode(package)
    for index in package.rglob("*.nbi"):
        index.write_bytes(b"")
    result = encode(package)
    assert result.stdout == "15 compiled\n" and "Set NUMBA_CACHE_DIR" in result.stderr


def test_the_key_covers_all_that_the_kernels_import():
    imported = {
        name for path in SOURCES for name in re.findall(r"(?:from|import) moose_runtime\.(\w+)", path.read_text())
    }
    assert imported - {"kernels", "protos"} == {path.stem for path in SOURCES if path.parent.name != "kernels"}
