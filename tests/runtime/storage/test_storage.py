import numpy as np
import pytest

import moose_py as pm
from moose_runtime.storage import FolderStorage, to_layout
from moose_runtime.storage.tables.files import write_table
from moose_runtime.values import Layout
from tests.runtime.storage.tables import read_table

EXPECTED = [[1.5, -2], [3, 4e-3]]


@pytest.mark.parametrize(
    "data",
    [
        b"a,b\n1.5,-2\n3,4e-3\n",
        b"1.5,-2\r\n\r\n3,0.004",
        b"\xef\xbb\xbfa;b\r\n1,5;-2\r\n3;0,004\r\n;\r\n",
        "a\tb\n1.5\t-2\n3\t.004\n".encode("utf-16"),
        b'Quarterly figures\n\n"a, first","b"\n"1.5", -2\n3,0.004\n',
        b"sep=;\n1.5;-2\n3;0.004\n",
        b",a,b\n0,1.5,-2\n1,3,0.004\n",
    ],
)
def test_tables_as_people_save_them(tmp_path, data):
    (tmp_path / "t.csv").write_bytes(data)
    assert FolderStorage(tmp_path).load("t").tolist() == EXPECTED


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a,b\n1,2\n3\n", "line 3: there are 1 cells"),
        (b"a,b\n1,x\n", "line 2, column 'b'"),
        (b'a,b\n"1,234",2\n', "thousands"),
        (b"a,b\n", "no rows"),
        (b"a;b\n1;2.500\n3;12.000\n", "thousands"),
        (b"a,b\nNA,NA\n1,2\n", "line 2, column 'a'"),
        (b"NA,NA\n1,2\n", "line 1, column 1"),
        (b"a,b\n1,2\n,\n3,4\n", "line 3: the row is empty"),
        (b'x\n1\n""\n3\n', "line 3: the row is empty"),
        (b"0,1\n1.5,2.5\n", "header or data"),
        (b",0\n0,7\n", "header or data"),
        (b"\x89PNG\0\0\0", "not a CSV"),
    ],
)
def test_bad_tables(tmp_path, data, message):
    (tmp_path / "t.csv").write_bytes(data)
    with pytest.raises(pm.InputError, match=message):
        read_table(tmp_path / "t.csv").numbers()


def test_saving_loading_and_queries(tmp_path):
    storage = FolderStorage(tmp_path)
    for key in ("plain", "deep/er.csv", str(tmp_path / "absolute.npy")):
        storage.save(key, np.array(EXPECTED))
        assert storage.load(key).tolist() == EXPECTED
    assert storage.load("deep/er", '{"select_columns": ["column_1"]}').tolist() == [[-2], [4e-3]]
    storage.save("words", "héllo")
    assert storage.load("words") == "héllo"


def test_the_largest_integers_are_kept(tmp_path):
    values = [2**64 - 1, 2**63 + 1, 5]
    (tmp_path / "t.csv").write_text("\n".join(map(str, values)))
    assert FolderStorage(tmp_path).load("t")[:, 0].tolist() == values
    assert to_layout(values, Layout("uint64", (3,)), "x").tolist() == values


def test_others_hear_of_a_missing_column_but_not_of_a_cell(tmp_path):
    (tmp_path / "t.csv").write_text("age,name\n3,Confidential\n")
    with pytest.raises(pm.StorageError, match="no columns named 'agee'") as missing:
        FolderStorage(tmp_path).load("t", '{"select_columns": ["agee"]}')
    with pytest.raises(pm.StorageError, match="Confidential") as text:
        FolderStorage(tmp_path).load("t")
    assert "agee" in missing.value.message and "Confidential" not in text.value.message


def test_nothing_outside_the_folder_and_no_pickle(tmp_path):
    (tmp_path / "inside").mkdir()
    np.save(tmp_path / "outside.npy", np.ones(1))
    (tmp_path / "inside/link.npy").symlink_to(tmp_path / "outside.npy")
    np.save(tmp_path / "inside/objects.npy", np.array([{}], object))
    for key in ("../outside", str(tmp_path / "outside"), "link", "objects", "", "a\0b"):
        with pytest.raises(pm.StorageError):
            FolderStorage(tmp_path / "inside").load(key)


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    with (tmp_path / "t.csv").open("wb") as file:
        write_table(file, {"=name": np.array(["=1+1", "ok"]), "n": np.array([-1, 2])})
    assert (tmp_path / "t.csv").read_text().split() == ["'=name,n", "'=1+1,-1", "ok,2"]
