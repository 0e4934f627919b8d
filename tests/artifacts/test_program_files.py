"""A program file gives the same program again, holds no private weight, and is refused if it is altered."""

from dataclasses import replace

import numpy as np
import pytest

import moose_py as pm
from moose_py.artifacts import program_file
from tests.debug.faults import ROWS, WEIGHTS, expected, planted
from tests.placements import EXACT


@pytest.fixture(scope="module")
def program():
    return pm.compile(planted(), {"x": ROWS}, replace(EXACT, methods={"exp": "table"}))


def test_a_program_file_gives_the_same_program(program, local, tmp_path):
    program.save(tmp_path / "a.moose")
    program.save(tmp_path / "bare.moose", source=False)
    loaded, bare = (pm.Program.load(tmp_path / name) for name in ("a.moose", "bare.moose"))
    assert loaded.digest == bare.digest == program.digest and loaded.target == program.target
    np.testing.assert_allclose(local.run(loaded, x=ROWS).outputs["output_0"], expected(), atol=1e-5)
    assert loaded.disclosures[0].location.file == "faults.py" and b"first" not in (tmp_path / "bare.moose").read_bytes()
    assert b"tests/debug" not in (tmp_path / "a.moose").read_bytes()


def test_private_parameters_stay_out_of_the_file(local, tmp_path):
    class Model(pm.predictors.Predictor):
        def predictor_fn(self, x, fixedpoint_dtype):
            return x @ self.parameter("w", WEIGHTS[0])

    for private in (False, True):
        Model.private = private
        Model().run(ROWS).program.save(tmp_path / "a.moose")
        assert (WEIGHTS[0].tobytes() in (tmp_path / "a.moose").read_bytes()) != private
    with pytest.raises(pm.InputError, match="parameter 0"):
        local.run(pm.Program.load(tmp_path / "a.moose"), input_0=ROWS)


def test_a_file_whose_parties_do_more_than_it_says_is_refused(program, tmp_path):
    leaky = pm.compile(planted("reveal"), {"x": ROWS}, program.target)
    replace(leaky, logical=program.logical).save(tmp_path / "a.moose")  # with a manifest that fits its graphs
    with pytest.raises(pm.ProgramError, match="not what its logical graph compiles to"):
        pm.Program.load(tmp_path / "a.moose")


def test_damaged_files_are_refused_or_mean_the_same(program, rng, tmp_path):
    program.save(path := tmp_path / "a.moose")
    data, head = path.read_bytes(), len(program_file.MAGIC) + 2
    known = {
        data[:-1]: "cut short",
        data + b"\0": "past its last graph",
        data.replace(b"\n", b"\r\n"): "copied as text",
        data.replace(b"program 2", b"program 3", 1): "format version 3",
        data.replace(b"release", b"relaxed", 1): "which release wrote it",
        data[:head] + b"\xff" * 8: "cut short",
        data.replace(b"rounding=", b"rounting=", 1): "It is damaged",
        b"": "not a program file",
    }
    for damaged, message in known.items():
        path.write_bytes(damaged)
        with pytest.raises(pm.ProgramError, match=message):
            pm.Program.load(path)
    refused = 0
    for position in rng.integers(0, 2500, 30):
        path.write_bytes(data[:position] + bytes([data[position] ^ 1 << rng.integers(8)]) + data[position + 1 :])
        try:
            assert pm.Program.load(path).digest == program.digest  # a source line has changed
        except pm.ProgramError:
            refused += 1
    assert refused > 10
