"""This storage is a folder of plain .npy files, of tables, and of shares."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from moose_runtime.durable import check_permission, check_place, replacing, sync_folders
from moose_runtime.errors import ConfigurationError, InputError, StorageError
from moose_runtime.storage.base import AS_DATA, SHARE_QUERY, TableQuery, read_query
from moose_runtime.storage.faults import failing_as
from moose_runtime.storage.keys import paths_of
from moose_runtime.storage.numpy_files import read_npy
from moose_runtime.storage.shares.folder import FolderShares
from moose_runtime.storage.tables import formats
from moose_runtime.storage.tables.files import CELLS_AT_ONCE, read_tables, saved_names, write_table
from moose_runtime.storage.tables.sheet import TableError
from moose_runtime.storage.tables.table import Table, concatenated
from moose_runtime.values import Array, Layout

_SAVED_SUFFIXES = (".npy", ".csv")


@contextmanager
def _privately(key: str) -> Iterator[None]:
    """Turn an error that may quote a table's cells into one that shows them only to the table's owner."""
    try:
        yield
    except TableError as error:
        raise StorageError(error.message, private=error.private) from None
    except InputError as error:
        message = f"{key!r} is not a table of numbers. Its owner sees why by loading it in a LocalMooseRuntime."
        raise StorageError(message, private=str(error)) from None


def _is_csv(path: Path) -> bool:
    return path.suffix.lower() == ".csv"


def _write_csv(file: BinaryIO, array: Array) -> None:
    """Write a vector as one column of a table, or a matrix as several. Booleans become 0 and 1."""
    columns = np.atleast_2d(array.T).astype(np.uint8 if array.dtype == bool else array.dtype)
    write_table(file, dict(zip(saved_names(len(columns)), columns, strict=True)))


def _check_columns(table: Table, columns: list[str]) -> None:
    """Raise an error that names every column that the table lacks, and not only the first."""
    faults = []
    for name in columns:
        try:
            table.position(name)
        except InputError as error:
            faults.append(error.message)
    if faults:
        raise InputError(" ".join(faults))


def _load_table(key: str, path: Path, query: TableQuery) -> Array:
    """Read the columns that the query asks for as a matrix.

    Anyone may learn that a column is missing or that there are several sheets, so `_privately` leaves those out.
    """
    tables, pieces = read_tables(path, CELLS_AT_ONCE, last_row_is_data=query.last_row_is_data, as_data=AS_DATA), []
    while True:
        with _privately(key):
            table = next(tables)
        if len(table.sheet.titles) > 1:
            raise StorageError(f"{key!r} has several sheets with a table. Delete or hide all but one.")
        _check_columns(table, query.columns or [])
        with _privately(key):
            pieces.append(table.numbers(query.columns))
        if table.is_last:
            return concatenated(pieces)


class FolderStorage:
    """A key is a path inside the folder. One without a known suffix means KEY.npy, or failing that a table."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        if not isinstance(folder, str | os.PathLike):
            raise ConfigurationError(f"Storage is a dict of values or a folder's path, not {type(folder).__name__}.")
        self.folder = Path(folder).resolve()
        if not self.folder.is_dir():
            raise ConfigurationError(f"The storage folder {folder} does not exist.")
        self.shares = FolderShares(self.folder)

    def _find(self, key: str) -> Path:
        """Return the key's file. What `save` writes for the key comes first."""
        for suffixes in (_SAVED_SUFFIXES, formats.SUFFIXES):
            for path in paths_of(self.folder, key, suffixes):
                if path.is_file():
                    return path
        kinds = ", ".join((".npy", *formats.SUFFIXES))
        raise StorageError(f"There is no stored value {key!r}. The files that can be loaded end in {kinds}.")

    def load(self, key: str, query: str = "") -> Any:
        """Read the share, the table or the .npy file that `key` names."""
        if query == SHARE_QUERY:
            return self.shares.load(key)
        wanted = read_query(query)
        try:
            path = self._find(key)
            if path.name.lower().endswith(formats.SUFFIXES):
                return _load_table(key, path, wanted)
            if wanted.columns is not None:
                raise StorageError(f"{key!r} is a .npy file, which has no named columns.")
            array = read_npy(path)
        except OSError as error:
            raise StorageError(f"{key!r} cannot be read: {error.strerror}.") from None
        except InputError as error:  # about a column's name or the kind of file, and not about the values
            raise StorageError(error.message) from None
        # `save` stores a string as an array of text with no axes.
        return array.item() if array.dtype.kind == "U" and array.ndim == 0 else array

    def _destination(self, key: str, axes: int, is_text: bool) -> Path:
        """Return the file that a value would be saved in, or raise the reason why it cannot be."""
        path = paths_of(self.folder, key, _SAVED_SUFFIXES)[0]
        if _is_csv(path) and (axes not in (1, 2) or is_text):
            raise StorageError(f"Only numbers with one or two axes can be saved as {key!r}; use .npy.")
        with failing_as(f"{key!r} cannot be saved"):
            check_place(path)
        return path

    def check_save(self, key: str, layout: Layout) -> None:
        path = self._destination(key, len(layout.shape), layout.dtype == "text")
        with failing_as(f"{key!r} cannot be saved"):
            check_permission(path)

    def save(self, key: str, value: Any) -> None:
        array = np.asarray(value)
        path = self._destination(key, array.ndim, array.dtype.kind == "U")
        with failing_as(f"{key!r} cannot be saved"):
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path, 0o600) as file:
                if _is_csv(path):
                    _write_csv(file, array)
                else:
                    np.save(file, array, allow_pickle=False)
            sync_folders(self.folder, path.parent)
