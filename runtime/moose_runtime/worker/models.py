"""The worker's answer to a request about deployed models."""

from __future__ import annotations

import logging

from moose_runtime.errors import ProgramError
from moose_runtime.protos.worker_pb2 import ModelReply, ModelRequest
from moose_runtime.storage.models import Entry, ModelStore

log = logging.getLogger("moose")


def answer(store: ModelStore, request: ModelRequest) -> ModelReply:
    name, version, reply = request.model.name, request.model.version, ModelReply()
    match request.WhichOneof("kind"):
        case "list":
            for each in [name] if name else store.names():
                history = [ModelReply.Entry(**entry._asdict()) for entry in store.history(each)]
                reply.models.add(name=each, history=history, versions=store.versions(each))
        case "read":
            reply.data = store.read(name, version, request.read.file, request.read.offset)
        case "append":
            store.append(name, version, request.append.file, request.append.offset, request.append.data)
        case "activate":
            store.activate(name, Entry(request.activate, version))
            log.info("model %s: activated version %s", name, version[:8])
        case "remove":
            store.remove(name, version)
            log.info("model %s: removed %s", name, version[:8] or "all versions")
        case _:
            raise ProgramError("The request asks for nothing that this release knows.")
    return reply
