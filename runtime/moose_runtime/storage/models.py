"""One worker's part of the deployed models.

A version is a folder of shares and public files, named by the SHA-256 of its manifest. It can be written until it
enters the model's history, and read from then on. Callers use the latest entry that all three histories have.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from moose_runtime.errors import InputError, RefusedError, StorageError
from moose_runtime.storage import shares
from moose_runtime.storage.files import replacing, sync
from moose_runtime.storage.folder import MODELS, FolderStorage

FORMAT_VERSION = 1
MANIFEST = "manifest"
PIECE_BYTES = 1 << 20
MOST_FILE_BYTES = 1 << 30

NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,63}", re.ASCII)
_VERSION = re.compile(r"[0-9a-f]{64}")
_FILE = re.compile(r"[a-z0-9-]{1,32}")  # with no dot, so that it names no share


class Entry(NamedTuple):
    """A deploy or a rollback. Two at once may take the same number, and then the versions order them."""

    number: int
    version: str


def check_name(name: str) -> str:
    if not isinstance(name, str) or not NAME.fullmatch(name):
        raise InputError(
            f"A model's name is a letter or digit, and then up to 63 of those or of _ . -; not {name!r:.80}."
        )
    return name


class VersionStorage:
    """All that a run for a model can reach."""

    def __init__(self, store: ModelStore, name: str, version: str) -> None:
        self._store, self._where = store, (name, version)
        self._folder, self.sealed = FolderStorage(store.folder(name, version)), store.is_sealed(name, version)

    def load(self, key: str, query: str = "") -> Any:
        if query != shares.QUERY or not self.sealed:
            raise RefusedError("A run for a model can load only the shares of a complete deployment.")
        return self._folder.load(key, query)

    def save(self, key: str, value: Any) -> None:
        with self._store.lock:
            if not isinstance(value, shares.Share) or self._store.is_sealed(*self._where):
                raise RefusedError("A run for a model can save only shares, and only while it is being deployed.")
            self._store.folder(*self._where)
            self._folder.save(key, value)


class ModelStore:
    def __init__(self, storage: FolderStorage) -> None:
        self._root = storage.folder / MODELS
        self.lock = threading.Lock()  # held for every change

    @contextmanager
    def _changing(self, name: str) -> Iterator[None]:
        try:
            with self.lock:
                yield
        except OSError as error:
            raise StorageError(f"The model {name!r} cannot be changed: {error.strerror}.") from None

    def _path(self, name: str, version: str, file: str = MANIFEST) -> Path:
        if not (_VERSION.fullmatch(version) and _FILE.fullmatch(file)):
            raise InputError("The request names no valid version or file of a model.")
        return self._root / check_name(name) / version / file

    def folder(self, name: str, version: str) -> Path:
        if not (manifest := self._path(name, version)).is_file():
            raise StorageError(f"There is no version {version[:8]} of the model {name!r}.")
        return manifest.parent

    def names(self) -> list[str]:
        return sorted(path.name for path in self._root.glob("*/") if NAME.fullmatch(path.name))

    def versions(self, name: str) -> list[str]:
        """Also those whose deploy has not finished."""
        return sorted(each.name for each in (self._root / check_name(name)).glob("*/") if _VERSION.fullmatch(each.name))

    def history(self, name: str) -> list[Entry]:
        try:
            fields = json.loads((self._root / check_name(name) / "history.json").read_bytes())
            entries = [Entry(*each) for each in fields["entries"]]
            valid = (isinstance(number, int) and 0 <= number < 2**63 and _VERSION.fullmatch(v) for number, v in entries)
            if fields["version"] == FORMAT_VERSION and all(valid):
                return entries
        except FileNotFoundError:
            return []
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            pass
        fault = f"damaged, or not in format version {FORMAT_VERSION}"
        raise StorageError(f"The history of {name!r} is {fault}. Restore it, or remove the model and deploy again.")

    def _record(self, name: str, entries: list[Entry]) -> None:
        with replacing(self._root / name / "history.json") as file:
            file.write(json.dumps({"version": FORMAT_VERSION, "entries": entries}).encode())
        sync(self._root / name, self._root, self._root.parent)

    def is_sealed(self, name: str, version: str) -> bool:
        return any(entry.version == version for entry in self.history(name))

    def storage(self, name: str, version: str) -> VersionStorage:
        return VersionStorage(self, name, version)

    def read(self, name: str, version: str, file: str, offset: int) -> bytes:
        try:
            with open(self._path(name, version, file), "rb") as source:
                return os.pread(source.fileno(), PIECE_BYTES, min(offset, MOST_FILE_BYTES))
        except OSError as error:
            raise StorageError(f"Version {version[:8]} of {name!r} cannot be read: {error.strerror}.") from None

    def append(self, name: str, version: str, file: str, offset: int, data: bytes) -> None:
        """The manifest comes first, so that a version which is removed on the way cannot be completed."""
        path = self._path(name, version, file)
        if offset + len(data) > MOST_FILE_BYTES:
            raise RefusedError(f"A model's public file has at most {MOST_FILE_BYTES} bytes.")
        with self._changing(name):
            if self.is_sealed(name, version):
                raise RefusedError("A deployed version cannot be changed.")
            if file == MANIFEST and not offset:
                path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with open(path, "ab") as target:
                if target.tell() != offset:
                    raise InputError("The pieces of a model's file came out of order.")
                target.write(data)

    def activate(self, name: str, entry: Entry) -> None:
        with self._changing(name):
            folder = self.folder(name, entry.version)
            if sha256((folder / MANIFEST).read_bytes()).hexdigest() != entry.version or entry.number >= 2**63:
                raise StorageError(f"The manifest of {name!r} does not match its version.")
            sync(*(path for path in folder.iterdir() if not path.suffix), folder)
            self._record(name, sorted({*self.history(name), entry}))

    def remove(self, name: str, version: str, latest: int) -> None:
        """One version, or else the whole model. The history goes first, so that no caller picks what is half gone."""
        folder = self._path(name, version).parent if version else self._root / check_name(name)
        with self._changing(name):
            if version and any(each.number > latest for each in self.history(name)):
                raise StorageError(f"The model {name!r} has just been changed by someone else. Look again.")
            if (self._root / name).is_dir():
                self._record(name, [each for each in self.history(name) if each.version != version] if version else [])
                if not set(self.versions(name)) - {version}:
                    folder = self._root / name
                if folder.is_dir():
                    shutil.rmtree(folder)
