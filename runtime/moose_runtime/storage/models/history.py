"""This module defines a deployed model's history at one party, its file, and how three histories must agree.

A deploy or a rollback records an entry at each party in turn, and then confirms it at each. It takes effect once two
have confirmed it, so that whichever party later loses its storage, another can tell. An entry that some party lacks is
from an interrupted change if nobody has confirmed it, and has been lost by that party otherwise. A removal first
withdraws a version's entries at each party, and a withdrawn entry is never confirmed.
"""

from __future__ import annotations

import json
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from moose_runtime.protos.worker_pb2 import ModelReply
from moose_runtime.storage.faults import StorageFault, repairable
from moose_runtime.wording import joined

FORMAT_VERSION = 2

VERSION = re.compile(r"[0-9a-f]{64}")

# How an entry stands. An inherited one is from format version 1, which did not say whether its change had finished.
RECORDED, CONFIRMED, WITHDRAWN, INHERITED = "recorded", "confirmed", "withdrawn", "inherited"


class HistoryEntry(NamedTuple):
    """A deploy or a rollback. Two at once may take the same number, and then the versions order them."""

    number: int
    version: str


History = Mapping[HistoryEntry, str]  # each entry's standing
Copies = Mapping[str, ModelReply.Model]  # by party


def _checksum(rows: Any) -> int:
    return zlib.crc32(json.dumps(rows).encode())


def _rows(history: History) -> list[list[Any]]:
    return [[*entry, history[entry]] for entry in sorted(history)]


def checksum(history: History) -> int:
    """Return the CRC-32 of a history, by which a file shows damage and a request shows what its sender has seen."""
    return _checksum(_rows(history))


def encode(history: History) -> bytes:
    """Return the contents of a history's file."""
    return json.dumps({"version": FORMAT_VERSION, "entries": _rows(history), "crc32": checksum(history)}).encode()


@lru_cache(256)  # since every run reads its model's history
def decode(data: bytes) -> History:
    """Parse a history's file, or raise ValueError, KeyError or TypeError."""
    fields = json.loads(data)
    rows = fields["entries"]
    if fields["version"] == 1:
        rows = [[*row, INHERITED] for row in rows]
    elif fields["version"] != FORMAT_VERSION or fields["crc32"] != _checksum(rows):
        raise ValueError
    history = {HistoryEntry(number, version): str(standing) for number, version, standing in rows}
    if not all(type(number) is int and 0 <= number < 2**63 and VERSION.fullmatch(v) for number, v in history):
        raise ValueError
    return history


def add_history(copy: ModelReply.Model, history: History) -> None:
    """Append a history's entries to a party's copy of a model, from the oldest on."""
    for entry, standing in sorted(history.items()):
        copy.history.add(number=entry.number, version=entry.version, standing=standing)


def history_of(copy: ModelReply.Model) -> History:
    """Return the history in a party's copy of a model."""
    return {HistoryEntry(each.number, each.version): each.standing for each in copy.history}


def sound_versions(copy: ModelReply.Model) -> set[str]:
    """Return the versions in a copy's history whose public files were not found to be damaged."""
    return {entry.version for entry in copy.history} - set(copy.damaged_versions)


def effective_entries(copies: Iterable[ModelReply.Model]) -> set[HistoryEntry]:
    """Return the entries that have taken effect: all copies have them, and all but at most one have confirmed them."""
    histories = list(map(history_of, copies))
    in_all = set.intersection(*map(set, histories))
    unconfirmed = Counter(entry for each in histories for entry in each if each[entry] in (RECORDED, WITHDRAWN))
    return {entry for entry in in_all if unconfirmed[entry] <= 1}


def _standings(entry: HistoryEntry, copies: Copies) -> list[str]:
    """Return an entry's standing at each party that has it."""
    return [history[entry] for history in map(history_of, copies.values()) if entry in history]


def repaired_history(receiver: str, copies: Copies) -> History:
    """Return the entries that any two parties have.

    The receiver keeps its own standings, since one more confirmation could make an interrupted change take effect.
    """
    standings = defaultdict[HistoryEntry, list[str]](list)
    for party in sorted(copies):
        for entry, standing in history_of(copies[party]).items():
            standings[entry].append(standing)
    own = history_of(copies[receiver])
    return {
        entry: own.get(entry, CONFIRMED if CONFIRMED in found else found[0])
        for entry, found in standings.items()
        if len(found) > 1
    }


def doubtful_activation(receiver: str, copies: Copies) -> HistoryEntry | None:
    """Return the entry that a repair makes live, if the other two parties cannot show that it had taken effect."""
    repaired = ModelReply.Model()
    add_history(repaired, repaired_history(receiver, copies))
    others = [copy for party, copy in copies.items() if party != receiver]
    live = max(effective_entries([repaired, *others]), default=None)
    if live is None or live in history_of(copies[receiver]):
        return None
    return None if all(history_of(copy)[live] == CONFIRMED for copy in others) else live


def _was_everywhere(entry: HistoryEntry, copies: Copies) -> bool:
    """Tell whether all three parties have had this entry, as far as these copies show."""
    standings = _standings(entry, copies)
    if CONFIRMED in standings:
        return True
    if INHERITED not in standings:
        return False
    # An inherited entry at two parties may have been live, so it counts. One at a single party is from an interrupted
    # change if the others have the version's files, which a deploy sends before any entry.
    return len(standings) > 1 or any(entry.version not in copy.versions for copy in copies.values())


def _may_be_unfinished(entry: HistoryEntry, copies: Copies) -> bool:
    """Tell whether release 0.1.0 may have been interrupted before its last party, which looks the same as a loss."""
    standings = _standings(entry, copies)
    has_files = all(entry.version in copy.versions for copy in copies.values())
    return has_files and len(standings) == 2 and CONFIRMED not in standings


def _unfinished_fault(name: str, entry: HistoryEntry, party: str, copies: Copies) -> StorageFault:
    """Report that `party` lacks an entry that may be unfinished, with the commands that keep it and that undo it."""
    effective, version = effective_entries(copies.values()), entry.version[:8]
    cause = (
        f"Its copy of the model {name!r} lacks a deploy or rollback of version {version} that the others have from "
        "release 0.1.0. Either this party has lost it, as after a restore from an older backup, or it was interrupted."
    )
    if any(each > entry for each in effective):
        return repairable(party, f"{cause} A later one is live in both cases.")
    if any(each.version == entry.version for each in effective):
        undoing = f"rollback {name} {max(effective).version[:8]}"
    else:
        undoing = f"remove {name} {version}"
    remedy = f"If it was lost, `moose repair {party}` makes it live. If not, `moose models {undoing}` undoes it."
    return StorageFault(party, f"{cause} {remedy}", True)


def _damage_faults(name: str, copies: Copies) -> list[StorageFault]:
    """Name the parties whose histories are damaged, and any other that is behind, since a repair needs two."""
    causes = {party: copy.damage for party, copy in copies.items() if copy.damage}
    readable = {party: copy for party, copy in copies.items() if party not in causes}
    entries = {entry for copy in readable.values() for entry in history_of(copy)}
    if latest := max((entry for entry in entries if _was_everywhere(entry, readable)), default=None):
        behind = [party for party, copy in readable.items() if latest not in history_of(copy)]
        causes |= dict.fromkeys(behind, f"Its copy of the model {name!r} is out of date or gone.")
    if len(causes) == 1:
        return [repairable(party, cause) for party, cause in causes.items()]
    parties = joined(sorted(causes))
    remedy = f"A repair needs two sound copies. Restore a backup of {parties}, or remove and deploy the model."
    return [StorageFault(party, f"{cause} {remedy}", False) for party, cause in causes.items()]


def _entry_fault(name: str, entry: HistoryEntry, copies: Copies) -> StorageFault:
    """Name the odd party out about an entry that all once had: the only one without it, or the only one with it."""
    histories = {party: history_of(copy) for party, copy in copies.items()}
    having = [party for party in copies if entry in histories[party]]
    lacking = sorted(copies.keys() - having)
    if len(lacking) == 1:
        [party] = lacking
        if _may_be_unfinished(entry, copies):
            return _unfinished_fault(name, entry, party, copies)
        state = "is out of date, as after a restore from an older backup" if histories[party] else "is gone"
        return repairable(party, f"Its copy of the model {name!r} {state}.")
    [party], version = having, entry.version[:8]
    # Both others have later entries, so they are not merely behind: the version was removed there.
    if all(any(each > entry for each in histories[other]) for other in lacking):
        return repairable(party, f"Its copy of the model {name!r} still has version {version}, unlike the others.")
    message = (
        f"Only this party has version {version} of the model {name!r} as live. Either {joined(lacking)} have both lost "
        "it: then restore newer backups there, or deploy again. Or the model was removed, and this party has gone back "
        f"to a backup from before that: then delete .models/{name} from its storage, and run `moose repair {party}`."
    )
    return StorageFault(party, message, False)


def history_faults(
    name: str, copies: Copies, only_live: bool = False, only_certain: bool = False
) -> list[StorageFault]:
    """Name each party whose history is damaged or has lost an entry.

    With `only_live`, the entry must be one that may be live. With `only_certain`, it must not be one that release 0.1.0
    may have left unfinished.
    """
    if any(copy.damage for copy in copies.values()):
        return _damage_faults(name, copies)
    histories = [set(history_of(copy)) for copy in copies.values()]
    disputed = set.union(*histories) - set.intersection(*histories)
    if only_live and (effective := effective_entries(copies.values())):
        disputed = {entry for entry in disputed if entry > max(effective)}
    faults: dict[str, StorageFault] = {}
    for entry in sorted(disputed, reverse=True):
        if _was_everywhere(entry, copies) and not (only_certain and _may_be_unfinished(entry, copies)):
            fault = _entry_fault(name, entry, copies)
            faults.setdefault(fault.party, fault)
    return list(faults.values())
