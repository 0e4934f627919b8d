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
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from moose_runtime.errors import InputError, RefusedError, StorageError, SupersededError
from moose_runtime.storage import shares
from moose_runtime.storage.files import replacing, sync
from moose_runtime.storage.folder import MODELS, FolderStorage, file_names

FORMAT_VERSION = 1
MANIFEST = "manifest"
PIECE_BYTES = 1 << 20
MOST_FILE_BYTES = 1 << 30

_HISTORY = "history.json"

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


@lru_cache(256)
def _entries(data: bytes) -> tuple[Entry, ...]:
    """Every run reads its model's history, and parses it only if the bytes are new."""
    fields = json.loads(data)
    entries = tuple(Entry(*each) for each in fields["entries"])
    valid = (isinstance(number, int) and 0 <= number < 2**63 and _VERSION.fullmatch(v) for number, v in entries)
    if fields["version"] != FORMAT_VERSION or not all(valid):
        raise ValueError
    return entries


@lru_cache(1024)  # so at most 64 MiB
def _small_share(folder: str, key: str, *file_identity: int) -> Any:
    """Only of a deployed version. A file that runs may save could be replaced twice within one tick of its clock."""
    return FolderStorage(folder).load(key, shares.QUERY)


class VersionStorage:
    """All that a run for a model can reach."""

    def __init__(self, store: ModelStore, name: str, version: str, sealed: bool) -> None:
        self._store, self._where = store, (name, version)
        self._folder, self.sealed = store.folder(name, version), sealed
        self._loaded: dict[str, Any] = {}  # since a run asks for a share's tag, and then for each part

    def load(self, key: str, query: str = "") -> Any:
        if query != shares.QUERY or not self.sealed:
            raise RefusedError("A run for a model can load only the shares of a complete deployment.")
        if key not in self._loaded:
            if (identity := self._if_small(key)) is None:
                return FolderStorage(self._folder).load(key, query)
            self._loaded[key] = _small_share(self._folder, key, *identity)
        return self._loaded[key]

    def _if_small(self, key: str) -> tuple[int, ...] | None:
        """What changes with a share's file. A large one is not kept, since its mapping holds a descriptor."""
        try:
            status = os.stat(f"{self._folder}/{file_names(key, (shares.SUFFIX,))[0]}")
        except (OSError, ValueError):
            return None
        return (status.st_ino, status.st_size, status.st_ctime_ns) if status.st_size <= shares.SMALL_BYTES else None

    def save(self, key: str, value: Any) -> None:
        with self._store.lock:
            if not isinstance(value, shares.Share) or self._store.is_sealed(*self._where):
                raise RefusedError("A run for a model can save only shares, and only while it is being deployed.")
            FolderStorage(self._store.folder(*self._where)).save(key, value)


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

    def _path(self, name: str, version: str, file: str = MANIFEST) -> str:
        """As text, since every run needs it, and making a `Path` takes longer than a look at the file."""
        if not (_VERSION.fullmatch(version) and _FILE.fullmatch(file)):
            raise InputError("The request names no valid version or file of a model.")
        return f"{self._root}/{check_name(name)}/{version}/{file}"

    def folder(self, name: str, version: str) -> str:
        if not os.path.isfile(manifest := self._path(name, version)):
            raise StorageError(f"There is no version {version[:8]} of the model {name!r}.")
        return os.path.dirname(manifest)

    def names(self) -> list[str]:
        return sorted(path.name for path in self._root.glob("*/") if NAME.fullmatch(path.name))

    def versions(self, name: str) -> list[str]:
        """Also those whose deploy has not finished."""
        return sorted(each.name for each in (self._root / check_name(name)).glob("*/") if _VERSION.fullmatch(each.name))

    def history(self, name: str) -> tuple[Entry, ...]:
        try:
            with open(f"{self._root}/{check_name(name)}/{_HISTORY}", "rb", buffering=0) as file:
                return _entries(file.read())
        except FileNotFoundError:
            return ()
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            pass
        fault = f"damaged, or not in format version {FORMAT_VERSION}"
        raise StorageError(f"The history of {name!r} is {fault}. Restore it, or remove the model and deploy again.")

    def _record(self, name: str, entries: list[Entry]) -> None:
        with replacing(self._root / name / _HISTORY) as file:
            file.write(json.dumps({"version": FORMAT_VERSION, "entries": entries}).encode())
        sync(self._root / name, self._root, self._root.parent)

    def is_sealed(self, name: str, version: str) -> bool:
        return any(entry.version == version for entry in self.history(name))

    def storage(self, name: str, version: str, latest: int = 0) -> VersionStorage:
        """With `latest`, only if the history ends with the version under that number."""
        if latest and max(self.history(name), default=None) != (latest, version):
            raise SupersededError(f"Version {version[:8]} is not the latest of the model {name!r}.")
        return VersionStorage(self, name, version, sealed=bool(latest) or self.is_sealed(name, version))

    def read(self, name: str, version: str, file: str, offset: int) -> bytes:
        try:
            with open(self._path(name, version, file), "rb") as source:
                return os.pread(source.fileno(), PIECE_BYTES, min(offset, MOST_FILE_BYTES))
        except OSError as error:
            raise StorageError(f"Version {version[:8]} of {name!r} cannot be read: {error.strerror}.") from None

    def append(self, name: str, version: str, file: str, offset: int, data: bytes) -> None:
        """The manifest comes first, so that a version which is removed on the way cannot be completed."""
        path = Path(self._path(name, version, file))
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
            folder = Path(self.folder(name, entry.version))
            if sha256((folder / MANIFEST).read_bytes()).hexdigest() != entry.version or entry.number >= 2**63:
                raise StorageError(f"The manifest of {name!r} does not match its version.")
            sync(*(path for path in folder.iterdir() if not path.suffix), folder)
            self._record(name, sorted({*self.history(name), entry}))

    def remove(self, name: str, version: str, latest: int) -> None:
        """One version, or else the whole model. The history goes first, so that no caller picks what is half gone."""
        folder = Path(self._path(name, version)).parent if version else self._root / check_name(name)
        with self._changing(name):
            if version and any(each.number > latest for each in self.history(name)):
                raise StorageError(f"The model {name!r} has just been changed by someone else. Look again.")
            if (self._root / name).is_dir():
                self._record(name, [each for each in self.history(name) if each.version != version] if version else [])
                if not set(self.versions(name)) - {version}:
                    folder = self._root / name
                if folder.is_dir():
                    shutil.rmtree(folder)
            _small_share.cache_clear()
