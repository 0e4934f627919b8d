"""The worker's answer to a request about deployed models."""

from __future__ import annotations

from contextlib import suppress

from moose_runtime.errors import ProgramError, StorageError
from moose_runtime.protos.worker_pb2 import ModelReply, ModelRequest
from moose_runtime.storage.models import Entry, ModelStore
from moose_runtime.worker.party import Party
from moose_runtime.worker.policy import Rights


def _listed(store: ModelStore, name: str) -> ModelReply.Model:
    """A damaged history counts as empty, so that the model can still be listed and removed."""
    model = ModelReply.Model(name=name, versions=store.versions(name))
    with suppress(StorageError):
        model.history.extend(ModelReply.Entry(**entry._asdict()) for entry in store.history(name))
    return model


def answer(party: Party, rights: Rights, request: ModelRequest) -> ModelReply:
    store, name, version, kind = party.models, request.model.name, request.model.version, request.WhichOneof("kind")
    if name or kind != "list":
        (rights.check_sees if kind in ("list", "read") else rights.check_deploy)(name)
    if kind in ("activate", "remove"):
        about = {"identity": rights.identity, "model": name[:64], "model_version": version[:64]}
        party.audit.record(f"model {kind}", vital=True, **about)
    match kind:
        case "list":
            return ModelReply(
                models=[_listed(store, each) for each in ([name] if name else store.names()) if rights.sees(each)]
            )
        case "read":
            return ModelReply(data=store.read(name, version, request.read.file, request.read.offset))
        case "approved":
            unapproved = [digest for digest in request.approved.digests if (digest.hex(), name) not in rights.approved]
            return ModelReply(needs_approvals=rights.programs != "any", unapproved=unapproved)
        case "append":
            store.append(name, version, request.append.file, request.append.offset, request.append.data)
        case "activate":
            store.activate(name, Entry(request.activate, version))
        case "remove":
            store.remove(name, version, request.remove)
        case _:
            raise ProgramError("The request asks for nothing that this release knows.")
    return ModelReply()
