"""Storage in a folder of plain .npy and .csv files, and of shares."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from moose_runtime.errors import ConfigurationError, InputError, StorageError
from moose_runtime.storage import shares
from moose_runtime.storage.base import selected_columns
from moose_runtime.storage.files import read_npy, replacing
from moose_runtime.storage.tables import read_table, write_table
from moose_runtime.values import Array

MODELS, STATE = ".models", ".state"  # the subfolders of deployed models and of records, which no key reaches

_SUFFIXES = (".npy", ".csv")


def file_names(key: str, suffixes: tuple[str, ...]) -> list[str]:
    return [key] if key.lower().endswith(suffixes) else [key + suffix for suffix in suffixes]


@contextmanager
def _privately(key: str) -> Iterator[None]:
    """For errors that may quote the file."""
    try:
        yield
    except InputError as error:
        message = f"{key!r} is not a table of numbers. Its owner sees why by loading it in a LocalMooseRuntime."
        raise StorageError(message, private=str(error)) from None


@contextmanager
def _saving(key: str, path: Path) -> Iterator[BinaryIO]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, 0o600) as file:
            yield file
    except OSError as error:
        raise StorageError(f"{key!r} cannot be saved: {error.strerror}.") from None


def _numbers(key: str, path: Path, columns: list[str] | None) -> Array:
    with _privately(key):
        table = read_table(path)
    for name in columns or ():
        table.position(name)
    with _privately(key):
        return table.numbers(columns)


class FolderStorage:
    """A key is a path inside the folder. One without a known suffix means KEY.npy, or failing that KEY.csv."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        if not isinstance(folder, str | os.PathLike):
            raise ConfigurationError(f"Storage is a dict of values or a folder's path, not {type(folder).__name__}.")
        self.folder = Path(folder).resolve()
        if not self.folder.is_dir():
            raise ConfigurationError(f"The storage folder {folder} does not exist.")

    def _is_open(self, path: Path) -> bool:
        return path.is_relative_to(self.folder) and path.relative_to(self.folder).parts[:1] not in [(MODELS,), (STATE,)]

    def _paths(self, key: str, suffixes: tuple[str, ...] = _SUFFIXES) -> list[Path]:
        if key and "\0" not in key:
            paths = [Path(os.path.realpath(self.folder / name)) for name in file_names(key, suffixes)]
            if all(self._is_open(path) for path in paths):
                return paths
        raise StorageError(f"The key {key!r} does not name a file inside the storage folder.")

    def load(self, key: str, query: str = "") -> Any:
        columns = None if query == shares.QUERY else selected_columns(query)
        try:
            if query == shares.QUERY:
                [share] = self._paths(key, (shares.SUFFIX,))
                if not share.is_file():
                    raise StorageError(f"There is no stored secret {key!r}.")
                return shares.read_share(share)
            path = next((path for path in self._paths(key) if path.is_file()), None)
            if path is None:
                raise StorageError(f"There is no stored value {key!r}.")
            if path.suffix.lower() == ".csv":
                return _numbers(key, path, columns)
            if columns is not None:
                raise StorageError(f"{key!r} is a .npy file, which has no named columns.")
            array = read_npy(path)
        except OSError as error:
            raise StorageError(f"{key!r} cannot be read: {error.strerror}.") from None
        except InputError as error:  # about a column's name or the kind of file, and not about the values
            raise StorageError(error.message) from None
        return array.item() if array.dtype.kind == "U" and array.ndim == 0 else array

    def save(self, key: str, value: Any) -> None:
        if isinstance(value, shares.Share):
            with _saving(key, *self._paths(key, (shares.SUFFIX,))) as file:
                return shares.write_share(file, value)
        path, array = self._paths(key)[0], np.asarray(value)
        is_table = path.suffix.lower() == ".csv"
        if is_table and (array.ndim not in (1, 2) or array.dtype.kind == "U"):
            raise StorageError(f"Only numbers with one or two axes can be saved as {key!r}; use .npy.")
        with _saving(key, path) as file:
            if not is_table:
                return np.save(file, array, allow_pickle=False)
            columns = np.atleast_2d(array.T).astype(np.uint8 if array.dtype == bool else array.dtype)
            return write_table(file, {f"column_{index}": column for index, column in enumerate(columns)})
