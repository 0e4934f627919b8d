import sys
from pathlib import Path

import numpy as np
import pytest

import moose_py as pm
from moose_py.demo import MODEL, ROWS
from tests.debug.commands import moose
from tests.predictors.oracle import assert_agrees, plaintext

A, B = np.array([[1.5, -2, 0.25], [3, 0.5, -1]]), np.array([2.0, 1, -4])

JOB = """
import moose_py as pm
from tests.placements import alice, bob, carole, rep

fixed = pm.fixed(14, 23)


@pm.computation
def score(x: pm.Argument(alice, fixed), w: pm.Argument(bob, fixed, shape=(3,)), gain: pm.Argument(bob, fixed) = 1):
    with rep:
        y = pm.debug.watch("product", x @ w) * gain
    return pm.output("../file", y, carole)


@pm.computation
def stored(key: pm.Argument(bob, vtype=pm.StringType())):
    w = pm.load(key, dtype=fixed, placement=bob)
    with rep:
        y = w * w
    return pm.save("squares", y, carole), pm.output("sum", pm.sum(y, placement=rep), alice)
"""

MODULE = """
func.func @main(%a: tensor<2x3xf32>, %b: tensor<3xf32>) -> tensor<2xf32> {
  %0 = stablehlo.dot_general %a, %b, contracting_dims = [1] x [0] : (tensor<2x3xf32>, tensor<3xf32>) -> tensor<2xf32>
  %1 = stablehlo.multiply %0, %0 : tensor<2xf32>
  return %1 : tensor<2xf32>
}
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [*sys.path])
    for name, array in {"a": A, "b": B, "large": A * 100}.items():
        np.save(name, array)
    np.savez("both.npz", x=A, w=B)
    np.savez("ordered.npz", A, B)
    texts = {"job.py": JOB, "module.mlir": MODULE, "b.csv": "w\n2\n1\n-4\n", "broken.py": "import nothing_such"}
    for name, text in texts.items():
        Path(name).write_text(text)


@pytest.fixture
def cluster(workers):
    lines = [f'{name} = "{address}"' for name, address in workers.addresses.items()]
    Path("cluster.toml").write_text("\n".join(["version = 1", "[workers]", *lines]))
    return "--cluster cluster.toml"


def test_a_computation_runs_on_workers_of_its_own_with_storage():
    Path("results").mkdir()
    ran = moose("run job.py:stored key=b --storage bob=. --storage carole=results")
    assert (ran.status, ran.out) == (0, "sum = 21.\n") and "rounds" in ran.err
    assert np.load("results/squares.npy").tolist() == (B * B).tolist()


@pytest.mark.parametrize("inputs", ["a.npy b.npy", "w=b.csv a.npy", "both.npz", "ordered.npz", "x=both.npz b.npy 1"])
def test_inputs_go_by_order_or_by_name(inputs):
    ran = moose(f"run job.py:score {inputs} --on-host -o out.npz")
    assert ran.out == "" and ran.err.startswith("product = [ 0.  10.5]")
    assert {name: each.tolist() for name, each in np.load("out.npz").items()} == {".._file": (A @ B).tolist()}


def test_a_module_and_its_program_run_on_a_cluster_and_on_host(cluster):
    assert moose("compile module.mlir --dtype 'fixed(14, 23)'").err.startswith("Wrote module.moose: ")
    for source, where in [("mlir", cluster), ("moose", cluster), ("moose", "--on-host --numbers float")]:
        ran = moose(f"run module.{source} a.npy b.npy {where} -o out.npy")
        np.testing.assert_allclose(np.load("out.npy"), (A @ B) ** 2, atol=1e-6)
        assert ("rounds" in ran.err) == (where == cluster)
        Path("out.npy").unlink()
    assert "product" not in moose(f"run job.py:score a.npy b.npy {cluster}").err

    overflow = "large.npy b.npy --dtype 'fixed(14, 23)'"
    for command in (f"run module.mlir {overflow} {cluster}", f"debug module.mlir {overflow} --html r.html --dot r.dot"):
        ran = moose(command)
        assert ran.status == 1 and "module.mlir:4 " in ran.out + ran.err and "1.1025e+06" in ran.out + ran.err
    assert "Recommended: `fixed(23, " in ran.out and "diverges" in Path("r.html").read_text()
    assert Path("r.dot").read_text().startswith("digraph")


def test_a_compiled_module_is_checked_and_takes_no_options_of_a_source():
    moose("compile module.mlir --dtype 'fixed(14, 23)'")
    for command, message in {
        "run module.moose large.npy b.npy": "1.1025e+06",
        "compile module.moose --cluster none.toml -o other.moose": "--cluster is not for a program",
        "inspect module.moose --shape input_1=4": "--shape is not for a program",
    }.items():
        ran = moose(command)
        assert ran.status == 1 and message in ran.err


def test_a_column_that_stays_a_matrix_is_announced():
    Path("row.csv").write_text("a,b,c\n1,2,3\n")
    ran = moose("run job.py:score row.csv b.csv --on-host")
    assert "row.csv is read as a matrix of shape (1, 3)" in ran.err and "b.csv" not in ran.err


def test_a_model_runs_and_is_inspected():
    assert moose(f"run {MODEL} {ROWS} --on-host --numbers float -o out.npz").status == 0
    outputs = dict(np.load("out.npz"))
    outputs["label"] = outputs["label"].astype(object)
    assert_agrees(outputs, plaintext(MODEL, np.loadtxt(ROWS, np.float32, delimiter=",", skiprows=1)))
    ran = moose(
        f"inspect {MODEL} --shape rows=7,30 --dtype 'fixed(14, 23)' --latency 20 --bandwidth 100 --graph --party bob"
    )
    for part in (
        "= matmul(",
        "\nhost bob\n%0 = ",
        "client learns int64[7]",
        "Relu node 'Relu'",
        "20.00 ms a round and 100 Mbit/s",
    ):
        assert part in ran.out


def test_compile_prints_a_pass_and_writes_what_python_compiles():
    ran = moose("compile job.py:score --shape x=2,3 --print-after legalize --rounding exact -o job.moose")
    assert ran.out.startswith("# after legalize\n") and "ring_matmul" in ran.out
    exec(JOB, names := {})
    program = pm.compile(names["score"], {"x": A, "w": B}, pm.Target(rounding="exact"))
    assert pm.Program.load("job.moose").digest == program.digest and program.digest.hex() in ran.err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run job.py a.npy", "with one of score, stored"),
        ("run job.py:scor a.npy", "no computation 'scor'"),
        ("run broken.py", "ModuleNotFoundError: No module named 'nothing_such'\n  broken.py:1 "),
        ("predict broken.py:model a.npy --on-host", "broken.py cannot be imported"),
        ("run job.py:score a.npy w=", "needs a file or a number"),
        ("run job.py:score a.npy b.npy --storage bobb=.", "'bobb', which takes no part"),
        ("inspect job.py:score a.npy --storage bobb=.", "'bobb', which takes no part"),
        ("inspect job.py:score a.npy --latency inf", "a finite time"),
        ("run nothing.onnx", "No such file"),
        ("run a.npy b.npy", "a.npy is data"),
        ("run job.py:score a.npy", "Argument `w` is missing"),
        ("run job.py:score a.npy b.npy 1 2", "more inputs than arguments"),
        ("run job.py:score a.npy v=b.npy", "no argument 'v'"),
        ("run job.py:score both.npz w=b.npy", "`w` is given twice"),
        ("run job.py:score a.npy a.npy", "must have shape (3,)"),
        ("run job.py:score a.npy job.py", "job.py has no rows of numbers"),
        ("run job.py:score a.npy b.npy -o b.npy", "would be lost"),
        ("run job.py:score a.npy b.npy -o out.txt", "must end in .npz or"),
        ("run job.py:score a.npy b.npy --dtype 'fixed(8, 8)'", "--dtype is not for a computation"),
        ("run job.py:score a.npy b.npy --numbers float", "go with --on-host"),
        ("run job.py:score a.npy b.npy --on-host --cluster c.toml", "never on a cluster"),
        ("run job.py:score a.npy b.npy --on-host --move rpe", "called rpe"),
        ("run job.py:stored key=b --storage bob", "Write --storage HOST=DIR"),
        ("compile job.py:score", "or as --shape x=..."),
        ("compile job.py:score --shape x=-1,3", "not a shape"),
        ("inspect job.py:score a.npy --party eve", "no party 'eve'"),
        ("inspect job.py:score a.npy --html nowhere/r.html", "does not exist"),
        ("debug job.py:score a.npy b.npy --tolerance -1", "positive number"),
    ],
)
def test_bad_input(command, message):
    ran = moose(command)
    assert ran.status == 1 and message in ran.err and np.array_equal(np.load("b.npy"), B)
