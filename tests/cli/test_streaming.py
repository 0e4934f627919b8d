"""Files that `moose predict` reads in pieces."""

import os
import pty
import signal
import subprocess
import tracemalloc
from contextlib import suppress

import numpy as np
import onnx
import pytest

import moose_py as pm
from moose_py.cli import predict
from moose_py.cli.files import RowFile
from moose_py.demo import MODEL, ROWS
from moose_py.predictors import LinearRegressor
from tests.cli.commands import MOOSE
from tests.runtime.sites import eventually

SUM = LinearRegressor([1, 1], columns=["2020", "b"])


@pytest.fixture
def score(tmp_path):
    def run(path, predictor=SUM, id_column=None):
        task = predict.PredictionTask("", path, tmp_path / "out.csv", id_column=id_column, values_at_once=512)
        predict.score(task, predictor)
        return task.output

    return run


def write(path, lines):
    path.write_text("\n".join(lines))
    return path


def test_ten_times_the_rows_take_the_same_memory(score, tmp_path):
    peaks = []
    for count in (700, 700, 7000):
        rows = write(tmp_path / "rows.csv", ["id;b;2020", *(f"r{n};{n},5;1" for n in range(count))])
        tracemalloc.start()
        output = score(rows, id_column="id")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert output.read_text().split() == ["id,variable", *(f"r{n},{n + 1.5}" for n in range(count))]
    assert peaks[2] < 1.5 * peaks[1]


@pytest.mark.parametrize(
    ("first", "last", "message"),
    [
        ("1;2", "1;x", "line 602, column 'b': 'x'"),
        ("1,5;2", "1.5;2", "thousands separator"),
        ("1.500;2", "1;2", "line 2, column '2020': '1.500' may have"),
        ("1;2", "1;1e30", "row 601, column 2"),
    ],
)
def test_a_fault_in_a_later_piece_names_its_place_and_leaves_the_old_output(first, last, message, score, tmp_path):
    (tmp_path / "out.csv").write_text("old")
    with pytest.raises(pm.MooseError, match=message):
        score(write(tmp_path / "rows.csv", ["2020;b", first, *["1;2"] * 599, last]))
    assert sorted(os.listdir(tmp_path)) == ["out.csv", "rows.csv"] and (tmp_path / "out.csv").read_text() == "old"


@pytest.mark.parametrize("axis", [0, 1])
def test_an_array_is_cut_only_if_its_rows_are_independent(axis, score, tmp_path, rng):
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        g (float[N, 2] x) => (float[N, 2] y) {{ m = ReduceMean<axes = [{axis}]>(x) y = Sub(x, m) }}
    """)
    np.save(tmp_path / "rows.npy", x := rng.normal(size=(600, 2)))
    output = np.loadtxt(score(tmp_path / "rows.npy", pm.predictors.from_onnx(model)), delimiter=",", skiprows=1)
    np.testing.assert_allclose(output, x - x.mean(axis, keepdims=True), atol=1e-5)


@pytest.mark.filterwarnings("ignore::moose_py.predictors.InputWarning")
def test_a_table_of_words_alone(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17, "ai.onnx.ml" : 1]>
        g (string[N, 1] colour) => (float[N, 1, 2] y) {
            y = ai.onnx.ml.OneHotEncoder<cats_strings = ["red", "blue"]>(colour)
        }
    """)
    client = pm.predictors.from_onnx(model).interface.client
    x, *_ = RowFile(write(tmp_path / "rows.csv", ["Cars", "Colour", "blue", "red"]), client).read()
    assert x.tolist() == [["blue"], ["red"]]


def test_a_terminal_gets_a_progress_bar_and_a_python_file_gives_a_predictor(tmp_path):
    write(tmp_path / "mine.py", ["import moose_py as pm", "model = pm.predictors.LinearRegressor([1, 2])"])
    np.save(tmp_path / "rows.npy", np.ones((3, 2)))
    terminal, end = pty.openpty()
    command = [MOOSE, "predict", f"{tmp_path}/mine.py:model", tmp_path / "rows.npy", "--on-host"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=end, env={**os.environ, "TERM": "xterm"})
    os.close(end)
    shown = b""
    with open(terminal, "rb", buffering=0) as screen, suppress(OSError):  # with which Linux ends a terminal's output
        while piece := screen.read(4096):
            shown += piece
    assert process.communicate()[0].split() == [b"variable", *[b"3.0"] * 3] and process.returncode == 0
    assert b"100%" in shown


def test_sigterm_leaves_no_half_written_predictions(tmp_path):
    header, *lines = ROWS.read_text().splitlines()
    rows = write(tmp_path / "rows.csv", [header, *lines * 1000])
    with subprocess.Popen([MOOSE, "predict", MODEL, rows, "-o", tmp_path / "out.csv"]) as command:
        eventually(lambda: any(path.stat().st_size for path in tmp_path.glob(".*.partial")), 120)
        command.terminate()
    assert command.returncode == 128 + signal.SIGTERM and os.listdir(tmp_path) == ["rows.csv"]
