"""Type checkers, and so editors, see every public name without running anything, and `import moose_py` stays lazy."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import moose_py as pm
from moose_py import ops
from moose_py.dsl.define import CATALOGUE, op
from moose_py.ir.dtypes import NUMERIC

# Only the modules that export are read, which takes seconds where the whole package would take a minute.
CONFIG = """
[mypy]
follow_imports = skip
no_site_packages = True
ignore_missing_imports = True
implicit_reexport = False
[mypy-moose_py,moose_py.api,moose_py.ops.*,moose_py.dsl.*,moose_py.ir.*]
follow_imports = silent
"""
PREAMBLE = ["import moose_py as pm", "x: pm.Tensor", "alice = pm.host_placement('alice')"]
OPS = dict(inspect.getmembers(ops, inspect.isfunction))
TENSORS = [
    "pm.sigmoid(x)",
    "pm.sigmoid(x, method='table')",
    "pm.add(x, 1, placement=alice)",
    "pm.where(x > 0, 1.0, x)",
    "pm.take(x, [0, 1], axis=0)",
    "pm.top_k(x, 2)[0]",
    "-(2 * x + x @ x.T)[0]",
    "x == x",
    "x.sum(axis=0).astype(pm.int64)",
]
MISTAKES = ["pm.sigmoidd(x)", "pm.sigmoid('x')", "pm.sum(x, axes=0)", "pm.add(x)", "x.sum(axes=0)", "x.summ()"]


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """What mypy says of each expression."""
    folder = tmp_path_factory.mktemp("mypy")
    expressions = [*(f"pm.{name}" for name in pm.__all__), *TENSORS, *MISTAKES]
    (folder / "mypy.ini").write_text(CONFIG)
    (folder / "user.py").write_text("\n".join([*PREAMBLE, *(f"reveal_type({each})" for each in expressions)]))
    environment = os.environ | {"MYPYPATH": str(Path(pm.__file__).parents[1])}
    command = [sys.executable, "-m", "mypy", "--cache-dir", os.devnull, "user.py"]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    said = dict.fromkeys(expressions, "")
    for line, message in re.findall(r"^user\.py:(\d+): (.*)", done.stdout, re.MULTILINE):
        said[expressions[int(line) - len(PREAMBLE) - 1]] += message
    assert all(said.values()), done.stdout + done.stderr
    return said


def test_every_op_is_exported():
    files = {name: Path(inspect.getfile(inspect.unwrap(entry.function))).name for name, entry in CATALOGUE.items()}
    missing = [f'add "{name}" to __all__ in moose_py/ops/{file}' for name, file in files.items() if name not in OPS]
    assert not missing
    assert OPS.keys() <= set(pm.__all__)


def test_every_module_of_ops_is_imported():
    folder = Path(ops.__file__).parent
    lines = [f"from moose_py.ops.{file.stem} import *" for file in folder.glob("[!_]*.py") if file.stem != "coverage"]
    assert not [f"add `{line}` to ops/__init__.py" for line in lines if line not in inspect.getsource(ops)]


def test_a_definition_that_would_be_misread_is_refused():
    def cube(x: pm.Tensor):
        return x * x * x

    with pytest.raises(TypeError, match="from __future__ import annotations"):
        op(accepts=NUMERIC, reference=cube)(cube)
    with pytest.raises(TypeError, match=r"no type rule.* kernel"):
        op(accepts=NUMERIC, reference=cube, kernel="numpy.power")(lambda x: x)


def test_mypy_finds_every_public_name(seen):
    assert [name for name in pm.__all__ if "error:" in seen[f"pm.{name}"]] == []


def test_mypy_knows_the_parameters_of_every_op(seen):
    for name, function in OPS.items():
        for parameter in inspect.signature(inspect.unwrap(function)).parameters:
            assert re.search(rf"\b{parameter}: ", seen[f"pm.{name}"]), name


def test_mypy_knows_that_ops_and_operators_give_tensors(seen):
    assert {seen[each] for each in TENSORS} == {'note: Revealed type is "moose_py.dsl.tensor.Tensor"'}


def test_mypy_finds_mistakes(seen):
    assert [each for each in MISTAKES if "error:" not in seen[each]] == []


def test_importing_the_package_loads_no_op_and_no_numpy():
    code = "import sys, moose_py; assert not {'numpy', 'moose_py.ops'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
