"""These are the kinds of file that hold a table. Each gives its rows as cells of text, and leaves their sense open."""

from __future__ import annotations

from contextlib import AbstractContextManager
from pathlib import Path

from moose_runtime.storage.tables.delimited import open_csv, open_gzip
from moose_runtime.storage.tables.parquet import open_parquet
from moose_runtime.storage.tables.sheet import Sheet
from moose_runtime.storage.tables.workbook import open_workbook

SUFFIXES = (".csv", ".csv.gz", ".parquet", ".xlsx")

_OPENERS = {".gz": open_gzip, ".parquet": open_parquet, ".xlsx": open_workbook}


def open_sheet(path: Path) -> AbstractContextManager[Sheet]:
    """Open a file by its suffix. One that is not known is taken for CSV."""
    return _OPENERS.get(path.suffix.lower(), open_csv)(path)
