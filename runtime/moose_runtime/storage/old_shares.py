"""This module finds the shares that earlier releases saved, and records the party's order to refresh them.

Those releases did not re-randomise a secret as they saved it, so the two parts in the file of the party that supplied
it add up to it. A refresh takes all three players, and `moose upgrade` runs while their workers are down. So it leaves
an empty file, `.state/refresh`, which the worker deletes once no such share is left.
"""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from moose_runtime.durable import sync_folders
from moose_runtime.errors import StorageError
from moose_runtime.protos.storage_pb2 import StoredItem
from moose_runtime.storage.faults import failing_as
from moose_runtime.storage.folder import FolderStorage
from moose_runtime.storage.keys import STATE
from moose_runtime.storage.models.store import ModelStore


def find(storage: FolderStorage) -> list[StoredItem]:
    """List the secrets and weights whose shares need a refresh. A damaged share is left to a repair."""
    items = []
    for model, version, store in [("", "", storage.shares), *ModelStore(storage).share_stores()]:
        for key in sorted(store.stored_keys()):
            with suppress(StorageError):
                if (share := store.read(key).current) and share.needs_refresh:
                    items.append(StoredItem(model=model, version=version, key=key))
    return items


def order_file(storage: FolderStorage) -> Path:
    """Return the file whose presence orders the worker to refresh old shares."""
    return storage.folder / STATE / "refresh"


def order_refresh(storage: FolderStorage) -> None:
    """Have the worker refresh the old shares when it next runs."""
    path = order_file(storage)
    with failing_as(f"{path} cannot be written", "Run `moose refresh` instead."):
        path.parent.mkdir(0o700, exist_ok=True)
        path.touch()
        sync_folders(storage.folder, path)
