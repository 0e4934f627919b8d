"""Answers requests about what a worker stores. A caller hears only of what the policy lets it use."""

from __future__ import annotations

from collections.abc import Iterator

from moose_runtime.errors import ProgramError, StorageError
from moose_runtime.protos.storage_pb2 import StoredItem
from moose_runtime.protos.worker_pb2 import InventoryReply, InventoryRequest
from moose_runtime.worker.party import Party
from moose_runtime.worker.policy import Rights

_MOST_LISTED_BYTES = 1 << 20


def _stored_items(party: Party) -> Iterator[tuple[str, str, str]]:
    """Yield the model, the version and the key of each item, as far as it has them."""
    yield from (("", "", key) for key in party.storage.shares.stored_keys())
    if party.folder:
        yield from ((name, "", "") for name in party.models.names())
        for name, version, store in party.models.share_stores():
            yield from ((name, version, key) for key in store.stored_keys())


def _may_know(party: Party, rights: Rights, model: str, key: str) -> bool:
    """Say whether a caller may learn of an item. One that may repair shares may learn of them all."""
    if rights.repair:
        return True
    if model:
        return rights.sees(model)
    return rights.allows("load", key, party.folder) or rights.allows("save", key, party.folder)


def _listing(party: Party, rights: Rights, after: StoredItem) -> Iterator[StoredItem]:
    """Yield in order the items past `after` that the caller may know of, until they fill one reply."""
    room = _MOST_LISTED_BYTES
    for model, version, key in sorted(_stored_items(party)):
        if (model, version, key) > (after.model, after.version, after.key) and _may_know(party, rights, model, key):
            item = StoredItem(model=model, version=version, key=key)
            yield item
            room -= item.ByteSize()
            if room < 0:
                return


def _state(party: Party, rights: Rights, item: StoredItem) -> InventoryReply.State:
    """Check the files of a secret, or without a key of a model. A caller that may not know of it is told nothing."""
    state = InventoryReply.State()
    if not _may_know(party, rights, item.model, item.key):
        return state
    if not item.key:
        if party.folder:
            state.model.CopyFrom(party.models.copy_of(item.model, check_files=True))
            versions = party.models.sealed_versions(item.model)
            state.old_versions.extend(each for each in versions if party.models.has_old_manifest(item.model, each))
        state.model.name = item.model
        return state
    state.secret.key = item.key
    if store := party.shares_of(item):
        try:
            stored = store.read(item.key, recheck=True)
        except StorageError as error:
            return InventoryReply.State(error=error.message)
        state.secret.CopyFrom(stored.holding(item.key, party.name))
        if rights.repair and (share := stored.current):
            state.type.CopyFrom(share.type)
    return state


def answer(party: Party, rights: Rights, request: InventoryRequest) -> InventoryReply:
    """List the stored items, or check those that the request names."""
    match request.WhichOneof("kind"):
        case "list_after":
            return InventoryReply(items=_listing(party, rights, request.list_after), may_repair=rights.repair)
        case "check":
            return InventoryReply(states=[_state(party, rights, item) for item in request.check.items])
    raise ProgramError("The request asks for nothing that this release knows.")
