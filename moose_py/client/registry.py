"""The deployed models, as three workers agree on them.

Each worker keeps a history of activations for a model. The live version is that of the latest entry in all three, so
a deploy or a rollback takes effect when the last worker records it, and one that is interrupted takes none.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Any, Literal

from moose_py.client.remote import GrpcMooseRuntime
from moose_py.errors import ModelError
from moose_runtime.errors import MooseError, StorageError
from moose_runtime.protos import worker_pb2 as pb
from moose_runtime.storage.models import MANIFEST, MOST_FILE_BYTES, PIECE_BYTES, Entry, check_name

State = Literal["live", "kept", "incomplete"]


def _states(copies: Sequence[pb.ModelReply.Model]) -> dict[str, State]:
    histories = [{Entry(each.number, each.version) for each in copy.history} for copy in copies]
    agreed = sorted(set.intersection(*histories))
    states: dict[str, State] = {entry.version: "kept" for entry in agreed}
    states.update({entry.version: "live" for entry in agreed[-1:]})
    return states | {version: "incomplete" for copy in copies for version in copy.versions if version not in states}


class Registry:
    def __init__(self, runtime: GrpcMooseRuntime, parties: Sequence[str]) -> None:
        self.runtime, self.parties = runtime, parties

    def _ask(self, host: str, name: str, version: str = "", **kind: Any) -> pb.ModelReply:
        request = pb.ModelRequest(host=host, model=pb.ModelVersion(name=name, version=version), **kind)
        return self.runtime.ask_about_models(request)

    def _copies(self, name: str) -> dict[str, list[pb.ModelReply.Model]]:
        replies = [{each.name: each for each in self._ask(host, name, list={}).models} for host in self.parties]
        names = sorted({each for reply in replies for each in reply})
        return {each: [reply.get(each, pb.ModelReply.Model()) for reply in replies] for each in names}

    def survey(self, name: str = "") -> dict[str, dict[str, State]]:
        """By model, its versions in the order of their deploys."""
        return {each: _states(copies) for each, copies in self._copies(name and check_name(name)).items()}

    def _versions(self, name: str) -> dict[str, State]:
        if not (states := self.survey(check_name(name)).get(name)):
            raise ModelError(f"No model is deployed as {name!r}. `moose models` lists those that are.")
        return states

    def live(self, name: str) -> str:
        if not (found := [version for version, state in self._versions(name).items() if state == "live"]):
            raise ModelError(f"The workers agree on no version of {name!r}. Deploy it again.")
        return found[0]

    def _read(self, host: str, name: str, version: str, file: str, digest: str) -> bytes:
        pieces: list[bytes] = []
        while not pieces or (len(pieces[-1]) == PIECE_BYTES and len(pieces) * PIECE_BYTES <= MOST_FILE_BYTES):
            pieces.append(self._ask(host, name, version, read={"file": file, "offset": len(pieces) * PIECE_BYTES}).data)
        if sha256(data := b"".join(pieces)).hexdigest() != digest:
            raise StorageError(f"Its {file} of {name!r} is not the one that the workers agreed on.", party=host)
        return data

    def manifest(self, name: str, version: str) -> bytes:
        [data] = {self._read(host, name, version, MANIFEST, version) for host in self.parties}
        return data

    def file(self, name: str, version: str, file: str, digest: str) -> bytes:
        return self._read(self.parties[0], name, version, file, digest)

    def upload(self, name: str, version: str, file: str, data: bytes) -> None:
        for host in self.parties:
            for offset in range(0, len(data), PIECE_BYTES):
                piece = {"file": file, "offset": offset, "data": data[offset : offset + PIECE_BYTES]}
                self._ask(host, name, version, append=piece)

    def activate(self, name: str, version: str) -> None:
        """Only for a version that all three workers have whole."""
        numbers = [entry.number for copy in self._copies(name).get(name, ()) for entry in copy.history]
        for host in self.parties:
            self._ask(host, name, version, activate=max(numbers, default=0) + 1)

    def discard(self, name: str, version: str) -> None:
        """At as many workers as can be reached."""
        for host in self.parties:
            with suppress(MooseError):
                self._ask(host, name, version, remove={})

    def _named(self, name: str, prefix: str) -> tuple[str, State]:
        found = [each for each in self._versions(name).items() if prefix and each[0].startswith(prefix)]
        if len(found) != 1:
            raise ModelError(f"{name!r} has {len(found) or 'no'} versions that start with {prefix!r}.")
        return found[0]

    def rollback(self, name: str, prefix: str | None) -> str:
        if prefix is None:
            states = self._versions(name)
            if "live" not in states.values() or not (position := list(states.values()).index("live")):
                raise ModelError(f"{name!r} has no earlier version.")
            prefix = list(states)[position - 1]
        version, state = self._named(name, prefix)
        if state == "incomplete":
            raise ModelError(f"The deploy of version {version[:8]} of {name!r} did not finish.")
        self.activate(name, version)
        return version

    def remove(self, name: str, prefix: str | None) -> None:
        states, version = self._versions(name), "" if prefix is None else self._named(name, prefix)[0]
        if states.get(version) == "live":
            raise ModelError(f"Version {version[:8]} of {name!r} is live. Roll back first, or remove the whole model.")
        for host in self.parties:
            self._ask(host, name, version, remove={})
