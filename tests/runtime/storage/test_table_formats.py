"""Encodings, compressed files, Parquet and workbooks; and rows of totals in them."""

import gzip
import io
import re
import sys
import warnings
import zipfile
from datetime import date
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn import datasets

import moose_py as pm
from moose_runtime.storage import FolderStorage, MemoryStorage
from moose_runtime.storage.tables import delimited
from moose_runtime.storage.tables import sheet as limits
from moose_runtime.storage.tables.files import CELLS_AT_ONCE, read_tables
from moose_runtime.storage.tables.totals import totals_in_frame
from tests.frames import SUFFIXES, save
from tests.runtime.storage.tables import read_table

FRAME = pd.DataFrame({"größe": [1.5, -2.25, 1e-7, 8], "n": [3, 40, 5, 6], "flag": [True, False, True, True]})


def book(path, *sheets, start=(1, 1)):
    file = openpyxl.Workbook()
    for number, rows in enumerate(sheets):
        sheet = file.create_sheet(f"Sheet {number + 1}")  # after an empty one
        for line, row in enumerate(rows, start[0]):
            for column, value in enumerate(row, start[1]):
                sheet.cell(line, column, value)
    file.save(path)
    return path


def rewrite(path, *replacements):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in parts.items():
            for pattern, new in replacements:
                data = re.sub(pattern, new, data)
            archive.writestr(name, data)


@pytest.mark.parametrize("rows_before", [0, 30_000])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_encodings(encoding, rows_before, tmp_path):
    text = "n,city\n" + "1,Bern\n" * rows_before + "2,Zürich\n3,€ “x”\n"
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    if rows_before:  # only the layout of the long file is of interest, which one piece shows
        assert next(read_tables(tmp_path / "t.csv", 4)).names == ["n", "city"]
    if not rows_before or encoding in ("utf-8", "cp1252"):
        assert read_table(tmp_path / "t.csv").texts(["city"])[-2:, 0].tolist() == ["Zürich", "€ “x”"]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le", "utf-16-be"])
def test_a_late_accent_and_a_final_ctrl_z(encoding, tmp_path):
    for rows_before in (0, *range(40, 104)):  # the accent falls on each place of a block
        text = "n,city\n" + "1,Ulm\r\n" * rows_before + "2,Köln\n\x1a"
        data = text.encode(encoding)
        assert data.decode(delimited.detect_encoding(io.BytesIO(data), block_bytes=64)) == text
        (tmp_path / "t.csv").write_bytes(data)
        assert read_table(tmp_path / "t.csv").rows[-1].cells == ["2", "Köln"]


@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_format_is_loaded_as_pandas_saved_it(suffix, index, tmp_path):
    path = save(FRAME.set_axis([7, 2, 9, 4]), tmp_path / f"t{suffix}", index)
    pieces = [table.numbers().tolist() for table in read_tables(path, most_cells=4)]
    assert pieces == [[row] for row in FRAME.to_numpy(float).tolist()]
    for key in ("t", f"t{suffix}"):
        assert FolderStorage(tmp_path).load(key).tolist() == FRAME.to_numpy(float).tolist()
    whole = FolderStorage(tmp_path).load("t", '{"select_columns": ["n"]}')
    assert whole.dtype == np.int64 and whole[:, 0].tolist() == FRAME["n"].tolist()


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_row_of_missing_values_is_not_skipped(suffix, tmp_path):
    path = save(pd.DataFrame([[1, 2], [None, None], [3, 5]], columns=["a", "b"]), tmp_path / f"t{suffix}")
    with pytest.raises(pm.InputError, match="is empty"):
        read_table(path).numbers()


def test_the_largest_integers_are_kept_across_pieces(tmp_path):
    width = 64
    column = [5] * (CELLS_AT_ONCE // width) + [2**64 - 1]  # the last row is a piece by itself
    (tmp_path / "t.csv").write_text("\n".join(",".join([str(value)] * width) for value in column))
    assert FolderStorage(tmp_path).load("t")[:, 0].tolist() == column


def test_what_is_saved_under_a_tables_name_is_loaded_again(tmp_path):
    FolderStorage(tmp_path).save("t.parquet", np.arange(3))
    assert FolderStorage(tmp_path).load("t.parquet").tolist() == [0, 1, 2]


@pytest.mark.parametrize("options", [{}, {"use_dictionary": False, "column_encoding": {"word": "DELTA_BYTE_ARRAY"}}])
def test_the_types_of_parquet(options, tmp_path):
    columns = {
        "word": [" 007", None],
        "day": [date(2026, 1, 2), None],
        "price": [Decimal("1.50"), None],
        "small": pa.array([0.1, None], pa.float32()),
        "list": [[1], [2]],
    }
    pq.write_table(pa.table(columns), tmp_path / "t.parquet", **options)
    table = read_table(tmp_path / "t.parquet")
    assert table.texts(["word", "day"]).tolist() == [[" 007", "2026-01-02"], ["", ""]]
    numbers = table.numbers(["price", "small"], missing=True)
    np.testing.assert_array_equal(numbers, [[1.5, np.float32(0.1)], [np.nan, np.nan]])
    with pytest.raises(pm.InputError, match="row 1, column 'list': 'list<"):
        table.numbers(["list"])


def test_a_sheet_after_a_cover_with_a_title_a_margin_gaps_and_wrong_dimensions(tmp_path):
    rows = [["Figures"], [], ["a", "b"], [1, 2.5], [3], [], ["4", "\N{MINUS SIGN}7"]]
    path = book(tmp_path / "t.xlsx", [["A cover"]], rows, start=(2, 3))
    rewrite(path, (rb'<dimension ref="[^"]*"', b'<dimension ref="A1"'))
    table = read_table(path)
    np.testing.assert_array_equal(table.numbers(["b", "a"], missing=True), [[2.5, 1], [np.nan, 3], [-7, 4]])
    with pytest.raises(pm.InputError, match="row 6, column 'b': '' is empty"):
        table.numbers()


def test_a_formula_gives_its_saved_result_and_is_never_a_missing_value(tmp_path):
    path = book(tmp_path / "t.xlsx", [["a", "b"], [1, 7], [4, "=A3*2"]])
    for result in (b"", b"0"):  # as openpyxl and XlsxWriter leave it
        rewrite(path, (rb"</f><v ?/>|</f><v></v>", b"</f><v>%b</v>" % result))
        with pytest.raises(pm.InputError, match=r"row 3, column 'b': '=A3\*2' is a formula without its result"):
            read_table(path).numbers(missing=True)
    rewrite(path, (b"</f><v>0</v>", b"</f><v>8</v>"))
    assert read_table(path).numbers().tolist() == [[1, 7], [4, 8]]


def test_no_warning_quotes_a_workbooks_cell(tmp_path):
    file = openpyxl.load_workbook(path := book(tmp_path / "t.xlsx", [["pay", "day"], [5, 98765432]]))
    file["Sheet 1"]["B2"].number_format = "yyyy-mm-dd"
    file.save(path)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert FolderStorage(tmp_path).load("t", '{"select_columns": ["pay"]}').tolist() == [[5]]
    assert not caught


def test_a_stored_workbook_has_one_sheet(tmp_path):
    book(tmp_path / "t.xlsx", [["a"], [1]], [["a"], [2]])
    with pytest.raises(pm.StorageError, match="several sheets"):
        FolderStorage(tmp_path).load("t")


@pytest.mark.parametrize("suffix", SUFFIXES[1:])
def test_a_damaged_or_misnamed_file(suffix, tmp_path):
    data = save(FRAME, path := tmp_path / f"t{suffix}").read_bytes()
    for damaged in (data[: len(data) // 2], b"a,b\n1,2\n"):
        path.write_bytes(damaged)
        with pytest.raises(pm.StorageError, match="is not a complete"):
            FolderStorage(tmp_path).load("t")
    (tmp_path / "t.csv").write_bytes(data)
    with pytest.raises(pm.StorageError, match=r"not a CSV file.*\.xlsx"):
        FolderStorage(tmp_path).load("t")


@pytest.mark.parametrize(("suffix", "module"), [(".parquet", "pyarrow"), (".xlsx", "openpyxl")])
def test_a_missing_extra_is_named(suffix, module, tmp_path, monkeypatch):
    save(FRAME, tmp_path / f"t{suffix}")
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(pm.ConfigurationError, match=r"moose-py\[tables\]"):
        FolderStorage(tmp_path).load("t")


@pytest.mark.parametrize(("limit", "message"), [("MOST_CELLS", "10 cells"), ("MOST_UNPACKED_BYTES", "GiB")])
@pytest.mark.parametrize("suffix", SUFFIXES[1:])
def test_what_a_file_unpacks_to_is_limited(suffix, limit, message, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, limit, 10)
    with pytest.raises(pm.InputError, match=f"more than the limit of .*{message}"):
        read_table(save(FRAME, tmp_path / f"t{suffix}"))


def test_a_value_that_parquet_stores_once_counts_for_each_row(tmp_path, monkeypatch):
    pq.write_table(pa.table({"word": ["x" * 1000] * 1000}), tmp_path / "t.parquet")
    monkeypatch.setattr(limits, "MOST_UNPACKED_BYTES", 100_000)
    with pytest.raises(pm.InputError, match="more than the limit"):
        read_table(tmp_path / "t.parquet")


def test_an_endless_line_and_endless_shared_text(tmp_path):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(b"0," * (3 << 20), 1))
    with pytest.raises(pm.InputError, match="4 MiB in one line"):
        read_table(tmp_path / "t.csv.gz")
    path = save(FRAME, tmp_path / "t.xlsx")
    with (
        zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("xl/sharedStrings2.xml", "w") as text,
    ):
        text.writelines([b" " * (1 << 20)] * 256)
    with pytest.raises(pm.InputError, match="256 MiB of text and styles"):
        read_table(path)


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("name,a,b|x,1,2|y,3,4|Total,4,6", 4),
        ("name,a,b|x,1,2|y,3,4|,4,6", 4),
        ("name;a;b|x;1,5;2|y;3,25;4|z;1;1|Summe:;5,75;7", 5),
        ("id,a|1,10|2,20|3,5|Grand total,999", 5),
        ("a,b|1,2|3,4|5,6|9,12", 5),
        ("a|12.31|7.2|-3.05|81.4|97.86", 6),
        ("a,b|0.33,1.67|0.33,2.67|0.33,3.67|1.00,8.00", 5),
        ("name,a,b,c|x,1,2,3|y,3,4,1|z,30,15,9|Total,34,,", 5),
        ("name,a,b|x,1.21,12|y,3.45,41|Average,2.33,26.5", 4),
        ("name,a,b|x,1,2|y,3,4|Total,4,6|Average,2,3", 4),
    ],
)
@pytest.mark.parametrize("most_cells", [None, 1])
def test_a_row_of_totals_is_named(text, line, most_cells, tmp_path):
    (tmp_path / "t.csv").write_text(text.replace("|", "\n"))
    with pytest.raises(pm.InputError, match=f"seems to hold totals.*\nIt is line {line}: "):
        list(read_tables(tmp_path / "t.csv", most_cells))


@pytest.mark.parametrize(
    "text",
    [
        "a|1|2|3",
        "a|1|2|3|6",
        "a|10000|20000|30000",
        "a,b|1,2|3,4|4,6",
        "a,b,c,d|11,12,13,14|22,24,26,28|33,36,39,42",
        "a,b|0,0|0,0|0,0|0,0",
        "a,b|1,0|0,1|0,0|0,0|1,1",
        "a|1|-1|1|1|-1|1|-1|1|-1|1",
        "company,a,b|Shell,1,2|BP,3,5|Total,9,4",
        "rating,a,b|average,1.21,12|good,3.45,41|average,2.33,26.5",
        "name,a,b|x,1,2|y,3,4|,7,6",
        "a,b|1e999,1e-99999999999999999999|1e308,nan|1e308,1|1e308,1e-320",
    ],
)
def test_an_ordinary_row_is_data(text, tmp_path):
    (tmp_path / "t.csv").write_text(text.replace("|", "\n"))
    assert len(read_table(tmp_path / "t.csv").rows) == text.count("|")


@pytest.mark.parametrize("load", [datasets.load_iris, datasets.load_diabetes, datasets.load_digits])
def test_real_tables_have_totals_only_once_they_are_added(load, tmp_path):
    frame = load(as_frame=True).data
    for count in (3, 4, 5, 7, 12, 70):
        rows = frame[count : 2 * count].reset_index(drop=True)
        assert len(read_table(save(rows, tmp_path / "t.csv")).rows) == count
        with pytest.raises(pm.InputError, match=f"It is line {count + 2}"):
            read_table(save(pd.concat([rows, rows.sum().to_frame().T]), tmp_path / "t.csv"))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_others_hear_of_totals_but_not_of_their_values(suffix, tmp_path):
    save(pd.DataFrame({"pay": [5121, 6302, 7413, 18836]}), tmp_path / f"t{suffix}")
    with pytest.raises(pm.StorageError, match=r"It is (line 5|row [45]): '18836'") as error:
        FolderStorage(tmp_path).load("t")
    assert "ends in a row that seems to hold totals" in error.value.message
    assert not any(map(str.isdigit, error.value.message))


def test_a_query_says_that_the_last_row_is_data(tmp_path):
    save(frame := pd.DataFrame({"size": [2**power for power in range(12)]}), tmp_path / "t.csv")
    for storage in (FolderStorage(tmp_path), MemoryStorage({"t": frame})):
        with pytest.raises(pm.StorageError, match=r"if it is data, give the query .*last_row_is_data"):
            storage.load("t")
        loaded = storage.load("t", '{"select_columns": ["size"], "last_row_is_data": true}')
        np.testing.assert_array_equal(loaded, frame)
        with pytest.raises(pm.StorageError, match="A query must be"):
            storage.load("t", '{"last_row_is_data": "false"}')


def test_a_saved_array_may_end_in_its_sum(tmp_path):
    FolderStorage(tmp_path).save("t.csv", np.array(counts := [1203, 3411, 770, 5384]))
    assert FolderStorage(tmp_path).load("t")[:, 0].tolist() == counts


def test_a_long_standardized_table_has_no_totals():
    rows = np.random.default_rng(0).choice([-1.0, 1.0], (300_000, 10))
    rows[-1] = 0.1
    assert totals_in_frame(pd.DataFrame(rows - rows.mean(0))) is None
