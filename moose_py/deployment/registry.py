"""The deployed models, as three workers agree on them.

Each worker keeps a history of activations for a model. The live version is that of the latest entry which has taken
effect (moose_runtime/storage/history.py), so an interrupted deploy or rollback leaves the old version or the new.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Any, Literal

from moose_py.client.remote import GrpcMooseRuntime
from moose_py.errors import ModelError
from moose_runtime.errors import BusyError, MooseError
from moose_runtime.protos import worker_pb2 as pb
from moose_runtime.storage.agreement import StorageFault, repairable
from moose_runtime.storage.history import checksum, effective_entries, history_faults, history_of
from moose_runtime.storage.models import MANIFEST, MOST_FILE_BYTES, PIECE_BYTES, check_name

State = Literal["live", "kept", "incomplete"]
Worker = tuple[GrpcMooseRuntime, str]  # a lane and a host

_MOST_READINGS = 100
_ANY_NUMBER = 1 << 63


def _states(copies: Sequence[pb.ModelReply.Model], has_live: bool = True) -> dict[str, State]:
    agreed = sorted(effective_entries(copies))
    states: dict[str, State] = {entry.version: "kept" for entry in agreed}
    states.update({entry.version: "live" for entry in agreed[-1:] if has_live})
    return states | {version: "incomplete" for copy in copies for version in copy.versions if version not in states}


def _latest(copies: Sequence[pb.ModelReply.Model]) -> int:
    return max((entry.number for copy in copies for entry in copy.history), default=0)


def _named(name: str, versions: Iterable[str], prefix: str) -> str:
    if len(found := [version for version in versions if prefix and version.startswith(prefix)]) != 1:
        raise ModelError(f"{name!r} has {len(found) or 'no'} versions that start with {prefix!r}.")
    return found[0]


class Registry:
    def __init__(self, lanes: Sequence[GrpcMooseRuntime], parties: Sequence[str]) -> None:
        self.lanes, self.parties = lanes, parties
        self._workers = [(lane, host) for lane in lanes for host in parties]

    def _ask(self, worker: Worker, name: str, version: str = "", **kind: Any) -> pb.ModelReply:
        request = pb.ModelRequest(host=worker[1], model=pb.ModelVersion(name=name, version=version), **kind)
        return worker[0].ask_about_models(request)

    def _copies(self, name: str) -> dict[str, list[pb.ModelReply.Model]]:
        """Workers are asked in turn, so differences may come from changes meanwhile. Those that last are real."""
        earlier = None
        for _ in range(_MOST_READINGS):
            replies = [self._ask(worker, name, list={}) for worker in self._workers]
            if replies == earlier or all(reply == replies[0] for reply in replies):
                models = [{each.name: each for each in reply.models} for reply in replies]
                names = sorted({each for some in models for each in some})
                return {each: [some.get(each, pb.ModelReply.Model()) for some in models] for each in names}
            earlier = replies
        raise BusyError("The deployed models keep changing. Try again.")

    def _faults(
        self, name: str, copies: Sequence[pb.ModelReply.Model], only_certain: bool = False
    ) -> list[StorageFault]:
        """List the faults, on any lane, that put the live version in doubt."""
        count = len(self.parties)
        lanes = (dict(zip(self.parties, copies[at : at + count], strict=True)) for at in range(0, len(copies), count))
        found = (history_faults(name, lane, only_live=True, only_certain=only_certain) for lane in lanes)
        return [fault for faults in found for fault in faults]

    def faults(self, name: str = "") -> list[StorageFault]:
        return [fault for each, copies in self._copies(name).items() for fault in self._faults(each, copies)]

    def survey(self, name: str = "") -> dict[str, dict[str, State]]:
        """By model, its versions in the order of their deploys. None is live while a party has lost the live one."""
        found = self._copies(name and check_name(name))
        return {each: _states(copies, has_live=not self._faults(each, copies)) for each, copies in found.items()}

    def _deployed(self, name: str) -> list[pb.ModelReply.Model]:
        if not (copies := self._copies(check_name(name)).get(name)) or not _states(copies):
            raise ModelError(f"No model is deployed as {name!r}. `moose models` lists those that are.")
        return copies

    def _sound(self, name: str, only_certain: bool = False) -> list[pb.ModelReply.Model]:
        """Return a model's copies, unless its live version is in doubt.

        A caller who names a version gives `only_certain`, and so may undo what release 0.1.0 has left unfinished.
        """
        if faults := self._faults(name, copies := self._deployed(name), only_certain):
            raise faults[0].error()
        return copies

    def live(self, name: str) -> tuple[str, int]:
        """The version, and the number of its entry if every history ends with that; or else 0."""
        if not (effective := effective_entries(copies := self._sound(name))):
            raise ModelError(f"The workers agree on no version of {name!r}. Deploy it again.")
        entry, last = max(effective), max(each for copy in copies for each in history_of(copy))
        return entry.version, entry.number if entry == last else 0

    def _read(self, worker: Worker, name: str, version: str, file: str, digest: str) -> bytes:
        pieces: list[bytes] = []
        while not pieces or (len(pieces[-1]) == PIECE_BYTES and len(pieces) * PIECE_BYTES <= MOST_FILE_BYTES):
            piece = {"file": file, "offset": len(pieces) * PIECE_BYTES}
            pieces.append(self._ask(worker, name, version, read=piece).data)
        if sha256(data := b"".join(pieces)).hexdigest() != digest:
            raise repairable(worker[1], f"Its {file} of {name!r} is not the one that the workers agreed on.").error()
        return data

    def manifest(self, name: str, version: str) -> bytes:
        [data] = {self._read(worker, name, version, MANIFEST, version) for worker in self._workers}
        return data

    def file(self, name: str, version: str, file: str, digest: str) -> bytes:
        return self._read(self._workers[0], name, version, file, digest)

    def unapproving(self, name: str, digests: Sequence[bytes] | None = None) -> list[str]:
        """The parties that have not approved all these programs; or without any, that will have to."""
        replies = [self._ask(worker, name, approved={"digests": digests}) for worker in self._workers]
        lacking = [reply.needs_approvals and (digests is None or reply.unapproved) for reply in replies]
        return list(dict.fromkeys(host for (_, host), lacks in zip(self._workers, lacking, strict=True) if lacks))

    def upload(self, name: str, version: str, file: str, data: bytes) -> None:
        for worker in self._workers:
            for offset in range(0, len(data), PIECE_BYTES):
                piece = {"file": file, "offset": offset, "data": data[offset : offset + PIECE_BYTES]}
                self._ask(worker, name, version, append=piece)

    def activate(self, name: str, version: str) -> None:
        """Only for a version that all workers have whole."""
        number = _latest(self._copies(name).get(name, ())) + 1
        for step in ("activate", "confirm"):
            for worker in self._workers:
                self._ask(worker, name, version, **{step: number})
        if self.survey(name).get(name, {}).get(version, "incomplete") == "incomplete":
            raise ModelError(f"Version {version[:8]} of {name!r} has been removed meanwhile.")

    def discard(self, name: str, version: str) -> None:
        """A version that was never activated, at as many workers as can be reached."""
        for worker in self._workers:
            with suppress(MooseError):
                self._ask(worker, name, version, remove=_ANY_NUMBER)

    def rollback(self, name: str, prefix: str | None) -> str:
        states = _states(self._sound(name, only_certain=prefix is not None))
        if prefix is None:
            if "live" not in states.values() or not (position := list(states.values()).index("live")):
                raise ModelError(f"{name!r} has no earlier version.")
            prefix = list(states)[position - 1]
        if states[version := _named(name, states, prefix)] == "incomplete":
            raise ModelError(f"The deploy of version {version[:8]} of {name!r} did not finish, or it is being removed.")
        self.activate(name, version)
        return version

    def remove(self, name: str, prefix: str | None) -> None:
        """Workers refuse to remove a version if their history has changed since it was seen not to be live."""
        states = _states(copies := self._deployed(name) if prefix is None else self._sound(name, only_certain=True))
        if states.get(version := "" if prefix is None else _named(name, states, prefix)) == "live":
            raise ModelError(f"Version {version[:8]} of {name!r} is live. Roll back first, or remove the whole model.")
        if states.get(version) == "kept" and (faults := self._faults(name, copies)):
            raise faults[0].error()  # since a rollback that one party has lost may have made it live
        for worker, copy in zip(self._workers, copies, strict=True):
            self._ask(worker, name, version, withdraw=checksum(history_of(copy)))
        for worker in self._workers:
            self._ask(worker, name, version, remove=_latest(copies))
