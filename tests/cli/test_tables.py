"""Files as NumPy saves them, ids in the output, and a name that looks like a file's."""

import numpy as np
import pytest

import moose_py as pm
from moose_py.cli import predict
from moose_py.cli.files import RowFile
from moose_py.cli.outputs import write_csv
from moose_py.predictors import LinearRegressor, from_onnx
from tests.predictors.oracle import parsed

ROWS = np.array([[1.5, 2, 3], [4, 5, 6]])
CLIENT = LinearRegressor([1, 2], columns=["b", "a"]).interface.client


@pytest.mark.parametrize("delimiter", [" ", ","])
def test_savetxt(delimiter, tmp_path):
    np.savetxt(path := tmp_path / "rows.txt", ROWS, delimiter=delimiter, header=delimiter.join("abc"))
    assert RowFile(path, CLIENT).read().x.tolist() == ROWS[:, [1, 0]].tolist()
    assert list(RowFile(path, CLIENT, id_column="a").read().ids) == ["a"]
    np.savetxt(path, ROWS[:, :2], delimiter=delimiter)
    assert RowFile(path, CLIENT).read().x.tolist() == ROWS[:, :2].tolist()


def test_spaces_that_may_separate_thousands_separate_no_columns(tmp_path):
    (path := tmp_path / "rows.csv").write_text("1 234\n12 500\n")
    with pytest.raises(pm.InputError, match="no rows of numbers"):
        RowFile(path, CLIENT).read()


def test_an_archive_with_an_array_for_each_column(tmp_path):
    np.savez(path := tmp_path / "rows.npz", a=ROWS[:, 0], B=ROWS[:, 1], key=[7, 8])
    x, ids, _ = RowFile(path, CLIENT, id_column="key").read()
    assert x.tolist() == ROWS[:, [1, 0]].tolist() and ids["key"].tolist() == [7, 8]
    np.savez(path, a=ROWS[:, 0], b=ROWS[0])
    with pytest.raises(pm.InputError, match="of the same length"):
        RowFile(path, CLIENT).read()


def test_a_gap_among_integers_is_located(tmp_path):
    predictor = from_onnx(parsed("(int64[N, 2] x) => (int64[N, 2] y)", "y = Neg(x)"))
    (path := tmp_path / "rows.csv").write_text("age,kids\n30,1\n40,\n")
    with pytest.raises(pm.InputError, match=r"line 3, column 'kids'.*empty"):
        RowFile(path, predictor.interface.client).read()
    with pytest.raises(pm.InputError, match="row 2"):
        predictor.predict([[30, 1], [40, np.nan]])


def test_ids_keep_their_characters_unless_they_could_be_formulas(tmp_path):
    ids = np.array(["007", "1E5", "-5", "-5+A1", "-inf", 'a "b", c'], object)
    write_csv(path := tmp_path / "out.csv", [({"y": np.arange(6)}, {"id": ids})])
    expected = ['"007",0', '"1E5",1', '"-5",2', "'-5+A1,3", "'-inf,4", '"a ""b"", c",5']
    assert path.read_text().splitlines() == ["id,y", *expected]


def test_a_name_that_ends_as_a_file_does_is_sought_on_the_cluster(tmp_path):
    task = predict.PredictionTask("credit.json", tmp_path / "rows.csv")
    with pytest.raises(pm.MooseError, match=r"cluster\.toml"):
        predict.run(task._replace(cluster=tmp_path / "cluster.toml"))
    with pytest.raises(pm.ConfigurationError, match="for a deployed model"):
        predict.run(task._replace(labels_only=True, on_host="fixed"))
