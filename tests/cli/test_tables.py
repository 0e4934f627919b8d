"""Files as NumPy saves them, ids in the output, and a name that looks like a file's."""

import numpy as np
import pytest

import moose_py as pm
from moose_py.cli import predict
from moose_py.cli.files import read_inputs, write_results
from moose_py.predictors import LinearRegressor, from_onnx
from tests.predictors.oracle import parsed

ROWS = np.array([[1.5, 2, 3], [4, 5, 6]])
CLIENT = LinearRegressor([1, 2], columns=["b", "a"]).interface.client


@pytest.mark.parametrize("delimiter", [" ", ","])
def test_savetxt(delimiter, tmp_path):
    np.savetxt(path := tmp_path / "rows.txt", ROWS, delimiter=delimiter, header=delimiter.join("abc"))
    assert read_inputs(path, CLIENT, None, None)[0].tolist() == ROWS[:, [1, 0]].tolist()
    assert list(read_inputs(path, CLIENT, None, "a")[1]) == ["a"]
    np.savetxt(path, ROWS[:, :2], delimiter=delimiter)
    assert read_inputs(path, CLIENT, None, None)[0].tolist() == ROWS[:, :2].tolist()


def test_spaces_that_may_separate_thousands_separate_no_columns(tmp_path):
    (path := tmp_path / "rows.csv").write_text("1 234\n12 500\n")
    with pytest.raises(pm.InputError, match="no rows of numbers"):
        read_inputs(path, CLIENT, None, None)


def test_an_archive_with_an_array_for_each_column(tmp_path):
    np.savez(path := tmp_path / "rows.npz", a=ROWS[:, 0], B=ROWS[:, 1], key=[7, 8])
    x, carried = read_inputs(path, CLIENT, None, "key")
    assert x.tolist() == ROWS[:, [1, 0]].tolist() and carried["key"].tolist() == [7, 8]
    np.savez(path, a=ROWS[:, 0], b=ROWS[0])
    with pytest.raises(pm.InputError, match="of the same length"):
        read_inputs(path, CLIENT, None, None)


def test_a_gap_among_integers_is_located(tmp_path):
    predictor = from_onnx(parsed("(int64[N, 2] x) => (int64[N, 2] y)", "y = Neg(x)"))
    (path := tmp_path / "rows.csv").write_text("age,kids\n30,1\n40,\n")
    with pytest.raises(pm.InputError, match=r"line 3, column 'kids'.*empty"):
        read_inputs(path, predictor.model, None, None)
    with pytest.raises(pm.InputError, match="row 2"):
        predictor.predict([[30, 1], [40, np.nan]])


def test_ids_keep_their_characters_unless_they_could_be_formulas(tmp_path):
    ids = np.array(["007", "1E5", "-5", "-5+A1", "-inf", 'a "b", c'], object)
    write_results(path := tmp_path / "out.csv", {"y": np.arange(6)}, {"id": ids})
    expected = ['"007",0', '"1E5",1', '"-5",2', "'-5+A1,3", "'-inf,4", '"a ""b"", c",5']
    assert path.read_text().splitlines() == ["id,y", *expected]


def test_a_name_that_ends_as_a_file_does_is_sought_on_the_cluster(tmp_path):
    job = predict.PredictionTask("credit.json", tmp_path / "rows.csv", None, None, None)
    with pytest.raises(pm.MooseError, match=r"cluster\.toml"):
        predict.run(job, tmp_path / "cluster.toml", None, None, False, None)
    with pytest.raises(pm.ConfigurationError, match="for a deployed model"):
        predict.run(job._replace(labels_only=True), None, None, None, False, "fixed")
