"""A plan file gives all the programs of a deploy, or is refused."""

import zipfile

import numpy as np
import pytest

import moose_py as pm
from moose_py.artifacts import plan_file
from tests.placements import on, rep
from tests.runtime.worker.test_decoders import damaged


def test_a_damaged_plan_is_refused_or_still_holds_all_its_programs(tmp_path, rng):
    programs = [pm.compile(on(rep, lambda x: -x, [pm.int64]), {"x0": np.ones(size, int)}) for size in (1, 2)]
    plan_file.write(path := tmp_path / "plan", "credit", programs)
    data, refused = path.read_bytes(), 0
    directory = data.index(b"PK\1\2")  # which no checksum covers
    for number in range(160):
        start = directory if number % 4 else 0
        path.write_bytes(data[:start] + damaged(data[start:], rng))
        try:
            name, found = plan_file.read(path)
            assert (name, [each.program.digest for each in found]) == ("credit", [each.digest for each in programs])
        except pm.ProgramError:
            refused += 1
    assert 80 < refused < 160

    lost = data.index(b"PK\1\2", directory + 1)  # a comment that swallows the second entry
    comment = (data.index(b"PK\1\2", lost + 1) - lost).to_bytes(2, "little")
    path.write_bytes(data[: directory + 32] + comment + data[directory + 34 :])
    with pytest.raises(pm.ProgramError, match="not a whole plan"):
        plan_file.read(path)


def test_a_plan_that_does_not_count_its_programs_opens(tmp_path):
    pm.compile(on(rep, lambda x: -x, [pm.int64]), {"x0": 1}).save(tmp_path / "0.moose")
    with zipfile.ZipFile(tmp_path / "plan", "w") as archive:
        archive.writestr("plan.json", '{"version": 1, "model": "credit"}')
        archive.write(tmp_path / "0.moose", "0.moose")
    name, programs = plan_file.read(tmp_path / "plan")
    assert (name, len(programs)) == ("credit", 1)
