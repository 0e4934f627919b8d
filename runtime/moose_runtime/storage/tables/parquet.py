"""This module reads Parquet files through pyarrow."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from moose_runtime.storage.tables.sheet import Row, Sheet, as_damage, check_unpacked, from_extra

_ROWS_AT_ONCE = 128  # few, since each may repeat a long value that the file stores once
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")  # as pandas stores it


def _text(value: object) -> str:
    if isinstance(value, bytes):  # as older writers store text
        return value.decode(errors="backslashreplace")
    return "" if value is None else str(value)


def _cells(arrow: Any, column: Any) -> list[str]:
    """Return the values of an Arrow column as text."""
    if arrow.types.is_dictionary(column.type):  # a long value that many rows share is then in memory once
        used = column.indices.drop_null().unique()
        words = dict(zip(used.to_pylist(), _cells(arrow, column.dictionary.take(used)), strict=True))
        return [words.get(index, "") for index in column.indices.to_pylist()]
    if arrow.types.is_temporal(column.type):  # Python's own dates hold no nanoseconds
        column = column.cast(arrow.string())
    return list(map(_text, column.to_pylist()))


def _rows(arrow: Any, file: Any, fields: list[Any], path: Path) -> Iterator[Row]:
    """Yield the rows. A column of lists or records is not unpacked: its cells name its type, which is no number."""
    flat = dict.fromkeys(field.name for field in fields if not arrow.types.is_nested(field.type))
    line = size = 0
    with as_damage(path, "Parquet"):
        for batch in file.iter_batches(_ROWS_AT_ONCE, columns=list(flat), use_threads=False):
            size += sum(column.nbytes for column in batch.columns if not arrow.types.is_dictionary(column.type))
            check_unpacked(path, size)
            columns = [
                _cells(arrow, batch[field.name]) if field.name in flat else [str(field.type)] * len(batch)
                for field in fields
            ]
            for cells in zip(*columns, strict=True):
                line += 1
                yield Row(line, list(cells))


@contextmanager
def open_parquet(path: Path) -> Iterator[Sheet]:
    """Open a Parquet file. The index of a pandas data frame comes first, as it does in CSV."""
    arrow, parquet = from_extra("pyarrow", path), from_extra("pyarrow.parquet", path)
    with open(path, "rb") as raw:
        with as_damage(path, "Parquet"):
            file = parquet.ParquetFile(raw)
            metadata = file.metadata
            groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
            count = sum(group.num_rows for group in groups)
            check_unpacked(path, sum(group.total_byte_size for group in groups), count * metadata.num_columns)
            frame = file.schema_arrow.pandas_metadata or {}
            index = frame.get("index_columns", [])
            categoricals = {
                column["field_name"] for column in frame.get("columns", ()) if column["pandas_type"] == "categorical"
            }
            fields = sorted(file.schema_arrow, key=lambda field: field.name not in index)
        # An unnamed index is kept only as the first column, where it has an empty name, as in CSV.
        fields = fields[:1] + [field for field in fields[1:] if not _UNNAMED_INDEX.fullmatch(field.name)]
        names = ["" if _UNNAMED_INDEX.fullmatch(field.name) else field.name for field in fields]
        yield Sheet(
            lambda: _rows(arrow, file, fields, path),
            lambda row: row.line / count,
            "row",
            names=names,
            categoricals=categoricals,
        )
