"""Reads and changes the deployed models, as three workers agree on them.

Each worker keeps a history of activations for a model. The live version is that of the latest entry which has taken
effect (storage/models/history.py), so an interrupted deploy or rollback leaves the old version or the new.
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
from moose_runtime.storage.faults import StorageFault, repairable
from moose_runtime.storage.models.history import checksum, effective_entries, history_faults, history_of
from moose_runtime.storage.models.store import MANIFEST, MOST_FILE_BYTES, PIECE_BYTES, check_name

Copy = pb.ModelReply.Model  # what one worker has of a model: its versions and its history
State = Literal["live", "kept", "incomplete"]
Worker = tuple[GrpcMooseRuntime, str]  # a lane and a host

_MOST_READINGS = 100  # of the workers' copies, while those keep changing
_ANY_NUMBER = 1 << 63  # a removal with this number holds, whatever entries the history has


def _states(copies: Sequence[Copy], has_live: bool = True) -> dict[str, State]:
    """Return the state of each version, in the order of their deploys."""
    agreed = sorted(effective_entries(copies))
    states: dict[str, State] = {entry.version: "kept" for entry in agreed}
    if agreed and has_live:
        states[agreed[-1].version] = "live"
    return states | {version: "incomplete" for copy in copies for version in copy.versions if version not in states}


def _latest_number(copies: Sequence[Copy]) -> int:
    """Return the number of the latest entry in any worker's history, or 0."""
    return max((entry.number for copy in copies for entry in copy.history), default=0)


def _with_prefix(name: str, versions: Iterable[str], prefix: str) -> str:
    """Return the one version that starts with `prefix`."""
    found = [version for version in versions if prefix and version.startswith(prefix)]
    if len(found) != 1:
        raise ModelError(f"{name!r} has {len(found) or 'no'} versions that start with {prefix!r}.")
    return found[0]


class Registry:
    """Reads and changes the deployed models at every party's worker on some lanes."""

    def __init__(self, lanes: Sequence[GrpcMooseRuntime], parties: Sequence[str]) -> None:
        self.lanes, self.parties = lanes, parties
        self._workers = [(lane, host) for lane in lanes for host in parties]

    def _ask(self, worker: Worker, name: str, version: str = "", **kind: Any) -> pb.ModelReply:
        """Send one worker a request about a model. The keyword names the kind of request."""
        lane, host = worker
        request = pb.ModelRequest(host=host, model=pb.ModelVersion(name=name, version=version), **kind)
        return lane.ask_about_models(request)

    def _copies(self, name: str) -> dict[str, list[Copy]]:
        """Return every worker's copy of one model, or of each if the name is empty, by the model's name.

        Workers are asked in turn, so a change meanwhile can make their replies differ. They are asked again
        until they agree, or until the same replies come twice.
        """
        earlier = None
        for _ in range(_MOST_READINGS):
            replies = [self._ask(worker, name, list={}) for worker in self._workers]
            if replies == earlier or all(reply == replies[0] for reply in replies):
                models = [{each.name: each for each in reply.models} for reply in replies]
                names = sorted({each for some in models for each in some})
                return {each: [some.get(each, Copy()) for some in models] for each in names}
            earlier = replies
        raise BusyError("The deployed models keep changing. Try again.")

    def _faults(self, name: str, copies: Sequence[Copy], only_certain: bool = False) -> list[StorageFault]:
        """List the faults, on any lane, that put the live version in doubt."""
        count = len(self.parties)  # the copies come lane by lane, in the order of the parties
        lanes = (dict(zip(self.parties, copies[at : at + count], strict=True)) for at in range(0, len(copies), count))
        found = (history_faults(name, lane, only_live=True, only_certain=only_certain) for lane in lanes)
        return [fault for faults in found for fault in faults]

    def faults(self, name: str = "") -> list[StorageFault]:
        """List the faults that put the live version of one model, or of any, in doubt."""
        return [fault for each, copies in self._copies(name).items() for fault in self._faults(each, copies)]

    def survey(self, name: str = "") -> dict[str, dict[str, State]]:
        """Return the states of the versions of one model, or of each. None is live while a party has lost that one."""
        found = self._copies(check_name(name) if name else "")
        return {each: _states(copies, has_live=not self._faults(each, copies)) for each, copies in found.items()}

    def _deployed_copies(self, name: str) -> list[Copy]:
        """Return every worker's copy of a model, or raise `ModelError` if none has a version of it."""
        copies = self._copies(check_name(name)).get(name)
        if not copies or not _states(copies):
            raise ModelError(f"No model is deployed as {name!r}. `moose models` lists those that are.")
        return copies

    def _sound_copies(self, name: str, only_certain: bool = False) -> list[Copy]:
        """Return a model's copies, unless its live version is in doubt.

        `only_certain` overlooks an entry that release 0.1.0 may have left unfinished, so that a rollback or a removal
        that names a version can undo it.
        """
        copies = self._deployed_copies(name)
        if faults := self._faults(name, copies, only_certain):
            raise faults[0].error()
        return copies

    def live(self, name: str) -> tuple[str, int]:
        """Return the live version, and the number of its entry if no worker's history goes beyond that, or else 0."""
        copies = self._sound_copies(name)
        if not (effective := effective_entries(copies)):
            raise ModelError(f"The workers agree on no version of {name!r}. Deploy it again.")
        entry, last = max(effective), max(each for copy in copies for each in history_of(copy))
        return entry.version, (entry.number if entry == last else 0)

    def _read(self, worker: Worker, name: str, version: str, file: str, digest: str) -> bytes:
        """Download one of a version's public files from a worker, and check it against its SHA-256."""
        pieces: list[bytes] = []
        # A short piece is the last. The limit stops a worker that would send pieces without end.
        while not pieces or (len(pieces[-1]) == PIECE_BYTES and len(pieces) * PIECE_BYTES <= MOST_FILE_BYTES):
            piece = {"file": file, "offset": len(pieces) * PIECE_BYTES}
            pieces.append(self._ask(worker, name, version, read=piece).data)
        if sha256(data := b"".join(pieces)).hexdigest() != digest:
            raise repairable(worker[1], f"Its {file} of {name!r} is not the one that the workers agreed on.").error()
        return data

    def manifest(self, name: str, version: str) -> bytes:
        """Return a version's manifest, once every worker has shown that it has the same."""
        [data] = {self._read(worker, name, version, MANIFEST, version) for worker in self._workers}
        return data

    def file(self, name: str, version: str, file: str, digest: str) -> bytes:
        """Return the public file of a version that has this SHA-256."""
        return self._read(self._workers[0], name, version, file, digest)

    def lacking_approval(self, name: str, digests: Sequence[bytes] | None = None) -> list[str]:
        """Return the parties that lack an approval of these programs, or without `digests` all who require one."""
        replies = [self._ask(worker, name, approved={"digests": digests}) for worker in self._workers]
        lacking = [reply.needs_approvals and (digests is None or reply.unapproved) for reply in replies]
        return list(dict.fromkeys(host for (_, host), lacks in zip(self._workers, lacking, strict=True) if lacks))

    def upload(self, name: str, version: str, file: str, data: bytes) -> None:
        """Send every worker a public file of a version that is being deployed."""
        for worker in self._workers:
            for offset in range(0, len(data), PIECE_BYTES):
                piece = {"file": file, "offset": offset, "data": data[offset : offset + PIECE_BYTES]}
                self._ask(worker, name, version, append=piece)

    def activate(self, name: str, version: str) -> None:
        """Make a version live in two phases. Every worker must have all of it."""
        number = _latest_number(self._copies(name).get(name, ())) + 1
        for step in ("activate", "confirm"):
            for worker in self._workers:
                self._ask(worker, name, version, **{step: number})
        if self.survey(name).get(name, {}).get(version, "incomplete") == "incomplete":
            raise ModelError(f"Version {version[:8]} of {name!r} has been removed meanwhile.")

    def discard(self, name: str, version: str) -> None:
        """Delete a version that was never activated, at as many workers as can be reached."""
        for worker in self._workers:
            with suppress(MooseError):
                self._ask(worker, name, version, remove=_ANY_NUMBER)

    def rollback(self, name: str, prefix: str | None) -> str:
        """Make the version with this prefix live, or else the one before the live one, and return it."""
        states = _states(self._sound_copies(name, only_certain=prefix is not None))
        if prefix is None:
            if "live" not in states.values() or (position := list(states.values()).index("live")) == 0:
                raise ModelError(f"{name!r} has no earlier version.")
            prefix = list(states)[position - 1]
        version = _with_prefix(name, states, prefix)
        if states[version] == "incomplete":
            raise ModelError(f"The deploy of version {version[:8]} of {name!r} did not finish, or it is being removed.")
        self.activate(name, version)
        return version

    def remove(self, name: str, prefix: str | None) -> None:
        """Delete the version with this prefix, or else the whole model.

        Workers refuse if their history has changed since the version was seen not to be live.
        """
        copies = self._deployed_copies(name) if prefix is None else self._sound_copies(name, only_certain=True)
        states = _states(copies)
        version = "" if prefix is None else _with_prefix(name, states, prefix)
        if states.get(version) == "live":
            raise ModelError(f"Version {version[:8]} of {name!r} is live. Roll back first, or remove the whole model.")
        if states.get(version) == "kept" and (faults := self._faults(name, copies)):
            raise faults[0].error()  # since a rollback that one party has lost may have made it live
        for worker, copy in zip(self._workers, copies, strict=True):
            self._ask(worker, name, version, withdraw=checksum(history_of(copy)))
        for worker in self._workers:
            self._ask(worker, name, version, remove=_latest_number(copies))
